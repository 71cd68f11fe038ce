//! Which of a job's ranks have their calls watched. While the job shows progress, one is enough.

use model::units::{Pid, Time};

use crate::context::Context;
use crate::process::Process;

#[derive(Default)]
pub struct CallPlan {
    /// The one rank that is always watched, and when it was chosen.
    chosen: Option<(Pid, Time)>,
    /// Some rank's call has failed to return.
    has_pending_call: bool,
    watches_all: bool,
}

impl CallPlan {
    /// `shows_no_progress`: the job has made no progress, for at least the time between two checks.
    pub fn review(&mut self, ranks: &[&Process], shows_no_progress: bool, context: &Context) {
        let (now, rules) = (context.now(), context.rules());
        let candidates = || ranks.iter().filter(|rank| rank.has_calls());
        let has_failed = |rank: &&Process| rank.call().wait(now, rules).is_some_and(|(since, until)| until > since);
        self.has_pending_call = candidates().any(has_failed);
        // Until the chosen rank's call has been checked once, that may be about to show progress.
        let is_checked = |rank: &&Process| {
            rank.call().due(rules).is_some() && rank.call().wait(now, rules).is_none_or(|(since, until)| until > since)
        };
        let has_looked = self.watches_all || context.is_check() || candidates().any(is_checked);
        self.watches_all = self.has_pending_call || shows_no_progress && has_looked;

        // A rank that works has no call that could fail to return, so one that waits is the better choice.
        let is_busy = |rank: &Process| rank.facts().stopped || rank.works(now, rules);
        let stays = |(pid, since): (Pid, Time)| {
            let is_recent = now - since < rules.between_unwindings();
            candidates().any(|rank| rank.facts().pid == pid && (is_recent || !is_busy(rank)))
        };
        if !self.chosen.is_some_and(stays) {
            let best = candidates().min_by_key(|rank| is_busy(rank)).map(|rank| rank.facts().pid);
            if best != self.chosen.map(|(pid, _)| pid) {
                self.chosen = best.map(|pid| (pid, now));
            }
        }
    }

    pub fn watches(&self, pid: Pid) -> bool {
        self.watches_all || self.chosen.is_some_and(|(chosen, _)| chosen == pid)
    }

    pub fn watches_all(&self) -> bool {
        self.watches_all
    }

    pub fn has_pending_call(&self) -> bool {
        self.has_pending_call
    }
}
