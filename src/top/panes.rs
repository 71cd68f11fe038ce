//! The four tables: their columns, and the rows that are on the screen.

use std::ops::Range;

use super::history;
use super::node::{Group, unseen};
use super::state::{Listing, Pane, State};
use model::report::text::or_dash;
use model::report::{Counts, Port, Process, Qp, QpState, Status, Workload};
use model::units::Span;

/// A title and the least width. Each table's widths fit into 80 columns.
pub type Column = (&'static str, u16);

pub struct Row {
    pub cells: Vec<String>,
    /// What colours it.
    pub status: Status,
}

const PROGRESS: Column = ("PROGRESS", history::LENGTH as u16);

pub fn columns(pane: Pane) -> &'static [Column] {
    match pane {
        Pane::Jobs => &[("JOB", 16), ("UID", 7), ("STATE", 16), ("RANKS", 5), ("QPS", 17), PROGRESS],
        Pane::Ranks => &[("RANK", 6), ("PID", 7), ("COMMAND", 9), ("DOING", 12), ("READ", 9), ("QPS", 17), PROGRESS],
        Pane::Qps => {
            &[("QP", 8), ("RANK", 6), ("DEVICE", 9), ("STATE", 8), ("FOR", 7), ("PI", 5), ("CI", 5), ("CAUSE", 23)]
        }
        Pane::Ports => &[("PORT", 16), ("STATE", 7), ("GBIT/S", 6), ("FAULTS", 15), ("COUNTERS THAT GREW", 30)],
    }
}

/// What a pane holds, in words.
pub fn title(state: &State, pane: Pane) -> String {
    let job = state.group().map_or(String::new(), |group| match job_name(&group.job.owner) {
        Some(name) => format!(" of job {name}"),
        None => format!(" of uid {}", group.job.owner.uid),
    });
    let whose = state.rank().map_or(job.clone(), |rank| match rank.rank {
        Some(number) => format!(" of rank {number}"),
        None => format!(" of pid {}", rank.pid),
    });
    match (pane, &state.listing) {
        (Pane::Jobs, _) => "Jobs".into(),
        (Pane::Ranks, _) => format!("Ranks{job}"),
        (Pane::Qps, None) => format!("QPs{whose}, unless idle or active"),
        (Pane::Qps, Some(Listing { qps: None, .. })) => format!("Asking for all QPs{whose}"),
        (Pane::Qps, Some(Listing { qps: Some(Ok(_)), .. })) => format!("All QPs{whose}"),
        (Pane::Qps, Some(Listing { qps: Some(Err(error)), .. })) => format!("Not all QPs: {error}"),
        (Pane::Ports, _) => "Ports".into(),
    }
}

pub fn rows(state: &State, pane: Pane, window: Range<usize>) -> Vec<Row> {
    let Some(node) = &state.node else { return Vec::new() };
    match pane {
        Pane::Jobs => node.groups[window].iter().map(|group| job(state, group)).collect(),
        Pane::Ranks => state.ranks()[window].iter().map(|process| rank(state, process)).collect(),
        Pane::Qps => state.qps()[window].iter().map(|one| qp(state, one)).collect(),
        Pane::Ports => node.report.ports[window].iter().map(port).collect(),
    }
}

fn job_name(owner: &Workload) -> Option<String> {
    owner.job_alias.clone().or_else(|| owner.name())
}

fn job(state: &State, group: &Group) -> Row {
    let Group { job, counts, ranks } = group;
    let doing = match job.quiet_s.filter(|seconds| *seconds >= 1.0) {
        Some(seconds) if job.quiet => format!("quiet {}", span(seconds)),
        Some(seconds) => format!("{} {}", job.state, span(seconds)),
        None => job.state.to_string(),
    };
    let cells = vec![
        or_dash(job_name(&job.owner)),
        job.owner.uid.to_string(),
        doing,
        ranks.len().to_string(),
        qp_summary(*counts, group.unseen()),
        state.history.sparkline(ranks),
    ];
    let quiet = if job.quiet { Status::Warning } else { Status::Ok };
    Row { cells, status: status(*counts, group.unseen() > 0).max(quiet) }
}

fn rank(state: &State, process: &Process) -> Row {
    let observed = process.visibility == model::report::Visibility::Observed;
    let position = state.group().and_then(|group| group.job.position_of(process));
    let pending_call = process.waited_s.and(position).and_then(|position| position.call_name());
    let cells = vec![
        or_dash(process.rank),
        process.pid.to_string(),
        or_dash(process.command.as_ref()),
        or_dash(pending_call.or(process.activity.map(Into::into))),
        or_dash(process.coverage.as_ref().filter(|_| observed).map(|coverage| coverage.method)),
        if observed { qp_summary(process.counts, 0) } else { process.visibility.to_string() },
        state.history.sparkline(std::slice::from_ref(process)),
    ];
    Row { cells, status: status(process.counts, unseen(process)) }
}

fn qp(state: &State, qp: &Qp) -> Row {
    let cells = vec![
        or_dash(qp.qp_num.map(|number| number.to_string()).or(qp.transport.map(|kind| kind.to_string()))),
        or_dash(state.ranks().iter().find(|rank| rank.pid == qp.pid).and_then(|rank| rank.rank)),
        or_dash(qp.device.as_ref()),
        qp.state.to_string(),
        or_dash(qp.stalled_s.map(span)),
        or_dash(qp.pi),
        or_dash(qp.ci),
        or_dash(qp.cause.map(|cause| cause.to_string()).or(qp.reason.clone())),
    ];
    Row { cells, status: state_status(qp.state) }
}

fn port(port: &Port) -> Row {
    let listed = |words: Vec<String>| or_dash((!words.is_empty()).then(|| words.join(", ")));
    let mut grown: Vec<_> = port.growth.iter().filter(|(_, growth)| **growth > 0).collect();
    grown.sort_by_key(|(_, growth)| std::cmp::Reverse(**growth));
    let unreadable = port.unreadable.iter().map(|what| format!("unreadable: {what}"));
    let cells = vec![
        format!("{}:{}", port.device, port.port),
        or_dash(port.state.as_ref()),
        or_dash(port.rate_gbps),
        listed(port.faults.iter().map(|fault| fault.to_string()).collect()),
        listed(grown.iter().map(|(name, growth)| format!("{name} +{growth}")).chain(unreadable).collect()),
    ];
    Row { cells, status: if port.faults.is_empty() { Status::Ok } else { Status::Warning } }
}

/// The worst state that any of the QPs has, unless unseen processes matter more.
fn qp_summary(counts: Counts, unseen: usize) -> String {
    match counts.each().find(|(_, count)| *count > 0) {
        None | Some((QpState::Active | QpState::Idle, _)) if unseen > 0 => {
            format!("{} unseen", model::report::text::count(unseen as u64, "rank"))
        }
        None => "none".into(),
        Some((state, count)) if count == counts.total() => format!("{count} {state}"),
        Some((state, count)) => format!("{count} {state}/{}", counts.total()),
    }
}

fn status(counts: Counts, unseen: bool) -> Status {
    let states = counts.each().filter(|(_, count)| *count > 0).map(|(state, _)| state_status(state));
    states.fold(if unseen { Status::Unknown } else { Status::Ok }, Status::max)
}

pub fn state_status(state: QpState) -> Status {
    match state {
        QpState::Stuck => Status::Critical,
        QpState::Suspect => Status::Warning,
        _ => Status::Ok,
    }
}

fn span(seconds: f64) -> String {
    Span::of(seconds.round()).to_string()
}
