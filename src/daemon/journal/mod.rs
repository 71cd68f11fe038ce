//! Structured entries for the journal, behind a queue so that a blocked journal blocks nothing else.

mod entry;
mod storm;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use self::entry::Entry;
pub use self::entry::{Destination, line};
use self::storm::Storms;
use super::hub::Hub;
use model::report::{Event, text};
use model::units::Time;

/// Holds the first entries of every rank of a large node.
const QUEUE: usize = 4096;
const BLOCKED_AFTER: Duration = Duration::from_secs(5);

/// For a command that runs once: writes one entry, to standard error where no journal runs.
/// Gives up after `deadline`.
pub fn note(warning: bool, kind: &str, job: Option<&str>, message: &str, deadline: Duration) {
    let entry = Entry::note(warning, Some(kind), job, message);
    let (done, wait) = sync_channel(1);
    let writer = std::thread::Builder::new().spawn(move || {
        entry.write(Destination::Journal);
        done.send(())
    });
    if writer.is_ok() {
        let _ = wait.recv_timeout(deadline);
    }
}

pub(super) struct Journal {
    destination: Destination,
    queue: SyncSender<Entry>,
    queued: Cell<u64>,
    written: watch::Receiver<u64>,
    dropped: Cell<u64>,
    storms: RefCell<Storms>,
    busy: Notify,
}

impl Journal {
    pub fn start(destination: Destination) -> std::io::Result<Self> {
        let (queue, entries) = sync_channel::<Entry>(QUEUE);
        let (count, written) = watch::channel(0);
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            for entry in entries {
                entry.write(destination);
                count.send_modify(|count| *count += 1);
            }
        })?;
        let (queued, dropped) = Default::default();
        Ok(Self { destination, queue, queued, written, dropped, storms: RefCell::default(), busy: Notify::new() })
    }

    pub fn record(&self, events: &[Event], now: Time) {
        let mut storms = self.storms.borrow_mut();
        for event in events.iter().filter(|event| storms.admits(event, now)) {
            self.push(Entry::of(event));
        }
        self.busy.notify_one();
    }

    /// Notes a step in the daemon's own life.
    pub fn say(&self, message: String) {
        self.push(Entry::note(false, None, None, &message));
        self.busy.notify_one();
    }

    /// Writes what is held back or queued, as the daemon stops.
    pub async fn flush(&self, deadline: Duration) {
        self.count_storms(Time(u64::MAX));
        let mut written = self.written.clone();
        let _ = timeout(deadline, written.wait_for(|written| *written >= self.queued.get())).await;
    }

    fn push(&self, entry: Entry) {
        let counter = if self.queue.try_send(entry).is_ok() { &self.queued } else { &self.dropped };
        counter.update(|count| count + 1);
    }

    fn count_storms(&self, now: Time) {
        for (last, count) in self.storms.borrow_mut().due(now) {
            self.push(Entry::counting(&last, count));
        }
    }
}

/// Writes the counts of storms, and reports a journal that takes nothing.
pub(super) async fn serve(hub: Rc<Hub>) {
    let journal = &hub.journal;
    let name = match journal.destination {
        Destination::Journal => "the journal (standard error where none runs)",
        Destination::StandardError => "standard error",
    };
    let mut written = journal.written.clone();
    loop {
        journal.count_storms(hub.clock.now());
        if *written.borrow_and_update() < journal.queued.get() {
            if timeout(BLOCKED_AFTER, written.changed()).await.is_err() {
                hub.trouble("journal", Some(format!("{name} is blocked; `qpwatch events` still has every event")));
                if written.changed().await.is_err() {
                    return;
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        }
        hub.trouble("journal", None);
        if let dropped @ 1.. = journal.dropped.take() {
            let message = format!("{name} fell behind and missed {}", text::count(dropped, "message"));
            hub.publish(vec![hub.trouble_event(message)]);
        } else if journal.storms.borrow().hold_any() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        } else {
            journal.busy.notified().await;
        }
    }
}
