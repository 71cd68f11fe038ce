//! Whether a wait is a stall, and why: the process, the port and the kernel are heard on each.

use std::time::Duration;

use super::Context;
use super::ports::Testimony;
use super::process::{Interface, Process};
use super::queue::Queue;
use super::readings::ActivityReading;
use super::retries;
use super::rules::Owed;
use super::stall::{Doubt, Ground, Stall, Standing, Told};
use crate::report::{Activity, Cause, EventKind};
use crate::units::Time;

/// How long a sign of polling stays good.
const FRESH: Duration = Duration::from_secs(5);
/// How long past its time a stall waits for the kernel's answers.
const KERNEL_PATIENCE: Duration = Duration::from_secs(2);
/// And for the process's activity, which has to take its turn on a full node.
const ACTIVITY_PATIENCE: Duration = Duration::from_secs(120);

/// What holds for every stall that began at one time on one interface.
struct Witness {
    key: (u32, Time, Option<u32>),
    port: Testimony,
    own_worker_advances: bool,
    has_other_workers: bool,
    /// Answers that the receiver is not ready keep coming, however much else the port carries.
    receiver_busy: bool,
}

impl Process {
    /// Brings each stall's standing and cause up to date, and tells of those whose time has come.
    pub fn judge(&mut self, context: &mut Context) {
        let mut last: Option<Witness> = None;
        let mut any_stuck = self.stalls().any(|(_, stall)| stall.told == Told::Stuck);
        for at in 0..self.stalled.len() {
            let at = self.stalled[at] as usize;
            self.queues[at].stall.iter_mut().for_each(|stall| stall.extend_run(context.stuck_after()));
            let queue = &self.queues[at];
            let Some(stall) = queue.stall.as_deref() else { continue };
            let key = (queue.iface, stall.since, self.kernel_qp(queue).and_then(|qp| qp.port));
            let witness = last.take().filter(|witness| witness.key == key).unwrap_or_else(|| self.hear(key, context));
            let standing = self.standing(queue, stall, &witness, context);
            let cause = self.cause(queue, standing, &witness);
            let heard_enough = any_stuck || self.is_firm(queue, stall, &witness.port, context);
            let told = self.due(queue, stall, standing, context).filter(|told| *told != Told::Stuck || heard_enough);
            last = Some(witness);

            let Some(stall) = self.queues[at].stall.as_deref_mut() else { continue };
            // A stuck QP keeps its cause when the evidence for it ages.
            if stall.told != Told::Stuck || !matches!(cause, Cause::Unknown | Cause::NotPolling) {
                (stall.standing, stall.cause) = (standing, cause);
            }
            let is_the_networks =
                matches!(standing, Standing::Confirmed(_) | Standing::Unconfirmed(Doubt::Unsignalled));
            if is_the_networks && stall.is_worth_a_trace() {
                stall.suspected = Some((context.now, cause));
            }
            let Some(told) = told.filter(|told| *told > stall.told) else { continue };
            stall.told = told;
            any_stuck |= told == Told::Stuck;
            let kind = match told {
                Told::Stuck => EventKind::Stuck,
                Told::Unconfirmed => EventKind::Unconfirmed,
                Told::Unpolled | Told::Nothing => EventKind::Unpolled,
            };
            let queue = &self.queues[at];
            queue.stall.iter().for_each(|stall| context.tell_of_queue(kind, self, queue, stall));
        }
        self.pace.stale = true;
    }

    fn hear(&self, key: (u32, Time, Option<u32>), context: &Context) -> Witness {
        let (iface, since, port) = (&self.ifaces[key.0 as usize], key.1, key.2);
        let advances = |other: &&Interface| {
            // What moved just as the wait began may be the last of the polling before a compute phase.
            other.advanced.is_some_and(|time| time > since + context.grace() && Some(time + FRESH) >= self.answered)
        };
        let (own, others): (Vec<_>, Vec<_>) = self.ifaces.iter().partition(|other| other.worker() == iface.worker());
        Witness {
            key,
            port: iface
                .device
                .as_ref()
                .map(|device| context.ports.testimony_for(&self.facts.devices, device, port, since))
                .unwrap_or_default(),
            own_worker_advances: own
                .into_iter()
                .filter(advances)
                .any(|own| own.advanced >= self.answered || !self.was_seen_not_polling(own.advanced)),
            has_other_workers: self.workers > 1 || !others.is_empty(),
            receiver_busy: iface
                .device
                .as_ref()
                .is_some_and(|device| retries::is_receiver_busy(context, device, since)),
        }
    }

    fn was_seen_not_polling(&self, after: Option<Time>) -> bool {
        let reading = self.activity.as_ref().filter(|(time, _)| Some(*time) > after);
        reading.is_some_and(|(_, reading)| polls(reading) == Some(false))
    }

    fn standing(&self, queue: &Queue, stall: &Stall, witness: &Witness, context: &Context) -> Standing {
        // A receiver that computes runs out of buffers, and its senders then wait for as long as that takes.
        let may_wait_for_receiver = witness.receiver_busy && stall.counted() < context.rules.watch.quiet_after.0;
        match self.standing_if_owed(queue, stall, witness, context) {
            Standing::Unpolled => Standing::Unpolled,
            _ if stall.presumed => Standing::Unconfirmed(Doubt::Unsignalled),
            standing @ (Standing::Pending | Standing::Confirmed(Ground::QpError | Ground::LinkDown)) => standing,
            _ if may_wait_for_receiver => Standing::Unconfirmed(Doubt::ReceiverBusy),
            standing => standing,
        }
    }

    fn standing_if_owed(&self, queue: &Queue, stall: &Stall, witness: &Witness, context: &Context) -> Standing {
        let unless_port_retries = |doubt| match witness.port.retransmitting || witness.port.receiver_not_ready {
            true => Standing::Confirmed(Ground::PortRetries),
            false => Standing::Unconfirmed(doubt),
        };
        let reading = self.activity.as_ref().filter(|(time, _)| *time > stall.since);
        match reading.map(|(time, reading)| (polls(reading), context.now - *time)) {
            _ if self.is_in_error(queue) => Standing::Confirmed(Ground::QpError),
            _ if witness.port.down => Standing::Confirmed(Ground::LinkDown),
            _ if !self.facts.ucx => Standing::Confirmed(Ground::NoUcxMapped),
            _ if witness.own_worker_advances => Standing::Confirmed(Ground::WorkerAdvances),
            Some((Some(true), _)) if witness.has_other_workers => unless_port_retries(Doubt::OtherWorkerPolled),
            Some((Some(true), age)) if age <= FRESH => Standing::Confirmed(Ground::Polls),
            None if !self.facts.alive => unless_port_retries(Doubt::ActivityUnknown),
            Some((None, _)) => unless_port_retries(Doubt::ActivityUnknown),
            Some((Some(true), _)) | None if stall.counted() < context.stuck_after() + ACTIVITY_PATIENCE => {
                Standing::Pending
            }
            Some((Some(true), _)) | None => unless_port_retries(Doubt::ActivityUnknown),
            Some((Some(false), _)) => Standing::Unpolled,
        }
    }

    fn cause(&self, queue: &Queue, standing: Standing, witness: &Witness) -> Cause {
        let port = &witness.port;
        match standing {
            Standing::Unpolled => Cause::NotPolling,
            _ if port.down => Cause::LinkDown,
            _ if self.is_in_error(queue) => Cause::QpError,
            _ if port.errors => Cause::LinkErrors,
            Standing::Unconfirmed(Doubt::Unsignalled) => Cause::Retransmitting,
            Standing::Unconfirmed(Doubt::ReceiverBusy) => Cause::ReceiverNotReady,
            _ if port.receiver_not_ready => Cause::ReceiverNotReady,
            _ if port.retransmitting => Cause::Retransmitting,
            _ if port.partly_down => Cause::LinkDown,
            _ => Cause::Unknown,
        }
    }

    /// What there is to tell of a stall at this very sample.
    fn due(&self, queue: &Queue, stall: &Stall, standing: Standing, context: &Context) -> Option<Told> {
        let owed = queue.ruling(&self.iface_of(queue).length)?.0 == Owed::Yes;
        if !owed || stall.held != context.now || stall.doubted > 0 || stall.samples_missing() > 0 {
            return None;
        }
        let ripe = stall.counted() >= context.stuck_after() && stall.confirmed == Some(context.now);
        // A reading that has just ended an unpolled time is no sample: the process must get to collect first.
        let sampled = self.activity.as_ref().is_none_or(|(time, _)| *time < context.now);
        match standing {
            Standing::Confirmed(_) if ripe && sampled => Some(Told::Stuck),
            Standing::Unconfirmed(_) if ripe && sampled => Some(Told::Unconfirmed),
            Standing::Unpolled => {
                context.rules.watch.unpolled_warn_after.filter(|limit| stall.age() >= limit.0).map(|_| Told::Unpolled)
            }
            _ => None,
        }
    }

    /// A full verbs queue looks the same whether or not it moves, so the port or the kernel is heard first.
    fn is_firm(&self, queue: &Queue, stall: &Stall, port: &Testimony, context: &Context) -> bool {
        let waited = !self.facts.ucx
            || self.kernel_is_silent_on(queue)
            || stall.counted() >= context.stuck_after() + KERNEL_PATIENCE;
        !stall.counters.is_verbs()
            || port.down
            || self.is_in_error(queue)
            || port.sending == Some(false)
            || self.kernel_has_answered(queue, stall.since)
            || waited && stall.run_continues_at(context.stuck_after()).is_none()
    }
}

/// Whether the process collects UCX's completions, if that could be told.
pub fn polls(reading: &ActivityReading) -> Option<bool> {
    (reading.activity != Activity::Unknown).then(|| reading.polls_ucx())
}
