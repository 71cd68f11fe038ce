//! Saves the samples that led up to each stall and each hang, as recordings.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::{spawn_blocking, spawn_local};

use super::hub::Hub;
use crate::recording::{self, Writer};
use crate::watch::Input;
use detect::Rules;
use model::evidence::Facts;
use model::report::EventKind;
use model::units::{Pid, Time};

const MOST_FILES: usize = 256;
const MOST_BYTES: u64 = 64 << 20;
const MOST_UNSAVED_BYTES: usize = 8 << 20;
const RETRY: Duration = Duration::from_secs(5);
/// One recording shows all of a process's queues, so its further stalls get none for this long.
const PAUSE: Duration = Duration::from_secs(5);

/// Where recordings go, and how many stay there.
#[derive(Clone)]
pub struct Place {
    dir: PathBuf,
    most_files: usize,
}

impl Place {
    pub fn of_daemon(hub: &Hub) -> Self {
        Self { dir: hub.config.borrow().state_dir().join("stalls"), most_files: MOST_FILES }
    }

    /// All the nodes of a job share the directory, so each keeps few.
    pub fn of_watcher(hub: &Hub) -> Self {
        let config = hub.config.borrow();
        Self { dir: config.state_dir().join("recordings").join(config.host()), most_files: 4 }
    }
}

pub async fn serve(hub: Rc<Hub>, place: fn(&Hub) -> Place) {
    let mut batches = hub.events.subscribe();
    let mut saved: HashMap<Pid, Time> = HashMap::new();
    // Stories are cut at once, and wait here for the disk.
    let (queue, waiting) = mpsc::channel(MOST_FILES);
    spawn_local(keep_saving(hub.clone(), place(&hub), waiting));
    loop {
        let batch = match batches.recv().await {
            Ok(batch) => batch,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        let now = hub.clock.now();
        saved.retain(|_, time| now - *time < PAUSE);
        for event in batch.iter() {
            let is_of_it = |facts: &Facts| match event.event {
                EventKind::Stuck | EventKind::Unconfirmed | EventKind::Lost | EventKind::QpError => {
                    Some(facts.pid) == event.pid
                }
                EventKind::Quiet => Some(&facts.owner) == event.owner.as_ref(),
                _ => false,
            };
            if event.pid.is_some_and(|pid| saved.contains_key(&pid)) {
                continue;
            }
            let Some((pid, story)) = hub.recent.borrow().story(is_of_it, now) else { continue };
            let rules = hub.watch.borrow().detector().rules().clone();
            saved.extend(event.pid.map(|pid| (pid, now)));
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
async fn keep_saving(hub: Rc<Hub>, place: Place, mut waiting: mpsc::Receiver<Stall>) {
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
        let failure = save_all(&place, &mut unsaved).await.err();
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

async fn save_all(place: &Place, unsaved: &mut VecDeque<Recording>) -> anyhow::Result<()> {
    while let Some(recording) = unsaved.front().cloned() {
        let place = place.clone();
        spawn_blocking(move || save(&place, &recording.name, &recording.bytes)).await??;
        unsaved.pop_front();
    }
    Ok(())
}

fn save(Place { dir, most_files }: &Place, name: &str, recording: &[u8]) -> anyhow::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot make {}", dir.display()))?;
    let entries = fs::read_dir(dir)?.flatten().filter(|entry| recording::has_its_ending(&entry.path()));
    let mut files: Vec<_> = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
    // Names begin with the time, so this puts the newest first.
    files.sort_by(|a, b| b.cmp(a));
    let mut bytes = recording.len() as u64;
    for (newer, (file, size)) in (1..).zip(files) {
        bytes += size;
        if newer >= *most_files || bytes > MOST_BYTES {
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
        let place = Place { dir: dir.path().into(), most_files: MOST_FILES };
        (0..MOST_FILES + 2).for_each(|at| save(&place, &format!("{at:04}.qpw"), b"x").unwrap());
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), MOST_FILES);
        assert!(!dir.path().join("0001.qpw").exists() && dir.path().join("0002.qpw").exists());
    }
}
