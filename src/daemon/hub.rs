//! What the daemon's tasks share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::{broadcast, watch};

use crate::config::Config;
use crate::pipeline::Clock;
use crate::report::{Event, Report, Scope};
use crate::units::Pid;
use crate::watch::Watch;

/// No borrow of a cell here may be held across an `await`.
pub struct Hub {
    pub watch: Rc<RefCell<Watch>>,
    pub clock: Clock,
    /// The running configuration, flags included.
    pub config: watch::Sender<Rc<Config>>,
    /// Every event, in the batches in which they arose.
    pub events: broadcast::Sender<Rc<[Event]>>,
    pub reader_pids: RefCell<Vec<Pid>>,
    troubles: RefCell<BTreeMap<&'static str, String>>,
}

impl Hub {
    /// The report without its QPs, and with the daemon's own troubles.
    pub fn overview(&self, scope: &Scope) -> Report {
        self.watch.borrow().overview(self.clock.now(), scope)
    }

    /// Sets or clears what hinders one concern. A new trouble becomes an event and a finding.
    pub fn trouble(&self, concern: &'static str, trouble: Option<String>) {
        match trouble {
            Some(text) => self.troubles.borrow_mut().insert(concern, text),
            None => self.troubles.borrow_mut().remove(concern),
        };
    }
}
