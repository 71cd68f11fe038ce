//! Whether a process can be watched, and if not, why.

use std::time::Duration;

use super::Context;
use super::evidence::{Access, Trouble};
use super::process::Process;
use crate::report::{EventKind, Source, Visibility};

/// A process takes its tree down as it exits, and may be seen for this long after.
const LONGEST_EXIT: Duration = Duration::from_secs(3);

impl Process {
    /// Its tree is served by the process itself, which is not running.
    pub fn cannot_answer(&self) -> bool {
        self.facts.stopped && self.source().is_some_and(|source| source != Source::Directory)
    }

    /// With the reason, unless it is observed.
    pub fn visibility(&self) -> (Visibility, Option<&str>) {
        let dead = (Visibility::Stale, Some("the process has exited and left its tree behind"));
        let no_vfs = (Visibility::NoVfs, Some("it runs UCX and publishes no VFS"));
        let unresponsive = |reason| (Visibility::Unresponsive, Some(reason));
        let outlived = self.facts.alive && self.troubled.is_some_and(|troubled| troubled.1);
        match (&self.facts.access, &self.trouble) {
            (_, Some(Trouble::Disconnected)) if outlived && self.facts.ucx => {
                (Visibility::NoVfs, Some("it runs on, and its VFS has been disconnected"))
            }
            (_, Some(Trouble::Unmounted)) if outlived && self.source() != Some(Source::Directory) => (
                Visibility::Denied,
                Some("its tree is not where its mount is listed, or /proc hides it from its own user"),
            ),
            (Access::Stale, _) | (_, Some(Trouble::Disconnected)) => dead,
            (Access::OptedOut(why), _) => (Visibility::OptedOut, Some(why)),
            (Access::Hidden, _) => unresponsive("its files in /proc do not answer"),
            (_, Some(Trouble::Unmounted)) if self.source() != Some(Source::Directory) => dead,
            (Access::Nothing, _) | (_, Some(Trouble::Unmounted)) if self.facts.ucx && self.facts.alive => no_vfs,
            (Access::Nothing, _) => (Visibility::NoUcx, Some("it uses RDMA through another library")),
            (_, Some(Trouble::Unmounted)) if !self.facts.alive => dead,
            (_, Some(Trouble::Refused(why))) => (Visibility::Denied, Some(why)),
            // Before the loss of a reader, which only a look can undo, and a stopped process gets none.
            _ if self.cannot_answer() => unresponsive("it is stopped"),
            (_, Some(Trouble::NoReader)) => {
                (Visibility::Denied, Some("its reader was killed or stopped, and will be replaced"))
            }
            _ if self.silent
                && !self.facts.alive
                && self.answered.is_none()
                && self.source() == Some(Source::Mount) =>
            {
                dead
            }
            _ if self.silent => unresponsive("its VFS does not answer"),
            _ => (Visibility::Observed, None),
        }
    }

    pub fn is_observed(&self) -> bool {
        self.visibility().0 == Visibility::Observed
    }

    /// Tells of a change in whether it answers, and lets go of queues that can never be read again.
    pub fn review_visibility(&mut self, context: &mut Context) {
        self.troubled = self
            .trouble
            .as_ref()
            .map(|_| self.troubled.map_or(context.now, |troubled| troubled.0))
            .map(|since| (since, context.now - since >= LONGEST_EXIT));
        let visibility = self.visibility().0;
        self.interrupted |= visibility != Visibility::Observed;
        match visibility {
            Visibility::Unresponsive if !self.told_unresponsive && context.now >= self.hushed_until => {
                self.told_unresponsive = true;
                context.tell_of_process(EventKind::Unresponsive, self);
            }
            Visibility::Observed if self.told_unresponsive && self.answered == Some(context.now) => {
                self.told_unresponsive = false;
                context.tell_of_process(EventKind::Responsive, self);
            }
            Visibility::Stale | Visibility::OptedOut | Visibility::NoVfs => self.end(context),
            _ => {}
        }
    }
}
