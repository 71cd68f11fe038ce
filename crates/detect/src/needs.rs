//! What has to be read, and by when, for the verdicts to come on time.

use std::collections::BTreeMap;
use std::time::Duration;

use model::evidence::ProcId;
use model::need::{Need, Read, Suspects, Task};
use model::observation::Trouble;
use model::units::{QpNum, Time};

use crate::context::Context;
use crate::job::Silence;
use crate::jobs::Jobs;
use crate::judge::polls;
use crate::process::Process;
use crate::queue::{Condition, Queue};
use crate::stall::{Confirmation, Reported, Stall};

/// Only the oldest few stalls of a process are followed closely. The rest may yet turn out to be a compute phase,
/// and are read once they are ripe and another has been reported.
const FOLLOWED_CLOSELY: usize = 8;
/// Suspects of one process that the kernel is asked about at a time.
const ASKED_OF_THE_KERNEL: usize = 2;
/// And how many a second on the whole node.
const ASKED_OF_THE_KERNEL_A_SECOND: u32 = 16;
const RETRY_REFUSED: Duration = Duration::from_secs(10);
const PORTS_AT_REST: Duration = Duration::from_secs(5);
const PORTS_IN_SUSPICION: std::ops::RangeInclusive<Duration> = Duration::from_millis(200)..=Duration::from_secs(1);
const KERNEL_AT_REST: Duration = Duration::from_secs(60);
/// The oldest that a waiting process's activity may get: when its wait is due for a verdict, and when it was last
/// seen not to poll.
const OLDEST_FOR_A_NEW_WAIT: Duration = Duration::from_secs(30);
const OLDEST_WHILE_UNPOLLED: Duration = Duration::from_secs(60);

/// `kernel_askers` is the number of processes for which `asks_the_kernel` holds.
pub fn of_process(id: ProcId, process: &Process, jobs: &Jobs, kernel_askers: usize, context: &Context) -> Vec<Need> {
    let need = |read, by, gap, urgent| Need { task: Task::Process(id, read), by, gap, urgent };
    let at_once = Time::default();
    let mut needs = Vec::new();
    if process.reach().is_worth_reading(process.facts()) {
        let trouble = process.reach().trouble();
        let gap = if matches!(trouble, Some(Trouble::Refused(_))) { RETRY_REFUSED } else { Duration::ZERO };
        needs.push(need(Read::Sweep, at_once, gap, false));
        if trouble.is_none() && !process.is_unread() {
            let is_silent = jobs.silence(&process.facts().owner, context.now()).is_some();
            needs.push(need(Read::Listing, at_once, gap, is_silent && process.is_being_searched()));
            let due = followed(process, context).enumerate().filter_map(|(turn, (_, queue, stall))| {
                let is_close = turn < FOLLOWED_CLOSELY || stall.is_doubted();
                let rest =
                    if is_close { Duration::ZERO } else { context.stuck_after().saturating_sub(stall.counted()) };
                let earliest = queue.seen() + rest.max(shortest_gap(context));
                Some(sample_due(process, queue, stall, context)?.max(earliest))
            });
            needs.extend(due.min().map(|by| need(Read::Suspects, by, shortest_gap(context), true)));
        }
    }
    if process.is_examinable() {
        if asks_the_kernel(process) {
            let round =
                Duration::from_secs((kernel_askers * ASKED_OF_THE_KERNEL) as u64) / ASKED_OF_THE_KERNEL_A_SECOND;
            needs.push(need(Read::KernelQps, at_once, round.max(context.grace()), true));
        }
        if let Some(urgency) = activity_wanted(process, jobs, context) {
            needs.push(need(Read::Activity, at_once, context.grace(), urgency == Urgency::Urgent));
        }
    }
    needs.extend(call_due(process, jobs, context).map(|by| need(Read::Call, by, Duration::ZERO, true)));
    needs
}

fn call_due(process: &Process, jobs: &Jobs, context: &Context) -> Option<Time> {
    let job = jobs.get(&process.facts().owner).filter(|_| process.has_calls())?;
    let is_watched = job.calls().watches(process.facts().pid);
    let wants_lines_now =
        job.calls().has_pending_call() && process.call().is_just_located() && process.call().lacks_lines();
    match process.call().due(context.rules()) {
        Some(_) if wants_lines_now => Some(Time::default()),
        Some(due) => is_watched.then_some(due),
        None if context.is_check() => Some(Time::default()),
        // A job that ends soon is never unwound.
        None => is_watched.then(|| job.born() + context.rules().between_call_checks()),
    }
}

pub fn asks_the_kernel(process: &Process) -> bool {
    let summary = process.table().summary();
    (summary.undecided || summary.unconfirmed) && !kernel_suspects(process).is_empty()
}

/// Samples closer together than this say little that the first did not.
fn shortest_gap(context: &Context) -> Duration {
    (context.stuck_after() / 25).clamp(Duration::from_millis(5), Duration::from_millis(100))
}

/// The stalls that are read ahead of their turn, oldest first.
fn followed<'a>(process: &'a Process, context: &Context) -> impl Iterator<Item = (usize, &'a Queue, &'a Stall)> {
    let summary = process.table().summary();
    let mut stalls = Vec::new();
    if summary.undecided || summary.doubted {
        let is_open = |queue: &Queue, stall: &Stall| queue.is_undecided() || is_ending(queue, stall);
        let is_readable = |queue: &Queue| !matches!(queue.condition(), Condition::Vanished | Condition::Unreadable(_));
        stalls.extend(process.table().stalls().filter(|(_, queue, stall)| is_readable(queue) && is_open(queue, stall)));
    }
    stalls.sort_by_key(|(_, queue, stall)| (!stall.is_doubted(), stall.since(), queue.serial()));
    let follows_all = summary.stuck || summary.unconfirmed || context.is_check();
    stalls.into_iter().take(if follows_all { usize::MAX } else { FOLLOWED_CLOSELY })
}

/// Whether the last sample disagreed with a stall that matters. The next shows whether it moved, or was closed.
fn is_ending(queue: &Queue, stall: &Stall) -> bool {
    let matters = stall.reported() == Reported::Stuck || stall.is_noteworthy();
    matters && stall.is_doubted() && stall.held() < queue.seen()
}

/// A stall is confirmed once early on, so that its queue is known to be alive if it should end before its time.
fn lacks_early_confirmation(stall: &Stall) -> bool {
    stall.confirmation() != Confirmation::Pending && stall.confirmed().is_none() && stall.is_noteworthy()
}

/// When a followed stall must be read again, to be decided on time.
fn sample_due(process: &Process, queue: &Queue, stall: &Stall, context: &Context) -> Option<Time> {
    if stall.is_doubted() {
        return is_ending(queue, stall).then_some(queue.seen());
    }
    if stall.confirmation() == Confirmation::Pending && !context.is_check() {
        return None;
    }
    if lacks_early_confirmation(stall) {
        return Some(queue.seen());
    }
    let time_left = context.stuck_after().saturating_sub(stall.counted());
    let evenly_spaced = queue.seen() + time_left / stall.samples_missing().max(1);
    // Once one stall of a process is stuck, the others need no unbroken run.
    let for_the_run = stall.run_continues_at(context.stuck_after()).filter(|_| !process.table().summary().stuck);
    match for_the_run {
        Some(next) if time_left.is_zero() && stall.samples_missing() == 0 => Some(next),
        Some(next) => Some(next.min(evenly_spaced)),
        None => Some(evenly_spaced),
    }
}

/// The queues that `Read::Suspects` is for at this time.
pub fn suspects(process: &Process, now: Time, context: &Context) -> Suspects {
    let mut suspects = Suspects::default();
    for (turn, (at, queue, stall)) in followed(process, context).enumerate() {
        let is_ripe = stall.counted() + (now - stall.held()) >= context.stuck_after();
        let can_be_reported = is_ripe && stall.confirmation() != Confirmation::Pending;
        let is_close = turn < FOLLOWED_CLOSELY;
        suspects.may_be_closing |= is_ending(queue, stall);
        if can_be_reported || is_ending(queue, stall) || is_close && lacks_early_confirmation(stall) {
            suspects.confirm.push(at as u32);
        } else if is_close || is_ripe {
            suspects.sample.push(at as u32);
        }
    }
    suspects
}

/// The QPs that `Read::KernelQps` is for: the device and the number of each.
pub fn kernel_suspects(process: &Process) -> Vec<(String, QpNum)> {
    let suspects = process.table().stalls().filter(|(at, queue, stall)| {
        let is_followed = queue.is_undecided() && stall.confirmation() != Confirmation::Pending;
        (is_followed || stall.reported() == Reported::Unconfirmed) && !process.is_unknown_to_kernel(*at)
    });
    let keys = suspects.filter_map(|(at, ..)| process.kernel_key(at));
    keys.take(ASKED_OF_THE_KERNEL).map(|(device, number)| (device.to_owned(), number)).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    Routine,
    Urgent,
}

/// Whether there is a reason to read the process's activity now.
fn activity_wanted(process: &Process, jobs: &Jobs, context: &Context) -> Option<Urgency> {
    let (now, summary, owner) = (context.now(), process.table().summary(), &process.facts().owner);
    let age = process.activity().map_or(Duration::MAX, |(time, _)| now - time);
    if age < context.grace() || process.facts().stopped {
        return None;
    }
    // A reading is of little use before the wait has lasted a moment.
    let moment = context.grace().min(context.stuck_after() / 5);
    if let Some(since) = summary.open_since.filter(|since| now - *since >= moment) {
        // Where one rank hangs, the others that wait are likely to.
        let job_hangs = jobs.has_stuck_qp(owner);
        let is_pressing = match process.activity_after(since).map(|(_, reading)| polls(reading)) {
            Some(Some(true)) => summary.undecided,
            Some(_) if job_hangs => age >= context.stuck_after(),
            Some(_) => age >= OLDEST_WHILE_UNPOLLED,
            None => {
                let is_nearly_due = now - since + context.grace() >= context.stuck_after();
                job_hangs || is_nearly_due || age >= OLDEST_FOR_A_NEW_WAIT
            }
        };
        let decides_a_verdict = is_pressing && process.facts().ucx && process.is_observed();
        return Some(if decides_a_verdict { Urgency::Urgent } else { Urgency::Routine });
    }
    let for_its_job = jobs.silence(owner, now).and_then(|silence| activity_in_silence(silence, age, context));
    for_its_job.or((summary.stuck && age >= context.stuck_after()).then_some(Urgency::Routine))
}

fn activity_in_silence(silence: Silence, age: Duration, context: &Context) -> Option<Urgency> {
    let quiet_after = context.settings().quiet_after.0;
    let may_come_to_quiet = silence.may_hang && silence.span >= quiet_after / 4;
    let decides_on_quiet = may_come_to_quiet && age >= (quiet_after / 2).min(2 * OLDEST_WHILE_UNPOLLED);
    // Routine readings can be far apart on a full node, and the job may have gone from work to a hang since.
    let may_have_stopped_working = silence.works && age >= quiet_after;
    if decides_on_quiet || may_have_stopped_working {
        return Some(Urgency::Urgent);
    }
    (age >= (silence.span / 4).min(quiet_after / 5).min(OLDEST_FOR_A_NEW_WAIT)).then_some(Urgency::Routine)
}

/// `in_suspicion`: a stall or a port's retries wait for the ports' next reading.
pub fn of_ports(in_suspicion: bool, context: &Context) -> Need {
    let gap = match in_suspicion || context.is_check() {
        true => context.interval().clamp(*PORTS_IN_SUSPICION.start(), *PORTS_IN_SUSPICION.end()),
        false => PORTS_AT_REST.min(5 * context.interval()),
    };
    Need { task: Task::Ports, by: Time::default(), gap, urgent: false }
}

/// `answered` has the time of the kernel's last list for each device.
pub fn of_devices<'a>(
    processes: impl Iterator<Item = &'a Process>,
    jobs: &Jobs,
    answered: &BTreeMap<String, Time>,
    context: &Context,
) -> Vec<Need> {
    let when_needed = (context.settings().quiet_after.0 / 10).min(context.stuck_after()).max(context.interval());
    let mut periods = BTreeMap::new();
    for process in processes.filter(|process| process.is_examinable()) {
        let is_silent = jobs.silence(&process.facts().owner, context.now()).is_some();
        let period = match () {
            _ if context.is_check() => context.stuck_after() / 3,
            _ if process.table().queues().is_empty() || is_silent => when_needed.min(KERNEL_AT_REST),
            _ => KERNEL_AT_REST,
        };
        for device in &process.facts().devices {
            periods.entry(device).and_modify(|shortest| *shortest = period.min(*shortest)).or_insert(period);
        }
    }
    let need = |(device, period): (&String, Duration)| Need {
        task: Task::DeviceQps(device.clone()),
        by: answered.get(device).map_or(Time::default(), |time| *time + period),
        gap: period,
        urgent: false,
    };
    periods.into_iter().map(need).collect()
}
