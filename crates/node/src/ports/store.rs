//! The file that holds the ports' [`Record`]. A disk that hangs delays no reading by more than a moment.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;

use super::record::{Record, VERSION};
use sys::{dir, file};

const DEADLINE: Duration = Duration::from_secs(1);
const LARGEST_FILE: u64 = 1 << 20;

pub struct Store {
    path: PathBuf,
    /// What a missing file stands for.
    empty: Record,
    /// What the file held when it was last read or written.
    on_disk: Record,
    /// The answer of a read or write that has outlasted the deadline.
    overdue: Option<Receiver<anyhow::Result<Option<String>>>>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Store {
    pub fn new(state_dir: &Path, empty: Record) -> Self {
        Self { path: state_dir.join("ports.json"), on_disk: empty.clone(), empty, overdue: None }
    }

    /// Replaces `record` if another process has changed the file.
    pub fn refresh(&mut self, record: &mut Record) -> anyhow::Result<()> {
        let path = self.path.clone();
        let text = self.in_time(move || match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            _ => file::read_text(&path, LARGEST_FILE).map(Some),
        })?;
        let text = text.unwrap_or_default();
        let version = serde_json::from_str::<Versioned>(&text).map_or(VERSION, |file| file.version);
        ensure!(version == VERSION, "{} has format {version}, and this qpwatch knows {VERSION}", self.path.display());
        // A damaged file counts as none, and is learned again.
        let found = serde_json::from_str::<Record>(&text).ok().filter(|found| found.sysfs == self.empty.sysfs);
        let found = found.unwrap_or(self.empty.clone());
        if found != self.on_disk {
            record.clone_from(&found);
            self.on_disk = found;
        }
        Ok(())
    }

    /// Writes `record` if it differs from the file. Anyone may read it, so that a user's `check` agrees with root's.
    pub fn save(&mut self, record: &Record) -> anyhow::Result<()> {
        if *record == self.on_disk {
            return Ok(());
        }
        let (path, content) = (self.path.clone(), serde_json::to_vec_pretty(record)?);
        self.in_time(move || {
            dir::make_dir(path.parent().context("no directory")?, 0o755)?;
            file::replace(&path, &content, 0o644).map(|()| None)
        })?;
        self.on_disk = record.clone();
        Ok(())
    }

    fn in_time(
        &mut self,
        work: impl FnOnce() -> anyhow::Result<Option<String>> + Send + 'static,
    ) -> anyhow::Result<Option<String>> {
        let silent = || format!("{} does not answer", self.path.display());
        let still_hangs = self.overdue.as_ref().is_some_and(|it| matches!(it.try_recv(), Err(TryRecvError::Empty)));
        ensure!(!still_hangs, silent());
        let (send, receive) = channel();
        std::thread::Builder::new().name("ports-store".into()).spawn(move || send.send(work()))?;
        let answer = receive.recv_timeout(DEADLINE);
        self.overdue = answer.is_err().then_some(receive);
        answer.with_context(silent)?
    }
}
