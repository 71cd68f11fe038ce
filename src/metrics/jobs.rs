//! The series of each job. Users choose job ids, so their number and length are bounded here.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::page::{Labels, Page, label_value, with};
use model::report::{Counts, JobState, Process, Report, Visibility, Workload};

/// All that one `job_id` and `uid` stand for on this node.
#[derive(Default)]
struct Share {
    counts: Counts,
    processes: BTreeMap<Visibility, u32>,
    states: BTreeMap<JobState, u32>,
    out_of_sight: u32,
    quiet: bool,
    quiet_s: Option<f64>,
}

impl Share {
    fn urgency(&self) -> impl Ord + use<> {
        (self.counts.stuck > 0, self.quiet, self.out_of_sight > 0, self.counts.total())
    }
}

/// A launcher's name holds a pid, so all of a user's work outside the scheduler shares the empty id.
pub(super) fn labels(owner: &Workload) -> Labels {
    vec![("job_id", label_value(owner.job.as_deref().unwrap_or_default())), ("uid", owner.uid.to_string())]
}

/// Most urgent first.
fn shares(report: &Report, out_of_sight: &[&Process]) -> Vec<(Labels, Share)> {
    let mut shares = BTreeMap::<Labels, Share>::new();
    for process in &report.processes {
        let share = shares.entry(labels(&process.owner)).or_default();
        share.counts += process.counts;
        *share.processes.entry(process.visibility).or_default() += 1;
    }
    for process in out_of_sight {
        shares.entry(labels(&process.owner)).or_default().out_of_sight += 1;
    }
    for job in &report.jobs {
        let share = shares.entry(labels(&job.owner)).or_default();
        *share.states.entry(job.state).or_default() += 1;
        share.quiet |= job.quiet;
        share.quiet_s = share.quiet_s.into_iter().chain(job.quiet_s).reduce(f64::max);
    }
    let mut shares = Vec::from_iter(shares);
    shares.sort_by_key(|(_, share)| Reverse(share.urgency()));
    shares
}

/// A count of zero gets no series: jobs come and go, and every new series costs the server.
pub fn add(page: &mut Page, report: &Report, out_of_sight: &[&Process], max_jobs: usize) {
    let mut shares = shares(report, out_of_sight);
    let omitted = shares.len().saturating_sub(max_jobs);
    shares.truncate(max_jobs);
    page.gauge("jobs_omitted", "Jobs beyond max_jobs, which have no series of their own", omitted as f64);

    let qps = shares.iter().flat_map(|(job, share)| {
        let present = share.counts.each().filter(|(_, count)| *count > 0);
        present.map(move |(state, count)| (with(job, "state", state), count as f64))
    });
    page.gauges("job_qps", "The job's QPs on this node, by state", qps);

    let processes = shares.iter().flat_map(|(job, share)| {
        share.processes.iter().map(move |(visibility, count)| (with(job, "visibility", visibility), f64::from(*count)))
    });
    page.gauges("job_processes", "The job's processes on this node, by visibility", processes);

    let unseen = shares.iter().filter(|(_, share)| share.out_of_sight > 0);
    let unseen = unseen.map(|(job, share)| (job.clone(), f64::from(share.out_of_sight)));
    page.gauges("job_processes_out_of_sight", "The job's processes whose queues can no longer be read", unseen);

    let states = shares.iter().flat_map(|(job, share)| {
        share.states.iter().map(move |(state, count)| (with(job, "state", state), f64::from(*count)))
    });
    page.gauges("job_state", "Present for the state that the job has on this node", states);

    // A 0 says that this node does not agree that the job hangs, so the leftovers of ended processes get none.
    let running = shares.iter().filter(|(_, share)| !share.states.is_empty());
    let quiet = running.map(|(job, share)| (job.clone(), f64::from(share.quiet)));
    page.gauges("job_quiet", "1 if the job has made no progress on this node for long enough to warn of", quiet);

    let quiet_s = shares.iter().filter_map(|(job, share)| Some((job.clone(), share.quiet_s?)));
    page.gauges("job_quiet_seconds", "How long the job has had neither traffic nor work on this node", quiet_s);
}
