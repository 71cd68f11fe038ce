//! One process's queues, in the order of their source's listing.

use std::ops::Range;
use std::sync::Arc;

use model::observation::{ListedGroup, QueueCoverage, QueueNames};
use model::report::{Method, Transport};
use model::units::Time;

use crate::queue::{Condition, Queue};
use crate::stall::{Reported, Stall};

#[derive(Default)]
pub struct QueueTable {
    groups: Vec<Group>,
    queues: Vec<Queue>,
    coverage: QueueCoverage,
    /// Positions of the queues that have a stall.
    stalled: Vec<usize>,
    unexamined: usize,
    summary: StallSummary,
}

/// Queues that are on one device, and are polled together.
pub struct Group {
    names: Arc<dyn QueueNames>,
    device: Option<String>,
    poller: Option<String>,
    queues: Range<usize>,
    /// Its last completion that only a poll can have collected.
    advanced: Option<Time>,
}

impl Group {
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref()
    }

    pub fn is_polled_with(&self, other: &Self) -> bool {
        self.poller == other.poller
    }

    pub fn has_poller(&self) -> bool {
        self.poller.is_some()
    }

    pub fn positions(&self) -> Range<usize> {
        self.queues.clone()
    }

    pub fn advanced(&self) -> Option<Time> {
        self.advanced
    }
}

/// A process's stalls in sum, so that a hung node's 128,000 are not walked at every turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct StallSummary {
    /// The start of the oldest that owes a completion and is not stuck yet.
    pub open_since: Option<Time>,
    pub undecided: bool,
    pub doubted: bool,
    pub presumed: bool,
    pub unconfirmed: bool,
    pub stuck: bool,
}

impl QueueTable {
    /// The positions of the queues that a new listing no longer has, oldest first.
    pub fn missing_from(&self, listing: &[ListedGroup]) -> Vec<usize> {
        let mut is_kept = vec![false; self.queues.len()];
        for previous in listing.iter().flat_map(|group| &group.queues).flatten() {
            is_kept.get_mut(*previous as usize).into_iter().for_each(|kept| *kept = true);
        }
        let mut missing: Vec<_> = (0..self.queues.len()).filter(|&at| !is_kept[at]).collect();
        missing.sort_by_key(|&at| self.queues[at].serial());
        missing
    }

    /// Carries what is known over to a new listing. Says whether that has new queues.
    pub fn relist(&mut self, listing: Vec<ListedGroup>, mut new_queue: impl FnMut() -> Queue) -> bool {
        let mut known: Vec<_> = std::mem::take(&mut self.queues).into_iter().map(Some).collect();
        let known_groups = std::mem::take(&mut self.groups);
        let mut grew = false;
        self.queues.reserve_exact(listing.iter().map(|group| group.queues.len()).sum());
        for ListedGroup { names, device, poller, previous, queues } in listing {
            let start = self.queues.len();
            for previous in queues {
                let kept = previous.and_then(|at| known.get_mut(at as usize)?.take());
                grew |= kept.is_none();
                self.queues.push(kept.unwrap_or_else(&mut new_queue));
            }
            let advanced = previous.and_then(|at| known_groups.get(at as usize)?.advanced);
            self.groups.push(Group { names, device, poller, queues: start..self.queues.len(), advanced });
        }
        self.recount();
        grew
    }

    pub fn clear(&mut self) {
        *self = Self { coverage: std::mem::take(&mut self.coverage), ..Self::default() };
    }

    /// Brings the counts up to date after queues have changed.
    pub fn recount(&mut self) {
        self.unexamined = 0;
        self.stalled.clear();
        for (at, queue) in self.queues.iter().enumerate() {
            self.unexamined += usize::from(matches!(queue.condition(), Condition::Unexamined));
            if queue.stall().is_some() {
                self.stalled.push(at);
            }
        }
    }

    /// Brings the summary up to date after stalls have changed.
    pub fn summarize(&mut self) {
        let mut summary = StallSummary::default();
        for (_, queue, stall) in self.stalls() {
            if stall.reported() != Reported::Stuck && queue.is_owed() {
                summary.open_since = Some(summary.open_since.map_or(stall.since(), |since| since.min(stall.since())));
            }
            summary.undecided |= queue.is_undecided();
            summary.doubted |= stall.is_doubted();
            summary.presumed |= stall.is_presumed();
            summary.unconfirmed |= stall.reported() == Reported::Unconfirmed;
            summary.stuck |= stall.reported() == Reported::Stuck;
        }
        self.summary = summary;
    }

    /// The position of the group that has the queue at `at`.
    pub fn group_index(&self, at: usize) -> usize {
        self.groups.partition_point(|group| group.queues.end <= at)
    }

    pub fn group_of(&self, at: usize) -> &Group {
        &self.groups[self.group_index(at)]
    }

    pub fn note_polled_completion(&mut self, at: usize, now: Time) {
        let group = self.group_index(at);
        self.groups[group].advanced = Some(now);
    }

    pub fn path(&self, at: usize) -> String {
        let group = self.group_of(at);
        group.names.path(at - group.queues.start)
    }

    pub fn transport(&self, at: usize) -> Option<Transport> {
        let group = self.group_of(at);
        let as_read = self.queues[at].snapshot().map(|snapshot| snapshot.transport);
        as_read.or_else(|| group.names.transport(at - group.queues.start))
    }

    /// Each stall, with its queue and that queue's position.
    pub fn stalls(&self) -> impl Iterator<Item = (usize, &Queue, &Stall)> {
        self.stalled.iter().filter_map(|&at| {
            let queue = self.queues.get(at)?;
            Some((at, queue, queue.stall()?))
        })
    }

    pub fn stalled(&self) -> &[usize] {
        &self.stalled
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    /// Call `recount` afterwards, if a stall may have begun or ended.
    pub fn queues_mut(&mut self) -> &mut [Queue] {
        &mut self.queues
    }

    pub fn coverage(&self) -> &QueueCoverage {
        &self.coverage
    }

    pub fn set_coverage(&mut self, coverage: QueueCoverage) {
        self.coverage = coverage;
    }

    pub fn unexamined(&self) -> usize {
        self.unexamined
    }

    pub fn method(&self) -> Method {
        if self.coverage.direct { Method::Direct } else { Method::Vfs }
    }

    pub fn summary(&self) -> StallSummary {
        self.summary
    }
}
