//! The report on the node: its parts, and the findings that set its status.

use std::collections::BTreeMap;
use std::time::Duration;

use model::evidence::ProcId;
use model::report::text::count;
use model::report::{self, Finding, Qp, QpState, Report, SCHEMA, Scope, Status, Visibility, Workload};
use model::units::{Pid, Span, Time};

use crate::context::Context;
use crate::describe::{self, QueueCounts};
use crate::job::{NOT_TAKEN_YET, OPTED_OUT};
use crate::jobs::Jobs;
use crate::process::Process;

/// A new process or queue leaves the status alone for this long, while it waits for its first reading.
const FIRST_READING: Duration = Duration::from_secs(3);

/// Where a listing of QPs goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor(ProcId, usize);

/// What a report is made from.
pub struct Node<'a> {
    pub context: &'a Context,
    pub processes: &'a BTreeMap<ProcId, Process>,
    pub jobs: &'a Jobs,
    /// `None` until the node has been searched.
    pub blind_spots: Option<&'a [Finding]>,
    /// The processes with a wait that a check had no time to decide.
    pub left_open: u64,
}

type JobReports<'a> = BTreeMap<&'a Workload, report::Job>;

/// The processes of a report, in sum.
#[derive(Default)]
struct Totals<'a> {
    queues: QueueCounts<'a>,
    qps_in_error: u64,
    unread: u64,
    may_lack_a_queue: u64,
    with_unread_verbs_qps: u64,
    /// Those that wait for the first reading of something new, in order.
    starting: Vec<Pid>,
}

impl<'a> Node<'a> {
    pub fn overview(&self, now: Time, scope: &Scope) -> Report {
        let context = self.context;
        let (ports, port_findings) = context.ports().report(now, &context.rules().ports);
        let in_scope = self.jobs.iter().filter(|(owner, _)| scope.covers(owner));
        let mut jobs = in_scope.map(|(owner, job)| (owner, job.report(owner, now, context))).collect();
        let (processes, totals) = self.describe_processes(now, scope, &mut jobs);
        let mut report = Report {
            schema: SCHEMA,
            host: context.rules().host.clone(),
            time: context.timestamp(now),
            complete: true,
            counts: totals.queues.by_state,
            jobs: jobs.into_values().collect(),
            processes,
            ports,
            qps_in_error: totals.qps_in_error + totals.queues.failed,
            ..Report::default()
        };
        let mut findings = queue_findings(&totals);
        findings.extend(port_findings);
        findings.extend(report.jobs.iter().filter(|job| job.quiet).map(quiet_finding));
        findings.extend(report.jobs.iter().filter_map(|job| self.undecided_job(job, scope)));
        let settled = report.processes.iter().filter(|process| totals.starting.binary_search(&process.pid).is_err());
        findings.extend(self.visibility_findings(settled));
        findings.extend(self.coverage_findings(&totals, scope));
        if let Some(job) = scope.job.as_ref().filter(|_| report.processes.is_empty()) {
            let text = format!("job {job} has no rank here");
            findings.push(Finding::blind_spot(text, "check the id, and the job's nodes"));
        }
        findings.into_iter().for_each(|finding| report.add(finding));
        report
    }

    fn describe_processes(
        &self,
        now: Time,
        scope: &Scope,
        jobs: &mut JobReports,
    ) -> (Vec<report::Process>, Totals<'a>) {
        let (mut described, mut totals) = (Vec::new(), Totals::default());
        for process in self.processes.values().filter(|process| scope.covers(&process.facts().owner)) {
            let mut counts = describe::counts(process);
            let position = self.store_position(process, now, jobs);
            described
                .push(report::Process { position, ..describe::process(process, &counts, now, self.context.rules()) });
            let is_new = !self.context.is_check() && process.grew().is_some_and(|time| now - time < FIRST_READING);
            let is_unread = process.is_observed() && process.is_unread();
            // UCX mounts its tree a moment after it is loaded.
            let awaits_tree = process.visibility().0 == Visibility::NoVfs || process.lacks_ucx_tree();
            if is_new && (is_unread || awaits_tree || counts.unexamined > 0) {
                totals.starting.push(process.facts().pid);
                counts.unexamined = 0;
            } else {
                totals.unread += u64::from(is_unread);
            }
            totals.queues += counts;
            totals.may_lack_a_queue += u64::from(process.is_observed() && process.table().coverage().may_lack_a_queue);
            let has_gap = process.table().coverage().verbs.is_some_and(|verbs| verbs.gap.is_some());
            totals.with_unread_verbs_qps += u64::from(process.is_observed() && has_gap);
            // A job that has gone on without the QP no longer waits for it.
            if self.jobs.silence(&process.facts().owner, now).is_some() {
                totals.qps_in_error += process.kernel().all().filter(|shown| shown.has_reported_error()).count() as u64;
            }
        }
        described.sort_by_key(|process| process.pid);
        totals.starting.sort_unstable();
        (described, totals)
    }

    /// Adds its position to its job's, unless that is there, and gives the index. One rank alone says too little.
    fn store_position(&self, process: &Process, now: Time, jobs: &mut JobReports) -> Option<usize> {
        let owner = &process.facts().owner;
        self.jobs.get(owner).filter(|job| job.calls().watches_all())?;
        let (position, stored) =
            (process.call().position(now, self.context.rules())?, &mut jobs.get_mut(owner)?.positions);
        stored.iter().position(|known| known == position).or_else(|| {
            stored.push(position.clone());
            Some(stored.len() - 1)
        })
    }

    /// What has not been searched, read or decided.
    fn coverage_findings(&self, totals: &Totals, scope: &Scope) -> Vec<Finding> {
        let processes = |number: u64, status, what: &str, remedy| {
            (number > 0).then(|| Finding::new(status, true, format!("{} {what}", count(number, "process")), remedy))
        };
        let mut findings = Vec::new();
        findings.extend(processes(totals.starting.len() as u64, Status::Ok, "with new QPs that are not read yet", ""));
        let remedy = "start jobs under `qpwatch run`, which lists them all";
        findings.extend(processes(totals.may_lack_a_queue, Status::Ok, "whose mount may leave out a new QP", remedy));
        let (what, remedy) = ("with QPs that are not all read", "each process's `coverage.unlisted` says why");
        findings.extend(processes(totals.with_unread_verbs_qps, Status::Ok, what, remedy));
        match self.blind_spots {
            None => findings.push(Finding::blind_spot("the node has not been searched yet".into(), "")),
            // Their text can name other users' processes.
            Some([_, ..]) if scope.uid.is_some() => {
                let text = "part of the node could not be searched".into();
                findings.push(Finding::blind_spot(text, "root's report has the details"));
            }
            Some(blind_spots) => findings.extend_from_slice(blind_spots),
        }
        findings.extend(processes(totals.unread, Status::Unknown, "not read yet", ""));
        let (what, remedy) = ("with a wait that there was no time to decide", "check again, with a longer interval");
        findings.extend(processes(self.left_open, Status::Unknown, what, remedy));
        findings
    }

    /// Someone who asks about one job asks whether it hangs, so to them its unknown state is no `ok`.
    fn undecided_job(&self, job: &report::Job, scope: &Scope) -> Option<Finding> {
        let asked = scope.job.is_some();
        let passing = |reason| reason == NOT_TAKEN_YET && !(asked && self.context.is_check());
        let reason = job.reason.as_deref().filter(|reason| *reason != OPTED_OUT && !passing(*reason))?;
        let text = format!("whether job {} hangs is unknown: {reason}", job.owner.name()?);
        Some(Finding::new(if asked { Status::Unknown } else { Status::Ok }, true, text, ""))
    }

    fn visibility_findings<'p>(&self, processes: impl Iterator<Item = &'p report::Process>) -> Vec<Finding> {
        let mut groups: BTreeMap<Visibility, Vec<&report::Process>> = BTreeMap::new();
        let hiding = processes.filter(|process| process.hides_queues());
        hiding.for_each(|process| groups.entry(process.visibility).or_default().push(process));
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
                Visibility::NoUcx => (Status::Ok, "with RDMA, and no QP that can be read", ""),
                Visibility::OptedOut => (Status::Ok, "opted out", ""),
            };
            let status = if self.context.settings().accept.contains(&visibility) { Status::Ok } else { status };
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
}

fn quiet_finding(job: &report::Job) -> Finding {
    let (name, waited) = (job.owner.name().unwrap_or_default(), Span::of(job.quiet_s.unwrap_or(0.0).round()));
    let text = format!("job {name} has made no progress on this node for {waited}");
    // The name is its owner's text, so only a plain one goes into a command.
    let id = Some(name.as_str()).filter(|name| is_plain_id(name)).unwrap_or("ID");
    Finding::new(Status::Warning, false, text, &format!("`qpwatch job {id}` asks all its nodes"))
}

fn is_plain_id(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
}

fn queue_findings(totals: &Totals) -> Vec<Finding> {
    let counts = &totals.queues;
    let text = |number, what: &str| (number > 0).then(|| format!("{} {what}", count(number, "QP")));
    let fault = |number, status, what, remedy| Some(Finding::new(status, false, text(number, what)?, remedy));
    let blind = |number, status, what: &str, remedy| Some(Finding::new(status, true, text(number, what)?, remedy));
    let unreadable = format!("unreadable ({})", counts.first_fault.unwrap_or_default());
    let findings = [
        fault(counts.by_state.stuck, Status::Critical, "stuck", ""),
        blind(
            counts.unconfirmed,
            Status::Warning,
            "stalled, but unconfirmed",
            "`qpwatch explain ID` says what is missing",
        ),
        fault(
            counts.receiver_busy,
            Status::Warning,
            "waiting for a receiver with no free buffers",
            "look at the receiving rank, which computes or hangs",
        ),
        blind(
            counts.presumed,
            Status::Warning,
            "suspected of lost sends, as the port keeps retrying",
            "the peer or the path to it does not answer: try `qpwatch fabric errors`",
        ),
        fault(counts.long_unpolled, Status::Warning, "unpolled for longer than the site allows", ""),
        blind(counts.unreadable, Status::Unknown, &unreadable, "each QP's `reason` names the file"),
        blind(counts.unexamined, Status::Unknown, "not read yet", "wait, or raise `[watch] cpu_budget`"),
        blind(counts.undecided, Status::Ok, "undecidable or just closed", ""),
        fault(
            totals.qps_in_error + counts.failed,
            Status::Warning,
            "in the error state",
            "see the job's output, and `rdma res show qp`",
        ),
    ];
    findings.into_iter().flatten().collect()
}

/// Up to `limit` QPs from `from` on, and where to go on if there are more.
pub fn qps(
    processes: &BTreeMap<ProcId, Process>,
    scope: &Scope,
    all: bool,
    from: Cursor,
    limit: usize,
) -> (Vec<Qp>, Option<Cursor>) {
    let mut page = Vec::new();
    for (&id, process) in processes.range(from.0..).filter(|(_, process)| scope.covers(&process.facts().owner)) {
        let (is_observed, first) = (process.is_observed(), if id == from.0 { from.1 } else { 0 });
        for (at, queue) in process.table().queues().iter().enumerate().skip(first) {
            let state = describe::state(queue, is_observed);
            if state.is_some_and(|state| all || !matches!(state, QpState::Idle | QpState::Active)) {
                if page.len() == limit {
                    return (page, Some(Cursor(id, at)));
                }
                page.push(describe::qp(process, at));
            }
        }
    }
    (page, None)
}
