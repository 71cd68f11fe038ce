//! Readiness, status and the watchdog, for the service manager.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::hub::Hub;
use model::report::{Scope, print, text};

/// A process that never answers must not hold up the boot.
const READY_AT_THE_LATEST: Duration = Duration::from_secs(5);
const STATUS_EVERY: Duration = Duration::from_secs(10);

enum Word {
    Ready(String),
    Alive(Option<String>),
    Stopping,
}

pub struct Manager {
    /// `None` where no service manager listens.
    words: Option<SyncSender<Word>>,
    period: Duration,
    started: Instant,
    last_told: Option<Instant>,
    last_status: Instant,
}

impl Manager {
    pub fn connect() -> std::io::Result<Self> {
        let mut words = None;
        if std::env::var_os("NOTIFY_SOCKET").is_some() {
            let (sender, queue) = sync_channel(8);
            // Sending blocks while the manager is busy.
            std::thread::Builder::new().name("systemd".into()).spawn(move || queue.into_iter().for_each(tell))?;
            words = Some(sender);
        }
        let period = sd_notify::watchdog_enabled().map_or(STATUS_EVERY, |limit| STATUS_EVERY.min(limit / 4));
        Ok(Self { words, period, started: Instant::now(), last_told: None, last_status: Instant::now() })
    }

    /// Only a turn of the sampling loop feeds the watchdog, so a daemon that has stopped looking is restarted.
    pub fn turn(&mut self, hub: &Hub, settled: bool) {
        let Some(words) = &self.words else { return };
        let age = self.last_status.elapsed();
        let status_due = || age >= hub.between_overviews();
        let mut status = || {
            self.last_status = Instant::now();
            text::plain(print::headline(&hub.overview(&Scope::default())).trim_end()).into_owned()
        };
        let word = match self.last_told {
            None if settled || self.started.elapsed() >= READY_AT_THE_LATEST => Word::Ready(status()),
            Some(told) if told.elapsed() >= self.period => Word::Alive(status_due().then(status)),
            _ => return,
        };
        if words.try_send(word).is_ok() {
            self.last_told = Some(Instant::now());
        }
    }

    pub fn stopping(&self) {
        if let Some(words) = &self.words {
            let _ = words.try_send(Word::Stopping);
        }
    }
}

fn tell(word: Word) {
    // A manager that cannot be reached is no reason to stop watching.
    let _ = match &word {
        Word::Ready(status) => sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(status)]),
        Word::Alive(None) => sd_notify::notify(&[NotifyState::Watchdog]),
        Word::Alive(Some(status)) => sd_notify::notify(&[NotifyState::Watchdog, NotifyState::Status(status)]),
        Word::Stopping => sd_notify::notify(&[NotifyState::Stopping]),
    };
}
