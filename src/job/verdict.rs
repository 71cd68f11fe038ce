//! The pure merge: every node's account of a job goes in, and one verdict comes out.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::account::Account;
use super::part::{self, Part};
use super::summary::Stall;
use super::suspects::{self, Group, Scene, Suspect};
use crate::report::port::PortFault;
use crate::report::{Activity, EventKind, JobState, SCHEMA, Status, Workload, text};
use crate::watch::Settings;

const MOST_STALLS: usize = 1000;

/// One job across all its nodes.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Verdict {
    pub schema: u32,
    pub job: Option<String>,
    pub uid: Option<u32>,
    pub status: Status,
    pub complete: bool,
    /// The job has been quiet, with no rank working on any node that answered.
    pub hung: bool,
    /// Every account is a summary, so the verdict is of the job as it was last seen.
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
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct HostStall {
    pub host: String,
    #[serde(flatten)]
    pub stall: Stall,
}

/// What was gathered of a job.
#[derive(Debug, Default)]
pub struct Evidence {
    pub id: Option<String>,
    pub uid: Option<u32>,
    pub accounts: Vec<Account>,
    /// The hosts that should have given an account.
    pub hosts: Vec<String>,
    /// Why some of them did not.
    pub excuses: BTreeMap<String, String>,
    /// Whatever else could not be read.
    pub gaps: Vec<String>,
}

pub fn merge(mut evidence: Evidence, settings: &Settings) -> anyhow::Result<Verdict> {
    let chosen = part::choose(&evidence.accounts, evidence.id.as_deref(), evidence.uid)?;
    let mut notes = std::mem::take(&mut evidence.gaps);
    let gaps = !notes.is_empty();
    let parts = chosen.as_ref().map_or(Vec::new(), |owner| parts(&evidence, owner, settings, &mut notes));
    let silent = silent(&evidence, &parts);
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
    notes.extend(parts.iter().filter(|part| part.account.summary.is_some()).flat_map(|part| {
        part.ports().filter_map(super::print::growth).map(|growth| format!("{}: {growth}", part.host()))
    }));

    let histories = || parts.iter().filter_map(|part| Some((part.account, part.account.summary.as_ref()?)));
    let shares = histories().map(|(account, history)| {
        let length = history.ended.unwrap_or(account.time).duration_since(history.started).as_secs_f64();
        ((history.watched_s / length.max(0.1)).clamp(0.0, 1.0) * 100.0).round() / 100.0
    });
    let omitted = histories().fold(0, |sum: u64, (_, history)| sum.saturating_add(history.stalls_omitted));
    let listed = stalls.iter().take(MOST_STALLS);
    Ok(Verdict {
        schema: SCHEMA,
        job: chosen.as_ref().and_then(Workload::name).or(evidence.id.clone()),
        uid: chosen.map(|owner| owner.uid).or(evidence.uid),
        status,
        complete,
        hung,
        ended: !parts.is_empty() && histories().count() == parts.len(),
        state,
        since: lasting().map(|stall| stall.since).chain(quiet().map(Part::silent_since)).min(),
        nodes: if parts.is_empty() { evidence.accounts.len() } else { parts.len() } as u64,
        ranks: ranks().count() as u64,
        silent: silent.into_iter().map(|(host, _)| host).collect(),
        suspects,
        groups,
        stuck,
        stalls: listed.map(|(host, stall)| HostStall { host: (*host).into(), stall: (*stall).clone() }).collect(),
        stalls_omitted: omitted.saturating_add(stalls.len().saturating_sub(MOST_STALLS) as u64),
        watched: shares.reduce(f64::min),
        notes,
    })
}

/// Each node's latest account of the job's latest run.
fn parts<'a>(evidence: &'a Evidence, owner: &Workload, settings: &Settings, notes: &mut Vec<String>) -> Vec<Part<'a>> {
    let expected: HashSet<_> = evidence.hosts.iter().map(String::as_str).collect();
    let ours = |part: &Part| match &part.account.summary {
        Some(history) => {
            let Workload { uid, job, launcher, .. } = &history.owner;
            (*uid, job) == (owner.uid, &owner.job) && owner.launcher.is_none_or(|_| *launcher == owner.launcher)
        }
        None => !part.is_empty() || expected.contains(part.host()),
    };
    let mut parts: Vec<_> =
        evidence.accounts.iter().map(|account| Part::new(account, owner, settings)).filter(ours).collect();
    // Not every Slurm tells the epilog which run it ends, so the runs are told apart by time.
    let histories = || parts.iter().filter_map(|part| part.account.summary.as_ref());
    let nodes = histories().next().map(|history| &history.nodes);
    if histories().any(|history| history.run > 0 || Some(&history.nodes) != nodes) {
        let begun = histories().filter(|it| Some(it.started) < it.ended).map(|history| history.started).max();
        parts.retain(|part| Some(part.account.time) >= begun);
        notes.push(
            "the job was requeued; this is its last run, and --from reads the summaries of an earlier one".into(),
        );
    }
    parts.sort_by_key(|part| (part.host(), std::cmp::Reverse(part.account.time)));
    parts.dedup_by_key(|part| part.host());
    parts
}

/// The hosts that gave no account, each with the reason. A summary names the job's other nodes.
fn silent(evidence: &Evidence, parts: &[Part]) -> Vec<(String, String)> {
    let listed = super::account::latest_nodes(parts.iter().map(|part| part.account));
    let listed =
        listed.filter(|_| evidence.hosts.is_empty()).and_then(|list| super::scheduler::hostlist::expand(list).ok());
    let usual =
        if parts.iter().any(|part| part.account.summary.is_some()) { "left no summary here" } else { "did not answer" };
    let answered: HashSet<_> = match parts {
        [] => evidence.accounts.iter().map(|account| account.host.as_str()).collect(),
        _ => parts.iter().map(Part::host).collect(),
    };
    let missing = listed.as_ref().unwrap_or(&evidence.hosts).iter().filter(|host| !answered.contains(host.as_str()));
    missing.map(|host| (host.clone(), evidence.excuses.get(host).map_or(usual, String::as_str).to_owned())).collect()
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
        let gap = part.account.summary.as_ref().and_then(|history| history.gap.clone());
        let hidden =
            part.ranks.iter().map(|rank| rank.visibility).max().filter(|it| *it != crate::report::Visibility::Observed);
        let what = gap.or(hidden.map(|visibility| format!("a process is {visibility}")));
        spots.entry(what.unwrap_or("something could not be read or decided".into())).or_insert((0, part.host())).0 += 1;
    }
    let line = |(what, (nodes, host))| {
        format!("{what} on {}, such as {host}: see `qpwatch doctor` there", text::count(nodes, "node"))
    };
    spots.into_iter().map(line).collect()
}
