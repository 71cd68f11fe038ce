//! The pure merge: every node's report on a job goes in, and one verdict comes out.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::Serialize;

use super::array::{self, Task};
use super::evidence::{Evidence, Excuse};
use super::node_report::NodeReport;
use super::part::Part;
use super::scheduler::hostlist;
use super::select::{self, Selection};
use super::summary::Stall;
use super::suspects::{self, Group, Scene, Suspect};
use crate::report::port::PortFault;
use crate::report::{Activity, EventKind, JobState, SCHEMA, Status, text};
use crate::units::Span;
use crate::watch::Settings;

pub const MOST_STALLS: usize = 1000;
/// Saved reports count as one look at the job if they are this close. Gathering them by hand takes minutes.
const LONGEST_SPREAD: SignedDuration = SignedDuration::from_mins(15);

/// One job across all its nodes.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Verdict {
    pub schema: u32,
    /// The raw id, or the array's.
    pub job: Option<String>,
    /// For one task of an array: its id in array form.
    pub job_alias: Option<String>,
    /// What the user calls the job.
    #[serde(skip)]
    pub name: Option<String>,
    pub uid: Option<u32>,
    pub status: Status,
    pub complete: bool,
    /// Why nothing of the job could be seen, as the end of a sentence that begins with the job.
    pub reason: Option<String>,
    /// The job has been quiet, with no rank working on any node that answered.
    pub hung: bool,
    /// Every report is a summary, so the verdict is of the job as it was last seen.
    pub ended: bool,
    pub state: JobState,
    /// When the earliest stall or silence that still lasts began.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// How many nodes answered.
    pub nodes: u64,
    pub ranks: u64,
    /// The hosts that did not answer.
    pub silent: Vec<String>,
    /// Likeliest first; empty when the evidence points nowhere.
    pub suspects: Vec<Suspect>,
    /// The ranks by what they do, largest group first.
    pub groups: Vec<Group>,
    /// How many QPs are stuck, or were at the end.
    pub stuck: u64,
    /// Up to 1,000: those that last before those that recovered, earliest first.
    pub stalls: Vec<HostStall>,
    pub stalls_omitted: u64,
    /// The smallest share of the job's time for which a node watched it, from 0 to 1. Only summaries tell.
    pub watched: Option<f64>,
    /// What could not be seen, and which port counters grew.
    pub notes: Vec<String>,
    /// For an array: its tasks that have started, worst first.
    pub tasks: Vec<Task>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct HostStall {
    pub host: String,
    /// In the verdict on an array: whose stall it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(flatten)]
    pub stall: Stall,
}

pub fn merge(mut evidence: Evidence, settings: &Settings) -> anyhow::Result<Verdict> {
    evidence.use_given_host_names();
    let selected = select::select(&evidence)?;
    let mut verdict = match &selected[..] {
        [] => not_found(&evidence),
        [job] if !evidence.has_pending_tasks => {
            let reports: Vec<_> = evidence.reports.iter().collect();
            let mut verdict = judge(&evidence, job, &reports, &expected_hosts(&evidence, &job.hosts), settings);
            if evidence.id.is_some() && !select::is_whole_array(&evidence, &job.workload) {
                verdict.name.clone_from(&evidence.id);
            }
            verdict
        }
        tasks => array::judge(&evidence, tasks, settings),
    };
    if !evidence.gaps.is_empty() {
        verdict.status = verdict.status.max(Status::Unknown);
        verdict.complete = false;
        verdict.notes.splice(..0, evidence.gaps);
    }
    Ok(verdict)
}

/// The hosts that the user or else the scheduler named, and those that are known to have failed.
fn expected_hosts(evidence: &Evidence, scheduled: &[String]) -> Vec<String> {
    let named = if evidence.hosts.is_empty() { scheduled } else { &evidence.hosts };
    let mut seen = HashSet::new();
    named.iter().chain(evidence.excuses.keys()).filter(|host| seen.insert(*host)).cloned().collect()
}

/// Neither the scheduler nor any node speaks of the job.
fn not_found(evidence: &Evidence) -> Verdict {
    let answered: HashSet<_> = evidence.reports.iter().map(|report| report.host.as_str()).collect();
    let silent = silent(evidence, &expected_hosts(evidence, &[]), &answered, &Excuse::new("did not answer"));
    let scene = Scene { groups: &[], held_up: false, suspended: false };
    let unsearched = evidence.reports.iter().filter_map(|report| {
        let finding = super::part::unsearched(report)?;
        Some(format!("{}: {}", report.host, finding.text))
    });
    let reason = match (&evidence.obstacle, &evidence.id) {
        (Some(obstacle), _) => Some(obstacle.clone()),
        (None, Some(_)) if silent.is_empty() => {
            let nodes = text::count(answered.len() as u64, "node");
            Some(format!("was not found on the {nodes} that answered: check the id, and the job's nodes (--hosts)"))
        }
        (None, _) => None,
    };
    Verdict {
        schema: SCHEMA,
        job: evidence.id.clone(),
        name: evidence.id.clone(),
        uid: evidence.uid,
        status: Status::Unknown,
        reason,
        nodes: answered.len() as u64,
        suspects: suspects::find(&[], &silent, &scene),
        notes: refusals(&silent).into_iter().chain(unsearched).collect(),
        silent: silent.into_iter().map(|(host, _)| host).collect(),
        ..Verdict::default()
    }
}

/// The verdict on one job, from the reports that may speak of it. `hosts` should each have given one.
pub fn judge(
    evidence: &Evidence,
    job: &Selection,
    reports: &[&NodeReport],
    hosts: &[String],
    settings: &Settings,
) -> Verdict {
    let mut notes = Vec::new();
    let parts = parts(reports, job, hosts, settings, &mut notes);
    let outdated = if evidence.is_saved { outdated(&parts) } else { Vec::new() };
    let has_summaries = job.has_ended || parts.iter().any(|part| part.report.summary.is_some());
    let usual_excuse = match &evidence.usual_excuse {
        Some(reason) => Excuse::of_asking(reason),
        // With no summary from any node, it is the epilog or a shared directory that is missing.
        None if has_summaries && parts.is_empty() => {
            Excuse::of_asking("left no summary here: see `[hook] summary_dir`")
        }
        None if has_summaries => Excuse::new("left no summary here"),
        None => Excuse::new("did not answer"),
    };
    let hosts = if hosts.is_empty() { &listed_hosts(&parts) } else { hosts };
    let silent = silent(evidence, hosts, &parts.iter().map(Part::host).collect(), &usual_excuse);
    let gaps = !outdated.is_empty();
    notes.extend(outdated);
    notes.extend(refusals(&silent));
    let present = || parts.iter().filter(|part| !part.is_empty());
    let ranks = || parts.iter().flat_map(|part| &part.ranks);

    let mut stalls: Vec<_> =
        parts.iter().flat_map(|part| part.stalls.iter().map(|stall| (part.host(), stall))).collect();
    stalls.sort_by_key(|(_, stall)| (stall.recovered(), stall.kind != EventKind::Stuck, stall.since));
    // A silence is judged from the job's state at the end, and a process that does not answer is a suspect.
    let of_qp = |stall: &&Stall| !matches!(stall.kind, EventKind::Quiet | EventKind::Unresponsive);
    let lasting = || stalls.iter().map(|(_, stall)| *stall).filter(|stall| !stall.recovered()).filter(of_qp);
    let stuck = lasting().filter(|stall| stall.kind == EventKind::Stuck).count() as u64;

    let quiet = || parts.iter().filter(|part| part.quiet);
    // A node that worked until a moment ago may be about to release all the others.
    let rest = (quiet().map(Part::quiet_s).fold(0.0, f64::max) / 2.0).min(settings.quiet_after.0.as_secs_f64());
    let hung = quiet().next().is_some() && present().all(|part| part.at_rest(rest));
    let state = state(&parts);
    let groups = suspects::groups(ranks().map(|rank| (rank.activity, rank.library.as_deref())));
    let held_up = lasting().next().is_some()
        || quiet().next().is_some()
        || (state != JobState::Communicating && groups.iter().any(|group| group.activity == Activity::Polling));
    let scene = Scene { groups: &groups, held_up, suspended: state == JobState::Suspended };
    let suspects = suspects::find(&parts, &silent, &scene);

    let faulty_ports = || present().flat_map(Part::ports).filter(|port| !port.faults.is_empty());
    let warned = || parts.iter().filter_map(|part| Some(format!("{}: {}", part.host(), part.warning?)));
    let unseen = present().next().is_none();
    let status =
        if stuck > 0 || hung || faulty_ports().any(|port| port.required && port.faults.contains(&PortFault::Down)) {
            Status::Critical
        } else if lasting().next().is_some()
            || quiet().next().is_some()
            || faulty_ports().next().is_some()
            || warned().next().is_some()
        {
            Status::Warning
        } else if gaps || unseen || !silent.is_empty() || parts.iter().any(|part| part.blind) {
            Status::Unknown
        } else {
            Status::Ok
        };
    let complete = !gaps && !unseen && silent.is_empty() && parts.iter().all(|part| !part.incomplete);
    notes.extend(warned());
    notes.extend(blind_spots(&parts));
    notes.extend(parts.iter().filter(|part| part.report.summary.is_some()).flat_map(|part| {
        part.ports().filter_map(super::print::growth).map(|growth| format!("{}: {growth}", part.host()))
    }));

    let histories = || parts.iter().filter_map(|part| Some((part.report, part.report.summary.as_ref()?)));
    let shares = histories().map(|(report, history)| {
        let length = history.ended.unwrap_or(report.time).duration_since(history.started).as_secs_f64();
        ((history.watched_s / length.max(0.1)).clamp(0.0, 1.0) * 100.0).round() / 100.0
    });
    let omitted = histories().fold(0, |sum: u64, (_, history)| sum.saturating_add(history.stalls_omitted));
    let listed = stalls.iter().take(MOST_STALLS);
    let workload = &job.workload;
    let job_alias = workload.job_alias.clone().filter(|_| workload.array().is_some());
    Verdict {
        schema: SCHEMA,
        job: workload.name().or(evidence.id.clone()),
        name: job_alias.clone().or(workload.name()),
        job_alias,
        uid: Some(workload.uid),
        reason: evidence.obstacle.clone().filter(|_| unseen),
        status,
        complete,
        hung,
        ended: has_summaries && histories().count() == parts.len(),
        state,
        since: lasting().map(|stall| stall.since).chain(quiet().map(Part::silent_since)).min(),
        nodes: parts.len() as u64,
        ranks: ranks().count() as u64,
        silent: silent.into_iter().map(|(host, _)| host).collect(),
        suspects,
        groups,
        stuck,
        stalls: listed
            .map(|(host, stall)| HostStall { host: (*host).into(), task: None, stall: (*stall).clone() })
            .collect(),
        stalls_omitted: omitted.saturating_add(stalls.len().saturating_sub(MOST_STALLS) as u64),
        watched: shares.reduce(f64::min),
        notes,
        tasks: Vec::new(),
    }
}

/// Each node's latest report on the job's latest run.
fn parts<'a>(
    reports: &[&'a NodeReport],
    job: &Selection,
    hosts: &[String],
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Vec<Part<'a>> {
    let expected: HashSet<_> = hosts.iter().map(String::as_str).collect();
    let ours = |part: &Part| match &part.report.summary {
        Some(history) => job.covers(&history.owner),
        None => !part.is_empty() || part.blind || expected.contains(part.host()),
    };
    let mut parts: Vec<_> = reports.iter().map(|report| Part::new(report, job, settings)).filter(ours).collect();
    // Not every Slurm tells the epilog which run it ends, so the runs are told apart by time.
    let histories = || parts.iter().filter_map(|part| part.report.summary.as_ref());
    let mut nodes_of = BTreeMap::new();
    let has_moved = histories().any(|it| *nodes_of.entry(&it.component).or_insert(&it.nodes) != &it.nodes);
    if has_moved || histories().any(|history| history.run > 0) {
        let begun = histories().filter(|it| Some(it.started) < it.ended).map(|history| history.started).max();
        parts.retain(|part| Some(part.report.time) >= begun);
        notes.push(
            "the job was requeued; this is its last run, and --from reads the summaries of an earlier one".into(),
        );
    }
    // Components that share a node leave the same summary, unless the daemon took them for different jobs.
    let source = |part: &Part<'a>| {
        let is_component = part.report.summary.as_ref().is_some_and(|history| history.component.is_some());
        let seen_as = part.report.processes.first().and_then(|process| process.owner.job.as_deref());
        (part.host(), seen_as.filter(|_| is_component))
    };
    parts.sort_by_key(|part| (source(part), std::cmp::Reverse(part.report.time)));
    parts.dedup_by_key(|part| source(part));
    parts
}

/// Names each report that is too old to stand beside the newest. A summary's time is when the job left its node.
fn outdated(parts: &[Part]) -> Vec<String> {
    let reports = || parts.iter().map(|part| part.report).filter(|report| report.summary.is_none());
    let Some(newest) = reports().map(|report| report.time).max() else { return Vec::new() };
    let note = |report: &NodeReport| {
        let age = newest.duration_since(report.time);
        (age > LONGEST_SPREAD).then(|| {
            let (host, time, age) = (&report.host, report.time, Span::of(age.as_secs_f64().round()));
            format!("the report of {host} is from {time:.0}, {age} before the newest: save it again, or set its clock")
        })
    };
    reports().filter_map(note).collect()
}

/// The job's nodes, as the latest summary of each component lists them.
fn listed_hosts(parts: &[Part]) -> Vec<String> {
    let mut summaries: Vec<_> =
        parts.iter().filter_map(|part| Some((part.report.time, part.report.summary.as_ref()?))).collect();
    summaries.sort_by_key(|(time, _)| *time);
    let latest: BTreeMap<_, _> =
        summaries.iter().filter_map(|(_, history)| Some((&history.component, history.nodes.as_deref()?))).collect();
    hostlist::expand(&latest.into_values().collect::<Vec<_>>().join(",")).unwrap_or_default()
}

/// The hosts that gave no report, each with the reason.
fn silent(evidence: &Evidence, hosts: &[String], answered: &HashSet<&str>, usual: &Excuse) -> Vec<(String, Excuse)> {
    let excuse = |host| evidence.excuses.get(host).unwrap_or(usual).clone();
    hosts.iter().filter(|host| !answered.contains(host.as_str())).map(|host| (host.clone(), excuse(host))).collect()
}

/// One line for the silent hosts that are no suspects, since it was the asking that failed.
fn refusals(silent: &[(String, Excuse)]) -> Option<String> {
    let refused: Vec<_> = silent.iter().filter(|(_, excuse)| !excuse.blames_node).collect();
    let (host, excuse) = refused.first()?;
    let others = match refused.len() as u64 - 1 {
        0 => String::new(),
        others => format!(" (and {})", text::count(others, "other node")),
    };
    Some(format!("{host}{others} {}", excuse.reason))
}

/// The liveliest state of any node. A job is suspended only if it is so everywhere.
fn state(parts: &[Part]) -> JobState {
    let states = || parts.iter().filter(|part| !part.is_empty()).map(Part::state);
    match states().min() {
        Some(JobState::Suspended) if states().any(|state| state == JobState::Unknown) => JobState::Unknown,
        state => state.unwrap_or_default(),
    }
}

fn blind_spots(parts: &[Part]) -> Vec<String> {
    let mut spots: BTreeMap<String, (u64, &str)> = BTreeMap::new();
    for part in parts.iter().filter(|part| part.incomplete) {
        spots.entry(part.blind_spot()).or_insert((0, part.host())).0 += 1;
    }
    let line = |(what, (nodes, host))| {
        format!("{what} on {}, such as {host}: see `qpwatch doctor` there", text::count(nodes, "node"))
    };
    spots.into_iter().map(line).collect()
}
