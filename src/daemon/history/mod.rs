//! Every event, kept in the state directory, and in memory while the disk is full or hangs.

mod disk;
mod log;
mod reader;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use self::disk::Disk;
use self::log::Log;
pub use self::reader::Reader;
use super::hub::Hub;
use crate::config::Config;
use model::report::Event;

/// A disk that takes longer than this hangs.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(5);
const EVENTS_IN_A_WRITE: usize = 200;
/// How many threads a hanging disk can take from the daemon through its readers.
const READS_AT_ONCE: usize = 4;

pub struct History {
    disk: Disk,
    log: RefCell<Log>,
    opened: Cell<bool>,
    /// Rings for the writer and for followers whenever the log has changed.
    changed: watch::Sender<()>,
    reads: Arc<Semaphore>,
}

impl History {
    pub fn new(config: &Config) -> Self {
        Self {
            disk: Disk(config.state_dir().join("events")),
            log: RefCell::new(Log::new(u64::from(config.daemon.history_mib) << 20)),
            opened: Cell::new(false),
            changed: watch::Sender::new(()),
            reads: Arc::new(Semaphore::new(READS_AT_ONCE)),
        }
    }

    pub fn append(&self, events: &[Event]) {
        let clock = jiff::Timestamp::now().as_millisecond().unsigned_abs();
        for events in events.chunks(EVENTS_IN_A_WRITE) {
            let mut lines = Vec::new();
            events.iter().for_each(|event| push_line(&mut lines, event));
            self.change(|log| log.append(lines.into(), clock));
        }
    }

    /// Waits until every event so far can be read.
    pub async fn caught_up(&self) {
        let end = self.log.borrow().end();
        self.wait_until(|log| log.is_failing() || (self.opened.get() && log.shown() >= end)).await;
    }

    async fn wait_until(&self, holds: impl Fn(&Log) -> bool) {
        let _ = self.changed.subscribe().wait_for(|()| holds(&self.log.borrow())).await;
    }

    fn change<T>(&self, change: impl FnOnce(&mut Log) -> T) -> T {
        let outcome = change(&mut self.log.borrow_mut());
        self.changed.send_replace(());
        outcome
    }

    /// Does one thing on disk, however long it takes and however often it must be tried.
    async fn persist<T: Send + 'static>(
        &self,
        hub: &Hub,
        work: impl Fn(&Disk) -> io::Result<T> + Clone + Send + 'static,
    ) -> T {
        let fail = |why: &dyn std::fmt::Display| {
            self.change(|log| log.set_failing(true));
            let dir = self.disk.0.display();
            hub.trouble("history", Some(format!("new events are kept only in memory: cannot write to {dir}: {why}")));
        };
        loop {
            let (disk, work) = (self.disk.clone(), work.clone());
            let mut attempt = tokio::task::spawn_blocking(move || work(&disk));
            let outcome = match tokio::time::timeout(PATIENCE, &mut attempt).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    fail(&"the disk does not answer");
                    attempt.await
                }
            };
            match outcome.unwrap_or_else(|error| Err(error.into())) {
                Ok(value) => return value,
                Err(error) => fail(&error),
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// The writer.
pub async fn serve(hub: Rc<Hub>, history: Rc<History>) {
    let opened = history.persist(&hub, Disk::open).await;
    let _lock = opened.lock;
    history.opened.set(true);
    history.change(|log| log.adopt(&opened.files));
    if opened.torn {
        let message = "the history ends in a torn record, left by a crash or a full disk; all before it is kept";
        hub.publish(vec![hub.trouble_event(message.into())]);
    }
    loop {
        while let Some(file) = history.change(Log::expire) {
            history.persist(&hub, move |disk| disk.remove(file)).await;
        }
        let next = history.log.borrow().next_to_save();
        let Some(piece) = next else {
            history.change(|log| log.set_failing(false));
            hub.trouble("history", None);
            history.wait_until(Log::has_unsaved).await;
            continue;
        };
        let written = piece.clone();
        history.persist(&hub, move |disk| disk.write(&written)).await;
        if !history.change(|log| log.mark_saved(&piece)) {
            history.persist(&hub, move |disk| disk.remove(piece.file)).await;
        }
    }
}

fn push_line(lines: &mut Vec<u8>, event: &Event) {
    // An event holds nothing that JSON cannot.
    let _ = serde_json::to_writer(&mut *lines, event);
    lines.push(b'\n');
}
