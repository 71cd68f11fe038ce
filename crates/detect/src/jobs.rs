//! The state of each job on this node, and when its silence becomes a warning.

use std::collections::BTreeMap;
use std::time::Duration;

use model::evidence::{Access, ProcId};
use model::readings::PortReading;
use model::report::text::matches_any;
use model::report::{self, Activity, EventKind, JobState, Visibility, Workload};
use model::units::{Span, Time, seconds};

use crate::context::Context;
use crate::events;
use crate::port_traffic::{self, PortTraffic, PortVerdict};
use crate::process::Process;

/// A rank that has not been read for this long no longer keeps its job from counting as silent.
const LONGEST_UNREAD: Duration = Duration::from_secs(120);

/// Reasons for a job's state to be unknown.
pub const OPTED_OUT: &str = "a rank has opted out";
pub const NOT_TAKEN_YET: &str = "its ranks' activity has not been taken yet";
const NO_ACTIVITY: &str = "a rank's activity cannot be had; `qpwatch doctor` says why";
const ONLY_CREDIT_REQUESTS: &str =
    "its DC sends may be only requests for credits, and the memory that would tell cannot be read";

#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<Workload, Job>,
    port_traffic: PortTraffic,
}

#[derive(Default)]
struct Job {
    state: JobState,
    reason: Option<&'static str>,
    born: Time,
    traffic: Option<Time>,
    /// The last time that it was anything but waiting, as far as is known.
    alive: Time,
    /// The last time that a rank was seen to work.
    worked: Option<Time>,
    /// Time since its last traffic in which it was suspended.
    suspended: Duration,
    longest_pause: Duration,
    /// When `quiet` was raised.
    quiet: Option<Time>,
    /// It has no traffic, by reads that are recent enough to tell.
    silent: bool,
    /// It has queues or devices at all, and is no service.
    may_be_quiet: bool,
    gpu: bool,
    has_stuck_qp: bool,
    ranks: usize,
    reviewed: Time,
}

#[derive(Clone, Copy)]
pub struct Silence {
    pub span: Duration,
    /// It could come to raise `quiet`.
    pub may_hang: bool,
}

impl Jobs {
    /// `None` unless the job has been without traffic for long enough to be worth a closer look.
    pub fn silence(&self, owner: &Workload, now: Time) -> Option<Silence> {
        let job = self.jobs.get(owner).filter(|job| job.silent)?;
        let may_hang = job.traffic.is_some() && job.may_be_quiet && job.state != JobState::Working;
        Some(Silence { span: now - job.traffic.unwrap_or(job.born), may_hang })
    }

    pub fn has_stuck_qp(&self, owner: &Workload) -> bool {
        self.jobs.get(owner).is_some_and(|job| job.has_stuck_qp)
    }

    /// Whether a scheduler's job has several ranks here and all are stopped. A lone one may have been stopped alone.
    pub fn is_suspended_whole(&self, owner: &Workload) -> bool {
        owner.job.is_some() && self.jobs.get(owner).is_some_and(|job| job.state == JobState::Suspended && job.ranks > 1)
    }

    pub fn take_ports(&mut self, readings: &[PortReading], context: &Context) {
        self.port_traffic.take(readings, context);
    }

    pub fn review(&mut self, processes: &BTreeMap<ProcId, Process>, context: &mut Context) {
        let live = || processes.values().filter(|process| process.visibility().0 != Visibility::Stale);
        let sole_users = port_traffic::sole_users(live());
        let mut members: BTreeMap<&Workload, Vec<&Process>> = BTreeMap::new();
        for process in live() {
            let owner = &process.facts().owner;
            if owner.job.is_some() || owner.launcher.is_some() {
                members.entry(owner).or_default().push(process);
            }
        }
        self.jobs.retain(|owner, _| members.contains_key(owner));
        let now = context.now();
        for (owner, ranks) in members {
            let ports = self.port_traffic.verdict(&ranks, &sole_users, now);
            let new = || Job { born: now, alive: now, reviewed: now, ..Job::default() };
            let job = self.jobs.entry(owner.clone()).or_insert_with(new);
            job.review(&ranks, ports, context);
            job.raise_events(owner, context);
        }
    }

    pub fn report<'a>(&'a self, context: &'a Context, now: Time) -> impl Iterator<Item = report::Job> + 'a {
        self.jobs.iter().map(move |(owner, job)| {
            let is_quiet = if context.is_check() { job.waited_throughout(context) } else { job.quiet.is_some() };
            report::Job {
                owner: owner.clone(),
                state: job.state,
                quiet_s: match job.state {
                    JobState::Waiting => Some(seconds(now - job.alive)),
                    JobState::Unknown => None,
                    _ => Some(0.0),
                },
                quiet: job.state == JobState::Waiting && is_quiet,
                silent_s: job.traffic.map(|time| seconds(now - time)),
                reason: job.reason.map(str::to_owned),
            }
        })
    }
}

impl Job {
    fn review(&mut self, ranks: &[&Process], ports: PortVerdict, context: &Context) {
        let now = context.now();
        self.review_traffic(ranks, ports, context);
        self.ranks = ranks.len();
        self.worked = self.worked.max(ranks.iter().filter_map(|rank| rank.worked()).max());
        self.gpu = ranks.iter().any(|rank| rank.present_reading().is_some_and(|reading| reading.gpu));
        self.has_stuck_qp = ranks.iter().any(|rank| rank.table().summary().stuck);
        let uses_rdma = |rank: &&Process| !rank.table().queues().is_empty() || rank.devices().next().is_some();
        let is_service = |rank: &&Process| {
            rank.facts().command.as_deref().is_some_and(|name| matches_any(&context.settings().never_quiet, name))
        };
        self.may_be_quiet = ranks.iter().any(uses_rdma) && !ranks.iter().any(is_service);

        let lacks_activity = ranks.iter().any(|rank| rank.present_activity().is_none());
        (self.state, self.reason) = self.state_now(ranks, ports, lacks_activity, context);
        if self.state == JobState::Suspended {
            self.suspended += now - self.reviewed;
        }
        let is_out_of_sight = self.reason.is_some() && !lacks_activity && !context.is_check();
        if is_out_of_sight || matches!(self.state, JobState::Suspended | JobState::Working) {
            self.alive = now;
        }
        self.alive = self.alive.max(self.traffic.max(self.worked).unwrap_or_default());
        self.reviewed = now;
    }

    fn review_traffic(&mut self, ranks: &[&Process], ports: PortVerdict, context: &Context) {
        let now = context.now();
        // A file system's burst must not make a job that only shares memory pass for one that has communicated.
        let by_port = match ports {
            PortVerdict::Traffic { read, alone } if alone || self.traffic.is_some() => Some(read),
            _ => None,
        };
        let traffic = ranks.iter().filter_map(|rank| rank.traffic().last()).max().max(by_port);
        if traffic > self.traffic {
            let pause = traffic.zip(self.traffic).map_or(Duration::ZERO, |(now, before)| now - before);
            self.longest_pause = self.longest_pause.max(pause.saturating_sub(std::mem::take(&mut self.suspended)));
            self.traffic = traffic;
        }
        // Silence shows only in a later reading of whatever showed the traffic.
        let since = self.traffic.map_or(self.born, |time| time + context.grace());
        let shows_silence =
            |rank: &&Process| traffic_read(rank).is_none_or(|read| read >= since || now - read > LONGEST_UNREAD);
        self.silent = by_port.is_none() && now >= since + context.interval() && ranks.iter().all(shows_silence);
    }

    /// With the reason, where it is unknown.
    fn state_now(
        &self,
        ranks: &[&Process],
        ports: PortVerdict,
        lacks_activity: bool,
        context: &Context,
    ) -> (JobState, Option<&'static str>) {
        let any = |test: fn(&Process) -> bool| ranks.iter().any(|rank| test(rank));
        let unknown = |reason| (JobState::Unknown, Some(reason));
        let works = |rank: &Process| !rank.facts().stopped && rank.present_reading().is_some_and(|it| it.works);
        match ports {
            _ if ranks.iter().all(|rank| rank.facts().stopped) => (JobState::Suspended, None),
            _ if self.has_only_doubtful_traffic(ranks, context) => unknown(ONLY_CREDIT_REQUESTS),
            _ if !self.silent && self.traffic.is_some() => (JobState::Communicating, None),
            PortVerdict::Unclear(why) => unknown(why),
            _ if any(works) => (JobState::Working, None),
            _ if any(|rank| matches!(rank.facts().access, Access::OptedOut(_))) => unknown(OPTED_OUT),
            _ if lacks_activity && self.state == JobState::Communicating => (JobState::Communicating, None),
            _ if lacks_activity => unknown(NOT_TAKEN_YET),
            _ if any(|rank| rank.present_activity() == Some(Activity::Unknown)) => unknown(NO_ACTIVITY),
            _ => (JobState::Waiting, None),
        }
    }

    /// Whether all that it has done for `quiet_after` may have been to ask for credits.
    fn has_only_doubtful_traffic(&self, ranks: &[&Process], context: &Context) -> bool {
        let traffic = || ranks.iter().map(|rank| rank.traffic());
        let last_sure = traffic().filter_map(|traffic| traffic.doubted_since().or(traffic.last())).max();
        let has_lasted = |time| context.now() - time >= context.settings().quiet_after.0;
        traffic().any(|traffic| traffic.doubted_since().is_some()) && last_sure.max(self.worked).is_some_and(has_lasted)
    }

    fn raise_events(&mut self, owner: &Workload, context: &mut Context) {
        let (now, settings) = (context.now(), context.settings());
        let limit = if self.gpu { settings.gpu_quiet_after.max(settings.quiet_after) } else { settings.quiet_after };
        let waited = now - self.alive;
        let has_fallen_silent = self.state == JobState::Waiting && self.may_be_quiet && self.traffic.is_some();
        match self.quiet {
            Some(raised) if self.traffic.max(self.worked) > Some(raised) => {
                self.quiet = None;
                events::of_job(context, EventKind::Resumed, owner, Duration::ZERO, "is moving again");
            }
            None if has_fallen_silent && waited >= limit.0.max(2 * self.longest_pause) => {
                self.quiet = Some(now);
                let what = format!("has only waited for {}: no traffic, and no rank here works", Span(waited));
                events::of_job(context, EventKind::Quiet, owner, waited, &what);
            }
            _ => {}
        }
    }

    fn waited_throughout(&self, context: &Context) -> bool {
        let is_long_enough = !self.gpu || context.now() - self.born >= context.settings().gpu_quiet_after.0;
        let has_never_moved = self.alive == self.born && self.traffic.is_none();
        context.rules().job.is_some() && self.may_be_quiet && has_never_moved && is_long_enough
    }
}

/// When whatever shows the process's traffic was last read.
fn traffic_read(process: &Process) -> Option<Time> {
    match process.is_observed() && !process.table().queues().is_empty() {
        true => process.reach().answered(),
        false => process.kernel().compared().filter(|_| !process.facts().stopped),
    }
}
