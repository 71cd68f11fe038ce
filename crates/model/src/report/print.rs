//! Reports as people read them.

use std::fmt::Write;

use super::text::{count, or_dash, plain, table};
use super::{Explanation, Process, Qp, Report, Visibility};
use crate::units::Span;

/// Rows of one table, unless all are asked for.
const MOST_ROWS: usize = 20;

/// The verdict in one line, which also says what could not be seen.
pub fn headline(report: &Report) -> String {
    let status = report.status.to_string().to_uppercase();
    let observed = report.processes.iter().filter(|process| process.visibility == Visibility::Observed).count() as u64;
    let calm = match (observed, report.counts.suspect) {
        (0, _) if report.findings.is_empty() => "no UCX process is running".to_owned(),
        (_, 0) => {
            format!("nothing is stuck among {} of {}", count(report.counts.total(), "QP"), count(observed, "process"))
        }
        (_, suspect) => format!("nothing is stuck yet; {} suspect", count(suspect, "QP")),
    };
    let calm = (report.status == super::Status::Ok).then_some(calm.as_str());
    let parts: Vec<_> = calm.into_iter().chain(report.findings.iter().map(|finding| finding.text.as_str())).collect();
    plain(&format!("{status} on {}: {}", report.host, parts.join("; "))).into_owned()
}

/// The headline, then short tables. `all` lifts the limit on rows.
pub fn report(report: &Report, all: bool) -> String {
    let mut out = headline(report) + "\n";
    let counts: Vec<_> = report
        .counts
        .each()
        .filter(|(_, number)| *number > 0)
        .map(|(state, number)| format!("{number} {state}"))
        .collect();
    if !counts.is_empty() {
        let _ = writeln!(out, "QPs: {}", counts.join(", "));
    }
    let mut section = |header: &[&str], total: usize, rows: &mut dyn Iterator<Item = Vec<String>>| {
        let shown = if all { total } else { total.min(MOST_ROWS) };
        if total > 0 {
            let _ = write!(out, "\n{}", table(header, rows.take(shown)));
        }
        if total > shown {
            let _ = writeln!(out, "... and {} more; -a lists them all", total - shown);
        }
    };

    let processes: std::collections::HashMap<_, _> =
        report.processes.iter().map(|process| (process.pid, process)).collect();
    let mut qps: Vec<_> = report.qps.iter().collect();
    qps.sort_by_key(|qp| qp.state);
    let header = ["STATE", "ID", "QP", "DEVICE", "COMMAND", "JOB", "RANK", "FOR", "WHY"];
    section(&header, qps.len(), &mut qps.iter().map(|qp| qp_row(qp, processes.get(&qp.pid).copied())));

    let mut unseen: Vec<_> = report
        .processes
        .iter()
        .filter(|process| all || process.hides_queues() || process.visibility == Visibility::Stale)
        .collect();
    unseen.sort_by_key(|process| matches!(process.visibility, Visibility::Observed | Visibility::Stale));
    section(
        &["PROCESS", "PID", "COMMAND", "JOB", "RANK", "ACTIVITY", "NOTE"],
        unseen.len(),
        &mut unseen.iter().map(|process| process_row(process)),
    );

    let jobs: Vec<_> = report.jobs.iter().filter(|job| all || job.quiet).collect();
    let mut rows = jobs.iter().map(|job| {
        let quiet = job.quiet_s.filter(|seconds| *seconds > 0.0).map(Span::of);
        vec![
            or_dash(job.owner.name()),
            job.owner.uid.to_string(),
            job.state.to_string(),
            or_dash(quiet),
            job.reason.clone().unwrap_or_default(),
        ]
    });
    section(&["JOB", "UID", "STATE", "QUIET FOR", "NOTE"], jobs.len(), &mut rows);

    let ports: Vec<_> = report.ports.iter().filter(|port| all || !port.faults.is_empty()).collect();
    let mut rows = ports.iter().map(|port| {
        let faults: Vec<_> = port.faults.iter().map(ToString::to_string).collect();
        let growth: Vec<_> = port
            .growth
            .iter()
            .filter(|(_, grown)| **grown > 0)
            .map(|(name, grown)| format!("{name} +{grown}"))
            .collect();
        let rate = port.rate_gbps.map(|rate| format!("{rate} Gb/s"));
        vec![
            format!("{}:{}", port.device, port.port),
            or_dash(port.state.as_ref()),
            or_dash(rate),
            faults.join(", "),
            growth.join(", "),
        ]
    });
    section(&["PORT", "STATE", "RATE", "FAULTS", "GROWTH"], ports.len(), &mut rows);

    let remedies: Vec<_> = report
        .findings
        .iter()
        .filter_map(|finding| Some(format!("{}: {}\n", plain(&finding.text), plain(finding.remedy.as_ref()?))))
        .collect();
    if !remedies.is_empty() {
        let _ = write!(out, "\n{}", remedies.concat());
    }
    out
}

fn qp_row(qp: &Qp, process: Option<&Process>) -> Vec<String> {
    vec![
        qp.state.to_string(),
        qp.id.clone(),
        or_dash(qp.qp_num),
        or_dash(qp.device.as_ref()),
        or_dash(process.and_then(|process| process.command.as_ref())),
        or_dash(process.and_then(|process| process.owner.job.as_ref())),
        or_dash(process.and_then(|process| process.rank)),
        or_dash(qp.stalled_s.map(Span::of)),
        qp.reason.clone().or(qp.cause.map(|cause| cause.to_string())).unwrap_or_default(),
    ]
}

fn process_row(process: &Process) -> Vec<String> {
    let reading = process.coverage.as_ref().map(|coverage| {
        let why = coverage.reason.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        format!(
            "{}, read {}{why}",
            count(process.counts.total(), "QP"),
            if coverage.method == super::Method::Direct { "from memory" } else { "through the VFS" }
        )
    });
    vec![
        process.visibility.to_string(),
        process.pid.to_string(),
        or_dash(process.command.as_ref()),
        or_dash(process.owner.job.as_ref()),
        or_dash(process.rank),
        or_dash(process.activity),
        process.reason.clone().or(reading).unwrap_or_default(),
    ]
}

pub fn explanation(explanation: &Explanation) -> String {
    let Explanation { qp, process, .. } = explanation;
    let waited = qp.stalled_s.map(|seconds| format!(" for {}", Span::of(seconds))).unwrap_or_default();
    let cause = qp.cause.map(|cause| format!(" (cause: {cause})")).unwrap_or_default();
    let mut out = String::new();
    let mut line = |label: &str, text: &str| _ = writeln!(out, "{label:<11}{}", plain(text));
    line(
        "Verdict",
        &format!("QP {} on {} is {}{waited}{cause}", or_dash(qp.qp_num), or_dash(qp.device.as_ref()), qp.state),
    );
    let (command, job, rank) =
        (or_dash(process.command.as_ref()), or_dash(process.owner.name()), or_dash(process.rank));
    line("Owner", &format!("{command}, pid {}, uid {}, job {job}, rank {rank}", process.pid, process.owner.uid));
    line("Queue", &format!("{}, id {}, {}", or_dash(qp.transport), qp.id, qp.path));
    if qp.peer.has_address() {
        line("Peer", &format!("QP {} at {}", or_dash(qp.peer.peer_qp_num), qp.peer));
    }
    for (at, sample) in explanation.samples.iter().enumerate() {
        line(
            if at == 0 { "Samples" } else { "" },
            &format!(
                "{:>7} ago  {:<6}  {}",
                Span::of(sample.age_s).to_string(),
                sample.method.to_string(),
                sample.counters
            ),
        );
    }
    line("Rule", &explanation.rule);
    line("Process", &explanation.process_evidence);
    line("Port", &explanation.port_evidence);
    line("Kernel", &explanation.kernel_evidence);
    line("Certainty", &explanation.confidence);
    line("Points at", &explanation.points_at);
    for (at, command) in explanation.next.iter().enumerate() {
        line(if at == 0 { "Next" } else { "" }, command);
    }
    out
}
