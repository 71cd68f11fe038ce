//! The node's ports over time: what grew, what changed, and what that says about a stall.

mod evidence;
mod faults;
mod history;
mod peers;
mod settings;
mod speed;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::evidence::PortEvidence;
use self::faults::Fault;
use self::history::History;
use self::peers::Peers;
pub use self::settings::Settings;
use model::port_counters;
use model::readings::{Absence, PortReading};
use model::report::port::PortFault;
use model::report::{EventKind, Finding, Port, Status};
use model::units::Time;

/// For this long, a busy node is a likelier reason for a late answer than a hung adapter.
const SILENCE_ALLOWED: Duration = Duration::from_secs(10);
const RECENT_RETRIES: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Ports {
    known: BTreeMap<(String, u32), History>,
    /// Before the first reading, no required port can be called missing.
    read: bool,
    /// Required ports that the node does not have, and that an event has told of.
    absent: Vec<(String, u32)>,
}

/// A change that is worth an event.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub kind: EventKind,
    pub device: String,
    pub port: u32,
    pub message: String,
}

/// What a port counted between two readings.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub from: Time,
    pub until: Time,
    pub retries: u64,
    pub gave_up: u64,
    pub not_ready: u64,
    pub received: u64,
}

impl Change {
    fn new(kind: EventKind, (device, port): &(String, u32), words: &str) -> Self {
        Self { kind, device: device.clone(), port: *port, message: format!("port {device}:{port} {words}") }
    }
}

const ABSENT: &str = "is required, and the node has no such port";

impl Ports {
    /// Takes a reading of all the node's ports.
    pub fn observe(&mut self, now: Time, readings: &[PortReading], settings: &Settings) -> Vec<Change> {
        self.read = true;
        let mut drops = BTreeMap::new();
        for reading in readings {
            let key = (reading.device.clone(), reading.port);
            let dropped = self.known.entry(key.clone()).or_default().take(now, reading, settings);
            drops.insert(key, dropped);
        }
        self.known.retain(|key, port| match &port.last.absence {
            Some(Absence::Moved) => false,
            // The reader no longer misses it: it is back under another name, or its record was cleared.
            Some(_) => drops.contains_key(key),
            None => true,
        });
        for (_, port) in self.known.iter_mut().filter(|(key, _)| !drops.contains_key(*key)) {
            port.missing_since.get_or_insert(now);
        }
        let all: Vec<_> = self.known.values().collect();
        let peers = Peers::of_each(&all, settings);
        self.known.values_mut().zip(peers).for_each(|(port, peers)| port.peers = peers);

        let mut changes = Vec::new();
        self.known.retain(|key, port| {
            if self.absent.iter().any(|absent| same_port(absent, key)) {
                port.announced.push(PortFault::Down);
            }
            let news = announce(port, now, drops.get(key).is_some_and(|drops| *drops > 0), settings);
            changes.extend(news.iter().map(|(kind, words)| Change::new(*kind, key, words)));
            // Virtual functions come and go, so a device that stays away is forgotten unless the reader misses it.
            let is_recent = port.missing_since.is_none_or(|since| now - since < settings.window.0);
            is_recent || drops.contains_key(key) || settings.requires(&key.0, key.1)
        });
        let absent = self.absent(settings);
        let fresh = absent.iter().filter(|key| !self.absent.contains(key));
        changes.extend(fresh.map(|key| Change::new(EventKind::PortDown, key, ABSENT)));
        self.absent = absent;
        changes
    }

    fn absent(&self, settings: &Settings) -> Vec<(String, u32)> {
        let named = settings.required.iter().filter_map(|name| settings::split(name));
        let keys = named.map(|(device, port)| (device.to_owned(), port));
        keys.filter(|key| self.read && !self.known.keys().any(|known| same_port(known, key))).collect()
    }

    pub fn report(&self, now: Time, settings: &Settings) -> (Vec<Port>, Vec<Finding>) {
        let (mut ports, mut findings) = (Vec::new(), Vec::new());
        for ((device, number), history) in &self.known {
            let (name, required) = (history.last.name(), settings.requires(device, *number));
            let faults = faults::of(history, now, settings);
            findings.extend(faults.iter().map(|fault| fault.finding(&name, required)));
            if !settings.ignores(device, *number) {
                findings.extend(blind_spot(history, now, required));
                findings.extend(odd_one_out(history).filter(|_| faults.is_empty()));
            }
            let settled = faults.iter().filter(|fault| !fault.may_pass_after_boot);
            let port = describe(history, required, settled.map(|fault| fault.kind).collect());
            ports.push(Port { recent_retries: history.retries_within(RECENT_RETRIES, now), ..port });
        }
        for (device, port) in self.absent(settings) {
            findings.push(Finding {
                status: Status::Critical,
                blind: false,
                text: format!("port {device}:{port} {ABSENT}"),
                remedy: Some(
                    "compare [ports] required with `ibstat`; look for the adapter in `lspci` and `dmesg`".into(),
                ),
            });
            let unreadable = vec!["no such port".into()];
            ports.push(Port {
                device,
                port,
                required: true,
                faults: vec![PortFault::Down],
                unreadable,
                ..Port::default()
            });
        }
        (ports, findings)
    }

    /// The faults that are grounds to take the node out of service, by port. Every other is only a warning.
    pub fn grounds_to_drain(&self, now: Time, settings: &Settings) -> Vec<(Port, PortFault)> {
        let worst = |history: &History| {
            let fault = faults::of(history, now, settings).into_iter().find(|fault| fault.drains)?;
            let required = settings.requires(&history.last.device, history.last.port);
            Some((describe(history, required, Vec::new()), fault.kind))
        };
        let absent = self.absent(settings).into_iter();
        let absent = absent.map(|(device, port)| (Port { device, port, ..Port::default() }, PortFault::Down));
        self.known.values().filter_map(worst).chain(absent).collect()
    }

    fn of<'a>(&'a self, device: &'a str) -> impl Iterator<Item = &'a History> {
        self.known.values().filter(move |port| port.last.device == device)
    }

    /// The intervals between the kept readings of each of a device's ports, oldest first for each port.
    pub fn intervals<'a>(&'a self, device: &'a str) -> impl Iterator<Item = Interval> + 'a {
        let pairs = self.of(device).flat_map(|port| port.points.iter().zip(port.points.iter().skip(1)));
        pairs.map(|(first, second)| Interval {
            from: first.at,
            until: second.at,
            retries: second.of(port_counters::Role::Retries) - first.of(port_counters::Role::Retries),
            gave_up: second.of(port_counters::Role::GaveUp) - first.of(port_counters::Role::GaveUp),
            not_ready: second.of(port_counters::Role::NotReady) - first.of(port_counters::Role::NotReady),
            received: second.of(port_counters::Role::Received) - first.of(port_counters::Role::Received),
        })
    }

    /// `port` is known only where the kernel shows the QP.
    pub fn evidence(&self, device: &str, port: Option<u32>, since: Time) -> PortEvidence {
        let mut ports: Vec<_> =
            self.of(device).filter(|known| port.is_none_or(|port| port == known.last.port)).collect();
        if ports.is_empty() {
            return PortEvidence { detail: format!("sysfs shows no such port on {device}"), ..PortEvidence::default() };
        }
        // No QP is on a port that never had a cable, while there is any other that it can be on.
        let possible = |port: &&History| port.was_up || !port.is_down();
        if ports.iter().any(possible) {
            ports.retain(possible);
        }
        PortEvidence::of(&ports, since)
    }

    /// The evidence for a process that holds the devices `held` open. One that has left sysfs is down only for
    /// a process that still holds it.
    pub fn evidence_for(&self, held: &[String], device: &str, port: Option<u32>, since: Time) -> PortEvidence {
        let is_gone = self.of(device).next().is_some() && self.of(device).all(|port| port.missing_since.is_some());
        // A descriptor whose device has gone is known only by the name of its file, such as `uverbs0`.
        let holds_it = held.iter().any(|name| name == device || name.starts_with("uverbs"));
        if is_gone && !holds_it {
            let detail = format!("{device} has left sysfs, and the process does not hold it");
            return PortEvidence { detail, ..PortEvidence::default() };
        }
        self.evidence(device, port, since)
    }

    /// Packets sent and received by the device while watched, where it counts them on every port.
    pub fn packets(&self, device: &str) -> Option<u64> {
        if self.of(device).any(|port| port.last.ignored) {
            return None;
        }
        let each: Option<Vec<_>> = self.of(device).filter(|port| port.was_up).map(History::packets).collect();
        each?.into_iter().reduce(u64::saturating_add)
    }
}

fn same_port(one: &(String, u32), other: &(String, u32)) -> bool {
    one.0.eq_ignore_ascii_case(&other.0) && one.1 == other.1
}

/// Tells of each fault once, until it has cleared.
fn announce(port: &mut History, now: Time, dropped: bool, settings: &Settings) -> Vec<(EventKind, String)> {
    let mut faults = faults::of(port, now, settings);
    faults.retain(|fault| !fault.may_pass_after_boot);
    let told = std::mem::replace(&mut port.announced, faults.iter().map(|fault| fault.kind).collect());
    let mut news = Vec::new();
    if port.up == Some(true) && !port.is_down() && !settings.ignores(&port.last.device, port.last.port) {
        if told.contains(&PortFault::Down) {
            news.push((EventKind::PortUp, "is up again".into()));
        } else if dropped && !told.contains(&PortFault::Flapping) {
            news.push((EventKind::PortDown, "went down between two readings".into()));
            news.push((EventKind::PortUp, "is up again".into()));
        }
    }
    let fresh = faults.into_iter().filter(|fault| !told.contains(&fault.kind));
    news.extend(fresh.filter_map(|Fault { event, words, .. }| Some((event?, words))));
    news
}

/// Nothing tells a spare port from one whose cable never worked, so this leaves the status as it is.
fn odd_one_out(port: &History) -> Option<Finding> {
    let alike = port.peers.alike_and_up.filter(|_| port.up == Some(false))?;
    let text = format!("port {} is down, while the same port of {alike} like adapters is up", port.last.name());
    let remedy = "if it should be up, check its cable and list it in [ports] required; if not, in [ports] ignore";
    Some(Finding::new(Status::Ok, false, text, remedy))
}

fn blind_spot(port: &History, now: Time, required: bool) -> Option<Finding> {
    let name = port.last.name();
    let (status, text) = match port.silent_since {
        _ if port.missing_since.is_some() || port.last.ignored => return None,
        Some(since) if now - since >= SILENCE_ALLOWED || port.points.is_empty() => {
            (Status::Unknown, format!("port {name} cannot be read: its device does not answer"))
        }
        _ if port.last.state.is_none() => {
            (if required { Status::Unknown } else { Status::Ok }, format!("the state of port {name} cannot be read"))
        }
        _ => return None,
    };
    Some(Finding { status, blind: true, text, remedy: Some("look for firmware errors in `dmesg`".into()) })
}

fn describe(history: &History, required: bool, faults: Vec<PortFault>) -> Port {
    let last = history.last.clone();
    let mut unreadable = last.unreadable;
    let gone = history.missing_since.is_some();
    unreadable.extend(gone.then(|| "the device is gone".into()));
    unreadable.extend(last.ignored.then(|| "not read, since [ports] ignore lists it".into()));
    unreadable.extend(history.silent_since.map(|_| "the device does not answer".into()));
    Port {
        device: last.device,
        port: last.port,
        state: last.state.filter(|_| !gone),
        phys_state: last.phys_state.filter(|_| !gone),
        link_layer: last.link_layer,
        rate_gbps: last.rate_gbps.filter(|_| !history.is_down()),
        pcie_width: last.pcie_width,
        pcie_speed_gts: last.pcie_speed_gts,
        lid: last.lid,
        lid_mask_count: last.lid_mask_count,
        gids: last.gids,
        recent_retries: 0,
        required,
        faults,
        growth: history.growth.clone(),
        unreadable,
    }
}
