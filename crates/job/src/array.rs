//! One verdict for a job array. Each task is judged alone, so that one that works hides none that hangs.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::evidence::Evidence;
use super::node_report::NodeReport;
use super::select::Selection;
use super::settings::Settings;
use super::verdict::{MOST_STALLS, Task, Verdict};
use super::{groups, judge};
use model::report::{SCHEMA, Status, Suspect};

pub fn judge(evidence: &Evidence, tasks: &[Selection], settings: &Settings) -> Verdict {
    let index = Index::new(&evidence.reports);
    let given: HashSet<_> = evidence.hosts.iter().collect();
    let judge_task = |task: &Selection| {
        let is_asked = |host: &&String| given.is_empty() || given.contains(host);
        let hosts: Vec<_> = task.hosts.iter().filter(is_asked).cloned().collect();
        judge::judge(evidence, task, &index.reports_of(task, &hosts), &hosts, settings)
    };
    let mut verdicts: Vec<_> = tasks.iter().map(judge_task).collect();
    verdicts.sort_by_key(|task| (Reverse(task.status), !task.hung, task.since));

    let array = tasks.iter().find_map(|task| task.workload.array()).map(String::from);
    let has_task =
        |report: &&NodeReport| report.workloads().any(|job| job.array().is_some() && job.array() == array.as_deref());
    let nodes: HashSet<_> = evidence.reports.iter().filter(has_task).map(|report| &report.host).collect();
    let mut whole = Verdict {
        schema: SCHEMA,
        name: array.clone(),
        job: array,
        uid: tasks.first().map(|task| task.workload.uid),
        complete: true,
        ended: !evidence.has_pending_tasks,
        nodes: nodes.len() as u64,
        ..Verdict::default()
    };
    verdicts.into_iter().for_each(|task| add_task(&mut whole, task));
    add_silent_hosts(&mut whole, evidence, &index);
    if evidence.has_pending_tasks {
        whole.notes.push("further tasks of the array have not started".into());
    }
    whole
}

/// Tasks are added worst first, and so are their suspects and stalls.
fn add_task(whole: &mut Verdict, task: Verdict) {
    whole.tasks.push(Task {
        job: task.job.clone(),
        job_alias: task.job_alias.clone(),
        status: task.status,
        complete: task.complete,
        hung: task.hung,
        ended: task.ended,
        text: super::print::finding(&task),
    });
    if whole.tasks.len() == 1 {
        (whole.end, whole.unreachable) = (task.end, task.unreachable);
    }
    whole.status = whole.status.max(task.status);
    whole.complete &= task.complete;
    whole.doubt = whole.doubt.take().or(task.doubt.clone());
    whole.actions.extend(task.actions.iter().cloned());
    whole.certain = (whole.tasks.len() == 1 || whole.certain) && task.certain;
    whole.hung |= task.hung;
    whole.condition = whole.condition.min(task.condition);
    whole.ended &= task.ended;
    whole.state = whole.state.min(task.state);
    whole.since = whole.since.into_iter().chain(task.since).min();
    whole.watched = whole.watched.into_iter().chain(task.watched).reduce(f64::min);
    whole.ranks += task.ranks;
    whole.stuck += task.stuck;
    whole.silent.extend(task.silent);
    groups::add(&mut whole.groups, task.groups);

    let name = task.name.unwrap_or_default();
    let of_task = Some(name.clone());
    whole.suspects.extend(task.suspects.into_iter().map(|suspect| Suspect {
        task: of_task.clone(),
        group: None,
        ..suspect
    }));
    whole.notes.extend(task.notes.into_iter().map(|note| format!("{name}: {note}")));
    whole.stalls_omitted = whole.stalls_omitted.saturating_add(task.stalls_omitted);
    for mut stall in task.stalls {
        stall.task.clone_from(&of_task);
        if whole.stalls.len() < MOST_STALLS {
            whole.stalls.push(stall);
        } else {
            whole.stalls_omitted = whole.stalls_omitted.saturating_add(1);
        }
    }
}

/// Hosts that were named or that failed, where nothing says which tasks they had.
fn add_silent_hosts(whole: &mut Verdict, evidence: &Evidence, index: &Index) {
    let expected = evidence.hosts.iter().chain(evidence.no_answers.keys());
    let missing = expected.filter(|host| !index.by_host.contains_key(host.as_str()));
    let mut silent: BTreeSet<_> = std::mem::take(&mut whole.silent).into_iter().collect();
    for host in missing.filter(|host| silent.insert(host.to_string())) {
        let reason = evidence.no_answers.get(host).map_or("did not answer", |no_answer| &no_answer.reason);
        whole.notes.push(format!("{host} {reason}"));
        whole.status = whole.status.max(Status::Unknown);
        whole.complete = false;
    }
    whole.silent = silent.into_iter().collect();
}

/// Finds a task's reports without going through those of all the others.
struct Index<'a> {
    reports: &'a [NodeReport],
    by_job: HashMap<&'a str, BTreeSet<usize>>,
    /// Summaries are left out, as each is of one task.
    by_host: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Index<'a> {
    fn new(reports: &'a [NodeReport]) -> Self {
        let mut index = Self { reports, by_job: HashMap::new(), by_host: HashMap::new() };
        for (place, report) in reports.iter().enumerate() {
            index.by_host.entry(&report.host).or_default().extend(report.summary.is_none().then_some(place));
            for job in report.workloads().filter_map(|workload| workload.job.as_deref()) {
                index.by_job.entry(job).or_default().insert(place);
            }
        }
        index
    }

    fn reports_of(&self, task: &Selection, hosts: &[String]) -> Vec<&'a NodeReport> {
        let mut places = task.workload.job.as_deref().and_then(|job| self.by_job.get(job)).cloned().unwrap_or_default();
        // A node's present report says nothing of a task that has left it.
        if !task.has_ended {
            places.extend(hosts.iter().filter_map(|host| self.by_host.get(host.as_str())).flatten());
        }
        places.into_iter().map(|place| &self.reports[place]).collect()
    }
}
