//! The node that the stalled QPs of a job point at.
//!
//! One faulty node accounts for another's stalls if they all lead to it, and for its own wherever they lead.
//! A node whose stalls are only suspected cannot reach one of their peers, and does not know which.

use std::collections::{BTreeMap, BTreeSet};

use super::addresses::Addresses;
use super::part::Part;
use super::summary::Stall;
use model::report::text::count;
use model::report::{Cause, EventKind};

/// With more nodes that account for the stalls equally well, none is named.
const MOST_NAMED: usize = 3;
/// A port that retries this much more than any other candidate's has lost the sends of several QPs.
const CLEARLY_MORE_RETRIES: f64 = 1.5;

pub struct Unreachable<'a> {
    pub host: &'a str,
    pub reason: String,
    pub port: Option<String>,
    /// No other node accounts for the stalls as well.
    pub stands_out: bool,
}

#[derive(Default)]
struct Candidate {
    /// How many other nodes' stalls it accounts for, and at which of its ports they end.
    pointed_at_by: usize,
    ports: BTreeSet<Option<String>>,
    /// How many nodes its own stalls lead to.
    own_peers: usize,
    retries: u64,
}

impl Candidate {
    fn accounts_for(&self) -> usize {
        self.pointed_at_by + usize::from(self.own_peers > 0)
    }

    fn is_likelier_than(&self, other: &Self) -> bool {
        let retries_more = self.own_peers > 1 && self.retries as f64 > CLEARLY_MORE_RETRIES * other.retries as f64;
        self.pointed_at_by > other.pointed_at_by.max(1) || self.pointed_at_by == other.pointed_at_by && retries_more
    }

    fn only_port(&self) -> Option<String> {
        self.ports.first().filter(|_| self.ports.len() == 1)?.clone()
    }

    fn reason(&self, stands_out: bool) -> String {
        let port = self.only_port().map_or(String::new(), |port| format!("port {port} "));
        match self.pointed_at_by {
            _ if !stands_out => format!("{port}may be one end of the path that loses packets"),
            0 => format!("cannot reach {}", count(self.own_peers as u64, "other node")),
            others if self.own_peers > 0 => {
                format!("{port}cannot be reached from {}, and its own sends stall", count(others as u64, "node"))
            }
            others => format!("{port}cannot be reached from {}", count(others as u64, "node")),
        }
    }
}

/// Whether the stall shows packets that get no answer. A receiver without buffers does answer.
pub fn is_of_a_path(stall: &Stall) -> bool {
    !stall.recovered() && stall.qp_num.is_some() && stall.cause != Some(Cause::ReceiverNotReady)
}

/// Whether this very QP is known to get no answer.
pub fn is_firm(stall: &Stall) -> bool {
    matches!(stall.kind, EventKind::Stuck | EventKind::QpError) || stall.cause == Some(Cause::QpError)
}

/// Likeliest first.
pub fn find<'a>(parts: &'a [Part<'a>], addresses: &Addresses<'a>) -> Vec<Unreachable<'a>> {
    let mut candidates = BTreeMap::<&str, Candidate>::new();
    let mut nodes_with_stalls = 0;
    for part in parts {
        let has_firm_stall = part.stalls.iter().any(|stall| is_of_a_path(stall) && is_firm(stall));
        let stalls = part.stalls.iter().filter(|stall| is_of_a_path(stall) && is_firm(stall) == has_firm_stall);
        let ends: Option<Vec<_>> = stalls.map(|stall| addresses.find(stall.peer)).collect();
        let Some(ends) = ends.filter(|ends| !ends.is_empty()) else { continue };
        let mut peers = BTreeMap::<&str, BTreeSet<_>>::new();
        ends.iter().for_each(|end| _ = peers.entry(end.part.host()).or_default().insert(end.port_name()));

        nodes_with_stalls += 1;
        let own = candidates.entry(part.host()).or_default();
        (own.own_peers, own.retries) =
            (peers.len(), part.ports().map(|port| port.recent_retries).fold(0, u64::saturating_add));
        if has_firm_stall && peers.len() > 1 {
            continue;
        }
        for (host, ports) in peers.into_iter().filter(|(host, _)| *host != part.host()) {
            let candidate = candidates.entry(host).or_default();
            candidate.pointed_at_by += 1;
            candidate.ports.extend(ports);
        }
    }

    let most = candidates.values().map(Candidate::accounts_for).max().filter(|most| 2 * most > nodes_with_stalls);
    let mut best: Vec<_> = candidates.into_iter().filter(|(_, it)| Some(it.accounts_for()) == most).collect();
    best.sort_by_key(|(_, it)| std::cmp::Reverse((it.pointed_at_by, it.retries)));
    let stands_out = best.get(1).is_none_or(|(_, second)| best[0].1.is_likelier_than(second));
    match best.len() {
        _ if stands_out => best.truncate(1),
        0..=MOST_NAMED => {}
        _ => best.clear(),
    }
    best.into_iter()
        .map(|(host, it)| Unreachable { host, reason: it.reason(stands_out), port: it.only_port(), stands_out })
        .collect()
}
