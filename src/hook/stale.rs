//! One user's UCX mounts, and clearing those that dead processes left.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::ensure;
use rustix::io::Errno;

use super::context::User;
use node::mountinfo;
use sys::tools::Tools;

pub struct Mount {
    point: PathBuf,
    /// `COMM@pid:N`.
    source: String,
}

impl Mount {
    fn is_alive(&self) -> bool {
        self.point.file_name().is_some_and(|pid| Path::new("/proc").join(pid).exists())
    }

    /// `ucx_vfs` also mounts a tree for itself.
    pub fn serves_a_job(&self) -> bool {
        self.is_alive() && !self.source.starts_with("ucx_vfs@")
    }
}

pub fn mounts_of(uid: u32) -> anyhow::Result<Vec<Mount>> {
    let trees = mountinfo::own()?.filter(|mount| mount.fs_type == "fuse.ucx_vfs");
    let theirs = trees.filter(|mount| mount.numeric_option("user_id") == Some(uid));
    Ok(theirs.map(|mount| Mount { point: mount.point, source: mount.source }).collect())
}

/// Unmounts the trees whose process is gone and that nothing serves, so never one of the user's other jobs.
pub fn clear(user: &User, tools: &Tools) -> anyhow::Result<()> {
    let dead: Vec<_> = mounts_of(user.uid)?.into_iter().filter(|mount| !mount.is_alive()).collect();
    user.act(|| {
        let unserved =
            |mount: &&Mount| matches!(rustix::fs::statfs(&mount.point), Err(Errno::NOTCONN | Errno::CONNABORTED));
        let mut stuck = 0;
        for mount in dead.iter().filter(unserved) {
            let mut unmount = Command::new("fusermount3");
            unmount.args(["-u", "-z", "--"]).arg(&mount.point).env_clear().env("PATH", tools.path()).current_dir("/");
            unmount.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
            // ucx_vfs may have been quicker.
            stuck += u64::from(std::fs::remove_dir(&mount.point).is_err() && unserved(&mount));
        }
        ensure!(stuck == 0, "fusermount3 could not unmount {stuck} of them");
        Ok(())
    })
}
