//! A report, put in the order in which it is shown: worst first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use model::report::{Counts, Job, Process, Qp, Report, Workload};

#[derive(Default)]
pub struct Node {
    /// Without its jobs and processes, which are in `groups`.
    pub report: Report,
    pub groups: Vec<Group>,
}

/// A job, or a user's processes that belong to none.
#[derive(Default)]
pub struct Group {
    pub job: Job,
    pub counts: Counts,
    pub ranks: Vec<Process>,
}

impl Group {
    /// How many of its processes cannot be seen into.
    pub fn unseen(&self) -> usize {
        self.ranks.iter().filter(|rank| unseen(rank)).count()
    }
}

pub fn unseen(process: &Process) -> bool {
    process.hides_queues()
}

/// Whether these are the same job, although one of them may not know the array form of its id.
pub fn identity(owner: &Workload) -> (Option<String>, u32) {
    (owner.name(), owner.uid)
}

impl Node {
    pub fn new(mut report: Report) -> Self {
        let mut groups = BTreeMap::<_, Group>::new();
        for process in std::mem::take(&mut report.processes) {
            let group = groups.entry(identity(&process.owner)).or_default();
            group.job.owner = process.owner.clone();
            group.counts += process.counts;
            group.ranks.push(process);
        }
        for job in std::mem::take(&mut report.jobs) {
            let group = groups.entry(identity(&job.owner)).or_default();
            group.job = job;
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        for group in &mut groups {
            group.ranks.sort_by_key(|rank| (Reverse(urgency(rank.counts, false, unseen(rank))), rank.rank, rank.pid));
        }
        groups.sort_by_cached_key(|group| Reverse(urgency(group.counts, group.job.quiet, group.unseen() > 0)));
        report.ports.sort_by_key(|port| (port.faults.is_empty(), port.faults.iter().min().copied()));
        sort(&mut report.qps);
        Self { report, groups }
    }
}

/// Leaves out how busy something is, or healthy rows would change places at every refresh.
fn urgency(counts: Counts, quiet: bool, unseen: bool) -> impl Ord {
    (counts.stuck, quiet, counts.suspect > 0, unseen, counts.unpolled > 0)
}

/// A report's QPs alone.
pub fn worst_first(mut report: Report) -> Vec<Qp> {
    sort(&mut report.qps);
    report.qps
}

fn sort(qps: &mut [Qp]) {
    let stalled = |qp: &Qp| qp.stalled_s.unwrap_or(0.0);
    qps.sort_by(|a, b| a.state.cmp(&b.state).then(stalled(b).total_cmp(&stalled(a))));
}
