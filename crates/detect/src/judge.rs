//! Whether a wait is a stall, and why, from what the process, the port and the kernel show.

use std::time::Duration;

use model::observation::CqState;
use model::readings::ActivityReading;
use model::report::{Activity, Cause, EventKind};
use model::units::Time;

use crate::context::Context;
use crate::events;
use crate::kernel::ShownQp;
use crate::ports::PortEvidence;
use crate::process::Process;
use crate::rising;
use crate::stall::{Confirmation, Doubt, Ground, Reported, Stall};
use crate::table::Group;

/// How long a sign of polling stays good.
const FRESH: Duration = Duration::from_secs(5);
/// How long past its time a stall waits for the kernel's answers.
const KERNEL_PATIENCE: Duration = Duration::from_secs(2);
/// And for the process's activity, which has to take its turn on a full node.
const ACTIVITY_PATIENCE: Duration = Duration::from_secs(120);

/// Stalls that have this in common share a `StallContext`.
#[derive(Clone, Copy, PartialEq)]
struct StallKey {
    group: usize,
    since: Time,
    port: Option<u32>,
}

/// What holds for every stall that began at one time in one group of queues.
struct StallContext {
    key: StallKey,
    port: PortEvidence,
    /// Queues that are polled together with the group complete.
    neighbours_advance: bool,
    has_other_pollers: bool,
    /// Answers that the receiver is not ready keep coming, however much else the port carries.
    receiver_busy: bool,
}

/// One stall, with all that bears on it.
struct Case<'a> {
    process: &'a Process,
    /// Its queue's position.
    at: usize,
    stall: &'a Stall,
    around: &'a StallContext,
    context: &'a Context,
}

/// Brings each stall's confirmation and cause up to date, and reports those whose time has come.
pub fn judge(process: &mut Process, context: &mut Context) {
    let mut around: Option<StallContext> = None;
    let mut any_stuck = process.table().stalls().any(|(_, _, stall)| stall.reported() == Reported::Stuck);
    for at in process.table().stalled().to_vec() {
        let Some(stall) = process.table_mut().queues_mut()[at].stall_mut() else { continue };
        stall.extend_run(context.stuck_after());

        let Some(stall) = process.table().queues()[at].stall() else { continue };
        let port = process.shown_by_kernel(at).and_then(|shown| shown.qp().port);
        let key = StallKey { group: process.table().group_index(at), since: stall.since(), port };
        around.take_if(|around| around.key != key);
        let around = around.get_or_insert_with(|| StallContext::of(process, key, context));
        let case = Case { process, at, stall, around, context };
        let confirmation = case.confirmation();
        let cause = case.cause(confirmation);
        let due = case.report_due(confirmation).filter(|due| *due != Reported::Stuck || any_stuck || case.is_firm());

        let Some(stall) = process.table_mut().queues_mut()[at].stall_mut() else { continue };
        stall.assess(context.now(), confirmation, cause);
        let kind = match due.filter(|due| stall.escalate(*due)) {
            Some(Reported::Stuck) => EventKind::Stuck,
            Some(Reported::Unconfirmed) if confirmation == Confirmation::Unconfirmed(Doubt::ErrorWasPolled) => {
                EventKind::QpError
            }
            Some(Reported::Unconfirmed) => EventKind::Unconfirmed,
            Some(Reported::Unpolled) => EventKind::Unpolled,
            Some(Reported::Nothing) | None => continue,
        };
        any_stuck |= kind == EventKind::Stuck;
        if let Some(stall) = process.table().queues()[at].stall() {
            events::of_queue(context, kind, process, at, stall);
        }
    }
    process.table_mut().summarize();
}

/// Whether the process collects its queues' completions, if that could be told.
pub fn polls(reading: &ActivityReading) -> Option<bool> {
    (reading.activity != Activity::Unknown).then(|| reading.polls_ucx())
}

/// What the ports of the device of the queue at `at` have done `since` then.
pub fn port_evidence(process: &Process, at: usize, since: Time, context: &Context) -> PortEvidence {
    let port = process.shown_by_kernel(at).and_then(|shown| shown.qp().port);
    evidence_of_group(process, process.table().group_of(at), port, since, context)
}

fn evidence_of_group(
    process: &Process,
    group: &Group,
    port: Option<u32>,
    since: Time,
    context: &Context,
) -> PortEvidence {
    let of_device = |device| context.ports().evidence_for(&process.facts().devices, device, port, since);
    group.device().map(of_device).unwrap_or_default()
}

impl StallContext {
    fn of(process: &Process, key: StallKey, context: &Context) -> Self {
        let groups = process.table().groups();
        let (own, answered) = (&groups[key.group], process.reach().answered());
        let shows_polling = |advanced: Time| {
            // What moved just as the wait began may be the last of the polling before a compute phase.
            let is_recent = advanced > key.since + context.grace() && Some(advanced + FRESH) >= answered;
            let has_stopped = process.activity_after(advanced).is_some_and(|(_, it)| polls(it) == Some(false));
            is_recent && (Some(advanced) >= answered || !has_stopped)
        };
        let (neighbours, others): (Vec<_>, Vec<_>) =
            groups.iter().filter(|group| group.has_poller()).partition(|group| group.is_polled_with(own));
        Self {
            key,
            port: evidence_of_group(process, own, key.port, key.since, context),
            neighbours_advance: neighbours.into_iter().filter_map(Group::advanced).any(shows_polling),
            has_other_pollers: process.table().coverage().pollers > 1 || !others.is_empty(),
            receiver_busy: own
                .device()
                .is_some_and(|device| rising::is_receiver_busy(context.ports(), device, key.since)),
        }
    }
}

impl Case<'_> {
    fn is_in_error(&self) -> bool {
        self.stall.snapshot().cq.shows_failure()
            || self.process.shown_by_kernel(self.at).is_some_and(ShownQp::is_in_error)
    }

    fn confirmation(&self) -> Confirmation {
        // A receiver that computes runs out of buffers, and its senders then wait for as long as that takes.
        let may_wait_for_receiver =
            self.around.receiver_busy && self.stall.counted() < self.context.settings().quiet_after.0;
        match self.confirmation_if_owed() {
            unchanged @ (Confirmation::Unpolled | Confirmation::Unconfirmed(Doubt::ErrorWasPolled)) => unchanged,
            _ if self.stall.is_presumed() => Confirmation::Unconfirmed(Doubt::Unsignalled),
            unchanged @ (Confirmation::Pending | Confirmation::Confirmed(Ground::QpError | Ground::LinkDown)) => {
                unchanged
            }
            _ if may_wait_for_receiver => Confirmation::Unconfirmed(Doubt::ReceiverBusy),
            unchanged => unchanged,
        }
    }

    fn confirmation_if_owed(&self) -> Confirmation {
        let (facts, port) = (self.process.facts(), &self.around.port);
        let cq = self.stall.snapshot().cq;
        match cq {
            CqState::HasCompletion => return Confirmation::Unpolled,
            CqState::ErrorWasPolled => return Confirmation::Unconfirmed(Doubt::ErrorWasPolled),
            CqState::NotRead | CqState::LacksCompletion | CqState::HasError => {}
        }
        let ground = [
            (self.is_in_error(), Ground::QpError),
            (port.down, Ground::LinkDown),
            (cq == CqState::LacksCompletion, Ground::NoCompletion),
            (!facts.ucx, Ground::NoLibraryMapped),
            (self.around.neighbours_advance, Ground::NeighboursAdvance),
        ];
        if let Some((_, ground)) = ground.into_iter().find(|(holds, _)| *holds) {
            return Confirmation::Confirmed(ground);
        }
        let unless_port_retries = |doubt| match port.retransmitting || port.receiver_not_ready {
            true => Confirmation::Confirmed(Ground::PortRetries),
            false => Confirmation::Unconfirmed(doubt),
        };
        let reading = self.process.activity_after(self.stall.since());
        let is_fresh = reading.is_some_and(|(time, _)| self.context.now() - time <= FRESH);
        let may_wait = facts.alive && self.stall.counted() < self.context.stuck_after() + ACTIVITY_PATIENCE;
        match reading.map(|(_, reading)| polls(reading)) {
            Some(Some(false)) => Confirmation::Unpolled,
            Some(Some(true)) if self.around.has_other_pollers => unless_port_retries(Doubt::OtherPoller),
            Some(Some(true)) if is_fresh => Confirmation::Confirmed(Ground::Polls),
            Some(Some(true)) | None if may_wait => Confirmation::Pending,
            _ => unless_port_retries(Doubt::ActivityUnknown),
        }
    }

    fn cause(&self, confirmation: Confirmation) -> Cause {
        let port = &self.around.port;
        match confirmation {
            Confirmation::Unpolled => Cause::NotPolling,
            _ if port.down => Cause::LinkDown,
            _ if self.is_in_error() => Cause::QpError,
            _ if port.errors => Cause::LinkErrors,
            Confirmation::Unconfirmed(Doubt::Unsignalled) => Cause::Retransmitting,
            Confirmation::Unconfirmed(Doubt::ReceiverBusy) => Cause::ReceiverNotReady,
            _ if port.receiver_not_ready => Cause::ReceiverNotReady,
            _ if port.retransmitting => Cause::Retransmitting,
            _ if port.partly_down => Cause::LinkDown,
            _ => Cause::Unknown,
        }
    }

    /// What there is to report at this very sample.
    fn report_due(&self, confirmation: Confirmation) -> Option<Reported> {
        let (stall, now) = (self.stall, self.context.now());
        let has_just_held = stall.held() == now && !stall.is_doubted();
        if !has_just_held || stall.samples_missing() > 0 || !self.process.table().queues()[self.at].is_owed() {
            return None;
        }
        // A reading that has just ended an unpolled time is no sample: the process must get to collect first.
        let is_after_activity = self.process.activity().is_none_or(|(time, _)| time < now);
        let is_ripe = stall.counted() >= self.context.stuck_after() && stall.confirmed() == Some(now);
        let unpolled_limit = self.context.settings().unpolled_warn_after;
        match confirmation {
            Confirmation::Confirmed(_) if is_ripe && is_after_activity => Some(Reported::Stuck),
            Confirmation::Unconfirmed(_) if is_ripe && is_after_activity => Some(Reported::Unconfirmed),
            Confirmation::Unpolled if unpolled_limit.is_some_and(|limit| stall.age() >= limit.0) => {
                Some(Reported::Unpolled)
            }
            _ => None,
        }
    }

    /// A full queue without an index looks the same whether or not it moves, so the port or the kernel comes first.
    fn is_firm(&self) -> bool {
        let (stall, port, stuck_after) = (self.stall, &self.around.port, self.context.stuck_after());
        let kernel_has_answered =
            self.process.shown_by_kernel(self.at).is_some_and(|shown| shown.was_compared_after(stall.since()));
        let has_waited_for_kernel = !self.process.facts().ucx
            || self.process.is_unknown_to_kernel(self.at)
            || stall.counted() >= stuck_after + KERNEL_PATIENCE;
        let has_an_unbroken_run = stall.run_continues_at(stuck_after).is_none();
        let cannot_be_moving = port.down || self.is_in_error() || port.sending == Some(false) || kernel_has_answered;
        stall.has_index() || cannot_be_moving || has_waited_for_kernel && has_an_unbroken_run
    }
}
