//! The ranks that the launcher started, and that no node shows.

use std::collections::{BTreeSet, HashMap};

use super::part::Part;
use model::report::workload::MOST_RANKS;
use model::units::Pid;

const MOST_NAMED: usize = 1000;

#[derive(Default)]
pub struct Missing<'a> {
    /// The job's size, if its launcher has told.
    pub size: Option<u32>,
    /// They have exited, or never started.
    pub gone: Vec<GoneRank<'a>>,
    /// How many may be on a node that did not answer, or was not asked.
    pub unseen: usize,
}

pub struct GoneRank<'a> {
    pub rank: u32,
    pub pid: Option<Pid>,
    pub host: Option<&'a str>,
}

/// `is_scheduled`: the scheduler has named the nodes.
pub fn find<'a>(parts: &[Part<'a>], is_scheduled: bool, all_answered: bool) -> Missing<'a> {
    let jobs = || parts.iter().filter_map(|part| Some((part, part.job?)));
    let Some(size) = jobs().filter_map(|(_, job)| job.size).max() else {
        return Missing {
            unseen: if jobs().next().is_none() { gaps_among_ends(parts) } else { 0 },
            ..Missing::default()
        };
    };
    let mut is_present = vec![false; size.min(MOST_RANKS) as usize];
    for rank in parts.iter().flat_map(|part| &part.ranks).filter_map(|process| process.rank) {
        is_present.get_mut(rank as usize).into_iter().for_each(|present| *present = true);
    }
    let mut exited = HashMap::new();
    for (part, job) in jobs() {
        exited.extend(job.exited.iter().map(|exited| (exited.rank, (exited.pid, part.host()))));
    }

    let ended: HashMap<_, _> = parts
        .iter()
        .flat_map(|part| part.ranks_known_by_their_ends().into_iter().map(|rank| (rank, part.host())))
        .collect();

    let places: u64 = jobs().filter_map(|(_, job)| job.local_size).map(u64::from).sum();
    let has_emptied_node = parts.iter().any(Part::is_empty);
    let has_unsearched_node = parts.iter().any(|part| part.is_empty() && part.blind);
    let is_all_searched =
        places >= size.into() || all_answered && !has_unsearched_node && (is_scheduled || has_emptied_node);
    let is_short =
        |part: &&Part| part.is_empty() || part.job.and_then(|job| job.local_size) > Some(part.ranks.len() as u32);
    let short_hosts: Vec<_> = parts.iter().filter(is_short).map(Part::host).collect();
    let only_short_host = short_hosts.first().copied().filter(|_| short_hosts.len() == 1);

    let mut missing = Missing { size: Some(size), ..Missing::default() };
    for rank in (0..).zip(is_present).filter(|(_, is_present)| !is_present).map(|(rank, _)| rank) {
        let gone = match exited.get(&rank) {
            Some(&(pid, host)) => GoneRank { rank, pid: Some(pid), host: Some(host) },
            None if let Some(host) = ended.get(&rank) => GoneRank { rank, pid: None, host: Some(host) },
            None if is_all_searched => GoneRank { rank, pid: None, host: only_short_host },
            None => {
                missing.unseen += 1;
                continue;
            }
        };
        missing.gone.extend((missing.gone.len() < MOST_NAMED).then_some(gone));
    }
    missing
}

/// For a job that ended before its size was noted: how many numbers below the highest rank's have no end.
fn gaps_among_ends(parts: &[Part]) -> usize {
    let ends = parts.iter().filter_map(|part| part.report.summary.as_ref()?.ends.as_ref()).flatten();
    let numbers: BTreeSet<_> = ends.filter_map(|end| end.rank).collect();
    numbers.last().map_or(0, |highest| *highest as usize + 1 - numbers.len())
}
