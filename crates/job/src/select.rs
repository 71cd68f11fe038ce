//! Which job is meant. An array's id means each of its tasks, which are jobs of their own.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;

use super::evidence::Evidence;
use super::record::{Outcome, Record, Stage};
use model::report::Workload;
use model::report::workload::whole_array;

/// One job to be judged.
#[derive(Debug, Default)]
pub struct Selection {
    pub workload: Workload,
    /// The raw ids of a heterogeneous job. A rank whose environment was cleaned knows only its own component's.
    pub components: Vec<String>,
    /// The hosts that the scheduler gave it.
    pub hosts: Vec<String>,
    /// The scheduler says so.
    pub has_ended: bool,
    pub outcome: Option<Outcome>,
}

impl Selection {
    fn of_record(record: &Record, uid: u32) -> Self {
        Self {
            workload: record.workload(uid),
            components: record.allocations.iter().map(|allocation| allocation.id.clone()).collect(),
            hosts: record.hosts(),
            has_ended: record.stage == Stage::Ended,
            outcome: record.outcome,
        }
    }

    pub fn covers(&self, other: &Workload) -> bool {
        let own = &self.workload;
        let is_same_job = own.job == other.job || other.job.as_ref().is_some_and(|id| self.components.contains(id));
        own.uid == other.uid && is_same_job && (own.launcher.is_none() || own.launcher == other.launcher)
    }
}

/// The job that was asked for, or the tasks of the array. Empty if neither the scheduler nor a node speaks of it.
pub fn select(evidence: &Evidence) -> anyhow::Result<Vec<Selection>> {
    let of_record = |record| Some(Selection::of_record(record, evidence.uid?));
    let mut selected: Vec<_> = evidence.scheduled.iter().filter_map(of_record).collect();
    if !selected.is_empty() && !selected.iter().any(|job| is_whole_array(evidence, &job.workload)) {
        return Ok(selected);
    }
    // The scheduler forgets an array's first tasks while its last ones run.
    let scheduled: BTreeSet<_> = evidence.scheduled.iter().map(|record| record.id.as_str()).collect();
    let claimed = claimed(evidence);
    let is_one_array = |first: &Workload| {
        let is_sibling =
            |job: &Workload| job.uid == first.uid && (evidence.id.is_some() || job.array() == first.array());
        claimed.iter().any(|job| job.array().is_some()) && claimed.iter().all(is_sibling)
    };
    if claimed.len() > 1 && !is_one_array(&claimed[0]) {
        let name = |job: &Workload| format!("{} of uid {}", job.name().unwrap_or("no job".into()), job.uid);
        let names = claimed.iter().take(10).map(name).collect::<Vec<_>>().join(", ");
        let remedy = if evidence.id.is_some() { "choose the owner with --user" } else { "name one" };
        bail!("there are {} jobs ({names}): {remedy}", claimed.len());
    }
    let unscheduled = claimed.into_iter().filter(|job| job.job.as_deref().is_none_or(|id| !scheduled.contains(id)));
    selected.extend(unscheduled.map(|workload| Selection { workload, ..Selection::default() }));
    Ok(selected)
}

/// Whether the id that was asked for is that of this task's array.
pub fn is_whole_array(evidence: &Evidence, task: &Workload) -> bool {
    evidence.id.as_deref().is_some_and(|id| task.array() == Some(whole_array(id)))
}

/// The jobs in the reports that fit what was asked for, each once.
fn claimed(evidence: &Evidence) -> Vec<Workload> {
    let mut fitting = BTreeSet::new();
    let mut launchers_share_a_node = false;
    for report in &evidence.reports {
        let is_component = |id: &str| report.summary.as_ref().is_some_and(|it| it.component.as_deref() == Some(id));
        let mut here: BTreeSet<_> = report.workloads().collect();
        here.retain(|job| evidence.uid.is_none_or(|uid| uid == job.uid));
        here.retain(|job| evidence.id.as_deref().is_none_or(|id| job.is_called(id) || is_component(id)));
        launchers_share_a_node |= here.iter().filter(|job| job.job.is_none() && job.launcher.is_some()).count() > 1;
        fitting.extend(here);
    }
    // With no scheduler, one job has another launcher on each node.
    let launchers_tell_jobs_apart = launchers_share_a_node || fitting.len() == 1 || evidence.reports.len() == 1;
    let mut jobs = BTreeMap::new();
    // In this order a job's alias comes after its lack of one, and is kept.
    for job in fitting {
        let launcher = job.launcher.filter(|_| job.job.is_none() && launchers_tell_jobs_apart);
        jobs.insert((&job.job, job.uid, launcher), Workload { launcher, ..job.clone() });
    }
    jobs.into_values().collect()
}
