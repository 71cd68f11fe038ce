//! What a verdict depends on, besides the evidence.

use std::time::Duration;

use jiff::Timestamp;
use model::report::Visibility;
use model::units::Span;

use crate::ports;

/// No interval is shorter than this.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);

/// Detection's keys in the configuration's `[watch]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub interval: Span,
    pub stuck_after: Span,
    pub quiet_after: Span,
    /// Replaces `quiet_after` while a rank is inside a GPU runtime.
    pub gpu_quiet_after: Span,
    /// When an unpolled QP becomes a warning; never by default.
    pub unpolled_warn_after: Option<Span>,
    /// Blind spots that leave the status alone.
    pub accept: Vec<Visibility>,
    /// Patterns for commands of services, whose silence is normal.
    pub never_quiet: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            interval: Span::secs(1),
            stuck_after: Span::secs(10),
            quiet_after: Span::secs(300),
            gpu_quiet_after: Span::secs(1800),
            unpolled_warn_after: None,
            accept: Vec::new(),
            never_quiet: Vec::new(),
        }
    }
}

/// The settings, and the circumstances of one run. A recording starts with this.
#[derive(Clone, Debug)]
pub struct Rules {
    pub host: String,
    /// The wall-clock time at `Time(0)`.
    pub epoch: Timestamp,
    pub watch: Settings,
    pub ports: ports::Settings,
    /// For one check with no daemon: its length, which stands in for `stuck_after`.
    pub check: Option<Span>,
    /// The job that such a check is about.
    pub job: Option<String>,
}

impl Rules {
    pub fn stuck_after(&self) -> Duration {
        self.check.unwrap_or(self.watch.stuck_after).0
    }

    pub fn interval(&self) -> Duration {
        match self.check {
            Some(Span(whole)) => (whole / 10).clamp(SHORTEST_INTERVAL, Duration::from_secs(1)),
            None => self.watch.interval.0.max(SHORTEST_INTERVAL),
        }
    }

    /// A check finds its processes only after it has begun, so it sees no job wait for all of its length.
    pub(crate) fn quiet_after(&self) -> Duration {
        self.check.map_or(self.watch.quiet_after.0, |whole| whole.0.mul_f64(0.8))
    }

    pub(crate) fn between_call_checks(&self) -> Duration {
        (self.quiet_after() / 20).max(self.interval())
    }

    /// Of one rank's stacks.
    pub(crate) fn between_unwindings(&self) -> Duration {
        self.quiet_after() / if self.check.is_some() { 4 } else { 2 }
    }

    /// A pause that is too short to mean anything.
    pub(crate) fn grace(&self) -> Duration {
        (self.stuck_after() / 3).min(Duration::from_secs(2))
    }
}
