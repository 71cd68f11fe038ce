//! Saves the samples that led up to each stall, as recordings in the state directory.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::broadcast::error::RecvError;

use super::hub::Hub;
use crate::recording::Writer;
use crate::report::EventKind;
use crate::units::{Pid, Time};

const MOST_FILES: usize = 256;
const MOST_BYTES: u64 = 64 << 20;
/// One recording shows all of a process's queues, so its further stalls get none for this long.
const PAUSE: Duration = Duration::from_secs(5);

pub async fn serve(hub: Rc<Hub>) {
    let mut batches = hub.events.subscribe();
    let mut saved: HashMap<Pid, Time> = HashMap::new();
    // Stories are cut at once, and wait here for the disk.
    let (queue, mut waiting) = tokio::sync::mpsc::channel(MOST_FILES / 2);
    tokio::task::spawn_local({
        let hub = hub.clone();
        async move {
            while let Some(work) = waiting.recv().await {
                let outcome: Option<anyhow::Result<()>> = tokio::task::spawn_blocking(work).await.ok();
                hub.trouble(
                    "stalls",
                    outcome
                        .and_then(Result::err)
                        .map(|error| format!("stalls are not recorded: {}", error.root_cause())),
                );
            }
        }
    });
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
            let (story, rules) = (hub.recent.borrow().story(pid, now), hub.watch.borrow().rules().clone());
            let dir = hub.config.borrow().state_dir().join("stalls");
            let name = format!("{}-{pid}.qpw", event.time.strftime("%Y%m%dT%H%M%SZ"));
            let _ = queue.try_send(move || {
                let mut writer = Writer::new(Vec::new(), &rules)?;
                story.iter().try_for_each(|(time, evidence)| writer.write(*time, evidence))?;
                save(&dir, &name, &writer.finish()?)
            });
        }
    }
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
    crate::sys::file::replace(&dir.join(name), recording, 0o600)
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
