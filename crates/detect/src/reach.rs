//! Whether a process's queues can be read, and if not, why.

use std::time::Duration;

use model::evidence::{Access, Facts};
use model::observation::{Trouble, VerbsCoverage};
use model::report::{EventKind, TreeAccess, Visibility};
use model::units::Time;

/// A process takes its tree down as it exits, and may be seen for this long after.
const LONGEST_EXIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Reach {
    trouble: Option<Trouble>,
    troubled_since: Option<Time>,
    /// It has lived on with its trouble for too long to be exiting.
    outlived_trouble: bool,
    /// A read has not come back.
    silent: bool,
    answered: Option<Time>,
    /// Why no QP of its libibverbs is read.
    lacks_verbs_qps: Option<&'static str>,
    /// It has been out of sight since it last answered.
    interrupted: bool,
    reported_unresponsive: bool,
    /// Its job is suspended, or may be about to be, which is no news.
    hushed_until: Time,
}

pub fn tree_access(facts: &Facts) -> Option<TreeAccess> {
    match facts.access {
        Access::Tree { source, .. } => Some(source),
        _ => None,
    }
}

/// Its tree is served by the process itself, which is not running.
fn cannot_answer(facts: &Facts) -> bool {
    facts.stopped && tree_access(facts).is_some_and(|access| matches!(access, TreeAccess::Mount | TreeAccess::Bridge))
}

impl Reach {
    /// With the reason, unless it is observed.
    pub fn visibility<'a>(&'a self, facts: &'a Facts) -> (Visibility, Option<&'a str>) {
        let dead = (Visibility::Stale, Some("the process has exited and left its VFS directory behind"));
        let no_vfs = (Visibility::NoVfs, Some("it runs UCX and publishes no VFS"));
        let unresponsive = |reason| (Visibility::Unresponsive, Some(reason));
        let outlived = facts.alive && self.outlived_trouble;
        let is_plain_files = tree_access(facts) == Some(TreeAccess::Directory);
        let is_orphaned_mount = !facts.alive && tree_access(facts) == Some(TreeAccess::Mount);
        match (&facts.access, &self.trouble) {
            (Access::Tree { source: TreeAccess::Verbs, .. }, _) => match self.why_no_verbs_qps() {
                None => (Visibility::Observed, None),
                Some(_) if facts.ucx => no_vfs,
                reason => (Visibility::NoUcx, reason),
            },
            (_, Some(Trouble::Disconnected)) if outlived && facts.ucx => {
                (Visibility::NoVfs, Some("it runs on, and its VFS has been disconnected"))
            }
            (_, Some(Trouble::Unmounted)) if outlived && !is_plain_files => (
                Visibility::Denied,
                Some("its UCX VFS is not where its mount is listed, or /proc hides it from its own user"),
            ),
            (Access::Stale, _) | (_, Some(Trouble::Disconnected)) => dead,
            (Access::OptedOut(why), _) => (Visibility::OptedOut, Some(why)),
            (Access::Hidden, _) => unresponsive("its files in /proc do not answer"),
            (_, Some(Trouble::Unmounted)) if !is_plain_files => dead,
            (Access::Nothing, _) if facts.as_rank.size.is_some() && facts.devices.is_empty() => {
                (Visibility::NoUcx, Some("it uses no RDMA device"))
            }
            (Access::Nothing, _) | (_, Some(Trouble::Unmounted)) if facts.ucx && facts.alive => no_vfs,
            (Access::Nothing, _) => {
                (Visibility::NoUcx, Some("it uses RDMA, but not through libibverbs on mlx5 or rxe"))
            }
            (_, Some(Trouble::Unmounted)) if !facts.alive => dead,
            (_, Some(Trouble::Refused(why))) => (Visibility::Denied, Some(why)),
            // Before the loss of a reader, which only a read can undo, and a stopped process gets none.
            _ if cannot_answer(facts) => unresponsive("it is stopped"),
            (_, Some(Trouble::NoReader)) => {
                (Visibility::Denied, Some("its reader was killed or stopped, and will be replaced"))
            }
            _ if self.silent && is_orphaned_mount && self.answered.is_none() => dead,
            _ if self.silent => unresponsive("its VFS does not answer"),
            _ => (Visibility::Observed, None),
        }
    }

    fn why_no_verbs_qps(&self) -> Option<&str> {
        match &self.trouble {
            Some(Trouble::Refused(why)) => Some(why),
            Some(Trouble::NoReader) => Some("its reader was killed or stopped, and will be replaced"),
            Some(Trouble::Disconnected | Trouble::Unmounted) => Some("it is exiting"),
            None if self.silent => Some("its memory does not answer"),
            None => self.lacks_verbs_qps,
        }
    }

    pub fn note_verbs_coverage(&mut self, coverage: Option<VerbsCoverage>) {
        let without_qps = coverage.filter(|coverage| !coverage.has_queues);
        self.lacks_verbs_qps = without_qps.map(|coverage| coverage.gap.unwrap_or("it has no QP of libibverbs"));
    }

    /// Whether a read is worth sending.
    pub fn is_worth_reading(&self, facts: &Facts) -> bool {
        // A mount that is disconnected stays so, but a process that calls `exec` gets a new bridge.
        let is_dead = self.trouble == Some(Trouble::Disconnected) && tree_access(facts) != Some(TreeAccess::Bridge);
        tree_access(facts).is_some() && !cannot_answer(facts) && !is_dead
    }

    /// Gives the event that is due, if it has stopped answering or answers again.
    pub fn review(&mut self, facts: &Facts, now: Time) -> Option<EventKind> {
        self.troubled_since = self.trouble.as_ref().map(|_| self.troubled_since.unwrap_or(now));
        self.outlived_trouble = self.troubled_since.is_some_and(|since| now - since >= LONGEST_EXIT);
        let visibility = self.visibility(facts).0;
        self.interrupted |= visibility != Visibility::Observed;
        match visibility {
            Visibility::Unresponsive if !self.reported_unresponsive && now >= self.hushed_until => {
                self.reported_unresponsive = true;
                Some(EventKind::Unresponsive)
            }
            Visibility::Observed if self.reported_unresponsive && self.answered == Some(now) => {
                self.reported_unresponsive = false;
                Some(EventKind::Responsive)
            }
            _ => None,
        }
    }

    /// Gives the time of its answer before, if it has been out of sight since.
    pub fn note_answer(&mut self, now: Time) -> Option<Time> {
        (self.silent, self.trouble) = (false, None);
        let was_interrupted = self.answered.is_some() && std::mem::take(&mut self.interrupted);
        self.answered.replace(now).filter(|_| was_interrupted)
    }

    pub fn note_trouble(&mut self, trouble: Trouble) {
        (self.silent, self.trouble) = (false, Some(trouble));
    }

    pub fn note_silence(&mut self) {
        self.silent = true;
    }

    /// Its queues are reached in a new way.
    pub fn forget_trouble(&mut self) {
        (self.trouble, self.troubled_since, self.outlived_trouble) = (None, None, false);
    }

    pub fn hush_until(&mut self, time: Time) {
        self.hushed_until = time;
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }

    pub fn answered(&self) -> Option<Time> {
        self.answered
    }
}
