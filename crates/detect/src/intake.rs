//! How each piece of evidence about a process changes what is known of it, and which events that raises.

use std::collections::HashSet;
use std::time::Duration;

use model::evidence::Facts;
use model::observation::{LastSend, Observation, QueueUpdate, Seen, Trouble};
use model::readings::ActivityReading;
use model::report::{EventKind, KernelQp, Visibility};
use model::units::{QpNum, Time};

use crate::context::Context;
use crate::events;
use crate::judge::judge;
use crate::process::Process;
use crate::progress;
use crate::queue::Queue;
use crate::stall::{Confirmation, Reported, Stall};

/// A process that dies of a transport error takes up to this long to end.
const DYING: Duration = Duration::from_secs(3);
/// A blocked sender asks for credits every 5 s, so its queue is seen to rest for at least this long in between.
const CREDIT_REQUEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Closed,
    ProcessExited,
}

pub fn take_facts(process: &mut Process, facts: Facts, context: &mut Context) {
    // The job's other ranks may be about to stop too.
    if facts.stopped && !process.facts().stopped && facts.owner.job.is_some() {
        process.reach_mut().hush_until(context.now() + context.interval() / 4);
    }
    if process.facts().stopped && !facts.stopped {
        process.call_mut().restart_wait(context.now());
    }
    process.set_facts(facts);
    review_visibility(process, context);
}

/// Reports a change in whether it answers, and lets go of queues that can never be read again.
pub fn review_visibility(process: &mut Process, context: &mut Context) {
    if let Some(kind) = process.review_reach(context.now()) {
        events::of_process(context, kind, process);
    }
    let has_no_source = process.visibility().0 == Visibility::NoVfs && !process.lacks_ucx_tree();
    if has_no_source || matches!(process.visibility().0, Visibility::Stale | Visibility::OptedOut) {
        end(process, context);
    }
}

/// The process has exited, or its queues have gone for good.
pub fn end(process: &mut Process, context: &mut Context) {
    (0..process.table().queues().len()).for_each(|at| report_end(process, at, Ending::ProcessExited, context));
    process.table_mut().clear();
}

pub fn take_trouble(process: &mut Process, trouble: Trouble, context: &mut Context) {
    let has_gone = trouble == Trouble::Unmounted;
    process.reach_mut().note_trouble(trouble);
    if has_gone {
        end(process, context);
    }
    review_visibility(process, context);
}

pub fn take_queues(process: &mut Process, mut update: QueueUpdate, context: &mut Context) {
    let (now, is_first) = (context.now(), process.reach().answered().is_none());
    if let Some(since) = process.reach_mut().note_answer(now) {
        process.table_mut().queues_mut().iter_mut().for_each(|queue| queue.excuse_interruption(since, now));
    }
    for at in update.listing.iter().flat_map(|listing| process.table().missing_from(listing)) {
        report_end(process, at, Ending::Closed, context);
    }
    process.peers_mut().take(&mut update);
    process.reach_mut().note_verbs_coverage(update.coverage.verbs);
    if update.has_received {
        process.traffic_mut().note_packets(now);
    }
    process.table_mut().set_coverage(update.coverage);
    if let Some(listing) = update.listing {
        let grew = process.table_mut().relist(listing, || Queue::new(context.next_serial(), is_first));
        if grew && !is_first {
            process.note_growth(now);
        }
    }
    if update.listed {
        process.table_mut().queues_mut().iter_mut().for_each(Queue::note_listing);
    }
    let grace = context.grace();
    for observation in &update.observations {
        take_observation(process, observation, grace, context);
    }
    process.table_mut().recount();
    judge(process, context);
    review_visibility(process, context);
}

#[inline(always)]
fn take_observation(process: &mut Process, observation: &Observation, grace: Duration, context: &mut Context) {
    let (at, now) = (observation.queue as usize, context.now());
    let Some(queue) = process.table().queues().get(at) else { return };
    if queue.is_ended_by(observation) {
        report_end(process, at, Ending::Closed, context);
        process.table_mut().queues_mut()[at] = Queue::new(context.next_serial(), false);
    }
    let queue = &mut process.table_mut().queues_mut()[at];
    let was_resting_since = queue.is_at_rest().then_some(queue.posted());
    let outcome = queue.take(now, observation, grace);
    let Seen::Counters(snapshot) = &observation.seen else { return };
    if !snapshot.acked_in_software && progress::was_used(snapshot.position) {
        process.traffic_mut().note_used_queue();
    }
    if outcome.completed {
        process.traffic_mut().note_completion();
        if !snapshot.acked_in_software {
            process.table_mut().note_polled_completion(at, now);
        }
    }
    if snapshot.last_send == LastSend::CreditRequest {
        process.traffic_mut().note_credit_request(now);
    }
    if outcome.traffic {
        let after_a_pause = was_resting_since.is_some_and(|since| now - since >= CREDIT_REQUEST_PAUSE);
        process.traffic_mut().note_sends(now, snapshot.last_send, after_a_pause);
    }
    if let Some(stall) = outcome.recovered {
        events::of_queue(context, EventKind::Recovered, process, at, &stall);
    }
}

/// Reports the end of a queue that was stuck, or had been suspect for seconds.
fn report_end(process: &Process, at: usize, ending: Ending, context: &mut Context) {
    let queue = &process.table().queues()[at];
    if let Some(stall) = queue.drained().filter(|_| queue.reported() == Reported::Nothing) {
        // A failed queue is closed at once, if the process survives the error at all.
        let has_failed = stall.reported() == Reported::Unconfirmed && context.now() - stall.held() <= 2 * DYING;
        let kind = if has_failed { EventKind::Lost } else { EventKind::Gone };
        return events::of_queue(context, kind, process, at, stall);
    }
    let Some(stall) = queue.stall() else { return };
    // Memory that holds still may be that of a queue which was closed in good order.
    let was_seen_alive = ending == Ending::ProcessExited || stall.confirmed().is_some_and(|time| time > stall.since());
    // A process that is dying of the error no longer polls.
    let is_dying = stall.suspected().is_some_and(|(time, _)| context.now() - time <= DYING);
    // Otherwise this may be a last compute phase, and an ordinary end.
    let was_waiting = is_dying || was_polled(process, stall) && stall.is_noteworthy();
    if stall.reported() == Reported::Stuck {
        events::of_queue(context, EventKind::Gone, process, at, stall);
    } else if queue.is_owed() && was_seen_alive && was_waiting {
        events::of_queue(context, EventKind::Lost, process, at, stall);
    }
}

fn was_polled(process: &Process, stall: &Stall) -> bool {
    match stall.confirmation() {
        Confirmation::Pending => process.activity_after(stall.since()).is_some_and(|(_, it)| it.polls_ucx()),
        Confirmation::Confirmed(_) => true,
        Confirmation::Unpolled | Confirmation::Unconfirmed(_) => stall.reported() == Reported::Unconfirmed,
    }
}

pub fn take_activity(process: &mut Process, reading: &ActivityReading, context: &mut Context) {
    let (now, before) = (context.now(), process.activity().map_or(Time::default(), |(time, _)| time));
    let is_unpolled = |stall: &Stall| stall.confirmation() == Confirmation::Unpolled;
    let stalls: Vec<_> = process.table().stalls().map(|(at, _, stall)| (at, is_unpolled(stall))).collect();
    process.set_activity(now, reading.clone());
    judge(process, context);
    for (at, was_unpolled) in stalls {
        let Some(stall) = process.table_mut().queues_mut()[at].stall_mut() else { continue };
        // The change came at some time between the two readings: give the process all of it.
        if was_unpolled || is_unpolled(stall) {
            stall.excuse(before, now);
        }
    }
}

/// Takes all of the process's QPs that the kernel shows on a device.
pub fn take_device_qps(process: &mut Process, device: &str, qps: &[&KernelQp], context: &mut Context) {
    process.kernel_mut().keep_only(device, &qps.iter().map(|qp| qp.qp_num).collect());
    take_shown(process, device, qps, context);
}

pub fn take_kernel_qp(
    process: &mut Process,
    device: &str,
    number: QpNum,
    qp: Option<&KernelQp>,
    context: &mut Context,
) {
    if qp.is_none() {
        process.kernel_mut().note_unshown(device, number);
    }
    take_shown(process, device, qp.as_slice(), context);
}

fn take_shown(process: &mut Process, device: &str, qps: &[&KernelQp], context: &mut Context) {
    let (now, is_ucx) = (context.now(), process.facts().ucx);
    let mut sending = HashSet::new();
    for qp in qps {
        let movement = process.kernel_mut().take(now, qp, is_ucx);
        // UCX's one UD QP carries every endpoint's keepalives, acknowledgements and retries.
        let is_shared = is_ucx && qp.kind == "UD" && !process.table().queues().is_empty();
        if (movement.sent || movement.received) && !is_shared {
            process.traffic_mut().note_packets(now);
        }
        if movement.sent {
            sending.insert(qp.qp_num);
        }
    }
    // A queue without an index that sends new packets while its counters stand still is saturated, not stalled.
    let is_saturated = |at: usize, stall: &Stall| {
        let Some(shown) = process.shown_by_kernel(at) else { return false };
        let is_sending = shown.qp().device == device && sending.contains(&shown.qp().qp_num);
        // Retries of a stuck QP can reach further than any answer so far, so only its counters clear it.
        let may_clear = !stall.has_index() && stall.reported() != Reported::Stuck;
        may_clear && is_sending && shown.was_compared_after(stall.since())
    };
    let saturated = process.table().stalls().filter(|(at, _, stall)| is_saturated(*at, stall));
    let saturated: Vec<_> = saturated.map(|(at, ..)| at).collect();
    clear_stalls(process, &saturated, context);
    judge(process, context);
}

/// Ends the stalls of the queues at these positions, which other evidence has shown not to wait.
pub fn clear_stalls(process: &mut Process, positions: &[usize], context: &mut Context) {
    for &at in positions {
        if let Some(stall) = process.table_mut().queues_mut()[at].clear_stall(context.now()) {
            events::of_queue(context, EventKind::Recovered, process, at, &stall);
        }
    }
    if !positions.is_empty() {
        process.table_mut().recount();
    }
}

/// Reports the QPs that stay in the error state while their process goes on waiting.
pub fn review_qp_errors(process: &mut Process, context: &mut Context) {
    let overdue = process.kernel().all().filter(|shown| shown.has_unreported_error(context.stuck_after()));
    let mut overdue: Vec<_> = overdue.map(|shown| shown.qp().clone()).collect();
    if overdue.is_empty() {
        return;
    }
    // These get a stall's own event.
    let stalled: HashSet<_> = process.table().stalls().filter_map(|(at, ..)| process.kernel_key(at)).collect();
    overdue.retain(|qp| !stalled.contains(&(qp.device.as_str(), qp.qp_num)));
    for qp in overdue {
        process.kernel_mut().note_error_reported(&qp);
        events::of_qp_error(context, process, &qp);
    }
}
