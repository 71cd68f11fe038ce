//! The processes that work for a rank, such as a `gzip` that it waits for.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use crate::proc::{self, Stat, Task};
use model::units::Pid;
use sys::pool::lock;

const MOST_DESCENDANTS: usize = 256;
/// Of each process, so many threads are asked for their children.
const MOST_THREADS: usize = 256;

static REPORTED: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

/// A process that is reported itself works for no other. A launcher's ranks may spin while they hang.
pub fn set_reported(pids: BTreeSet<Pid>) {
    *lock(&REPORTED) = pids;
}

pub fn descendants(pid: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (children(pid), 0);
    while next < found.len() && found.len() < MOST_DESCENDANTS {
        found.extend(children(found[next]));
        next += 1;
    }
    found.truncate(MOST_DESCENDANTS);
    found
}

fn children(pid: Pid) -> Vec<Pid> {
    let mut children = Vec::new();
    for tid in proc::numbered(format!("/proc/{pid}/task"), MOST_THREADS).unwrap_or_default() {
        let list = Task { pid, tid }.read("children").unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(|child| child.parse().ok()).map(Pid));
    }
    let reported = lock(&REPORTED);
    children.retain(|child| !reported.contains(child));
    children
}

/// That of the descendants, and of those that have ended.
pub fn cpu_time(pid: Pid, descendants: &[Pid]) -> Duration {
    let living = descendants.iter().filter_map(|pid| Stat::read(*pid)).map(|stat| stat.cpu + stat.children_cpu);
    living.chain(Stat::read(pid).map(|stat| stat.children_cpu)).sum()
}
