//! `explain` for a job or a QP that has gone: its evidence is in summaries and recordings.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::recording;
use job::evidence::Evidence;
use job::summary::Stall;
use model::report::{Explanation, Report};
use model::units::{Pid, QpNum};

/// The newest are tried, as each has to be replayed.
const MOST_RECORDINGS_TRIED: usize = 256;
const DEEPEST: usize = 8;

/// The recordings in these files and directories, newest first: their names begin with the time.
pub fn recordings(places: &[PathBuf]) -> Vec<PathBuf> {
    let entries = places.iter().flat_map(|place| walkdir::WalkDir::new(place).max_depth(DEEPEST)).flatten();
    let mut files: Vec<_> =
        entries.map(walkdir::DirEntry::into_path).filter(|path| recording::has_its_ending(path)).collect();
    files.sort_by(|one, other| other.file_name().cmp(&one.file_name()));
    files
}

/// The stalls that have this id or QP number, latest first, with the names of their jobs. Nodes can share an id.
pub fn stalls_named<'a>(summaries: &'a Evidence, name: &str) -> Vec<(&'a Stall, Option<String>)> {
    let number = name.parse::<QpNum>().ok().filter(|_| name.starts_with("0x"));
    let histories = summaries.reports.iter().filter_map(|report| report.summary.as_ref());
    let stalls = histories.flat_map(|history| history.stalls.iter().map(|stall| (stall, history.owner.name())));
    let is_named = |stall: &Stall| stall.id.as_deref() == Some(name) || number.is_some() && stall.qp_num == number;
    let mut named: Vec<_> = stalls.filter(|(stall, _)| is_named(stall)).collect();
    named.sort_by_key(|(stall, _)| std::cmp::Reverse(stall.since));
    named.truncate(MOST_RECORDINGS_TRIED);
    named
}

/// A replay gives QPs other ids, so one is known by what its summary says of it, or else by its number or its process.
pub fn explain_qp(recordings: &[PathBuf], name: &str, stall: Option<&Stall>) -> anyhow::Result<Option<Explanation>> {
    let pid_in_id = name.split_once('-').and_then(|(pid, _)| pid.parse().ok()).map(Pid);
    let pid = stall.and_then(|stall| stall.pid).or(pid_in_id);
    let number = stall.map_or(name.parse().ok().filter(|_| name.starts_with("0x")), |stall| stall.qp_num);
    if pid.is_none() && number.is_none() {
        return Ok(None);
    }
    let is_it = |qp: &model::report::Qp| {
        pid.is_none_or(|pid| qp.pid == pid)
            && number.is_none_or(|number| qp.qp_num == Some(number))
            && stall.and_then(|stall| stall.path.as_ref()).is_none_or(|path| qp.path == *path)
    };
    let may_have_it = |file: &&PathBuf| recordings.len() == 1 || pid.is_none_or(|pid| is_of_process(file, pid));
    for file in recordings.iter().filter(may_have_it).take(MOST_RECORDINGS_TRIED) {
        let found = replay(file, |input| recording::explain_last_stall(input, is_it))?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

/// The job's part of the newest recording that has it.
pub fn report_on_job(recordings: &[PathBuf], job: &str) -> anyhow::Result<Option<Report>> {
    for file in recordings.iter().take(MOST_RECORDINGS_TRIED) {
        let mut report = replay(file, |input| recording::replay(input, false))?;
        report.jobs.retain(|it| it.owner.is_called(job));
        if !report.jobs.is_empty() {
            return Ok(Some(report));
        }
    }
    Ok(None)
}

fn is_of_process(file: &Path, pid: Pid) -> bool {
    file.file_stem().and_then(|stem| stem.to_str()).is_some_and(|stem| stem.ends_with(&format!("-{pid}")))
}

fn replay<T>(file: &Path, play: impl FnOnce(File) -> anyhow::Result<T>) -> anyhow::Result<T> {
    File::open(file)
        .map_err(anyhow::Error::from)
        .and_then(play)
        .with_context(|| format!("cannot replay {}", file.display()))
}
