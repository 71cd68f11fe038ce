//! The report on the node: its parts, and the findings that set its status.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Watch;
use super::describe::Tally;
use super::evidence::ProcId;
use super::jobs::{NOT_TAKEN_YET, OPTED_OUT};
use crate::report::text::count;
use crate::report::{self, Finding, Qp, QpState, Report, SCHEMA, Scope, Status, Visibility};
use crate::units::{Span, Time};

/// A new process leaves the status alone for this long, while it waits for its first reading.
const FIRST_READING: Duration = Duration::from_secs(3);

/// Where a listing of QPs goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor(ProcId, usize);

impl Watch {
    /// The report, with `qps` left empty: `qps` gives them a page at a time.
    pub fn overview(&self, now: Time, scope: &Scope) -> Report {
        let context = &self.context;
        let (ports, port_findings) = context.ports.report(now, &context.rules.ports);
        let mut report = Report {
            schema: SCHEMA,
            host: context.rules.host.clone(),
            time: context.timestamp(now),
            complete: true,
            jobs: self.jobs.report(context, now).filter(|job| scope.covers(&job.owner)).collect(),
            ports,
            ..Report::default()
        };
        let mut total = Tally::default();
        let (mut in_error, mut unread, mut starting, mut may_lack_a_queue) = (0, 0, Vec::new(), 0);
        for process in self.processes.values().filter(|process| scope.covers(&process.facts.owner)) {
            let tally = process.tally();
            let is_new = process.appeared.is_some_and(|time| now - time < FIRST_READING) && !context.is_check();
            let is_unread = process.is_observed() && process.is_unread();
            // UCX mounts its tree a moment after it is loaded.
            let awaits_tree = process.visibility().0 == Visibility::NoVfs;
            if is_new && (is_unread || awaits_tree || tally.unexamined > 0) {
                starting.push(process.facts.pid);
                total += Tally { unexamined: 0, ..tally };
            } else {
                unread += u64::from(is_unread);
                total += tally;
            }
            may_lack_a_queue += u64::from(process.is_observed() && process.may_lack_a_queue);
            // A job that has gone on without the QP no longer waits for it.
            if self.jobs.silence(&process.facts.owner, now).is_some() {
                in_error += process.kernel.all().filter(|shown| shown.error_told).count() as u64;
            }
            report.processes.push(process.summarize(&tally, now));
        }
        report.processes.sort_by_key(|process| process.pid);
        report.counts = total.counts;
        report.qps_in_error = in_error;

        let mut findings = queue_findings(&total);
        if in_error > 0 {
            let text = format!("{} in the error state", count(in_error, "QP"));
            findings.push(Finding::new(Status::Warning, false, text, "see the job's output, and `rdma res show qp`"));
        }
        findings.extend(port_findings);
        findings.extend(report.jobs.iter().filter(|job| job.quiet).map(|job| {
            let (name, waited) = (job.owner.name().unwrap_or_default(), Span::of(job.quiet_s.unwrap_or(0.0)));
            Finding::new(
                Status::Warning,
                false,
                format!("job {name} has only waited for {waited}"),
                "`qpwatch job ID` looks at all its nodes",
            )
        }));
        findings.extend(report.jobs.iter().filter_map(|job| self.undecided_job(job, scope)));
        starting.sort_unstable();
        let settled = report.processes.iter().filter(|process| starting.binary_search(&process.pid).is_err());
        findings.extend(self.visibility_findings(settled));
        if !starting.is_empty() {
            let text = format!("{} just started, and not read yet", count(starting.len() as u64, "process"));
            findings.push(Finding::new(Status::Ok, true, text, ""));
        }
        if may_lack_a_queue > 0 {
            let text = format!("{} whose mount may leave out a new QP", count(may_lack_a_queue, "process"));
            findings.push(Finding::new(Status::Ok, true, text, "start jobs under `qpwatch run`, which lists them all"));
        }
        match &self.blind_spots {
            Some(blind_spots) => findings.extend(blind_spots.iter().filter(|_| scope.uid.is_none()).cloned()),
            None => findings.push(Finding::blind_spot("the node has not been searched yet".into(), "")),
        }
        if scope.uid.is_some() && self.blind_spots.as_ref().is_some_and(|blind_spots| !blind_spots.is_empty()) {
            // Their text can name other users' processes.
            findings.push(Finding::blind_spot(
                "part of the node could not be searched".into(),
                "root's report has the details",
            ));
        }
        if unread > 0 {
            findings.push(Finding::blind_spot(format!("{} not read yet", count(unread, "process")), ""));
        }
        if let open @ 1.. = if context.is_check() { self.left_open(now, scope) } else { 0 } {
            let text = format!("{} with a wait that there was no time to decide", count(open, "process"));
            findings.push(Finding::blind_spot(text, "check again, with a longer interval"));
        }
        if let Some(job) = scope.job.as_ref().filter(|_| report.processes.is_empty()) {
            findings.push(Finding::blind_spot(
                format!("job {job} has no UCX or RDMA process here"),
                "check the id, and the job's nodes",
            ));
        }
        findings.into_iter().for_each(|finding| report.add(finding));
        report
    }

    /// Someone who asks about one job asks whether it hangs, so to them its unknown state is no `ok`.
    fn undecided_job(&self, job: &report::Job, scope: &Scope) -> Option<Finding> {
        let asked = scope.job.is_some();
        let passing = |reason| reason == NOT_TAKEN_YET && !(asked && self.context.is_check());
        let reason = job.reason.as_deref().filter(|reason| *reason != OPTED_OUT && !passing(*reason))?;
        let text = format!("whether job {} hangs is unknown: {reason}", job.owner.name()?);
        Some(Finding::new(if asked { Status::Unknown } else { Status::Ok }, true, text, ""))
    }

    fn visibility_findings<'a>(&self, processes: impl Iterator<Item = &'a report::Process>) -> Vec<Finding> {
        let mut groups: BTreeMap<Visibility, Vec<&report::Process>> = BTreeMap::new();
        processes.for_each(|process| groups.entry(process.visibility).or_default().push(process));
        let findings = groups.into_iter().filter_map(|(visibility, group)| {
            let (status, what, remedy) = match visibility {
                Visibility::Observed | Visibility::Stale => return None,
                Visibility::Unresponsive => {
                    (Status::Unknown, "unresponsive", "a stopped process is watched again once it continues")
                }
                Visibility::Denied => {
                    (Status::Unknown, "denied", "each process's `reason` says what keeps it from being read")
                }
                Visibility::NoVfs => (
                    Status::Unknown,
                    "with UCX and no VFS",
                    "start the job under `qpwatch run`, or see `qpwatch doctor`",
                ),
                Visibility::NoUcx => (Status::Ok, "with RDMA and no UCX", ""),
                Visibility::OptedOut => (Status::Ok, "opted out", ""),
            };
            let status = if self.context.rules.watch.accept.contains(&visibility) { Status::Ok } else { status };
            let pids: Vec<_> = group.iter().take(3).map(|process| process.pid.to_string()).collect();
            let more = if group.len() > pids.len() { ", ..." } else { "" };
            Some(Finding::new(
                status,
                true,
                format!("{} {what} (pid {}{more})", count(group.len() as u64, "process"), pids.join(", ")),
                remedy,
            ))
        });
        findings.collect()
    }

    /// Up to `limit` QPs from `from` on, and where to go on if there are more.
    pub fn qps(&self, scope: &Scope, all: bool, from: Cursor, limit: usize) -> (Vec<Qp>, Option<Cursor>) {
        let mut page = Vec::new();
        for (&id, process) in self.processes.range(from.0..).filter(|(_, process)| scope.covers(&process.facts.owner)) {
            let observed = process.is_observed();
            for (at, queue) in process.queues.iter().enumerate().skip(if id == from.0 { from.1 } else { 0 }) {
                let state = process.state_of(queue, observed);
                if state.is_some_and(|state| all || !matches!(state, QpState::Idle | QpState::Active)) {
                    if page.len() == limit {
                        return (page, Some(Cursor(id, at)));
                    }
                    page.push(process.describe(queue));
                }
            }
        }
        (page, None)
    }

    /// The whole report at once.
    pub fn report(&self, now: Time, scope: &Scope, all: bool) -> Report {
        Report { qps: self.qps(scope, all, Cursor::default(), usize::MAX).0, ..self.overview(now, scope) }
    }
}

fn queue_findings(total: &Tally) -> Vec<Finding> {
    let fault = total.first_fault.map(|fault| format!("unreadable ({fault})")).unwrap_or_default();
    let kinds = [
        (total.counts.stuck, Status::Critical, false, "stuck", ""),
        (
            total.unconfirmed,
            Status::Warning,
            true,
            "stalled, but unconfirmed",
            "`qpwatch explain ID` says what is missing",
        ),
        (
            total.receiver_busy,
            Status::Warning,
            false,
            "waiting for a receiver with no free buffers",
            "look at the receiving rank, which computes or hangs",
        ),
        (
            total.presumed,
            Status::Warning,
            true,
            "suspected of lost sends, as the port keeps retrying",
            "the peer or the path to it does not answer: try `qpwatch fabric errors`",
        ),
        (total.long_unpolled, Status::Warning, false, "unpolled for longer than the site allows", ""),
        (total.unreadable, Status::Unknown, true, fault.as_str(), "each QP's `reason` names the file"),
        (total.unexamined, Status::Unknown, true, "not read yet", "wait, or raise `[watch] cpu_budget`"),
        (total.undecided, Status::Ok, true, "undecidable or just closed", ""),
    ];
    let present = kinds.into_iter().filter(|kind| kind.0 > 0);
    present
        .map(|(number, status, blind, what, remedy)| {
            Finding::new(status, blind, format!("{} {what}", count(number, "QP")), remedy)
        })
        .collect()
}
