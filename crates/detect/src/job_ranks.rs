//! How many ranks a parallel job should have, and which of them have left this node.

use std::collections::BTreeMap;

use model::report::ExitedRank;
use model::units::Pid;

use crate::process::Process;

const MOST_EXITED: usize = 1024;

#[derive(Default)]
pub struct JobRanks {
    pub size: Option<u32>,
    pub local_size: Option<u32>,
    present: BTreeMap<u32, Pid>,
    exited: BTreeMap<u32, Pid>,
}

impl JobRanks {
    /// Says whether a rank has left.
    pub fn review(&mut self, ranks: &[&Process]) -> bool {
        let parallel = || ranks.iter().map(|rank| rank.facts()).filter(|facts| facts.as_rank.size.is_some());
        self.size = parallel().filter_map(|facts| facts.as_rank.size).max();
        self.local_size = parallel().filter_map(|facts| facts.as_rank.local_size).max();
        let present = parallel().filter_map(|facts| Some((facts.rank?, facts.pid))).collect();
        let mut left = std::mem::replace(&mut self.present, present);
        left.retain(|rank, _| !self.present.contains_key(rank));
        let has_left = !left.is_empty();
        self.exited.retain(|rank, _| !self.present.contains_key(rank));
        self.exited.extend(left.into_iter().take(MOST_EXITED - self.exited.len()));
        has_left
    }

    /// Whether no rank is on another node, so that the job may well need no RDMA at all.
    pub fn is_all_here(&self) -> bool {
        self.size.is_some_and(|size| self.local_size == Some(size) || self.present.len() >= size as usize)
    }

    pub fn exited(&self) -> Vec<ExitedRank> {
        self.exited.iter().map(|(&rank, &pid)| ExitedRank { rank, pid }).collect()
    }
}
