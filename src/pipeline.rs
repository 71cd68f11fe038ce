//! Joins the readers to the core. `check`, `record` and the daemon all drive this.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use crate::config::Config;
use crate::report::Event;
use crate::units::Time;
use crate::watch::Watch;

/// The core's clock.
#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn now(self) -> Time {
        Time::default() + self.0.elapsed()
    }
}

pub struct Pipeline {
    pub watch: Rc<RefCell<Watch>>,
    pub clock: Clock,
}

impl Pipeline {
    /// Starts watching for as long as this lives. Dropping it ends the readers without waiting.
    pub fn start(_config: &Config, _host: String) -> anyhow::Result<Self> {
        unimplemented!()
    }

    pub fn configure(&mut self, _config: &Config) {
        unimplemented!()
    }

    /// One turn of the sampling loop; returns at least every few seconds. Safe to cancel.
    pub async fn step(&mut self) -> Vec<Event> {
        unimplemented!()
    }

    /// Whether every process found at the start has had its first look.
    pub fn settled(&self) -> bool {
        unimplemented!()
    }

    /// The pids of the live readers, whose cost is the agent's own.
    pub fn reader_pids(&self) -> Vec<crate::units::Pid> {
        unimplemented!()
    }
}

/// Watches for `interval` with no daemon, as `check` does.
pub async fn check(
    _config: &Config,
    _interval: std::time::Duration,
    _job: Option<&str>,
) -> anyhow::Result<crate::report::Report> {
    unimplemented!()
}
