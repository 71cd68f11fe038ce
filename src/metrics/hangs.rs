//! The series of hung jobs. Only the node that has raised `hung` has them, so a sum over nodes counts each job once.

use super::jobs::labels;
use super::page::{Page, with};
use model::report::Workload;

#[derive(Default)]
pub struct Hangs {
    pub jobs: Vec<HungJob>,
    /// Since the daemon started: each hang's length, times its job's nodes.
    pub lost_node_s: f64,
}

pub struct HungJob {
    pub owner: Workload,
    pub certain: bool,
}

pub fn add(page: &mut Page, hangs: &Hangs, max_jobs: usize) {
    let count = |certain: bool| hangs.jobs.iter().filter(|job| job.certain == certain).count() as f64;
    let counts = [true, false].map(|certain| (with(&[], "certain", certain), count(certain)));
    page.gauges("hung_jobs", "Jobs that this node has found hung on all their nodes", counts);
    page.counters(
        "hung_node_seconds",
        "Time that those jobs were hung, times their nodes",
        [(Vec::new(), hangs.lost_node_s)],
    );
    let mut jobs: Vec<_> = hangs.jobs.iter().map(|job| (labels(&job.owner), 1.0)).collect();
    jobs.dedup();
    page.gauges("job_hung", "Present while the job is hung", jobs.into_iter().take(max_jobs));
}
