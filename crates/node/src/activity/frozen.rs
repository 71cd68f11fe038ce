//! Whether a process is held still by a signal, a tracer or its cgroup.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::proc_fd_cache;
use crate::mountinfo;
use crate::proc::{self, Task};
use model::units::Pid;

/// A cgroup file system, and which of its directories is mounted.
struct Hierarchy {
    root: PathBuf,
    mount_point: PathBuf,
}

static FREEZER_V1: LazyLock<Option<Hierarchy>> =
    LazyLock::new(|| Hierarchy::find(|mount| mount.fs_type == "cgroup" && mount.has_option("freezer")));
static UNIFIED: LazyLock<Option<Hierarchy>> = LazyLock::new(|| Hierarchy::find(|mount| mount.fs_type == "cgroup2"));

impl Hierarchy {
    fn find(wanted: impl Fn(&mountinfo::Entry) -> bool) -> Option<Self> {
        let mount = mountinfo::own().ok()?.find(wanted)?;
        Some(Self { root: mount.root, mount_point: mount.point })
    }

    fn read(&self, group: &str, file: &str) -> Option<String> {
        // A path that leaves this cgroup namespace would lead out of the mount.
        let below = Path::new(group).strip_prefix(&self.root).ok().filter(|below| !below.starts_with(".."))?;
        proc::read(self.mount_point.join(below).join(file)).ok()
    }
}

/// Whether the process is stopped by a signal or a tracer, or frozen by its cgroup.
pub fn is_frozen(pid: Pid) -> bool {
    freeze_reason(pid).is_some()
}

/// What holds the process, in words.
pub fn freeze_reason(pid: Pid) -> Option<&'static str> {
    let mut task = Task::main(pid);
    let mut state = proc_fd_cache::state(task)?;
    if state == 'Z' {
        // The main thread can end before the others.
        task.tid = sys::live_thread(pid).0;
        state = proc_fd_cache::state(task)?;
    }
    let may_be_frozen = match state {
        'T' => return Some("stopped by a signal"),
        't' => return Some("stopped by a tracer"),
        // Linux 6.1 to 6.12 shows a thread in the old freezer as running, but with a place where it sleeps.
        'R' => FREEZER_V1.is_some() && proc_fd_cache::wchan(task).is_some(),
        'S' => proc_fd_cache::wchan(task).is_none_or(|place| place.contains("freez") || place.contains("signal")),
        _ => true,
    };
    (may_be_frozen && in_frozen_group(task)).then_some("frozen by its cgroup")
}

fn in_frozen_group(task: Task) -> bool {
    let is_frozen = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        if controllers.is_empty() {
            Some(proc::number(&UNIFIED.as_ref()?.read(group, "cgroup.events")?, "frozen")? == 1)
        } else {
            controllers.split(',').find(|name| *name == "freezer")?;
            Some(FREEZER_V1.as_ref()?.read(group, "freezer.state")?.starts_with("FR"))
        }
    };
    task.read("cgroup").is_ok_and(|groups| groups.lines().any(|line| is_frozen(line) == Some(true)))
}
