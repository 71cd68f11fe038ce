//! What the daemon's tasks share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, broadcast, watch};

use super::history::History;
use super::journal::Journal;
use crate::config::Config;
use crate::pipeline::{Clock, Pipeline};
use crate::watch::Watch;
use model::report::{Event, EventKind, Finding, Report, Scope, Status};
use model::units::Pid;
use node::exits::Ended;

/// How many batches a task may fall behind before it is told that it lagged.
const BATCHES: usize = 1024;
/// An overview counts the queues, so with 128,000 of them the daemon takes one for its own use every 32 s.
const OVERVIEW_FOR_A_QUEUE: Duration = Duration::from_micros(250);

/// No borrow of a cell here may be held across an `await`.
pub struct Hub {
    pub watch: Rc<RefCell<Watch>>,
    pub clock: Clock,
    pub recent: Rc<RefCell<crate::recording::recent::Recent>>,
    /// The running configuration, flags included.
    pub config: watch::Sender<Rc<Config>>,
    /// Every event, in the batches in which they arose.
    pub events: broadcast::Sender<Rc<[Event]>>,
    /// Tells the keeper of summaries that there are more processes or queues than before.
    pub grown: Notify,
    /// The ends of processes that it has yet to take, and the word that there are some.
    pub ends: RefCell<Vec<Ended>>,
    pub has_ends: Notify,
    pub reader_pids: RefCell<Vec<Pid>>,
    pub(super) journal: Journal,
    history: Option<Rc<History>>,
    troubles: RefCell<BTreeMap<&'static str, String>>,
}

impl Hub {
    pub(super) fn new(pipeline: &Pipeline, config: Config, journal: Journal, history: Option<Rc<History>>) -> Rc<Self> {
        Rc::new(Self {
            watch: pipeline.watch.clone(),
            clock: pipeline.clock.clone(),
            recent: pipeline.recent.clone(),
            config: watch::Sender::new(Rc::new(config)),
            events: broadcast::Sender::new(BATCHES),
            grown: Notify::new(),
            ends: RefCell::default(),
            has_ends: Notify::new(),
            reader_pids: RefCell::default(),
            journal,
            history,
            troubles: RefCell::default(),
        })
    }

    /// The report without its QPs, and with the daemon's own troubles.
    pub fn overview(&self, scope: &Scope) -> Report {
        let mut report = self.watch.borrow().detector().overview(self.clock.now(), scope);
        // The status is about the node's jobs, and the watching goes on through every trouble.
        for text in self.troubles.borrow().values() {
            report.add(Finding { status: Status::Ok, blind: false, text: text.clone(), remedy: None });
        }
        report
    }

    /// The shortest time between the overviews that a task takes by routine.
    pub fn between_overviews(&self) -> Duration {
        OVERVIEW_FOR_A_QUEUE * self.watch.borrow().detector().size() as u32
    }

    /// Sets or clears what hinders one concern. A new trouble becomes an event and a finding.
    /// Every user can read the text.
    pub fn trouble(&self, concern: &'static str, trouble: Option<String>) {
        let Some(text) = trouble else {
            self.troubles.borrow_mut().remove(concern);
            return;
        };
        let before = self.troubles.borrow_mut().insert(concern, text.clone());
        if before.as_ref() != Some(&text) {
            self.publish(vec![self.trouble_event(text)]);
        }
    }

    pub(super) fn trouble_event(&self, message: String) -> Event {
        Event::new(EventKind::Trouble, Timestamp::now(), &self.host(), message)
    }

    pub fn host(&self) -> String {
        self.watch.borrow().detector().rules().host.clone()
    }

    /// Hands events to the history, the journal and every task that listens. Never waits.
    pub fn publish(&self, events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
        if let Some(history) = &self.history {
            history.append(&events);
        }
        self.journal.record(&events, self.clock.now());
        // It is no fault that nobody listens.
        let _ = self.events.send(events.into());
    }
}
