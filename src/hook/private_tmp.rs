//! Puts the socket of `ucx_vfs` into a job's private `/tmp`, where UCX through 1.17 looks for it.
//!
//! Slurm makes that `/tmp` only after the prolog, so a detached process waits for it. UCX in turn waits for the socket.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::context::{Job, variable};
use super::vfs::{Server, old_socket};
use node::mountinfo;

/// In the prolog: starts the waiting process, if Slurm is set up to give jobs a `/tmp` of their own.
pub(super) fn arrange(server: &Server) -> anyhow::Result<()> {
    let Some(conf) = variable("SLURM_CONF").map(PathBuf::from) else { return Ok(()) };
    if ["job_container.conf", "namespace.yaml"].iter().any(|name| conf.with_file_name(name).exists()) {
        // The server's own view of the file system, which its user may enter.
        let target = format!("/proc/{}/root{}", server.pid, server.socket.display());
        let mut waiter = Command::new("/proc/self/exe");
        waiter.arg0("qpwatch").args(["hook", "prolog", "--link-to", &target]).current_dir("/").process_group(0);
        waiter.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    }
    Ok(())
}

/// Must be called while the process has one thread, or it cannot change its mount namespace.
pub fn link(target: &Path) -> anyhow::Result<()> {
    let job = Job::of(&[])?;
    let identity = || fs::metadata("/tmp").map(|dir| (dir.dev(), dir.ino())).ok();
    let nodes_own = identity();
    let held = PathBuf::from(job.id.as_str()).join(".ns");
    let holder = eventually(|| {
        let mut points = mountinfo::own().ok()?.filter(|it| it.fs_type == "nsfs").map(|it| it.point);
        points.find(|point| point.ends_with(&held) || point.ends_with(held.join("mnt")))
    });
    // The job may run where the plugin is off.
    let Some(holder) = holder else { return Ok(()) };
    move_into_link_name_space(File::open(holder)?.as_fd(), Some(LinkNameSpaceType::Mount))?;
    // Slurm mounts the directory, and then gives it to the user.
    let made = || job.user.act(|| Ok(symlink(target, old_socket(&job.user))?)).ok();
    if eventually(|| (identity() != nodes_own).then_some(())).is_some() {
        eventually(made).context("cannot link the socket of ucx_vfs into the job's /tmp")?;
    }
    Ok(())
}

fn eventually<T>(mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(60) {
        if let Some(answer) = ask() {
            return Some(answer);
        }
        std::thread::sleep(Duration::from_millis(20) + start.elapsed() / 20);
    }
    None
}
