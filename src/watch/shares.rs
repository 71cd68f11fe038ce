//! How the budget is shared out among processes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::evidence::ProcId;
use super::process::Process;
use crate::report::Workload;

/// A process weighs as much as this many queues.
const PROCESS_WEIGHT: usize = 100;
/// A lookout gets one part in this many of its job's weight on top of its own.
const LOOKOUT_PART: usize = 64;

impl Process {
    fn own_weight(&self) -> usize {
        if self.source().is_some() { PROCESS_WEIGHT + self.queues.len() } else { 0 }
    }

    pub fn weight(&self) -> usize {
        self.own_weight() + self.pace.as_lookout
    }
}

/// Tells each process what one of its size costs on this node.
pub fn even_out(processes: &mut BTreeMap<ProcId, Process>) {
    let (mut weight, mut sweeps, mut listings) = (0.0, 0.0, 0.0);
    for process in processes.values().filter(|process| process.source().is_some()) {
        weight += process.own_weight() as f64;
        sweeps += process.pace.sweep_cost.0;
        listings += process.pace.listing_cost.0;
    }
    for process in processes.values_mut().filter(|process| process.source().is_some()) {
        let part = process.own_weight() as f64 / weight;
        process.pace.sweep_cost.even_out(part * sweeps);
        process.pace.listing_cost.even_out(part * listings);
    }
}

/// Most hangs spread to every rank. So one rank of each job is read more often, and shows them before a round is over.
pub fn post_lookouts(processes: &mut BTreeMap<ProcId, Process>) {
    let mut jobs = BTreeMap::<&Workload, (usize, Option<_>)>::new();
    for (&id, process) in processes.iter() {
        let (weight, best) = jobs.entry(&process.facts.owner).or_default();
        *weight += process.own_weight();
        // One whose endpoints are vanishing is safer read less.
        let fit = process.is_observed() && process.is_readable() && process.pace.back_off.is_zero();
        *best = (*best).max(fit.then_some((process.traffic.is_some(), process.queues.len(), Reverse(id))));
    }
    let lookouts: BTreeMap<_, _> = jobs.into_values().filter_map(|(weight, best)| Some((best?.2.0, weight))).collect();
    for (id, process) in processes {
        process.pace.as_lookout = lookouts.get(id).map_or(0, |weight| weight / LOOKOUT_PART);
    }
}
