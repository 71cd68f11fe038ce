//! What is known of the call that one rank is inside.

use std::time::Duration;

use model::need::CallQuestion;
use model::readings::{CallReading, CallSign};
use model::report::{CallKind, Position};
use model::units::Time;

use crate::settings::Rules;

/// What was read no longer holds after so many checks have failed to come, and a few seconds more.
const CHECKS_MISSED: u32 = 3;
const SLOWEST_ANSWER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Call {
    /// Dropped once the call has returned with progress.
    position: Option<Position>,
    has_lines: bool,
    /// When its stacks were last unwound.
    located: Option<Time>,
    last: Option<(Time, CallSign)>,
    /// From then until the last reading, the call has not returned.
    pending_since: Option<Time>,
    /// When a call last returned that shows progress, and when one last copied data.
    returned: Option<Time>,
    copied: Option<Time>,
}

impl Call {
    pub fn take(&mut self, now: Time, reading: &CallReading) {
        if reading.is_new {
            (self.position, self.has_lines) = (reading.position.clone(), false);
            (self.located, self.pending_since) = (Some(now), Some(now));
        } else if self.position.is_some() && reading.position.is_some() {
            (self.position, self.has_lines) = (reading.position.clone(), true);
        }
        match reading.sign {
            CallSign::NoReturn => {}
            CallSign::Copying => {
                self.copied = Some(now);
                self.restart_wait(now);
            }
            CallSign::Returned(kind) if kind.return_is_progress() => {
                (self.position, self.pending_since, self.returned) = (None, None, Some(now));
            }
            CallSign::Returned(_) | CallSign::NoCall | CallSign::Unwatched(_) => self.pending_since = None,
        }
        self.last = Some((now, reading.sign.clone()));
    }

    /// The time until now says nothing of a hang.
    pub fn restart_wait(&mut self, now: Time) {
        self.pending_since = self.pending_since.map(|_| now);
    }

    /// When the next reading is due. `None` before the first.
    pub fn due(&self, rules: &Rules) -> Option<Time> {
        self.last.as_ref().map(|(time, _)| *time + rules.between_call_checks())
    }

    /// Lines are dear to look up, so they wait until some call of the job has `failed_to_return`.
    pub fn question(&self, now: Time, failed_to_return: bool, rules: &Rules) -> CallQuestion {
        // While the same call returns again and again, its breakpoint shows progress without any unwinding.
        let is_watch_of_use = self.pending_since.is_some() || self.is_returning(now, rules);
        let may_unwind = self.located.is_none_or(|time| now - time >= rules.between_unwindings());
        if may_unwind && !is_watch_of_use {
            CallQuestion::Locate
        } else {
            CallQuestion::Check { with_lines: failed_to_return && self.lacks_lines() }
        }
    }

    /// Whether its stacks have been unwound, and nothing has been asked since.
    pub fn is_just_located(&self) -> bool {
        self.last.as_ref().is_some_and(|(time, _)| Some(*time) == self.located)
    }

    pub fn lacks_lines(&self) -> bool {
        self.position.is_some() && !self.has_lines
    }

    fn recent(&self, now: Time, rules: &Rules) -> Option<&(Time, CallSign)> {
        let oldest = CHECKS_MISSED * rules.between_call_checks() + SLOWEST_ANSWER;
        self.last.as_ref().filter(|(time, _)| now - *time <= oldest)
    }

    pub fn is_returning(&self, now: Time, rules: &Rules) -> bool {
        self.recent(now, rules).is_some_and(|(time, _)| Some(*time) == self.returned)
    }

    pub fn is_copying(&self, now: Time, rules: &Rules) -> bool {
        self.recent(now, rules).is_some_and(|(_, sign)| *sign == CallSign::Copying)
    }

    pub fn position(&self, now: Time, rules: &Rules) -> Option<&Position> {
        self.recent(now, rules).and(self.position.as_ref())
    }

    /// The position, while its call has not returned.
    pub fn pending(&self) -> Option<&Position> {
        self.pending_since.and(self.position.as_ref())
    }

    /// The times between which its call is known not to have returned.
    pub fn wait(&self, now: Time, rules: &Rules) -> Option<(Time, Time)> {
        Some((self.pending_since?, self.recent(now, rules)?.0))
    }

    /// The same, unless the call is the program's own sleep.
    pub fn wait_for_others(&self, now: Time, rules: &Rules) -> Option<(Time, Time)> {
        self.pending().filter(|position| position.kind != CallKind::Sleep).and(self.wait(now, rules))
    }

    pub fn why_unwatched(&self) -> Option<&str> {
        match &self.last {
            Some((_, CallSign::Unwatched(why))) => Some(why),
            _ => None,
        }
    }

    pub fn returned(&self) -> Option<Time> {
        self.returned
    }

    pub fn copied(&self) -> Option<Time> {
        self.copied
    }
}
