//! FUSE mounts in every mount namespace, from `mountinfo`, which touches none of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Ids;
use super::process_table::ProcessTable;
use super::targets::Matcher;
use crate::mountinfo;
use model::units::Pid;
use sys::live_thread;

/// Between readings of another namespace's table: while it has a UCX process with no tree, and otherwise.
const WHILE_AWAITED: Duration = Duration::from_secs(1);
const WHILE_IN_USE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u32,
    /// The same in every namespace that has this mount.
    pub device: String,
    pub point: PathBuf,
    pub ucx: bool,
    /// The process that it was made for, as its `ucx_vfs` sees it.
    pub pid: Option<u32>,
    /// `ucx_vfs` mounts a tree for itself too.
    pub of_daemon: bool,
    /// Relative to the user namespace in which it was made.
    pub ids: Ids,
}

#[derive(Default)]
pub struct Mounts {
    pub own: Vec<Mount>,
    /// Kept open, as it signals changes. Another namespace's table would keep that namespace alive.
    table: Option<File>,
    pub foreign: BTreeMap<u64, (Instant, Vec<Mount>)>,
}

impl Mounts {
    /// Says whether any table has changed.
    pub fn update(&mut self, processes: &ProcessTable, matcher: &Matcher, whole_node: bool) -> bool {
        let mut changed = self.update_own();
        let has_foreign_mounts = self.foreign.values().any(|(_, mounts)| !mounts.is_empty());
        let may_have_changed = !processes.visited.is_empty() || has_foreign_mounts || matcher.awaits_any();
        if !whole_node || !may_have_changed {
            return changed;
        }
        // A table shows what is below its reader's root, so the process that matters most is asked.
        let mut viewers: BTreeMap<u64, (bool, bool, Pid)> = BTreeMap::new();
        for (pid, entry) in &processes.entries {
            let Some(namespace) =
                entry.identity.mount_namespace.filter(|namespace| Some(*namespace) != processes.own.mount_namespace)
            else {
                continue;
            };
            let viewer =
                (matcher.awaits(*pid), entry.details.as_ref().is_some_and(|details| details.uses_rdma()), *pid);
            viewers.entry(namespace).and_modify(|best| *best = viewer.max(*best)).or_insert(viewer);
        }
        self.foreign.retain(|namespace, (_, mounts)| {
            changed |= !mounts.is_empty() && !viewers.contains_key(namespace);
            viewers.contains_key(namespace)
        });
        for (namespace, (awaited, _, viewer)) in viewers {
            let known = self.foreign.get(&namespace);
            let due = known.is_none_or(|(read, mounts)| match read.elapsed() {
                age if awaited => age >= WHILE_AWAITED / 2,
                age => processes.visited.contains(&namespace) || !mounts.is_empty() && age >= WHILE_IN_USE,
            });
            let Some(table) =
                due.then(|| File::open(format!("/proc/{}/mountinfo", live_thread(viewer))).ok()).flatten()
            else {
                continue;
            };
            let mut mounts = parse(table);
            mounts.retain(|mount| mount.ucx);
            changed |= known.map_or(&[][..], |known| &known.1) != mounts;
            self.foreign.insert(namespace, (Instant::now(), mounts));
        }
        changed
    }

    fn update_own(&mut self) -> bool {
        let signalled =
            |table: &File| poll(&mut [PollFd::new(table, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0);
        if !self.table.as_ref().is_none_or(signalled) {
            return false;
        }
        self.table = self.table.take().or_else(|| File::open("/proc/self/mountinfo").ok());
        let Some(mut table) = self.table.as_ref() else { return false };
        let mounts = table.rewind().map(|()| parse(table)).unwrap_or_default();
        std::mem::replace(&mut self.own, mounts) != self.own
    }

    pub fn is_readable(&self) -> bool {
        self.table.is_some()
    }
}

/// The FUSE mounts of one table that no later one covers.
fn parse(table: impl Read) -> Vec<Mount> {
    let mounts = mountinfo::parse(table).filter_map(fuse_mount);
    let uppermost: BTreeMap<_, _> = mounts.map(|mount| (mount.point.clone(), mount)).collect();
    uppermost.into_values().collect()
}

fn fuse_mount(entry: mountinfo::Entry) -> Option<Mount> {
    if !entry.fs_type.starts_with("fuse") {
        return None;
    }
    let pid_in_source = entry.source.rsplit_once("pid:").and_then(|(_, pid)| pid.parse().ok());
    Some(Mount {
        id: entry.id,
        ucx: entry.fs_type == "fuse.ucx_vfs" && entry.root.as_os_str() == "/",
        pid: pid_in_source.or_else(|| entry.point.file_name()?.to_str()?.parse().ok()),
        of_daemon: entry.source.starts_with("ucx_vfs@"),
        ids: Ids { uid: entry.numeric_option("user_id")?, gid: entry.numeric_option("group_id")? },
        device: entry.device,
        point: entry.point,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_gives_the_uppermost_fuse_mounts_with_their_owners() {
        let table = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
            7 1 0:50 / /tmp/my\\040ucx/42 rw shared:3 - fuse.ucx_vfs old@pid:42 rw,user_id=1,group_id=1\n\
            8 7 0:51 / /tmp/my\\040ucx/42 rw - fuse.ucx_vfs a\\040pid:1@pid:42 rw,user_id=1001,group_id=100\n\
            9 1 0:52 / /mnt/\xff rw - fuse.sshfs host: rw,user_id=5,group_id=5\ncut - fuse";
        let mounts = parse(&table[..]);
        assert_eq!(
            mounts.iter().map(|mount| (mount.id, mount.ucx, mount.pid)).collect::<Vec<_>>(),
            [(9, false, None), (8, true, Some(42))]
        );
        assert_eq!((mounts[1].point.to_str(), mounts[1].ids), (Some("/tmp/my ucx/42"), Ids { uid: 1001, gid: 100 }));
    }
}
