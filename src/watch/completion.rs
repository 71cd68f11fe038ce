//! How far the first look at the node has come, which tells a check when it may end.

use std::time::Duration;

use super::Watch;
use super::process::Process;
use super::queue::{Condition, Queue};
use super::rules::Owed;
use super::sample::Counters;
use crate::report::Scope;
use crate::units::Time;

/// A check waits for a look that is this late, as its process may be about to turn out unresponsive.
const LATE: Duration = Duration::from_millis(500);
/// One that is this late leaves what was read before it too old to stand.
const TOO_LATE: Duration = Duration::from_secs(3);

impl Watch {
    /// The observed processes that the first search found.
    fn first_observed(&self) -> impl Iterator<Item = &Process> {
        self.processes.range(..=self.first_found).map(|(_, process)| process).filter(|process| process.is_observed())
    }

    /// Whether every process found at the start has answered, or is known not to.
    pub fn is_settled(&self) -> bool {
        self.blind_spots.is_some() && !self.first_observed().any(Process::is_unread)
    }

    /// How many of their QPs have been read, of how many.
    pub fn examined(&self) -> (usize, usize) {
        self.first_observed().fold((0, 0), |(read, all), process| {
            (read + process.queues.len().saturating_sub(process.pace.unexamined), all + process.queues.len())
        })
    }

    /// For a check whose interval is over: whether waiting longer could still change the report.
    pub fn has_open_questions(&self) -> bool {
        let awaited = |process: &Process| {
            let late = process.pace.busy && process.pace.ordered.is_some_and(|time| self.context.now - time > LATE);
            process.is_observed() && (process.is_unread() || process.pace.unexamined > 0 || late)
                || process.pace.activity_busy && process.activity.is_none()
        };
        self.errands.ports_read.is_none()
            || self.processes.values().any(awaited)
            || self.left_open(self.context.now, &Scope::default()) > 0
    }

    /// For a check: the processes that may have a stall which there was no time to decide.
    pub(super) fn left_open(&self, now: Time, scope: &Scope) -> u64 {
        let is_open = |process: &&Process| {
            process.trouble.is_none() && process.answered.is_some_and(|time| now - time > TOO_LATE)
                || process.queues.iter().any(|queue| process.is_open(queue))
        };
        self.first_observed().filter(|process| scope.covers(&process.facts.owner)).filter(is_open).count() as u64
    }
}

impl Process {
    pub fn is_unread(&self) -> bool {
        self.answered.is_none() && self.trouble.is_none()
    }

    /// Whether the queue has waited since its first reading, and is not decided.
    fn is_open(&self, queue: &Queue) -> bool {
        let sampled_once =
            || self.owes(queue) == Some(Owed::Yes) || queue.last.is_some_and(Counters::is_verbs) && !queue.still;
        let undecided = || queue.stall.as_deref().map_or_else(sampled_once, |stall| self.is_undecided(queue, stall));
        queue.unproven && matches!(queue.condition, Condition::Readable | Condition::Slipped) && undecided()
    }
}
