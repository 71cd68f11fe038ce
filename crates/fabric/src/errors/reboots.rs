//! Which links have counted nothing but what a reboot causes: the link goes down, and packets for it are dropped.

use super::counters::Kind;
use super::report::{Counter, Link, Report};

const LINK_DOWNED: &str = "LinkDownedCounter";
const DISCARDS: &str = "PortXmitDiscards";
const NO_ROUTE: &str = "PortRcvSwitchRelayErrors";

/// A link goes down at the reset, and can do so again when the firmware starts and when the driver does.
const DROPS_IN_A_REBOOT: u64 = 3;
/// A few reboots, which any port may have seen since its counters were reset.
const DROPS_IN_A_LIFETIME: u64 = 10;

pub fn mark(report: &mut Report) {
    let counters = &report.counters;
    let drops: Vec<_> = report.links.iter().map(|link| drops_of(link, counters)).collect();
    let in_a_lifetime = DROPS_IN_A_LIFETIME.max(usual_drops(&drops, report.ports_checked).saturating_mul(2));
    let any_drop = drops.iter().any(|drops| *drops > 0);
    for (link, drops) in report.links.iter_mut().zip(drops) {
        // Between two runs hosts reboot as a matter of course, and switches do not.
        let allowed = match (report.compared, link.leads_to_host) {
            (false, _) => in_a_lifetime,
            (true, true) => DROPS_IN_A_REBOOT,
            (true, false) => 0,
        };
        let is_explained = |counter: &Counter| match &*counter.counter {
            LINK_DOWNED => drops <= allowed && !counter.saturated,
            DISCARDS => drops > 0 && !counter.saturated,
            // Counted where the packets came in, which is on any other link.
            NO_ROUTE => any_drop,
            _ => counter.kind == Kind::Congestion || counter.counted() == 0,
        };
        let has_errors = link.damage > 0 || link.drops > 0;
        link.routine = has_errors && link.counters.iter().all(|index| is_explained(&counters[*index]));
    }
    // The sort is stable, so the ranking holds within each group.
    report.links.sort_by_key(|link| !link.is_faulty() && !link.saturated);
}

/// Both ends count the same drops.
fn drops_of(link: &Link, counters: &[Counter]) -> u64 {
    let own = link.counters.iter().map(|index| &counters[*index]);
    own.filter(|counter| counter.counter == LINK_DOWNED).map(Counter::counted).max().unwrap_or(0)
}

/// The drops that a tenth of all ports reach. At least a sixth of a fat tree's ports face a host, so in a cluster that
/// has been rebooted often, this is what its healthy links have.
fn usual_drops(drops: &[u64], ports: Option<u64>) -> u64 {
    const FEWEST_LINKS: usize = 8;

    let Some(ports) = ports else { return 0 };
    let mut drops = drops.to_vec();
    drops.sort_unstable_by(|a, b| b.cmp(a));
    drops.get(FEWEST_LINKS.max(ports as usize / 10)).copied().unwrap_or(0)
}
