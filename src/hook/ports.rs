//! Judges the node's ports by the daemon's rules, from two readings, so that it needs no daemon.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::drain::Fault;
use super::ledger::Snapshot;
use super::stored;
use detect::ports::{Ports, Settings};
use model::port_counters::{Role, role};
use model::readings::PortReading;
use model::report::port::PortFault;
use model::report::{Port, Status};
use model::units::Time;

/// What the hooks remember of the ports.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "stored::PortHistory", into = "stored::PortHistory")]
pub struct PortHistory {
    /// What errors are counted from.
    baseline: Snapshot,
    been_up: BTreeSet<String>,
}

impl From<PortHistory> for stored::PortHistory {
    fn from(model: PortHistory) -> Self {
        Self { baseline: model.baseline.into(), been_up: model.been_up }
    }
}

impl From<stored::PortHistory> for PortHistory {
    fn from(stored: stored::PortHistory) -> Self {
        Self { baseline: stored.baseline.into(), been_up: stored.been_up }
    }
}

/// The ports `now`, with what grew and went wrong since `before`.
pub fn compare(before: &Snapshot, now: &Snapshot, settings: &Settings) -> Vec<Port> {
    let (ports, settings) = observe(before, now, settings);
    ports.report(Time(1), &settings).0
}

/// What one reading shows to be wrong, whether or not it drains the node.
pub fn warnings(now: &Snapshot, settings: &Settings) -> Vec<String> {
    let (ports, settings) = observe(now, now, settings);
    let findings = ports.report(Time(1), &settings).1.into_iter();
    findings.filter(|finding| finding.status >= Status::Warning).map(|finding| finding.text).collect()
}

/// The ports at `Time(1)`, and the limits for the time that has really passed.
fn observe(before: &Snapshot, now: &Snapshot, settings: &Settings) -> (Ports, Settings) {
    // The limits hold for one window. Growth beyond that many windows' worth has broken one of them.
    let windows =
        (now.time.duration_since(before.time).as_secs_f64() / settings.window.0.as_secs_f64()).ceil().max(1.0);
    let scale = |limit: u64| limit.saturating_mul(windows as u64);
    let settings =
        Settings { max_errors: scale(settings.max_errors), max_drops: scale(settings.max_drops), ..settings.clone() };
    // A device that has left may be a virtual function that went into a container. A required one is missed anyway.
    let stayed = |old: &&PortReading| now.ports.iter().any(|new| new.name() == old.name());
    let mut ports = Ports::default();
    ports.observe(Time(0), &before.ports.iter().filter(stayed).cloned().collect::<Vec<_>>(), &settings);
    ports.observe(Time(1), &now.ports, &settings);
    (ports, settings)
}

impl PortHistory {
    pub fn has_been_up(&self, port: &str) -> bool {
        self.been_up.contains(port)
    }

    /// The faults that are evidence against this node.
    pub fn judge(&mut self, now: &Snapshot, settings: &Settings) -> Vec<Fault> {
        let present = now.ports.iter().filter(|port| port.absence.is_none());
        let now = &Snapshot { time: now.time, ports: present.cloned().collect() };
        let mut before = self.baseline.clone();
        for old in before.ports.iter_mut().filter(|old| old.is_up() != Some(true)) {
            // Plugging a cable back in makes errors of its own.
            old.counters.clear();
            old.state = self.been_up.contains(&old.name()).then(|| "active".into());
        }
        // So does a switch that restarts between two hooks. Then only the number of drops is judged.
        let drops = |port: &PortReading| {
            port.counters.iter().find(|(name, _)| role(name) == Some(Role::Drops)).map(|(_, total)| *total)
        };
        for old in &mut before.ports {
            if now.ports.iter().any(|new| new.name() == old.name() && drops(new) > drops(old)) {
                old.counters.retain(|name, _| role(name) != Some(Role::Physical));
            }
        }
        let unheard = now.ports.iter().any(|port| port.silent);
        let fault = |(port, kind): (Port, PortFault)| {
            let name = format!("{}:{}", port.device, port.port);
            let shown_down =
                now.ports.iter().find(|it| it.name() == name).map_or(!unheard, |it| it.is_up() == Some(false));
            match kind {
                PortFault::Down => shown_down.then_some(Fault::Down(name)),
                PortFault::Flapping | PortFault::Errors => {
                    let physical = |counter: &String| matches!(role(counter), Some(Role::Physical | Role::Drops));
                    let grown = port.growth.iter().filter(|(counter, growth)| **growth > 0 && physical(counter));
                    Some(Fault::Errors(name, grown.map(|(counter, growth)| format!("{counter} +{growth}")).collect()))
                }
                PortFault::Slow | PortFault::Adapter => None,
            }
        };
        let (ports, limits) = observe(&before, now, settings);
        let faults: Vec<_> = ports.grounds_to_drain(Time(1), &limits).into_iter().filter_map(fault).collect();

        self.been_up.extend(now.ports.iter().filter(|port| port.was_up()).map(PortReading::name));
        let states =
            |snapshot: &Snapshot| snapshot.ports.iter().map(|port| (port.name(), port.is_up())).collect::<Vec<_>>();
        let aged = now.time.duration_since(self.baseline.time).unsigned_abs() >= settings.window.0 / 2;
        // Errors count once, so that a node which has been repaired and resumed stays in service.
        if aged || !faults.is_empty() || states(now) != states(&self.baseline) {
            self.baseline = now.clone();
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The faults at each of a series of looks: the minute, the state, a counter and its total.
    fn faults(looks: &[(i64, &str, &str, u64)]) -> Vec<String> {
        let mut history = PortHistory::default();
        let mut look = |&(minute, state, counter, total): &(i64, &str, &str, u64)| {
            let (device, state, counters) = ("mlx5_0".into(), Some(state.into()), [(counter.into(), total)].into());
            let ports = vec![PortReading { device, port: 1, state, counters, ..PortReading::default() }];
            let now = Snapshot { time: jiff::Timestamp::from_second(1_000_000 + minute * 60).unwrap(), ports };
            history.judge(&now, &Settings::default()).iter().map(Fault::to_string).collect()
        };
        looks.iter().map(&mut look).collect()
    }

    #[test]
    fn a_port_without_a_cable_is_no_fault_and_one_that_was_up_stays_one() {
        let looks = ["down", "active", "down", "down", "down", "active"].map(|state| (0, state, "symbol_error", 0));
        let down = "port mlx5_0:1 is down";
        assert_eq!(faults(&looks), ["", "", down, down, down, ""]);
    }

    #[test]
    fn only_fresh_and_fast_physical_errors_count() {
        let looks = [(0, 9000), (1, 9015), (2, 9030), (3, 9030), (1443, 9530)];
        let found = faults(&looks.map(|(minute, total)| (minute, "active", "symbol_error", total)));
        assert_eq!(found, ["", "", "port mlx5_0:1 has errors (symbol_error +30)", "", ""]);
    }

    #[test]
    fn a_replug_between_two_hooks_is_no_fault_but_errors_that_go_on_are() {
        let mut history = PortHistory::default();
        let faults = [(0, 0, 0), (10, 1, 900), (20, 1, 900), (30, 1, 1800)].map(|(minute, drops, errors)| {
            let counters = [("link_downed".into(), drops), ("symbol_error".into(), errors)].into();
            let port = PortReading { port: 1, state: Some("active".into()), counters, ..PortReading::default() };
            let time = jiff::Timestamp::from_second(1_000_000 + minute * 60).unwrap();
            history.judge(&Snapshot { time, ports: vec![port] }, &Settings::default()).len()
        });
        assert_eq!(faults, [0, 0, 0, 1]);
    }

    #[test]
    fn retries_congestion_and_the_errors_of_a_repair_do_not_count() {
        for counter in ["local_ack_timeout_err", "port_xmit_wait", "port_rcv_remote_physical_errors"] {
            assert_eq!(faults(&[(0, "active", counter, 0), (1, "active", counter, 50_000)]), ["", ""]);
        }
        assert_eq!(faults(&[(0, "down", "symbol_error", 0), (1, "active", "symbol_error", 900)]), ["", ""]);
    }
}
