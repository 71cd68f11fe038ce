//! How a look at a running job changes its summary.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{MOST_PROCESSES, Stall, Summary, tenths};
use model::report::{Activity, EventKind, Job, JobState, Process, Visibility};

/// For this long after a rank has ended, the others are taken to be ending too.
const ENDING: SignedDuration = SignedDuration::from_secs(60);

impl Summary {
    /// Takes a look at the job, which stands for the `covered` time since the previous one.
    pub fn observe(&mut self, now: Timestamp, covered: Duration, job: Option<&Job>, ranks: &[&Process]) {
        self.time = now;
        if ranks.iter().any(|rank| rank.visibility == Visibility::Observed) {
            self.summary.watched_s = tenths(self.summary.watched_s + covered.as_secs_f64());
        }
        self.review_stalls(now, ranks);
        if job.is_some_and(|job| job.state == JobState::Communicating) {
            self.end_qp_errors(now);
        }
        let kept_pids: HashSet<_> = self.processes.iter().map(|process| process.pid).collect();
        let is_same_run = ranks.iter().any(|rank| kept_pids.contains(&rank.pid));
        // Only the ranks that hung can end their hang.
        if !is_same_run && self.shows_a_hang() {
            return;
        }
        // A daemon that was restarted raises no `resumed` for the silence of the one before it.
        if job.is_some_and(|job| job.state.is_moving()) {
            self.summary.hang = None;
            self.open_silences().for_each(|stall| stall.outcome = Some(EventKind::Resumed));
        }
        if !(is_same_run && self.shows_more_than(now, job, ranks)) {
            self.summary.last_seen = Some(now);
            self.jobs = job.into_iter().cloned().collect();
            let kept = |rank: &&Process| Process { kernel_qps: Vec::new(), coverage: None, ..(*rank).clone() };
            self.processes = ranks.iter().take(MOST_PROCESSES).map(kept).collect();
        }
    }

    /// Lengthens the stalls that last, and ends those whose recovery had no event because the daemon was away.
    fn review_stalls(&mut self, now: Timestamp, ranks: &[&Process]) {
        let ranks: HashMap<_, _> = ranks.iter().map(|rank| (rank.pid, rank)).collect();
        for stall in self.summary.stalls.iter_mut().filter(|stall| stall.outcome.is_none()) {
            let is_unresponsive = stall.kind == EventKind::Unresponsive;
            match stall.pid.map(|pid| ranks.get(&pid)) {
                Some(None) => {}
                Some(Some(rank)) if stall.path.is_some() && is_healthy(rank) => {
                    stall.outcome = Some(EventKind::Recovered)
                }
                Some(Some(rank)) if is_unresponsive && is_healthy(rank) => stall.outcome = Some(EventKind::Responsive),
                // Its tree can fall silent before it is seen to be stopped.
                Some(Some(rank)) if is_unresponsive && rank.activity == Some(Activity::Stopped) => {
                    stall.activity = rank.activity;
                    stall.last_until(now);
                }
                _ => stall.last_until(now),
            }
        }
        self.drop_pauses();
    }

    fn was_quiet(&self) -> bool {
        self.jobs.iter().any(|job| job.quiet)
    }

    fn shows_a_hang(&self) -> bool {
        self.was_quiet() && self.summary.stalls.iter().any(Stall::is_open_silence)
    }

    /// Whether what is kept of these ranks says more than a new look, as it does once they have begun to exit.
    fn shows_more_than(&self, now: Timestamp, job: Option<&Job>, ranks: &[&Process]) -> bool {
        // Ranks that are exiting are still listed, and their job no longer is.
        let Some(job) = job else { return !self.jobs.is_empty() };
        let has_fewer = ranks.len().min(MOST_PROCESSES) < self.processes.len();
        if self.shows_a_hang() {
            return has_fewer || !job.quiet;
        }
        let last_end = self.summary.ends.iter().flatten().last().map(|end| end.at).max(self.summary.last_seen);
        let is_ending = has_fewer && last_end.is_some_and(|at| now.duration_since(at) < ENDING);
        is_ending && !job.quiet && !self.was_quiet()
    }
}

/// Whether it has QPs, and each is shown to be idle or to move.
fn is_healthy(rank: &Process) -> bool {
    let healthy = rank.counts.idle + rank.counts.active;
    rank.visibility == Visibility::Observed && healthy > 0 && healthy == rank.counts.total()
}
