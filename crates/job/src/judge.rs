//! The verdict on one job, from every node's part of it.

use std::collections::{BTreeMap, HashSet};

use super::addresses::Addresses;
use super::evidence::{Evidence, NoAnswer};
use super::groups::{self, Member};
use super::node_report::NodeReport;
use super::part::Part;
use super::ranks::Rank;
use super::rule::{Condition, WholeJob};
use super::select::Selection;
use super::settings::Settings;
use super::summary::{Stall, before, port_growth};
use super::suspects::{self, JobContext};
use super::verdict::{HostStall, MOST_STALLS, Verdict};
use super::{end, hostlist, missing, ranks, runs, unreachable, waits};
use model::report::port::PortFault;
use model::report::{Activity, EventKind, JobState, Port, SCHEMA, Status, text};

/// The verdict on one job, from the reports that may speak of it. `hosts` should each have given one.
pub fn judge(
    evidence: &Evidence,
    job: &Selection,
    reports: &[&NodeReport],
    hosts: &[String],
    settings: &Settings,
) -> Verdict {
    let mut notes = Vec::new();
    let (mut parts, mut outdated) = runs::latest(reports, job, hosts, settings, &mut notes);
    outdated.extend(evidence.is_saved.then(|| runs::outdated(&parts)).into_iter().flatten());
    let has_summaries = job.has_ended || parts.iter().any(|part| part.report.summary.is_some());
    let ended = has_summaries && parts.iter().all(|part| part.report.summary.is_some());
    let end = ended.then(|| end::find(&parts, job.outcome));
    if let Some(end) = &end {
        parts.iter_mut().for_each(|part| part.stalls.retain(|stall| !end.is_cause_of(stall)));
    }
    let is_end_unseen = end.as_ref().is_some_and(|end| end.is_partial);
    let usual_no_answer = usual_no_answer(evidence, has_summaries, &parts);
    let hosts = if hosts.is_empty() { &listed_hosts(&parts) } else { hosts };
    let silent = silent(evidence, hosts, &parts.iter().map(Part::host).collect(), &usual_no_answer);
    let gaps = !outdated.is_empty();
    notes.extend(outdated);
    notes.extend(refusals(&silent));
    let present = || parts.iter().filter(|part| !part.is_empty());
    let ranks = ranks::of(&parts);
    let missing = missing::find(&parts, !job.hosts.is_empty(), silent.is_empty());
    let whole =
        WholeJob { parts: present().collect(), ranks: &ranks, missing: &missing, has_silent_node: !silent.is_empty() };
    let (condition, state) = (whole.condition(settings), whole.state());
    let hung = condition == Condition::Hung;

    let mut stalls: Vec<_> =
        parts.iter().flat_map(|part| part.stalls.iter().map(|stall| (part.host(), stall))).collect();
    stalls.sort_by_key(|(_, stall)| (stall.recovered(), stall.kind != EventKind::Stuck, stall.since));
    // A silence is judged from the job's state at the end, and a process that does not answer is a suspect.
    let of_qp = |stall: &&Stall| !matches!(stall.kind, EventKind::Quiet | EventKind::Unresponsive);
    let lasting = || stalls.iter().map(|(_, stall)| *stall).filter(|stall| !stall.recovered()).filter(of_qp);
    let stuck = lasting().filter(|stall| stall.kind == EventKind::Stuck).count() as u64;

    let quiet = || parts.iter().filter(|part| part.quiet);
    let members =
        ranks.iter().map(|rank| Member { host: rank.part.host(), process: rank.process, position: rank.position });
    let (groups, places) = groups::count(members);
    let is_stalled = lasting().next().is_some() || condition.status() >= Status::Warning;
    let has_polling_rank = groups.iter().any(|group| group.activity == Activity::Polling);
    let held_up = is_stalled || (state != JobState::Communicating && has_polling_rank);
    let context = JobContext { ranks: &ranks, groups: &groups, places: &places, condition, held_up, end: end.as_ref() };
    let addresses = Addresses::of(&parts);
    let cut_off = unreachable::find(&parts, &addresses);
    let suspects =
        suspects::find(&parts, &silent, &missing, &cut_off, &waits::last_in_line(&parts, &addresses), &context);

    let faulty_ports = || present().flat_map(Part::ports).filter(|port| !port.faults.is_empty());
    let warned = || parts.iter().filter_map(|part| Some(format!("{}: {}", part.host(), part.warning?)));
    let unseen = present().next().is_none();
    let lacks_required_port = faulty_ports().any(|port| port.required && port.faults.contains(&PortFault::Down));
    let has_port_fault = faulty_ports().next().is_some();
    let has_warning = warned().next().is_some();
    let lacks_a_summary = end.as_ref().is_some_and(|end| end.is_recorded) && missing.unseen > 0;
    let has_missed_the_end = is_end_unseen && parts.iter().all(Part::has_ended);
    let has_blind_spot = gaps
        || unseen
        || lacks_a_summary
        || has_missed_the_end
        || !silent.is_empty()
        || parts.iter().any(|part| part.blind);
    let status = if stuck > 0 || hung || lacks_required_port {
        Status::Critical
    } else if is_stalled || has_port_fault || has_warning {
        Status::Warning
    } else if has_blind_spot || condition == Condition::Unknown {
        Status::Unknown
    } else {
        Status::Ok
    };
    let is_all_seen = !gaps && !is_end_unseen && !unseen && silent.is_empty() && missing.unseen == 0;
    let complete = is_all_seen && condition != Condition::Unknown && parts.iter().all(|part| !part.incomplete);
    notes.extend(what_is_missing(&whole, condition));
    notes.extend(
        is_end_unseen.then(|| "not every rank was seen to end: it still runs, or its watcher was ended first".into()),
    );
    notes.extend(present().flat_map(port_faults));
    notes.extend(warned());
    notes.extend(blind_spots(&parts));
    notes.extend(port_notes(&parts));

    let histories = || parts.iter().filter_map(|part| Some((part.report, part.report.summary.as_ref()?)));
    let shares = histories().map(|(report, history)| history.watched_share(report.time));
    let omitted = histories().fold(0, |sum: u64, (_, history)| sum.saturating_add(history.stalls_omitted));
    let listed = stalls.iter().take(MOST_STALLS);
    let long_waits = || ranks.iter().filter(|rank| condition.status() >= Status::Warning && rank.is_held_up());
    let wait_began = |rank: &Rank| Some(before(rank.part.seen(), rank.process.waited_s?));
    let since = lasting().map(|stall| stall.since).chain(quiet().map(Part::silent_since)).min();
    let quiet_s = quiet().map(|part| part.seen().duration_since(part.silent_since()).as_secs_f64().round());
    let others = reports.iter().flat_map(|report| report.others.iter().map(|other| (report.host.as_str(), other)));
    let others: Vec<_> = others.filter(|(_, other)| job.covers(&other.owner)).collect();
    let doubt = whole.doubt(&others).or(gaps.then(|| "its reports are not all of one time".into())).filter(|_| hung);
    let workload = &job.workload;
    let job_alias = workload.job_alias.clone().filter(|_| workload.array().is_some());
    Verdict {
        schema: SCHEMA,
        job: workload.name().or(evidence.id.clone()),
        name: job_alias.clone().or(workload.name()),
        job_alias,
        uid: Some(workload.uid),
        reason: evidence.obstacle.clone().filter(|_| unseen),
        status: end.as_ref().map_or(status, |end| end.status().max(status)),
        complete,
        hung,
        certain: hung && doubt.is_none(),
        doubt,
        condition,
        waited_s: quiet_s
            .reduce(f64::min)
            .or_else(|| long_waits().filter_map(|it| it.process.waited_s).reduce(f64::min)),
        size: missing.size,
        ended,
        state,
        since: since.or_else(|| long_waits().filter_map(wait_began).min()),
        nodes: parts.len() as u64,
        ranks: parts.iter().map(Part::rank_count).sum(),
        unreachable: cut_off.iter().find(|node| node.stands_out).map(|node| node.host.into()),
        silent: silent.into_iter().map(|(host, _)| host).collect(),
        suspects,
        groups,
        stuck,
        stalls: listed.map(|(host, stall)| with_both_ends(host, stall, &addresses)).collect(),
        stalls_omitted: omitted.saturating_add(stalls.len().saturating_sub(MOST_STALLS) as u64),
        watched: shares.reduce(f64::min),
        actions: histories().flat_map(|(_, history)| history.actions.clone()).collect(),
        notes,
        tasks: Vec::new(),
        end,
    }
}

fn with_both_ends(host: &str, stall: &Stall, addresses: &Addresses) -> HostStall {
    let end = addresses.find(stall.peer);
    HostStall {
        host: host.into(),
        task: None,
        stall: stall.clone(),
        peer_host: end.as_ref().map(|end| end.part.host().into()),
        peer_port: end.as_ref().and_then(|end| end.port_name()),
        peer_rank: end.and_then(|end| end.rank(stall.peer)?.rank),
    }
}

/// What keeps the rule from a verdict, or from naming calls.
fn what_is_missing(job: &WholeJob, condition: Condition) -> Vec<String> {
    let mut notes = Vec::new();
    let is_unwatched = |part: &&&Part| part.job.is_some_and(|job| job.unwatched.is_some());
    let unwatched = job.parts.iter().find(is_unwatched);
    let undecided = match condition {
        Condition::Unknown => unwatched.or(job.parts.first()),
        Condition::Suspended | Condition::Ok => None,
        _ => unwatched,
    };
    notes.extend(undecided.map(|part| format!("{}: {}", part.host(), part.why_undecided())));
    if let (unseen @ 1.., false) = (job.missing.unseen, job.has_silent_node) {
        let size = job.missing.size.map_or(String::new(), |size| format!(" {size}"));
        let where_else = match job.parts.iter().all(|part| part.report.summary.is_some()) {
            true => "are in no summary: a node's is missing, or they ended before they were found",
            false => "are on no node that was asked: name them all with --hosts",
        };
        notes.push(format!("{unseen} of its{size} ranks {where_else}"));
    }
    notes
}

/// What to say of a host that gave no report, if nothing is known of that host in particular.
fn usual_no_answer(evidence: &Evidence, has_summaries: bool, parts: &[Part]) -> NoAnswer {
    match &evidence.usual_no_answer {
        Some(reason) => NoAnswer::of_asking(reason),
        // With no summary from any node, it is the epilog or a shared directory that is missing.
        None if has_summaries && parts.is_empty() => {
            NoAnswer::of_asking("left no summary here: see `[hook] summary_dir`")
        }
        None if has_summaries => NoAnswer::new("left no summary here"),
        None => NoAnswer::new("did not answer"),
    }
}

/// "n1: port mlx5_0:1 is slow, at 25 Gb/s".
fn port_faults(part: &Part) -> Vec<String> {
    let words = |port: &Port, fault: &PortFault| match (fault, port.rate_gbps) {
        (PortFault::Slow, Some(rate)) => format!("{}, at {rate} Gb/s", suspects::port_fault(port, *fault)),
        _ => suspects::port_fault(port, *fault),
    };
    let faults = part.ports().flat_map(|port| port.faults.iter().map(move |fault| words(port, fault)));
    faults.map(|words| format!("{}: {words}", part.host())).collect()
}

/// The port counters that grew during the job. Only summaries tell.
fn port_notes(parts: &[Part]) -> Vec<String> {
    let mut notes = Vec::new();
    for part in parts.iter().filter(|part| part.report.summary.is_some()) {
        for growth in part.ports().filter_map(port_growth) {
            notes.push(format!("{}: {growth}", part.host()));
        }
    }
    notes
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
pub fn silent(
    evidence: &Evidence,
    hosts: &[String],
    answered: &HashSet<&str>,
    usual: &NoAnswer,
) -> Vec<(String, NoAnswer)> {
    let no_answer = |host| evidence.no_answers.get(host).unwrap_or(usual).clone();
    hosts.iter().filter(|host| !answered.contains(host.as_str())).map(|host| (host.clone(), no_answer(host))).collect()
}

/// One line for the silent hosts that are no suspects, since it was the asking that failed.
pub fn refusals(silent: &[(String, NoAnswer)]) -> Option<String> {
    let refused: Vec<_> = silent.iter().filter(|(_, no_answer)| !no_answer.blames_node).collect();
    let (host, no_answer) = refused.first()?;
    let others = match refused.len() as u64 - 1 {
        0 => String::new(),
        others => format!(" (and {})", text::count(others, "other node")),
    };
    Some(format!("{host}{others} {}", no_answer.reason))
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
