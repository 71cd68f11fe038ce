//! The processes of a job that are not its ranks: its script, other steps, and whatever those have started.
//!
//! Reading a process's environment can block, so the daemon leaves this to the command that answers for a node.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::inspect::labels_of;
use super::labels::launcher;
use crate::proc::{self, Stat};
use model::report::{OtherProcess, Workload};
use model::units::Pid;

/// For how long they are watched.
const WINDOW: Duration = Duration::from_secs(2);
/// In that time: more CPU or more bytes than a launcher or a monitor needs while it waits.
const BUSY_CPU: Duration = Duration::from_millis(50);
const BUSY_BYTES: u64 = 256 << 10;
const MOST_PIDS: usize = 1 << 22;
const MOST_LISTED: usize = 64;

struct Sample {
    stat: Stat,
    bytes: u64,
}

impl Sample {
    fn take(pid: Pid) -> Option<Self> {
        let io = proc::read(format!("/proc/{pid}/io")).unwrap_or_default();
        let bytes = ["rchar:", "wchar:"].iter().filter_map(|key| proc::number(&io, key)).sum();
        Some(Self { stat: Stat::read(pid).filter(|stat| !stat.has_ended())?, bytes })
    }

    fn cpu(&self) -> Duration {
        self.stat.cpu + self.stat.children_cpu
    }

    /// On a crowded node, or on slow storage, a process can work and get little done.
    fn has_worked_since(&self, before: &Self) -> bool {
        let is_held_back = |sample: &Self| matches!(sample.stat.state, 'R' | 'D');
        self.cpu().saturating_sub(before.cpu()) >= BUSY_CPU
            || self.bytes.saturating_sub(before.bytes) >= BUSY_BYTES
            || is_held_back(self) && is_held_back(before)
    }
}

/// Those of the `wanted` jobs that work, or that have `QPWATCH_KEEP=1`.
pub fn find(
    wanted: impl Fn(&Workload) -> bool,
    ranks: &HashSet<Pid>,
    sysfs: &Path,
    job_variables: &[String],
) -> Vec<OtherProcess> {
    let own_uid = sys::user::own_uid();
    let first_sample = |pid: Pid| {
        let uid = std::fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        let sample = Sample::take(pid).filter(|_| own_uid == 0 || uid == own_uid)?;
        if sample.stat.is_kernel_thread() || sample.stat.command == "qpwatch" {
            return None;
        }
        let labels = labels_of(sys::live_thread(pid), sysfs, job_variables);
        let launcher = labels.workload.job.is_none().then(|| launcher(pid, &sample.stat));
        let owner = Workload { uid, launcher, ..labels.workload };
        let process =
            OtherProcess { pid, owner, command: sample.stat.command.clone(), works: false, keep: labels.keep };
        wanted(&process.owner).then_some((process, sample))
    };
    let pids = proc::numbered("/proc".into(), MOST_PIDS).unwrap_or_default().into_iter().map(Pid);
    let is_other = |pid: &Pid| !ranks.contains(pid) && pid.0 != std::process::id();
    let sampled: Vec<_> = pids.filter(is_other).filter_map(first_sample).collect();
    if !sampled.is_empty() {
        std::thread::sleep(WINDOW);
    }
    let judge = |(process, before): (OtherProcess, Sample)| {
        let works = match Sample::take(process.pid) {
            Some(after) => after.has_worked_since(&before),
            None => before.stat.state == 'R',
        };
        (works || process.keep).then_some(OtherProcess { works, ..process })
    };
    sampled.into_iter().filter_map(judge).take(MOST_LISTED).collect()
}
