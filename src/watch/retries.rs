//! What a port's retries say where a queue's own counters cannot.
//!
//! RC asks for a completion on one send in 64. A job that exchanges small messages stops after one send on each QP,
//! so a broken path usually leaves every queue looking idle. The adapter still retries those sends, and its port
//! counts that. The QPs that sent last are then presumed to wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Context;
use super::evidence::ProcId;
use super::jobs::BACKGROUND;
use super::ports::Interval;
use super::process::Process;
use super::queue::{Condition, Queue};
use super::readings::ActivityReading;
use super::rules::{self, Owed};
use super::stall::Standing;
use crate::report::{EventKind, Workload};
use crate::units::Time;

/// A lost send is first retried within this time, with any timeout that is in common use.
const FIRST_RETRY_WITHIN: Duration = Duration::from_secs(40);
/// How far back a shared port must have been free of retries, for new ones to be this job's.
const CLEAN_BEFORE: Duration = Duration::from_secs(15);
/// Sends that are seen this close together count as made together.
const TOGETHER: Duration = Duration::from_secs(2);
/// A port that receives more than this for each retry, beyond its background, carries streams. Those retry too.
const PACKETS_PER_RETRY: f64 = 20.0;
/// After an all-to-all every QP has sent last, and naming them all would help nobody.
const MOST_PRESUMED_IN_A_PROCESS: usize = 32;

/// What holds for all the processes on one device.
struct Device<'a> {
    intervals: Vec<Interval>,
    jobs: BTreeSet<&'a Workload>,
    /// A QP that does owe a completion accounts for the retries.
    has_stall: bool,
}

/// What to do about one process's queues.
enum Action {
    Presume { queues: Vec<usize>, since: Time },
    Clear(usize),
}

/// Starts and ends the presumed stalls. Says whether the ports should be read often, to decide on more.
pub fn review(processes: &mut BTreeMap<ProcId, Process>, context: &mut Context) -> bool {
    let (actions, undecided) = decide(processes, context);
    for (id, actions) in actions {
        if let Some(process) = processes.get_mut(&id) {
            actions.into_iter().for_each(|action| apply(action, process, context));
            process.take_stock(context);
            process.judge(context);
        }
    }
    undecided
}

fn decide(processes: &BTreeMap<ProcId, Process>, context: &Context) -> (BTreeMap<ProcId, Vec<Action>>, bool) {
    let devices = devices(processes, context);
    let mut last_traffic = BTreeMap::<&Workload, Option<Time>>::new();
    for process in processes.values() {
        let latest = last_traffic.entry(&process.facts.owner).or_default();
        *latest = process.traffic.max(*latest);
    }
    let (mut actions, mut undecided) = (BTreeMap::<ProcId, Vec<Action>>::new(), false);
    for (&id, process) in processes.iter().filter(|(_, process)| process.is_observed()) {
        let job_traffic = last_traffic[&process.facts.owner];
        let mut has_presumed = false;
        for &at in &process.stalled {
            let queue = &process.queues[at as usize];
            let Some(stall) = queue.stall.as_deref().filter(|stall| stall.presumed) else { continue };
            has_presumed = true;
            let device = process.iface_of(queue).device.as_deref().and_then(|name| devices.get(name));
            let still_retries = device.is_some_and(|device| keeps_rising(&device.intervals, stall.since, retries));
            // A stall in doubt is ending by itself, perhaps because the QP has failed.
            if stall.doubted == 0 && (job_traffic > Some(stall.since) || !still_retries) {
                actions.entry(id).or_default().push(Action::Clear(at as usize));
            }
        }
        let is_silent = job_traffic.is_none_or(|time| context.now - time >= context.grace());
        if has_presumed || !is_silent {
            continue;
        }
        // A wait that has just begun may be the first sign, and the first retry can be seconds away.
        let waits = process.present_reading().is_some_and(ActivityReading::polls_ucx);
        undecided |= waits && job_traffic.is_some_and(|time| context.now - time <= context.stuck_after());
        for (name, device) in devices.iter().filter(|(_, device)| device.may_have_lost_sends(context.now)) {
            let Some((queues, sent)) = last_senders(process, name) else { continue };
            let since = job_traffic.map_or(sent, |time| time.max(sent));
            if device.retries_since(since) {
                actions.entry(id).or_default().push(Action::Presume { queues, since });
            } else {
                undecided |= context.now - since <= 2 * FIRST_RETRY_WITHIN;
            }
        }
    }
    (actions, undecided)
}

fn apply(action: Action, process: &mut Process, context: &mut Context) {
    match action {
        Action::Presume { queues, since } => {
            queues.into_iter().for_each(|at| process.queues[at].presume_waiting(since))
        }
        Action::Clear(at) => {
            if let Some(stall) = process.queues[at].acquit(context.now) {
                context.tell_of_queue(EventKind::Recovered, process, &process.queues[at], &stall);
            }
        }
    }
}

fn devices<'a>(processes: &'a BTreeMap<ProcId, Process>, context: &Context) -> BTreeMap<&'a str, Device<'a>> {
    let mut devices = BTreeMap::new();
    for process in processes.values() {
        for name in process.devices() {
            let new = || Device { intervals: intervals(context, name), jobs: BTreeSet::new(), has_stall: false };
            devices.entry(name).or_insert_with(new).jobs.insert(&process.facts.owner);
        }
        for (queue, stall) in process.stalls() {
            // UD is sent again by UCX, and not by the adapter.
            let can_retry = !stall.presumed && !stall.counters.is_ud() && stall.standing != Standing::Unpolled;
            if let Some(device) = process.iface_of(queue).device.as_deref().and_then(|name| devices.get_mut(name)) {
                device.has_stall |= can_retry && process.owes(queue) == Some(Owed::Yes);
            }
        }
    }
    devices
}

/// The places of the process's QPs on a device that sent last and would not show a loss, and when they sent.
fn last_senders(process: &Process, device: &str) -> Option<(Vec<usize>, Time)> {
    let would_hide_a_loss = |queue: &Queue| {
        let at_rest = queue.still && queue.condition == Condition::Readable;
        at_rest && queue.stall.is_none() && queue.drained.is_none() && queue.last.is_some_and(rules::ends_unsignalled)
    };
    let ifaces = process.ifaces.iter().filter(|iface| iface.device.as_deref() == Some(device));
    let places = ifaces.flat_map(|iface| iface.queues.clone());
    let places: Vec<_> = places.filter(|&at| process.queues[at].last.is_some_and(|last| !last.is_ud())).collect();
    let latest = places.iter().map(|&at| process.queues[at].posted).max()?;
    let sent_last = |queue: &Queue| latest - queue.posted <= TOGETHER && would_hide_a_loss(queue);
    let mut senders: Vec<_> = places.into_iter().filter(|&at| sent_last(&process.queues[at])).collect();
    senders.sort_by_key(|&at| std::cmp::Reverse(process.queues[at].posted));
    senders.truncate(MOST_PRESUMED_IN_A_PROCESS);
    (!senders.is_empty()).then_some((senders, latest))
}

impl Device<'_> {
    fn may_have_lost_sends(&self, now: Time) -> bool {
        let is_recent_rise = |interval: &Interval| interval.retries > 0 && now - interval.until <= FIRST_RETRY_WITHIN;
        !self.has_stall && self.intervals.iter().any(is_recent_rise)
    }

    /// Whether the port has retried again and again from `since` on, with no stream to account for that.
    fn retries_since(&self, since: Time) -> bool {
        let just_before =
            |interval: &&Interval| interval.until + TOGETHER <= since && since - interval.until <= CLEAN_BEFORE;
        let before: Vec<_> = self.intervals.iter().filter(just_before).collect();
        let was_clean = !before.is_empty() && before.iter().all(|interval| interval.retries == 0);
        if self.jobs.len() > 1 && !was_clean {
            return false;
        }
        // The interval in which the job fell silent also has the retries of its healthy traffic, if that had any.
        let counts = |interval: &&Interval| if was_clean { interval.until > since } else { interval.from >= since };
        let rises: Vec<_> = self.intervals.iter().filter(counts).filter(|interval| interval.retries > 0).collect();
        let [first, _, ..] = rises[..] else { return false };

        let in_silence = || self.intervals.iter().filter(|interval| interval.from >= since);
        let accounted_for = |interval: &Interval| {
            PACKETS_PER_RETRY * interval.retries as f64 + BACKGROUND * (interval.until - interval.from).as_secs_f64()
        };
        let received: f64 = in_silence().map(|interval| interval.received as f64).sum();
        first.from - since <= FIRST_RETRY_WITHIN
            && received <= in_silence().map(accounted_for).sum()
            && keeps_rising(&self.intervals, since, retries)
    }
}

/// Whether answers that the receiver is not ready have kept coming on a device from `since` on.
pub fn is_receiver_busy(context: &Context, device: &str, since: Time) -> bool {
    let not_ready = |interval: &Interval| interval.not_ready;
    let intervals = intervals(context, device);
    let rises = intervals.iter().filter(|interval| interval.until > since && not_ready(interval) > 0);
    rises.count() >= 2 && keeps_rising(&intervals, since, not_ready)
}

fn retries(interval: &Interval) -> u64 {
    interval.retries
}

/// Of all the device's ports, oldest first.
fn intervals(context: &Context, device: &str) -> Vec<Interval> {
    let mut intervals: Vec<_> = context.ports.intervals(device).collect();
    intervals.sort_by_key(|interval| interval.until);
    intervals
}

/// Whether a counter has risen from `since` on, and has not now paused for much longer than it did before.
fn keeps_rising(intervals: &[Interval], since: Time, growth: impl Fn(&Interval) -> u64) -> bool {
    let later: Vec<_> = intervals.iter().filter(|interval| interval.until > since).collect();
    let (Some(first), Some(last)) = (later.first(), later.last()) else { return false };
    let (mut last_rise, mut longest_pause) = (None, Duration::ZERO);
    for interval in later.iter().filter(|interval| growth(interval) > 0) {
        longest_pause = longest_pause.max(interval.until - last_rise.unwrap_or(first.from.max(since)));
        last_rise = Some(interval.until);
    }
    last_rise.is_some_and(|time| last.until - time <= 2 * longest_pause + TOGETHER)
}
