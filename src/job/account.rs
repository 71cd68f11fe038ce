//! One node's report or summary, reduced to what a merge needs and quick to read by the ten thousand.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;

use super::summary::{self, History};
use crate::report::{Activity, Cause, Finding, JobState, Port, QpState, SCHEMA, Status, Visibility, Workload};
use crate::sys::dir::json_files;
use crate::sys::file;
use crate::units::{Pid, QpNum};

const LARGEST_FILE: u64 = 1 << 30;
const MOST_FILES: usize = 200_000;

#[derive(Debug, Deserialize)]
pub struct Account {
    schema: u32,
    pub host: String,
    pub time: Timestamp,
    pub status: Option<Status>,
    pub complete: Option<bool>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub jobs: Vec<Job>,
    pub processes: Vec<Rank>,
    #[serde(default)]
    pub qps: Vec<Qp>,
    #[serde(default)]
    pub ports: Vec<Port>,
    pub summary: Option<History>,
}

#[derive(Debug, Deserialize)]
pub struct Job {
    uid: u32,
    job: Option<String>,
    job_alias: Option<String>,
    launcher: Option<Pid>,
    pub state: JobState,
    pub quiet_s: Option<f64>,
    pub quiet: Option<bool>,
    pub silent_s: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Rank {
    pub pid: Pid,
    uid: u32,
    job: Option<String>,
    job_alias: Option<String>,
    launcher: Option<Pid>,
    pub rank: Option<u32>,
    pub visibility: Visibility,
    pub activity: Option<Activity>,
    pub library: Option<String>,
    #[serde(default)]
    pub devices: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Qp {
    pub pid: Pid,
    pub qp_num: Option<QpNum>,
    pub device: Option<String>,
    pub state: QpState,
    pub stalled_s: Option<f64>,
    pub unconfirmed: Option<bool>,
    pub cause: Option<Cause>,
}

/// An `Workload`, borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim<'a> {
    pub job: Option<&'a str>,
    pub uid: u32,
    pub alias: Option<&'a str>,
    pub launcher: Option<Pid>,
}

impl<'a> Claim<'a> {
    fn new(uid: u32, job: &'a Option<String>, alias: &'a Option<String>, launcher: Option<Pid>) -> Self {
        Self { uid, job: job.as_deref(), alias: alias.as_deref(), launcher: launcher.filter(|_| job.is_none()) }
    }

    pub fn of(owner: &'a Workload) -> Self {
        Self::new(owner.uid, &owner.job, &owner.job_alias, owner.launcher)
    }

    pub fn owner(self) -> Workload {
        Workload {
            uid: self.uid,
            job: self.job.map(Into::into),
            job_alias: self.alias.map(Into::into),
            launcher: self.launcher,
        }
    }
}

impl Job {
    pub fn claim(&self) -> Claim<'_> {
        Claim::new(self.uid, &self.job, &self.job_alias, self.launcher)
    }
}

impl Rank {
    pub fn claim(&self) -> Claim<'_> {
        Claim::new(self.uid, &self.job, &self.job_alias, self.launcher)
    }
}

impl Account {
    /// Every job that the node speaks of, with repeats.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        let living = self.processes.iter().filter(|rank| rank.visibility != Visibility::Stale);
        let remembered = self.summary.iter().map(|history| Claim::of(&history.owner));
        remembered.chain(self.jobs.iter().map(Job::claim)).chain(living.map(Rank::claim))
    }
}

/// The nodes of the job's last run, as its summaries list them.
pub fn latest_nodes<'a>(accounts: impl Iterator<Item = &'a Account>) -> Option<&'a str> {
    let listed = accounts.filter_map(|account| Some((account.time, account.summary.as_ref()?.nodes.as_deref()?)));
    listed.max_by_key(|(time, _)| *time).map(|(_, nodes)| nodes)
}

/// Every report or summary in a text. Titles, and the prefixes that pdsh and srun put before a line, are passed over.
pub fn parse(text: &str) -> anyhow::Result<Vec<Account>> {
    let (mut accounts, mut at) = (Vec::new(), 0);
    while let Some(start) = text[at..].find('{').map(|offset| at + offset) {
        at = start + 1;
        if !text[at..].trim_start().starts_with('"') {
            continue;
        }
        let line = || text[..start].matches('\n').count() + 1;
        let mut objects = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Account>();
        let Some(account) = objects.next() else { break };
        let account =
            account.with_context(|| format!("the object on line {} is not a whole report or summary", line()))?;
        let newer = account.schema > SCHEMA || account.summary.as_ref().is_some_and(|it| it.version > summary::VERSION);
        ensure!(!newer, "the object on line {} was written by a newer qpwatch", line());
        accounts.push(account);
        at = start + objects.byte_offset();
    }
    if accounts.is_empty() {
        bail!("it holds no report; save one with `qpwatch dump --json` or `qpwatch check --json`");
    }
    Ok(accounts)
}

/// What many files held.
#[derive(Default)]
pub struct Saved {
    pub accounts: Vec<Account>,
    /// The files that could not be read, each with the reason.
    pub unreadable: Vec<(PathBuf, String)>,
}

/// Reads files, and the JSON files in directories and in their subdirectories.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Saved> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            let below = walkdir::WalkDir::new(path).max_depth(1).sort_by_file_name().into_iter().flatten();
            for dir in below.filter(|entry| entry.depth() == 0 || entry.file_type().is_dir()) {
                files.extend(json_files(dir.path()).with_context(|| format!("cannot list {}", dir.path().display()))?);
            }
        } else {
            files.push(path.clone());
        }
        ensure!(files.len() <= MOST_FILES, "there are more than {MOST_FILES} files to read");
    }
    let read_one =
        |path: &Path| parse(&file::read_text(path, LARGEST_FILE)?).with_context(|| path.display().to_string());
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
    let mut saved = Saved::default();
    std::thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(threads).max(1));
        let readers: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(|path| read_one(path)).collect::<Vec<_>>())).collect();
        let outcomes = readers.into_iter().flat_map(|reader| reader.join().expect("reading does not panic"));
        for (path, outcome) in files.iter().zip(outcomes) {
            match outcome {
                Ok(accounts) => saved.accounts.extend(accounts),
                Err(error) => saved.unreadable.push((path.clone(), format!("{error:#}"))),
            }
        }
    });
    Ok(saved)
}
