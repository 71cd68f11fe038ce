//! The cgroup below which a test's Slurm makes its own.

use std::fs;
use std::path::PathBuf;

use super::cluster::{LAB, sh};
use crate::support::wait_for;

/// A new cgroup of the v1 freezer, which is all that `proctrack/cgroup` needs. A host with cgroup v2 has it too.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Makes it, with a child for each node, and shows it as `/run/lab/cgroup`.
    pub fn create() -> Self {
        let hierarchy = format!("{LAB}/freezer");
        sh(0, &format!("mount --mkdir -t cgroup -o freezer freezer {hierarchy}"));
        let path = sh(0, &format!("mktemp -d {hierarchy}/qpwatch-test-XXXXXX"));
        let cgroup = Self(path.clone().into());
        sh(0, &format!("chmod 755 {path} && mkdir {path}/n1 {path}/n2 && ln -s {path} {LAB}/cgroup"));
        cgroup
    }

    /// Fails while a process is left in it.
    fn remove(&self) -> Option<()> {
        for entry in walkdir::WalkDir::new(&self.0).contents_first(true).into_iter().flatten() {
            if entry.file_type().is_dir() {
                fs::remove_dir(entry.path()).ok()?;
            }
        }
        Some(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        wait_for("the cluster's cgroups to empty", || self.remove());
    }
}
