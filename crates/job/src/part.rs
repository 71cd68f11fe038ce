//! The part of a job that one node saw.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;

use super::node_report::NodeReport;
use super::select::Selection;
use super::settings::Settings;
use super::summary::{Stall, before};
use model::report::{
    Activity, Basis, EventKind, Finding, Job, JobState, Port, Process, QpState, Status, Visibility, Workload,
};
use model::units::Span;

pub struct Part<'a> {
    pub report: &'a NodeReport,
    pub job: Option<&'a Job>,
    pub ranks: Vec<&'a Process>,
    pub stalls: Vec<Stall>,
    /// The job has made no progress here, for the time that counts.
    pub quiet: bool,
    /// What else it warns of, where that can only be this job's.
    pub warning: Option<&'a str>,
    /// Something of the job could not be seen or decided here.
    pub incomplete: bool,
    /// And the node does not accept that.
    pub blind: bool,
}

impl<'a> Part<'a> {
    pub fn new(report: &'a NodeReport, selection: &Selection, settings: &Settings) -> Self {
        let history = report.summary.as_ref().filter(|history| selection.covers(&history.owner));
        let ours = |workload: &Workload| history.is_some() || selection.covers(workload);
        let job = report.jobs.iter().filter(|job| ours(&job.owner)).min_by_key(|job| job.state);
        let ranks: Vec<_> = report.living().filter(|rank| ours(&rank.owner)).collect();
        let mut stalls = history.map_or(Vec::new(), |history| history.stalls.clone());

        let mut undecided = false;
        let by_pid: HashMap<_, _> = ranks.iter().filter(|_| !report.qps.is_empty()).map(|it| (it.pid, it)).collect();
        for (qp, rank) in report.qps.iter().filter_map(|qp| Some((qp, by_pid.get(&qp.pid)?))) {
            let stalled_s = qp.stalled_s.unwrap_or(0.0);
            undecided |= qp.state == QpState::Unknown;
            let kind = match qp.state {
                QpState::Stuck => EventKind::Stuck,
                QpState::Suspect if qp.unconfirmed => EventKind::Unconfirmed,
                _ => continue,
            };
            stalls.push(Stall {
                kind,
                id: Some(qp.id.clone()),
                pid: Some(qp.pid),
                rank: rank.rank,
                qp_num: qp.qp_num,
                device: qp.device.clone(),
                path: None,
                since: before(report.time, stalled_s),
                stalled_s,
                cause: qp.cause,
                activity: rank.activity,
                outcome: None,
                peer: qp.peer,
            });
        }

        // A daemon that was restarted knows nothing of the silence that its summary still has open.
        let has_open_silence = stalls.iter().any(|stall| stall.kind == EventKind::Quiet && stall.outcome.is_none());
        let quiet = job.is_some_and(|job| match job.state {
            JobState::Waiting => job.quiet || job.basis.is_some() || has_open_silence,
            JobState::Unknown => has_open_silence,
            _ => false,
        });
        // A parallel job's calls show whether it hangs, where its queues cannot.
        let has_calls =
            job.is_some_and(|job| job.size.is_some() && job.unwatched.is_none() && job.state != JobState::Unknown);
        let unseen = |rank: &&Process| {
            matches!(rank.visibility, Visibility::Unresponsive | Visibility::Denied | Visibility::NoVfs)
                && !settings.accept.contains(&rank.visibility)
        };
        // A report of the whole node may be incomplete for another job's sake.
        let alone = report.workloads().all(ours) && !ranks.is_empty();
        let gap = history.is_some_and(|history| history.gap.is_some());
        let has_unseen_rank = ranks.iter().any(unseen) && report.status != Some(Status::Ok);
        let blind = (!has_calls && (has_unseen_rank || alone && report.status == Some(Status::Unknown)))
            || (ranks.is_empty() && unsearched(report).is_some())
            || report.is_partial
            || gap;
        let incomplete = blind
            || undecided
            || ranks.iter().any(|rank| rank.hides_queues())
            || (alone && report.complete == Some(false));
        let unexplained =
            alone && !quiet && stalls.is_empty() && report.ports.iter().all(|port| port.faults.is_empty());
        // A check's own verdict on the job follows from the same evidence as this one.
        let is_news = |finding: &&Finding| finding.status >= Status::Warning && !finding.text.starts_with("job ");
        let warning = report.findings.iter().filter(|_| unexplained).find(is_news);
        let warning = warning.map(|finding| finding.text.as_str());
        Self { report, job, ranks, stalls, quiet, warning, incomplete, blind }
    }

    pub fn host(&self) -> &'a str {
        &self.report.host
    }

    /// The ranks that ended before the summary's last picture of them was taken, or began after it.
    pub fn ranks_known_by_their_ends(&self) -> BTreeSet<u32> {
        let ends = self.report.summary.iter().filter_map(|history| history.ends.as_ref()).flatten();
        let mut numbers: BTreeSet<_> = ends.filter_map(|end| end.rank).collect();
        self.ranks.iter().filter_map(|rank| rank.rank).for_each(|number| _ = numbers.remove(&number));
        numbers
    }

    pub fn rank_count(&self) -> u64 {
        (self.ranks.len() + self.ranks_known_by_their_ends().len()) as u64
    }

    /// Whether the node saw nothing of the job.
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty() && self.stalls.is_empty() && self.job.is_none() && self.rank_count() == 0
    }

    /// What could not be seen here, where the node is `incomplete`.
    pub fn blind_spot(&self) -> String {
        let report = self.report;
        let hidden = self.ranks.iter().filter(|rank| rank.hides_queues());
        if let Some(gap) = report.summary.as_ref().and_then(|history| history.gap.as_ref()) {
            gap.clone()
        } else if report.is_partial {
            "the report has values that only a newer qpwatch knows".into()
        } else if let Some(rank) = hidden.max_by_key(|rank| rank.visibility) {
            let reason = rank.reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
            format!("a process is {}{reason}", rank.visibility)
        } else {
            unsearched(report).map_or("something could not be read or decided".into(), |finding| finding.text.clone())
        }
    }

    pub fn state(&self) -> JobState {
        self.job.map_or(JobState::Unknown, |job| job.state)
    }

    pub fn quiet_s(&self) -> f64 {
        self.job.and_then(|job| job.quiet_s).unwrap_or(0.0)
    }

    pub fn limit_s(&self) -> Option<f64> {
        self.job?.limit_s
    }

    /// Whether an epilog has seen the job end.
    pub fn has_ended(&self) -> bool {
        self.report.summary.as_ref().is_some_and(|history| history.ended.is_some())
    }

    /// When the job and its ranks were looked at.
    pub fn seen(&self) -> Timestamp {
        self.report.summary.as_ref().and_then(|history| history.last_seen).unwrap_or(self.report.time)
    }

    /// When the job's traffic here ended, or its calls ceased to return.
    pub fn silent_since(&self) -> Timestamp {
        let by_traffic = self.job.filter(|job| job.basis.is_none_or(|basis| basis == Basis::Silence));
        let since = before(self.seen(), by_traffic.and_then(|job| job.silent_s).unwrap_or(self.quiet_s()));
        let open = self.stalls.iter().filter(|stall| stall.kind == EventKind::Quiet && stall.outcome.is_none());
        open.map(|stall| stall.since).fold(since, Timestamp::min)
    }

    /// A summary's lack of a stall counts as progress, and so does a report that states no limit to judge it by.
    pub fn shows_progress(&self) -> bool {
        let Some((job, limit_s)) = self.job.zip(self.limit_s()).filter(|_| self.report.summary.is_none()) else {
            return true;
        };
        job.state.is_moving() || job.progress_s.is_some_and(|it| it < limit_s)
    }

    /// What is missing, where it shows neither progress nor a hang.
    pub fn why_undecided(&self) -> String {
        let (waited, limit) = (Span::of(self.quiet_s().round()), Span::of(self.limit_s().unwrap_or_default()));
        match self.job.map(|job| (&job.unwatched, &job.reason)) {
            Some((Some(why), _)) => format!("its calls cannot be watched: {why}"),
            Some((_, Some(why))) => why.clone(),
            _ if waited < limit => {
                format!("it has shown no progress in the {waited} that it was watched; a hang takes {limit}")
            }
            _ => "it has no traffic to watch, and its ranks only poll or sleep, as they may also while all is well"
                .into(),
        }
    }

    /// Whether it is shown that no rank here has worked for `seconds`, or works now where that is all there is to go by.
    pub fn at_rest(&self, seconds: f64) -> bool {
        use Activity::*;
        let any =
            |wanted: &[Activity]| self.ranks.iter().any(|rank| rank.activity.is_some_and(|it| wanted.contains(&it)));
        let waits = |rank: &&Process| matches!(rank.activity, Some(Polling | Sleeping | Blocked | Stopped));
        match self.state() {
            _ if self.quiet => true,
            _ if any(&[Computing, Io, Gpu]) => false,
            JobState::Communicating | JobState::Working => false,
            JobState::Waiting => self.quiet_s() >= seconds,
            JobState::Suspended => true,
            JobState::Unknown => {
                self.ranks.iter().all(waits) && self.job.and_then(|job| job.progress_s).is_none_or(|it| it >= seconds)
            }
        }
    }

    /// The node's ports, less those that the job is known not to use.
    pub fn ports(&self) -> impl Iterator<Item = &'a Port> {
        let used = |port: &&Port| self.ranks.is_empty() || self.ranks.iter().any(|rank| port.may_be_used_by(rank));
        self.report.ports.iter().filter(move |port| used(port) || (port.required && !port.faults.is_empty()))
    }
}

/// Why a node that shows no process at all may have some.
pub fn unsearched(report: &NodeReport) -> Option<&Finding> {
    // A report that was asked for one job also calls that job's absence unknown, which is no doubt about the search.
    let is_doubt = |finding: &&Finding| finding.status == Status::Unknown && !finding.text.starts_with("job ");
    report.findings.iter().find(is_doubt).filter(|_| report.processes.is_empty())
}
