//! Whether a SIGKILL was the kernel's, for want of memory. It counts each such kill in its victim's cgroup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::proc;
use model::units::Pid;

/// A kill counts for between one and two of these, as a large process can take many seconds to end.
const PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct OomCounters {
    files: BTreeMap<Pid, PathBuf>,
    counters: BTreeMap<PathBuf, Counter>,
}

struct Counter {
    /// The kills that are old, or have been put down to a process.
    accounted: u64,
    /// The last reading, and its time.
    last: (u64, Instant),
}

fn kills(file: &Path) -> Option<u64> {
    proc::number(&proc::read(file).ok()?, "oom_kill ")
}

/// The nearest cgroup of the process that has the memory controller, in version 1 or 2.
fn counter_file(pid: Pid) -> Option<PathBuf> {
    let cgroups = proc::read(format!("/proc/{pid}/cgroup")).ok()?;
    let of = |controller| cgroups.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(controller));
    let (root, cgroup, name) = match of("memory:/") {
        Some(cgroup) => ("/sys/fs/cgroup/memory", cgroup, "memory.oom_control"),
        None => ("/sys/fs/cgroup", of(":/")?, "memory.events"),
    };
    Path::new(cgroup).ancestors().map(|dir| Path::new(root).join(dir).join(name)).find(|file| file.exists())
}

impl OomCounters {
    pub fn follow(&mut self, pid: Pid, now: Instant) {
        let Some(file) = counter_file(pid) else { return };
        if !self.counters.contains_key(&file) {
            let Some(count) = kills(&file) else { return };
            self.counters.insert(file.clone(), Counter { accounted: count, last: (count, now) });
        }
        self.files.insert(pid, file);
    }

    pub fn refresh(&mut self, now: Instant) {
        self.counters.retain(|file, counter| {
            if now - counter.last.1 < PERIOD {
                return true;
            }
            counter.accounted = counter.accounted.max(counter.last.0);
            counter.last = (kills(file).unwrap_or(counter.last.0), now);
            self.files.values().any(|followed| followed == file)
        });
    }

    /// For a process that has ended. Says whether it `was_killed` for want of memory.
    pub fn forget(&mut self, pid: Pid, was_killed: bool) -> bool {
        let Some(file) = self.files.remove(&pid).filter(|_| was_killed) else { return false };
        let Some(counter) = self.counters.get_mut(&file) else { return false };
        let is_victim = kills(&file).is_some_and(|count| count > counter.accounted);
        counter.accounted += u64::from(is_victim);
        is_victim
    }
}
