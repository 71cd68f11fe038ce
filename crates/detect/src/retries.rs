//! What a port's retries say where a queue's own counters cannot.
//!
//! RC asks for a completion on one send in 64. A job that exchanges small messages stops after one send on each QP,
//! so a broken path usually leaves every queue looking idle. The adapter still retries those sends, and its port
//! counts that. The QPs that sent last are then presumed to wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::evidence::ProcId;
use model::readings::ActivityReading;
use model::report::Workload;
use model::units::Time;

use crate::context::Context;
use crate::intake;
use crate::judge::judge;
use crate::port_traffic::BACKGROUND;
use crate::ports::Interval;
use crate::process::Process;
use crate::queue::Queue;
use crate::rising::{intervals, keeps_rising, retries};
use crate::stall::Confirmation;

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
    /// It has retried lately, and no QP that does owe a completion accounts for that.
    may_have_lost_sends: bool,
}

/// What to do about one process's queues, by position.
enum Action {
    Presume {
        queues: Vec<usize>,
        since: Time,
    },
    Clear(Vec<usize>),
    /// Nothing yet: the ports' next readings will decide.
    Await,
}

/// Starts and ends the presumed stalls. Says whether the ports should be read often, to decide on more.
pub fn review(processes: &mut BTreeMap<ProcId, Process>, context: &mut Context) -> bool {
    let mut awaits_ports = false;
    for (id, action) in decide(processes, context) {
        let Some(process) = processes.get_mut(&id) else { continue };
        match action {
            Action::Presume { queues, since } => {
                queues.into_iter().for_each(|at| process.table_mut().queues_mut()[at].presume_waiting(since));
                process.table_mut().recount();
            }
            Action::Clear(queues) => intake::clear_stalls(process, &queues, context),
            Action::Await => {
                awaits_ports = true;
                continue;
            }
        }
        judge(process, context);
    }
    awaits_ports
}

fn decide(processes: &BTreeMap<ProcId, Process>, context: &Context) -> Vec<(ProcId, Action)> {
    let devices = devices(processes, context);
    let mut last_traffic = BTreeMap::<&Workload, Option<Time>>::new();
    for process in processes.values() {
        let latest = last_traffic.entry(&process.facts().owner).or_default();
        *latest = process.traffic().last().max(*latest);
    }
    let mut actions = Vec::new();
    for (&id, process) in processes.iter().filter(|(_, process)| process.is_observed()) {
        let job_traffic = last_traffic[&process.facts().owner];
        if process.table().summary().presumed {
            let over = no_longer_presumed(process, &devices, job_traffic);
            actions.extend((!over.is_empty()).then_some((id, Action::Clear(over))));
            continue;
        }
        let silence = job_traffic.map(|time| context.now() - time);
        if silence.is_some_and(|silence| silence < context.grace()) {
            continue;
        }
        // A wait that has just begun may be the first sign, and the first retry can be seconds away.
        let waits = process.present_reading().is_some_and(ActivityReading::polls_ucx) || process.shows_its_verbs_qps();
        if waits && silence.is_some_and(|silence| silence <= context.stuck_after()) {
            actions.push((id, Action::Await));
        }
        for (name, device) in devices.iter().filter(|(_, device)| device.may_have_lost_sends) {
            let Some((queues, sent)) = last_senders(process, name) else { continue };
            let since = job_traffic.map_or(sent, |time| time.max(sent));
            if device.retries_since(since) {
                actions.push((id, Action::Presume { queues, since }));
            } else if context.now() - since <= 2 * FIRST_RETRY_WITHIN {
                actions.push((id, Action::Await));
            }
        }
    }
    actions
}

/// The positions of the presumed stalls whose job has moved on, or whose port no longer retries.
fn no_longer_presumed(process: &Process, devices: &BTreeMap<&str, Device>, job_traffic: Option<Time>) -> Vec<usize> {
    // A stall in doubt is ending by itself, perhaps because the QP has failed.
    let presumed = process.table().stalls().filter(|(_, _, stall)| stall.is_presumed() && !stall.is_doubted());
    let over = presumed.filter(|(at, _, stall)| {
        let device = process.table().group_of(*at).device().and_then(|name| devices.get(name));
        let still_retries = device.is_some_and(|device| keeps_rising(&device.intervals, stall.since(), retries));
        job_traffic > Some(stall.since()) || !still_retries
    });
    over.map(|(at, ..)| at).collect()
}

fn devices<'a>(processes: &'a BTreeMap<ProcId, Process>, context: &Context) -> BTreeMap<&'a str, Device<'a>> {
    let mut devices = BTreeMap::new();
    for process in processes.values() {
        for name in process.devices() {
            let device = devices.entry(name).or_insert_with(|| Device::new(name, context));
            device.jobs.insert(&process.facts().owner);
            device.may_have_lost_sends = device.may_have_lost_sends && !accounts_for_retries(process, name);
        }
    }
    devices
}

fn accounts_for_retries(process: &Process, device: &str) -> bool {
    process.table().stalls().any(|(at, queue, stall)| {
        let is_retried_by_the_adapter = !stall.snapshot().acked_in_software;
        let waits = queue.is_owed() && !stall.is_presumed() && stall.confirmation() != Confirmation::Unpolled;
        waits && is_retried_by_the_adapter && process.table().group_of(at).device() == Some(device)
    })
}

/// The positions of the process's QPs on a device that sent last and would not show a loss, and when they sent.
fn last_senders(process: &Process, device: &str) -> Option<(Vec<usize>, Time)> {
    let queues = process.table().queues();
    let groups = process.table().groups().iter().filter(|group| group.device() == Some(device));
    let mut senders: Vec<_> = groups.flat_map(|group| group.positions()).collect();
    senders.retain(|&at| queues[at].snapshot().is_some_and(|last| !last.acked_in_software));
    let latest = senders.iter().map(|&at| queues[at].posted()).max()?;
    senders.retain(|&at| latest - queues[at].posted() <= TOGETHER && would_hide_a_loss(&queues[at]));
    senders.sort_by_key(|&at| std::cmp::Reverse(queues[at].posted()));
    senders.truncate(MOST_PRESUMED_IN_A_PROCESS);
    (!senders.is_empty()).then_some((senders, latest))
}

fn would_hide_a_loss(queue: &Queue) -> bool {
    let looks_idle = queue.is_at_rest() && queue.stall().is_none() && queue.drained().is_none();
    looks_idle && queue.snapshot().is_some_and(|last| last.position.ends_unsignalled())
}

impl Device<'_> {
    fn new(name: &str, context: &Context) -> Self {
        let intervals = intervals(context.ports(), name);
        let is_recent_rise = |it: &Interval| it.retries > 0 && context.now() - it.until <= FIRST_RETRY_WITHIN;
        Self { may_have_lost_sends: intervals.iter().any(is_recent_rise), intervals, jobs: BTreeSet::new() }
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
