//! The directories that `-p` names, listed without touching the trees in them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use notify::event::ModifyKind;
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::Ids;
use model::units::Pid;
use sys::pool::{PATIENCE, Pool, lock};

const LONGEST_WAIT: Duration = Duration::from_millis(1500);
const MOST_ENTRIES: usize = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// The directory as `mountinfo` spells it.
    pub canonical: PathBuf,
    /// Each `<pid>` entry, with its owner where that could be had.
    pub trees: BTreeMap<Pid, Option<Ids>>,
}

type Answer = (PathBuf, Result<Listing, String>);

pub struct Parents {
    pub listings: BTreeMap<PathBuf, Result<Listing, String>>,
    asked: Vec<PathBuf>,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
    wake: Arc<dyn Fn() + Send + Sync>,
    watcher: Arc<Mutex<Option<RecommendedWatcher>>>,
}

impl Parents {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            listings: BTreeMap::new(),
            asked: Vec::new(),
            answers: mpsc::channel(),
            wake: Arc::new(wake),
            watcher: Arc::default(),
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.listings.values().flatten().flat_map(|listing| listing.trees.keys().copied())
    }

    /// Says whether any listing has changed.
    pub fn update(&mut self, parents: &[OsString], pool: &Pool) -> bool {
        let mut listings: BTreeMap<_, _> =
            parents.iter().map(|dir| (PathBuf::from(dir), Err("it does not answer".to_owned()))).collect();
        let mut awaited = 0;
        for dir in listings.keys().filter(|dir| !self.asked.contains(dir)).cloned().collect::<Vec<_>>() {
            let known = self.listings.get(&dir).and_then(|known| known.clone().ok());
            let (answers, watcher, wake) = (self.answers.0.clone(), self.watcher.clone(), self.wake.clone());
            self.asked.push(dir.clone());
            awaited += 1;
            pool.submit(move || {
                let listing = list(&dir, known.as_ref());
                let is_new = listing.is_ok() && known.is_none();
                let _ = answers.send((dir.clone(), listing));
                if is_new {
                    watch(&mut lock(&watcher), &dir, wake);
                }
            });
        }
        let begun = Instant::now();
        loop {
            let waits = awaited > 0 && begun.elapsed() < LONGEST_WAIT;
            pool.tend();
            match self.answers.1.recv_timeout(if waits { PATIENCE } else { Duration::ZERO }) {
                Ok((dir, listing)) => {
                    self.asked.retain(|asked| *asked != dir);
                    listings.entry(dir).and_modify(|slot| *slot = listing);
                    awaited -= 1;
                }
                Err(_) if waits => {}
                Err(_) => break,
            }
        }
        std::mem::replace(&mut self.listings, listings) != self.listings
    }
}

fn list(dir: &Path, known: Option<&Listing>) -> Result<Listing, String> {
    let names: Vec<_> = std::fs::read_dir(dir)
        .and_then(|entries| {
            entries.take(MOST_ENTRIES + 1).map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()
        })
        .map_err(|error| error.to_string())?;
    if names.len() > MOST_ENTRIES {
        return Err(format!("it has more than {MOST_ENTRIES} entries"));
    }
    if names.iter().any(|name| name == "uct") {
        return Err("it is one process's directory: give its parent".into());
    }
    let pids = names.iter().filter_map(|name| {
        name.to_str()?.parse::<i32>().ok().filter(|pid| *pid > 0 && name == pid.to_string().as_str())
    });
    let trees = pids.map(|pid| Pid(pid as u32)).filter_map(|pid| {
        // From the kernel's cache: a stopped process would not answer for its mount point.
        match statx(
            CWD,
            dir.join(pid.to_string()),
            AtFlags::STATX_DONT_SYNC | AtFlags::SYMLINK_NOFOLLOW,
            StatxFlags::TYPE | StatxFlags::UID | StatxFlags::GID,
        ) {
            Ok(entry) if FileType::from_raw_mode(entry.stx_mode.into()) == FileType::RegularFile => None,
            entry => Some((pid, entry.ok().map(|entry| Ids { uid: entry.stx_uid, gid: entry.stx_gid }))),
        }
    });
    let canonical = known.map_or_else(|| dir.canonicalize().unwrap_or(dir.to_owned()), |known| known.canonical.clone());
    Ok(Listing { canonical, trees: trees.collect() })
}

/// Only a hint to look sooner: every round lists the directory anyway.
fn watch(watcher: &mut Option<RecommendedWatcher>, dir: &Path, wake: Arc<dyn Fn() + Send + Sync>) {
    let handler = move |event: notify::Result<notify::Event>| {
        if event.is_ok_and(|event| {
            matches!(event.kind, EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)))
        }) {
            wake();
        }
    };
    *watcher = watcher.take().or_else(|| notify::recommended_watcher(handler).ok());
    if let Some(watcher) = watcher {
        let _ = watcher.watch(dir, RecursiveMode::NonRecursive);
    }
}
