//! The state of one job on this node, and when its wait becomes a warning.

use std::collections::BTreeMap;
use std::time::Duration;

use model::evidence::Access;
use model::report::text::{count, matches_any};
use model::report::{self, Activity, Basis, CallKind, EventKind, JobState, Workload};
use model::units::{Span, Time, seconds};

use crate::call_plan::CallPlan;
use crate::context::Context;
use crate::events;
use crate::job_ranks::JobRanks;
use crate::job_traffic::JobTraffic;
use crate::port_traffic::PortVerdict;
use crate::process::Process;

/// Reasons for a job's state to be unknown.
pub const OPTED_OUT: &str = "a rank has opted out";
pub const NOT_TAKEN_YET: &str = "its ranks' activity has not been taken yet";
const NO_ACTIVITY: &str = "a rank's activity cannot be had; `qpwatch doctor` says why";
const ONLY_CREDIT_REQUESTS: &str =
    "its DC sends may be only requests for credits, and the memory that would tell cannot be read";
/// How many library calls an event names.
const MOST_CALLS_NAMED: usize = 3;

#[derive(Default)]
pub struct Job {
    state: JobState,
    reason: Option<&'static str>,
    born: Time,
    traffic: JobTraffic,
    ranks: JobRanks,
    calls: CallPlan,
    /// The last time that it was anything but waiting, as far as is known.
    alive: Time,
    /// The last time that a rank was seen to work, and that a call returned or data passed over TCP.
    worked: Option<Time>,
    advanced: Option<Time>,
    /// How long it must wait to count as hung. A service may wait for ever.
    limit: Option<Duration>,
    basis: Option<Basis>,
    /// Its RDMA traffic would show whether it moves.
    is_judged_by_silence: bool,
    /// For a check: a little more time would decide whether it hangs.
    is_nearly_decided: bool,
    unwatched: Option<String>,
    /// When `quiet` was raised.
    quiet: Option<Time>,
    has_stuck_qp: bool,
    process_count: usize,
}

#[derive(Clone, Copy)]
pub struct Silence {
    pub span: Duration,
    /// It could come to raise `quiet`.
    pub may_hang: bool,
    /// A rank was working when its activity was last read.
    pub works: bool,
}

impl Job {
    pub fn new(now: Time) -> Self {
        Self { born: now, alive: now, ..Self::default() }
    }

    pub fn review(&mut self, owner: &Workload, ranks: &[&Process], ports: PortVerdict, context: &mut Context) {
        let now = context.now();
        self.traffic.review(ranks, ports, self.born, self.alive, context);
        let has_lost_a_rank = self.ranks.review(ranks);
        self.process_count = ranks.len();
        self.worked = self.worked.max(ranks.iter().filter_map(|rank| rank.worked()).max());
        self.advanced = self.advanced.max(ranks.iter().filter_map(|rank| rank.advanced()).max());
        self.has_stuck_qp = ranks.iter().any(|rank| rank.table().summary().stuck);
        self.unwatched = ranks.iter().find_map(|rank| rank.call().why_unwatched()).map(str::to_owned);
        self.limit = limit(ranks, context);

        let in_calls = self.wait_in_calls(ranks, context);
        let lacks_activity = ranks.iter().any(|rank| rank.present_activity().is_none());
        (self.state, self.reason) = self.state_now(ranks, ports, in_calls.is_some(), lacks_activity, context);
        let is_out_of_sight = self.reason.is_some() && !lacks_activity && !context.is_check();
        if is_out_of_sight || has_lost_a_rank || matches!(self.state, JobState::Suspended | JobState::Working) {
            self.alive = now;
        }
        self.alive = self.alive.max(self.progressed().unwrap_or_default());

        let has_waited = now - self.alive >= context.rules().between_call_checks();
        let may_hang = matches!(self.state, JobState::Waiting | JobState::Unknown);
        self.calls.review(ranks, may_hang && (has_waited || context.is_check()), context);
        self.review_wait(ranks, ports, in_calls, context);
        self.raise_events(owner, ranks, context);
    }

    fn progressed(&self) -> Option<Time> {
        self.traffic.last().max(self.advanced).max(self.worked)
    }

    /// For a parallel job: the times between which each rank is known to have been stopped, or inside one call.
    fn wait_in_calls(&self, ranks: &[&Process], context: &Context) -> Option<(Time, Time)> {
        let running = ranks.iter().filter(|rank| rank.facts().as_rank.size.is_some() && !rank.facts().stopped);
        let waits = running.map(|rank| rank.call().wait_for_others(context.now(), context.rules()));
        let overlap =
            |(since, until): (Time, Time), (other_since, other_until)| (since.max(other_since), until.min(other_until));
        waits.collect::<Option<Vec<_>>>()?.into_iter().reduce(overlap)
    }

    /// With the reason, where it is unknown.
    fn state_now(
        &self,
        ranks: &[&Process],
        ports: PortVerdict,
        is_in_calls: bool,
        lacks_activity: bool,
        context: &Context,
    ) -> (JobState, Option<&'static str>) {
        let (now, rules) = (context.now(), context.rules());
        let any = |test: &dyn Fn(&Process) -> bool| ranks.iter().any(|rank| test(rank));
        let unknown = |reason| (JobState::Unknown, Some(reason));
        let works = any(&|rank| rank.works(now, rules));
        match ports {
            _ if ranks.iter().all(|rank| rank.facts().stopped) => (JobState::Suspended, None),
            _ if any(&|rank| rank.call().is_returning(now, rules) || rank.moves_tcp()) => {
                (JobState::Communicating, None)
            }
            _ if self.has_only_doubtful_traffic(ranks, context) => unknown(ONLY_CREDIT_REQUESTS),
            _ if self.traffic.is_flowing() => (JobState::Communicating, None),
            _ if works && self.ranks.size.is_some() => (JobState::Working, None),
            PortVerdict::Unclear(why) | PortVerdict::Trickle(why) if !is_in_calls => unknown(why),
            _ if works => (JobState::Working, None),
            _ if any(&|rank| matches!(rank.facts().access, Access::OptedOut(_))) => unknown(OPTED_OUT),
            _ if lacks_activity && self.state == JobState::Communicating => (JobState::Communicating, None),
            _ if lacks_activity => unknown(NOT_TAKEN_YET),
            _ if any(&|rank| rank.present_activity() == Some(Activity::Unknown)) => unknown(NO_ACTIVITY),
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

    /// Sees whether it has waited for long enough, and by which evidence.
    fn review_wait(
        &mut self,
        ranks: &[&Process],
        ports: PortVerdict,
        in_calls: Option<(Time, Time)>,
        context: &Context,
    ) {
        let (now, rules) = (context.now(), context.rules());
        let uses_rdma = ranks.iter().any(|rank| !rank.table().queues().is_empty() || rank.devices().next().is_some());
        // A check has no earlier traffic to go by, and takes a job that spans nodes to need the fabric.
        let needs_fabric = self.traffic.has_communicated() || context.is_check() && !self.ranks.is_all_here();
        self.is_judged_by_silence = uses_rdma && needs_fabric;
        let is_silence_telling = self.is_judged_by_silence
            && matches!(ports, PortVerdict::Silence | PortVerdict::Traffic { .. })
            && (!context.is_check() || self.alive == self.born && self.traffic.last().is_none());
        let in_calls = in_calls.map(|(since, until)| (since.max(self.alive), until));
        let limit = self.limit.filter(|_| self.state == JobState::Waiting);
        self.basis = limit.and_then(|limit| match in_calls {
            Some((since, until)) if until - since >= limit => {
                Some(if matches!(ports, PortVerdict::Unclear(_)) { Basis::CallsOnly } else { Basis::Calls })
            }
            _ => {
                let has_lasted = now - self.alive >= self.traffic.patience(limit, context);
                let is_up_to_date = context.is_check() || was_activity_read_after(ranks, self.alive + limit / 2);
                (is_silence_telling && has_lasted && is_up_to_date).then_some(Basis::Silence)
            }
        });

        let Some((length, limit)) = rules.check.zip(self.limit.filter(|limit| *limit <= rules.stuck_after())) else {
            self.is_nearly_decided = false;
            return;
        };
        let is_under_way =
            |(since, until): (Time, Time)| since - Time::default() <= length.0 / 2 && until - since < limit;
        let is_open = |rank: &&Process| {
            let call = rank.call();
            let lacks_lines = self.calls.has_pending_call()
                && call.lacks_lines()
                && (call.pending().is_some() || call.is_just_located());
            rank.has_calls()
                && (call.due(rules).is_none() || lacks_lines || call.wait(now, rules).is_some_and(is_under_way))
        };
        let waits =
            in_calls.or(is_silence_telling.then_some((self.alive, now))).filter(|_| self.state == JobState::Waiting);
        self.is_nearly_decided = ranks.iter().any(is_open) || waits.is_some_and(is_under_way);
    }

    fn raise_events(&mut self, owner: &Workload, ranks: &[&Process], context: &mut Context) {
        let waited = context.now() - self.alive;
        match self.quiet {
            Some(raised) if self.progressed() > Some(raised) => {
                self.quiet = None;
                events::of_job(context, EventKind::Resumed, owner, Duration::ZERO, "is moving again");
            }
            None if self.basis.is_some() => {
                self.quiet = Some(context.now());
                let calls = library_calls(ranks);
                let what = format!("has made no progress on this node for {}{calls}", Span::secs(waited.as_secs()));
                events::of_job(context, EventKind::Quiet, owner, waited, &what);
            }
            _ => {}
        }
    }

    /// `None` unless the job has been without traffic for long enough to be worth a closer look.
    pub fn silence(&self, now: Time) -> Option<Silence> {
        let can_be_judged = self.is_judged_by_silence || self.calls.has_pending_call();
        let works = self.state == JobState::Working;
        let may_hang = self.limit.is_some() && can_be_judged && !works;
        let span = now - self.traffic.last().unwrap_or(self.born);
        self.traffic.is_silent().then_some(Silence { span, may_hang, works })
    }

    pub fn has_stuck_qp(&self) -> bool {
        self.has_stuck_qp
    }

    /// Whether it has several processes here and all are stopped. A lone one may have been stopped alone.
    pub fn is_suspended_whole(&self) -> bool {
        self.state == JobState::Suspended && self.process_count > 1
    }

    pub fn is_nearly_decided(&self) -> bool {
        self.is_nearly_decided
    }

    pub fn born(&self) -> Time {
        self.born
    }

    pub fn calls(&self) -> &CallPlan {
        &self.calls
    }

    /// Without its ranks' positions.
    pub fn report(&self, owner: &Workload, now: Time, context: &Context) -> report::Job {
        let is_quiet = if context.is_check() {
            context.rules().job.is_some() && self.basis.is_some()
        } else {
            self.quiet.is_some()
        };
        let last_exchange = self.traffic.last().max(self.advanced).unwrap_or(self.born);
        let is_silent = self.is_judged_by_silence && self.traffic.is_silent() && self.traffic.has_communicated();
        report::Job {
            owner: owner.clone(),
            state: self.state,
            quiet_s: match self.state {
                JobState::Waiting => Some(seconds(now - self.alive)),
                JobState::Unknown => None,
                _ => Some(0.0),
            },
            quiet: self.state == JobState::Waiting && is_quiet,
            silent_s: self.traffic.last().map(|time| seconds(now - time)),
            reason: self.reason.map(str::to_owned),
            limit_s: self.limit.map(seconds),
            basis: self.basis,
            progress_s: self.progressed().map(|time| seconds(now - time)),
            ceased: is_silent && self.limit.is_some_and(|limit| now - last_exchange >= limit),
            unwatched: self.unwatched.clone(),
            size: self.ranks.size,
            local_size: self.ranks.local_size,
            exited: self.ranks.exited(),
            positions: Vec::new(),
        }
    }
}

/// Readings fall behind on an overloaded node, and a rank may have begun to compute since its last.
fn was_activity_read_after(ranks: &[&Process], time: Time) -> bool {
    ranks.iter().all(|rank| rank.facts().stopped || rank.activity_after(time).is_some())
}

fn limit(ranks: &[&Process], context: &Context) -> Option<Duration> {
    let (rules, settings) = (context.rules(), context.settings());
    let is_service =
        |rank: &&Process| rank.facts().command.as_deref().is_some_and(|name| matches_any(&settings.never_quiet, name));
    let may_wait_for_gpu = |rank: &&Process| match rank.call().position(context.now(), rules) {
        _ if rank.present_reading().is_some_and(|reading| reading.gpu) => true,
        Some(position) => position.kind == CallKind::Gpu,
        // Only its stack tells whether a sleeping thread is inside the runtime.
        None => rank.facts().as_rank.has_gpu_runtime && !rank.facts().stopped && rank.call().returned().is_none(),
    };
    let for_gpu = ranks.iter().any(may_wait_for_gpu).then_some(settings.gpu_quiet_after.0);
    (!ranks.iter().any(is_service)).then(|| rules.quiet_after().max(for_gpu.unwrap_or_default()))
}

/// "; 3 ranks in MPI_Allreduce, 1 rank in MPI_Recv". The journal gets none of the program's own frames.
fn library_calls(ranks: &[&Process]) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for call in ranks.iter().filter_map(|rank| rank.call().pending()?.call.as_deref()) {
        *counts.entry(call).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, ranks)| std::cmp::Reverse(*ranks));
    let calls =
        counts.iter().take(MOST_CALLS_NAMED).map(|(call, ranks)| format!("{} in {call}", count(*ranks, "rank")));
    let calls = calls.collect::<Vec<_>>().join(", ");
    if calls.is_empty() { calls } else { format!("; {calls}") }
}
