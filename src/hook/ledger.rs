//! What one hook leaves for the next, in the state directory. Nothing in it outlives a reboot.

use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::context::Job;
use super::stored;
use crate::config::Config;
use model::readings::PortReading;
use node::ports::boot_id;
use sys::dir::{json_files, make_dir, prune};
use sys::file;

const VERSION: u32 = 1;
/// Bounds the notes of jobs whose epilog never came.
const MOST_JOBS: usize = 4096;

pub struct Ledger(PathBuf);

#[derive(Serialize, Deserialize)]
struct StoredEntry<T> {
    version: u32,
    boot: String,
    content: T,
}

/// The ports at one moment.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "stored::Snapshot", into = "stored::Snapshot")]
pub struct Snapshot {
    pub time: Timestamp,
    pub ports: Vec<PortReading>,
}

impl Snapshot {
    pub fn of(ports: Vec<PortReading>) -> Self {
        Self { time: Timestamp::now(), ports }
    }
}

impl Ledger {
    pub fn of(config: &Config) -> Self {
        Self(config.state_dir().join("hook"))
    }

    /// The path of an entry, whose directory is made if need be.
    pub fn place(&self, name: impl AsRef<Path>) -> anyhow::Result<PathBuf> {
        let path = self.0.join(name);
        make_dir(&self.0, 0o700)?;
        make_dir(path.parent().unwrap_or(&self.0), 0o700)?;
        Ok(path)
    }

    pub fn read<T: DeserializeOwned>(&self, name: impl AsRef<Path>) -> Option<T> {
        let entry: StoredEntry<T> = serde_json::from_str(&file::read_text(&self.0.join(name), 8 << 20).ok()?).ok()?;
        (entry.version == VERSION && entry.boot == boot_id()).then_some(entry.content)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl Serialize) -> anyhow::Result<()> {
        file::replace(
            &self.place(name)?,
            &serde_json::to_vec(&StoredEntry { version: VERSION, boot: boot_id(), content })?,
            0o600,
        )
    }

    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let path = self.0.join(name);
        if path.exists() {
            std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    fn note_of(job: &Job) -> String {
        format!("jobs/{}.{}.json", job.user.uid, job.id)
    }

    pub fn note_start(&self, job: &Job, start: &Snapshot) -> anyhow::Result<()> {
        prune(&self.0.join("jobs"), MOST_JOBS);
        self.write(Self::note_of(job), start)
    }

    /// Ends the job, and gives its start if a prolog noted one.
    pub fn note_end(&self, job: &Job) -> Option<Snapshot> {
        let start = self.read(Self::note_of(job));
        let _ = std::fs::remove_file(self.0.join(Self::note_of(job)));
        start
    }

    pub fn has_job_of(&self, uid: u32) -> bool {
        let theirs = |path: &&PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{uid}.")))
        };
        let notes = json_files(&self.0.join("jobs")).unwrap_or_default();
        notes.iter().filter(theirs).any(|path| self.read::<Snapshot>(path).is_some())
    }
}
