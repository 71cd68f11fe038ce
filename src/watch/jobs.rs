//! The state of each job on this node, and when its silence becomes a warning.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Context;
use super::evidence::{Access, ProcId};
use super::process::Process;
use super::readings::PortReading;
use crate::report::{self, Activity, EventKind, JobState, Visibility, Workload};
use crate::units::{Span, Time, seconds};

/// Packets a second that a port carries for others, such as IPoIB and file systems, while a job hangs.
pub const BACKGROUND: f64 = 1000.0;
/// Where the port is all that shows the job's traffic, more than this may be a slow exchange of its own.
const BACKGROUND_WHEN_BLIND: f64 = 2.0;

/// A job whose DC endpoints asked for credits within this time may still be doing so.
const CREDIT_REQUESTS_LAST: Duration = Duration::from_secs(30);

/// Reasons for a job's state to be unknown.
pub const OPTED_OUT: &str = "a rank has opted out";
const ONLY_CREDIT_REQUESTS: &str =
    "its DC sends may be only requests for credits, and the memory that would tell cannot be read";
pub const NOT_TAKEN_YET: &str = "its ranks' activity has not been taken yet";

#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<Workload, Job>,
    flows: BTreeMap<String, Flow>,
}

/// A device's packet count, and its rate up to that reading.
struct Flow {
    read: Time,
    packets: u64,
    rate: Option<f64>,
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
    /// It has no traffic, by looks that are recent enough to tell.
    silent: bool,
    /// It has queues or devices at all, and is no service.
    may_be_quiet: bool,
    gpu: bool,
    ranks: usize,
    reviewed: Time,
}

#[derive(Clone, Copy)]
pub struct Silence {
    pub span: Duration,
    /// It could come to raise `quiet`.
    pub may_hang: bool,
}

/// What a job's ports say of its traffic.
enum PortWord {
    /// `alone`: nothing else could show it.
    Traffic {
        read: Time,
        alone: bool,
    },
    Silence,
    Unclear(&'static str),
}

impl Jobs {
    /// `None` unless the job has been without traffic for long enough to be worth a closer look.
    pub fn silence(&self, owner: &Workload, now: Time) -> Option<Silence> {
        let job = self.jobs.get(owner).filter(|job| job.silent)?;
        let may_hang = job.traffic.is_some() && job.may_be_quiet && job.state != JobState::Working;
        Some(Silence { span: now - job.traffic.unwrap_or(job.born), may_hang })
    }

    /// Whether a scheduler's job has several ranks here and all are stopped. A lone one may have been stopped alone.
    pub fn is_suspended_whole(&self, owner: &Workload) -> bool {
        owner.job.is_some() && self.jobs.get(owner).is_some_and(|job| job.state == JobState::Suspended && job.ranks > 1)
    }

    /// A device that has left, or no longer answers, says nothing of any job.
    pub fn take_ports(&mut self, readings: &[PortReading], context: &Context) {
        readings.iter().for_each(|reading| self.take_packets(&reading.device, context));
        self.flows.retain(|_, flow| flow.read == context.now);
    }

    fn take_packets(&mut self, device: &str, context: &Context) {
        let Some(packets) = context.ports.packets(device) else { return };
        let before = self.flows.get(device);
        if before.is_some_and(|before| before.read == context.now) {
            return;
        }
        let rate = before.map(|before| {
            let port = context.ports.testimony(device, None, Time(before.read.0.saturating_sub(10_000)));
            let retries = port.retransmitting || port.receiver_not_ready;
            let rate = packets.saturating_sub(before.packets) as f64 / (context.now - before.read).as_secs_f64();
            // A hung job's retries are packets too.
            if retries && rate < 100.0 * BACKGROUND { 0.0 } else { rate }
        });
        self.flows.insert(device.to_owned(), Flow { read: context.now, packets, rate });
    }

    pub fn review(&mut self, processes: &BTreeMap<ProcId, Process>, context: &mut Context) {
        let mut members: BTreeMap<&Workload, Vec<&Process>> = BTreeMap::new();
        let mut holders: BTreeMap<&str, Option<&Workload>> = BTreeMap::new();
        for process in processes.values().filter(|process| process.visibility().0 != Visibility::Stale) {
            let owner = &process.facts.owner;
            process.devices().for_each(|device| {
                _ = holders
                    .entry(device)
                    .and_modify(|sole| *sole = sole.filter(|sole| *sole == owner))
                    .or_insert(Some(owner))
            });
            if owner.job.is_some() || owner.launcher.is_some() {
                members.entry(owner).or_default().push(process);
            }
        }
        self.jobs.retain(|owner, _| members.contains_key(owner));
        for (owner, ranks) in members {
            let now = context.now;
            let ports = self.hear_ports(&ranks, &holders, now);
            let job = self.jobs.entry(owner.clone()).or_insert_with(|| Job {
                born: now,
                alive: now,
                reviewed: now,
                ..Job::default()
            });
            job.review(&ranks, ports, context);
            job.tell(owner, context);
        }
    }

    fn hear_ports(&self, ranks: &[&Process], holders: &BTreeMap<&str, Option<&Workload>>, now: Time) -> PortWord {
        let blind = ranks.iter().any(|rank| rank.hides_traffic());
        // Enough blocked endpoints keep a port busy with their requests for credits.
        let last_request = ranks.iter().filter_map(|rank| rank.credits_requested).max();
        if !blind && last_request.is_some_and(|time| now - time <= CREDIT_REQUESTS_LAST) {
            return PortWord::Silence;
        }
        // Every queue may send a keepalive every 20 s, and have it acknowledged; so may its peer.
        let keepalives = ranks.iter().map(|rank| rank.queues.len()).sum::<usize>() as f64 / 4.0;
        let mut word = PortWord::Silence;
        for device in ranks.iter().flat_map(|rank| rank.devices()) {
            match self.flows.get(device).and_then(|flow| Some((flow.read, flow.rate? - keepalives))) {
                Some((read, rate)) if rate > BACKGROUND && holders.get(device).is_some_and(Option::is_some) => {
                    return PortWord::Traffic { read, alone: blind };
                }
                Some((_, rate)) if blind && rate > BACKGROUND_WHEN_BLIND => {
                    word = PortWord::Unclear("only its port shows its traffic, and others may use that port too")
                }
                None if blind => word = PortWord::Unclear("no queue, kernel QP or port counter shows its traffic"),
                _ => {}
            }
        }
        word
    }

    pub fn report<'a>(&'a self, context: &'a Context, now: Time) -> impl Iterator<Item = report::Job> + 'a {
        self.jobs.iter().map(move |(owner, job)| report::Job {
            owner: owner.clone(),
            state: job.state,
            quiet_s: match job.state {
                JobState::Waiting => Some(seconds(now - job.alive)),
                JobState::Unknown => None,
                _ => Some(0.0),
            },
            quiet: job.state == JobState::Waiting
                && if context.is_check() { job.waited_throughout(context) } else { job.quiet.is_some() },
            silent_s: job.traffic.map(|time| seconds(now - time)),
            reason: job.reason.map(str::to_owned),
        })
    }
}

impl Job {
    fn review(&mut self, ranks: &[&Process], ports: PortWord, context: &Context) {
        let now = context.now;
        self.ranks = ranks.len();
        // A file system's burst must not make a job that only shares memory pass for one that has communicated.
        let by_port = match ports {
            PortWord::Traffic { read, alone } if alone || self.traffic.is_some() => Some(read),
            _ => None,
        };
        let traffic = ranks.iter().map(|rank| rank.traffic).max().flatten().max(by_port);
        if traffic > self.traffic {
            let pause = traffic.zip(self.traffic).map_or(Duration::ZERO, |(now, before)| now - before);
            self.longest_pause = self.longest_pause.max(pause.saturating_sub(std::mem::take(&mut self.suspended)));
            self.traffic = traffic;
        }
        self.worked = self.worked.max(ranks.iter().map(|rank| rank.worked).max().flatten());
        // Silence shows only in a later reading of whatever showed the traffic.
        let since = self.traffic.map_or(self.born, |time| time + context.grace());
        let read_since = |rank: &&Process| {
            rank.traffic_read().is_none_or(|read| read >= since || now - read > Duration::from_secs(120))
        };
        self.silent = by_port.is_none() && now >= since + context.interval() && ranks.iter().all(read_since);
        self.gpu = ranks.iter().any(|rank| rank.present_reading().is_some_and(|reading| reading.gpu));
        self.may_be_quiet = ranks.iter().any(|rank| !rank.queues.is_empty() || rank.devices().next().is_some())
            && !ranks
                .iter()
                .any(|rank| rank.facts.command.as_deref().is_some_and(|command| context.is_service(command)));

        let works =
            |rank: &&Process| !rank.facts.stopped && rank.present_reading().is_some_and(|reading| reading.works);
        let unread = ranks.iter().any(|rank| rank.present_activity().is_none());
        let sure_traffic = ranks.iter().filter_map(|rank| rank.traffic_doubted.or(rank.traffic)).max();
        let only_doubtful_traffic = ranks.iter().any(|rank| rank.traffic_doubted.is_some())
            && sure_traffic.max(self.worked).is_some_and(|time| now - time >= context.rules.watch.quiet_after.0);
        (self.state, self.reason) = match ports {
            _ if ranks.iter().all(|rank| rank.facts.stopped) => (JobState::Suspended, None),
            _ if only_doubtful_traffic => (JobState::Unknown, Some(ONLY_CREDIT_REQUESTS)),
            _ if !self.silent && self.traffic.is_some() => (JobState::Communicating, None),
            PortWord::Unclear(why) => (JobState::Unknown, Some(why)),
            _ if ranks.iter().any(works) => (JobState::Working, None),
            _ if ranks.iter().any(|rank| matches!(rank.facts.access, Access::OptedOut(_))) => {
                (JobState::Unknown, Some(OPTED_OUT))
            }
            _ if unread && self.state == JobState::Communicating => (JobState::Communicating, None),
            _ if unread => (JobState::Unknown, Some(NOT_TAKEN_YET)),
            _ if ranks.iter().any(|rank| rank.present_activity() == Some(Activity::Unknown)) => {
                (JobState::Unknown, Some("a rank's activity cannot be had; `qpwatch doctor` says why"))
            }
            _ => (JobState::Waiting, None),
        };
        if self.state == JobState::Suspended {
            self.suspended += now - self.reviewed;
        }
        let out_of_sight = matches!(self.state, JobState::Suspended | JobState::Working)
            || self.reason.is_some() && !unread && !context.is_check();
        self.alive = [Some(self.alive), self.traffic, self.worked, out_of_sight.then_some(now)]
            .into_iter()
            .flatten()
            .max()
            .unwrap_or(now);
        self.reviewed = now;
    }

    fn tell(&mut self, owner: &Workload, context: &mut Context) {
        let (now, settings) = (context.now, &context.rules.watch);
        let limit = if self.gpu { settings.gpu_quiet_after.max(settings.quiet_after) } else { settings.quiet_after };
        let waited = now - self.alive;
        match self.quiet {
            Some(raised) if self.traffic.max(self.worked) > Some(raised) => {
                self.quiet = None;
                context.tell_of_job(EventKind::Resumed, owner, Duration::ZERO, "is moving again".into());
            }
            None if self.state == JobState::Waiting
                && self.may_be_quiet
                && self.traffic.is_some()
                && waited >= limit.0.max(2 * self.longest_pause) =>
            {
                self.quiet = Some(now);
                context.tell_of_job(
                    EventKind::Quiet,
                    owner,
                    waited,
                    format!("has only waited for {}: no traffic, and no rank here works", Span(waited)),
                );
            }
            _ => {}
        }
    }

    fn waited_throughout(&self, context: &Context) -> bool {
        let long_enough = !self.gpu || context.now - self.born >= context.rules.watch.gpu_quiet_after.0;
        context.rules.job.is_some()
            && self.may_be_quiet
            && self.alive == self.born
            && self.traffic.is_none()
            && long_enough
    }
}

impl Process {
    /// Whether it can send in a way that neither its queues nor the kernel shows.
    fn hides_traffic(&self) -> bool {
        let by_queues = self.is_observed() && !self.facts.other_rdma;
        let by_kernel = self.kernel.compared().is_some()
            && (!self.facts.other_rdma || self.kernel_only().any(|shown| shown.qp.kind == "RC"));
        self.devices().next().is_some() && !(self.facts.stopped || by_queues || by_kernel)
    }

    /// When whatever shows its traffic was last read.
    fn traffic_read(&self) -> Option<Time> {
        match self.is_observed() && !self.queues.is_empty() {
            true => self.answered,
            false => self.kernel.compared().filter(|_| !self.facts.stopped),
        }
    }
}
