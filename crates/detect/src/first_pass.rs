//! How far the first pass over the node has come, which tells a check when it may end.

use std::time::Duration;

use model::report::Scope;
use model::units::Time;

use crate::process::Process;
use crate::queue::Queue;

/// A read that is this late leaves what was read before it too old to stand.
const TOO_LATE: Duration = Duration::from_secs(3);

/// The observed processes that the first search found.
pub struct FirstPass<'a>(Vec<&'a Process>);

impl<'a> FirstPass<'a> {
    pub fn of(first_found: impl Iterator<Item = &'a Process>) -> Self {
        Self(first_found.filter(|process| process.is_observed()).collect())
    }

    /// Whether each of them has answered.
    pub fn has_answered(&self) -> bool {
        !self.0.iter().any(|process| process.is_unread())
    }

    /// How many of their QPs have been read, of how many.
    pub fn examined(&self) -> (usize, usize) {
        let all: usize = self.0.iter().map(|process| process.table().queues().len()).sum();
        let unexamined: usize = self.0.iter().map(|process| process.table().unexamined()).sum();
        (all - unexamined, all)
    }

    /// How many of them may have a stall which there has been no time to decide.
    pub fn left_open(&self, now: Time, scope: &Scope) -> u64 {
        let is_open = |process: &Process| {
            let reach = process.reach();
            let is_late = reach.trouble().is_none() && reach.answered().is_some_and(|time| now - time > TOO_LATE);
            is_late || process.table().queues().iter().any(Queue::has_waited_from_the_start)
        };
        self.0.iter().filter(|process| scope.covers(&process.facts().owner) && is_open(process)).count() as u64
    }
}
