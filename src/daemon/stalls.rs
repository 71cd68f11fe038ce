//! Saves the samples that led up to each stall, as recordings in the state directory.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::{spawn_blocking, spawn_local};

use super::hub::Hub;
use crate::recording::Writer;
use crate::watch::Input;
use detect::Rules;
use model::report::EventKind;
use model::units::{Pid, Time};

const MOST_FILES: usize = 256;
const MOST_BYTES: u64 = 64 << 20;
const MOST_UNSAVED_BYTES: usize = 8 << 20;
const RETRY: Duration = Duration::from_secs(5);
/// One recording shows all of a process's queues, so its further stalls get none for this long.
const PAUSE: Duration = Duration::from_secs(5);

pub async fn serve(hub: Rc<Hub>) {
    let mut batches = hub.events.subscribe();
    let mut saved: HashMap<Pid, Time> = HashMap::new();
    // Stories are cut at once, and wait here for the disk.
    let (queue, waiting) = mpsc::channel(MOST_FILES);
    spawn_local(keep_saving(hub.clone(), waiting));
    loop {
        let batch = match batches.recv().await {
            Ok(batch) => batch,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        let now = hub.clock.now();
        saved.retain(|_, time| now - *time < PAUSE);
        for event in batch.iter().filter(|event| matches!(event.event, EventKind::Stuck | EventKind::Unconfirmed)) {
            let Some(pid) = event.pid.filter(|pid| !saved.contains_key(pid)) else { continue };
            saved.insert(pid, now);
            let (story, rules) = (hub.recent.borrow().story(pid, now), hub.watch.borrow().detector().rules().clone());
            let name = format!("{}-{pid}.qpw", event.time.strftime("%Y%m%dT%H%M%SZ"));
            let _ = queue.try_send(Stall { name, rules, story });
        }
    }
}

/// A stall's evidence, and the name of its file.
struct Stall {
    name: String,
    rules: Rules,
    story: Vec<(Time, Arc<Input>)>,
}

#[derive(Clone)]
struct Recording {
    name: String,
    bytes: Arc<[u8]>,
}

impl Stall {
    fn encode(self) -> std::io::Result<Recording> {
        let mut writer = Writer::new(Vec::new(), &self.rules)?;
        for (time, input) in &self.story {
            writer.write(*time, input)?;
        }
        Ok(Recording { name: self.name, bytes: writer.finish()?.into() })
    }
}

/// Holds recordings in memory while the disk fails, and tries again, so that the trouble ends when its cause does.
async fn keep_saving(hub: Rc<Hub>, mut waiting: mpsc::Receiver<Stall>) {
    let dir = hub.config.borrow().state_dir().join("stalls");
    let mut unsaved = VecDeque::new();
    loop {
        tokio::select! {
            stall = waiting.recv() => {
                let Some(stall) = stall else { return };
                if let Ok(Ok(recording)) = spawn_blocking(|| stall.encode()).await {
                    unsaved.push_back(recording);
                }
            }
            () = tokio::time::sleep(RETRY), if !unsaved.is_empty() => {}
        }
        let failure = save_all(&dir, &mut unsaved).await.err();
        let trouble = |error: anyhow::Error| {
            // Only the cause, since the file's name would tell every user the pid.
            format!("recordings of stalls are kept only in memory: {}", error.root_cause())
        };
        hub.trouble("stalls", failure.map(trouble));
        while unsaved.len() > 1 && size_of_all(&unsaved) > MOST_UNSAVED_BYTES {
            unsaved.pop_front();
        }
    }
}

fn size_of_all(recordings: &VecDeque<Recording>) -> usize {
    recordings.iter().map(|recording| recording.bytes.len()).sum()
}

async fn save_all(dir: &Path, unsaved: &mut VecDeque<Recording>) -> anyhow::Result<()> {
    while let Some(recording) = unsaved.front().cloned() {
        let dir = dir.to_owned();
        spawn_blocking(move || save(&dir, &recording.name, &recording.bytes)).await??;
        unsaved.pop_front();
    }
    Ok(())
}

fn save(dir: &Path, name: &str, recording: &[u8]) -> anyhow::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot make {}", dir.display()))?;
    let entries =
        fs::read_dir(dir)?.flatten().filter(|entry| entry.path().extension().is_some_and(|ending| ending == "qpw"));
    let mut files: Vec<_> = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
    // Names begin with the time, so this puts the newest first.
    files.sort_by(|a, b| b.cmp(a));
    let mut bytes = recording.len() as u64;
    for (newer, (file, size)) in (1..).zip(files) {
        bytes += size;
        if newer >= MOST_FILES || bytes > MOST_BYTES {
            fs::remove_file(file)?;
        }
    }
    sys::file::replace(&dir.join(name), recording, 0o600)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_recordings_make_room() {
        let dir = tempfile::tempdir().unwrap();
        (0..MOST_FILES + 2).for_each(|at| save(dir.path(), &format!("{at:04}.qpw"), b"x").unwrap());
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), MOST_FILES);
        assert!(!dir.path().join("0001.qpw").exists() && dir.path().join("0002.qpw").exists());
    }
}
