//! Which job is meant, and the part of it that one node saw.

use std::collections::{BTreeSet, HashMap};

use anyhow::bail;
use jiff::Timestamp;

use super::account::{Account, Claim, Job, Rank};
use super::summary::{Stall, before};
use crate::report::{Activity, EventKind, JobState, Port, QpState, Status, Visibility, Workload};
use crate::watch::Settings;

/// The one job that fits what was asked for; `None` if no node speaks of it.
pub fn choose(accounts: &[Account], id: Option<&str>, uid: Option<u32>) -> anyhow::Result<Option<Workload>> {
    let mut jobs = BTreeSet::new();
    let mut launchers_share_a_node = false;
    for account in accounts {
        let mut here: BTreeSet<_> = account.claims().collect();
        here.retain(|claim| uid.is_none_or(|uid| uid == claim.uid) && id.is_none_or(|id| is_called(claim, id)));
        launchers_share_a_node |= here.iter().filter(|claim| claim.launcher.is_some()).count() > 1;
        jobs.extend(here.into_iter().map(|claim| Claim { alias: None, ..claim }));
    }
    // With no scheduler, one job has another launcher on each node.
    if jobs.len() > 1 && !launchers_share_a_node {
        jobs = jobs.into_iter().map(|claim| Claim { launcher: None, ..claim }).collect();
    }
    if jobs.len() > 1 {
        let name = |claim: &Claim| format!("{} of uid {}", claim.owner().name().unwrap_or("no job".into()), claim.uid);
        let names = jobs.iter().take(10).map(name).collect::<Vec<_>>().join(", ");
        let remedy = if id.is_some() { "choose the owner with --user" } else { "name one" };
        bail!("the reports speak of {} jobs ({names}): {remedy}", jobs.len());
    }
    Ok(jobs.first().map(|claim| claim.owner()))
}

fn is_called(claim: &Claim, id: &str) -> bool {
    // PBS adds its server's name to the number that people use.
    claim.owner().is_called(id) || claim.job.and_then(|job| job.split_once('.')).is_some_and(|(number, _)| number == id)
}

pub struct Part<'a> {
    pub account: &'a Account,
    pub job: Option<&'a Job>,
    pub ranks: Vec<&'a Rank>,
    pub stalls: Vec<Stall>,
    /// The node has warned that the job only waits.
    pub quiet: bool,
    /// What else it warns of, where that can only be this job's.
    pub warning: Option<&'a str>,
    /// Something of the job could not be seen or decided here.
    pub incomplete: bool,
    /// And the node does not accept that.
    pub blind: bool,
}

impl<'a> Part<'a> {
    pub fn new(account: &'a Account, owner: &Workload, settings: &Settings) -> Self {
        let ours = |claim: Claim| {
            (claim.uid, claim.job) == (owner.uid, owner.job.as_deref())
                && owner.launcher.is_none_or(|launcher| claim.launcher == Some(launcher))
        };
        let job = account.jobs.iter().find(|job| ours(job.claim()));
        let living = account.processes.iter().filter(|rank| rank.visibility != Visibility::Stale);
        let ranks: Vec<_> = living.filter(|rank| ours(rank.claim())).collect();
        let history = account.summary.as_ref().filter(|history| ours(Claim::of(&history.owner)));
        let mut stalls = history.map_or(Vec::new(), |history| history.stalls.clone());

        let mut undecided = false;
        let by_pid: HashMap<_, _> = ranks.iter().filter(|_| !account.qps.is_empty()).map(|it| (it.pid, it)).collect();
        for (qp, rank) in account.qps.iter().filter_map(|qp| Some((qp, by_pid.get(&qp.pid)?))) {
            let stalled_s = qp.stalled_s.unwrap_or(0.0);
            undecided |= qp.state == QpState::Unknown;
            let long = stalled_s >= settings.stuck_after.0.as_secs_f64();
            let kind = match qp.state {
                QpState::Stuck => EventKind::Stuck,
                QpState::Suspect if qp.unconfirmed.unwrap_or(long && account.status >= Some(Status::Warning)) => {
                    EventKind::Unconfirmed
                }
                _ => continue,
            };
            stalls.push(Stall {
                kind,
                pid: Some(qp.pid),
                rank: rank.rank,
                qp_num: qp.qp_num,
                device: qp.device.clone(),
                path: None,
                since: before(account.time, stalled_s),
                stalled_s,
                cause: qp.cause,
                activity: rank.activity,
                outcome: None,
            });
        }

        let long_quiet = |job: &Job| job.quiet_s.is_some_and(|quiet| quiet >= settings.quiet_after.0.as_secs_f64());
        let quiet = job.is_some_and(|job| job.state == JobState::Waiting && job.quiet.unwrap_or(long_quiet(job)));
        let unseen = |rank: &&Rank| {
            matches!(rank.visibility, Visibility::Unresponsive | Visibility::Denied | Visibility::NoVfs)
                && !settings.accept.contains(&rank.visibility)
        };
        // A report of the whole node may be incomplete for another job's sake.
        let alone = account.claims().all(ours) && !ranks.is_empty();
        let gap = history.is_some_and(|history| history.gap.is_some());
        let blind = (ranks.iter().any(unseen) && account.status != Some(Status::Ok))
            || (alone && account.status == Some(Status::Unknown))
            || gap;
        let incomplete = blind
            || undecided
            || ranks.iter().any(|rank| rank.visibility != Visibility::Observed)
            || (alone && account.complete == Some(false));
        let unexplained =
            alone && !quiet && stalls.is_empty() && account.ports.iter().all(|port| port.faults.is_empty());
        let warning = account.findings.iter().find(|finding| unexplained && finding.status == Status::Warning);
        let warning = warning.map(|finding| finding.text.as_str());
        Self { account, job, ranks, stalls, quiet, warning, incomplete, blind }
    }

    pub fn host(&self) -> &'a str {
        &self.account.host
    }

    /// Whether the node saw nothing of the job.
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty() && self.stalls.is_empty() && self.job.is_none()
    }

    pub fn state(&self) -> JobState {
        self.job.map_or(JobState::Unknown, |job| job.state)
    }

    pub fn quiet_s(&self) -> f64 {
        self.job.and_then(|job| job.quiet_s).unwrap_or(0.0)
    }

    /// When the job's traffic here ended.
    pub fn silent_since(&self) -> Timestamp {
        let seen = self.account.summary.as_ref().and_then(|history| history.last_seen).unwrap_or(self.account.time);
        before(seen, self.job.and_then(|job| job.silent_s).unwrap_or(self.quiet_s()))
    }

    /// Whether it is shown that no rank here has worked for `seconds`, or works now where that is all there is to go by.
    pub fn at_rest(&self, seconds: f64) -> bool {
        use Activity::*;
        let any =
            |wanted: &[Activity]| self.ranks.iter().any(|rank| rank.activity.is_some_and(|it| wanted.contains(&it)));
        let waits = |rank: &&Rank| matches!(rank.activity, Some(Polling | Sleeping | Blocked | Stopped));
        match self.state() {
            _ if self.quiet => true,
            _ if any(&[Computing, Io, Gpu]) => false,
            JobState::Communicating | JobState::Working => false,
            JobState::Waiting => self.quiet_s() >= seconds,
            JobState::Suspended => true,
            JobState::Unknown => self.ranks.iter().all(waits),
        }
    }

    /// The node's ports, less those of devices that the job is known not to use.
    pub fn ports(&self) -> impl Iterator<Item = &'a Port> {
        let used = |port: &&Port| {
            self.ranks.is_empty()
                || self.ranks.iter().any(|rank| rank.devices.is_empty() || rank.devices.contains(&port.device))
        };
        self.account.ports.iter().filter(move |port| used(port) || (port.required && !port.faults.is_empty()))
    }
}
