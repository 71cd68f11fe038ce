//! Reports and summaries that someone has saved. What is a report is read, and everything else is named.

mod lines;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

pub use self::scan::scan;
use job::hostlist::short_name;
use job::node_report::NodeReport;
use sys::file;

const LARGEST_FILE: u64 = 1 << 30;
const MOST_FILES: usize = 200_000;
const DEEPEST_DIRECTORY: usize = 8;
const MOST_THREADS: usize = 8;

/// What some text or files held.
#[derive(Debug, Default)]
pub struct Saved {
    pub reports: Vec<NodeReport>,
    /// What could not be read, and why.
    pub gaps: Vec<String>,
    /// The hosts that gave an error or a cut report, each with what it said.
    pub failures: BTreeMap<String, String>,
    /// The names that a launcher put before the reports, which need not be the nodes' own.
    labels: BTreeSet<String>,
}

impl Saved {
    fn add(&mut self, other: Self) {
        self.reports.extend(other.reports);
        self.gaps.extend(other.gaps);
        self.failures.extend(other.failures);
        self.labels.extend(other.labels);
    }

    /// A launcher also complains of a node whose report is whole, when the report's status is its exit code.
    fn drop_failures_of_answered_hosts(&mut self) {
        let answered: BTreeSet<_> = self.reports.iter().map(|report| &report.host).chain(&self.labels).collect();
        let short_names: BTreeSet<_> = answered.iter().map(|host| short_name(host)).collect();
        self.failures.retain(|host, _| !answered.contains(host) && !short_names.contains(host.as_str()));
    }
}

/// Reads files, and all the files below directories.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Saved> {
    let mut saved = Saved::default();
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            list(path, &mut files, &mut saved.gaps);
        } else {
            files.push(path.clone());
        }
        ensure!(files.len() <= MOST_FILES, "there are more than {MOST_FILES} files to read");
    }
    sys::in_shares(&files, MOST_THREADS, read_files).into_iter().for_each(|share| saved.add(share));
    saved.drop_failures_of_answered_hosts();
    Ok(saved)
}

/// Adds the files below a directory, up to just beyond the limit.
fn list(dir: &Path, files: &mut Vec<PathBuf>, gaps: &mut Vec<String>) {
    let walk = walkdir::WalkDir::new(dir).follow_links(true).max_depth(DEEPEST_DIRECTORY).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_bookkeeping(entry)) {
        match entry {
            Err(error) => gaps.push(error.to_string()),
            Ok(entry) if entry.file_type().is_file() => files.push(entry.into_path()),
            Ok(entry) if !entry.file_type().is_dir() => {
                gaps.push(format!("{} is not a regular file", entry.path().display()));
            }
            Ok(entry) if entry.depth() == DEEPEST_DIRECTORY => {
                gaps.push(format!("{} is more than {DEEPEST_DIRECTORY} directories deep", entry.path().display()));
            }
            Ok(_) => {}
        }
        if files.len() > MOST_FILES {
            return;
        }
    }
}

/// What qpwatch itself, or a file manager, keeps beside reports.
pub fn is_bookkeeping(entry: &walkdir::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    [".action-", ".qpwatch", ".DS_Store", "._", ".git"].iter().any(|start| name.starts_with(start))
        || crate::recording::has_its_ending(entry.path())
}

fn read_files(paths: &[PathBuf]) -> Saved {
    let mut saved = Saved::default();
    for path in paths {
        match text_of(path) {
            Ok(text) => {
                let mut found = scan(&text);
                found.gaps.iter_mut().for_each(|gap| *gap = format!("{}: {gap}", path.display()));
                saved.add(found);
            }
            Err(error) => saved.gaps.push(format!("{error:#}")),
        }
    }
    saved
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        return file::read_text(path, LARGEST_FILE);
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| flate2::read::MultiGzDecoder::new(file).take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "{} unpacks to more than the limit of 1 GiB", path.display());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

#[cfg(test)]
mod tests;
