//! Finds the summaries below some directories, and reads of each only what tells its job and whether that had trouble.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::gather::is_bookkeeping;
use crate::summary_store::LARGEST_FILE;
use job::summary::VERSION;
use model::report::{EventKind, Workload};
use model::units::Pid;

const MOST_FILES: usize = 10_000_000;
const DEEPEST_DIRECTORY: usize = 8;
const MOST_THREADS: usize = 8;

/// One summary.
pub struct Outline {
    pub file: PathBuf,
    pub uid: u32,
    pub job: Option<String>,
    pub started: Timestamp,
    pub ended: Timestamp,
    /// Without this on any node, the job neither hung nor died of the network.
    pub has_trouble: bool,
}

#[derive(Deserialize)]
struct Summary {
    time: Timestamp,
    summary: History,
}

#[derive(Deserialize)]
struct History {
    version: u32,
    uid: u32,
    job: Option<String>,
    launcher: Option<Pid>,
    started: Timestamp,
    ended: Option<Timestamp>,
    stalls: Vec<Stall>,
    ends: Option<Vec<End>>,
    hang: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Stall {
    outcome: Option<EventKind>,
}

#[derive(Deserialize)]
struct End {
    #[serde(default)]
    failed_qps: u64,
}

impl Outline {
    fn read(file: &Path) -> anyhow::Result<Self> {
        let Summary { time, summary } = serde_json::from_str(&sys::file::read_text(file, LARGEST_FILE)?)
            .with_context(|| format!("{} is not a whole summary", file.display()))?;
        let History { version, uid, job, launcher, started, ended, stalls, ends, hang } = summary;
        ensure!(version <= VERSION, "{} was written by a newer qpwatch", file.display());
        let has_lasted = |stall: &Stall| !stall.outcome.is_some_and(EventKind::is_recovery);
        let has_failed_qp = ends.iter().flatten().any(|end| end.failed_qps > 0);
        Ok(Self {
            file: file.into(),
            uid,
            job: Workload { job, launcher, ..Workload::default() }.name(),
            started,
            ended: ended.unwrap_or(time),
            has_trouble: hang.is_some() || has_failed_qp || stalls.iter().any(has_lasted),
        })
    }
}

/// Each file's outline, or what is wrong with it. Links are passed over: they are a job's other names.
pub fn read_all(dirs: &[PathBuf]) -> anyhow::Result<Vec<Result<Outline, String>>> {
    let (mut files, mut outlines) = (Vec::new(), Vec::new());
    for dir in dirs {
        std::fs::metadata(dir).with_context(|| format!("cannot read {}", dir.display()))?;
        let walk = walkdir::WalkDir::new(dir).max_depth(DEEPEST_DIRECTORY).into_iter();
        for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_bookkeeping(entry)) {
            let unread = |entry: walkdir::DirEntry, why| Err(format!("{} {why}", entry.path().display()));
            match entry {
                Err(error) => outlines.push(Err(error.to_string())),
                Ok(entry) if entry.file_type().is_file() => files.push(entry.into_path()),
                Ok(entry) if entry.file_type().is_symlink() => {}
                Ok(entry) if !entry.file_type().is_dir() => outlines.push(unread(entry, "is not a regular file")),
                Ok(entry) if entry.depth() == DEEPEST_DIRECTORY => outlines.push(unread(entry, "lies too deep")),
                Ok(_) => {}
            }
            ensure!(files.len() <= MOST_FILES, "there are more than {MOST_FILES} files to read");
        }
    }
    let read = |share: &[PathBuf]| {
        share.iter().map(|file| Outline::read(file).map_err(|error| format!("{error:#}"))).collect::<Vec<_>>()
    };
    outlines.extend(sys::in_shares(&files, MOST_THREADS, read).into_iter().flatten());
    Ok(outlines)
}
