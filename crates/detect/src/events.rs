//! Raising the events of a job, a process or a QP.

use std::time::Duration;

use model::report::{Cause, Event, EventKind, KernelQp, QpState, Workload};
use model::units::{Span, seconds};

use crate::context::Context;
use crate::describe;
use crate::process::Process;
use crate::stall::{Confirmation, Doubt, Stall};

fn process_event(context: &Context, kind: EventKind, process: &Process, message: String) -> Event {
    let facts = process.facts();
    Event {
        owner: Some(facts.owner.clone()),
        pid: Some(facts.pid),
        command: facts.command.clone(),
        rank: facts.rank,
        activity: process.present_activity(),
        ..context.new_event(kind, message)
    }
}

pub fn of_job(context: &mut Context, kind: EventKind, owner: &Workload, waited: Duration, what: &str) {
    let event = context.new_event(kind, format!("job {} {what}", owner.name().unwrap_or_default()));
    context.raise(Event { owner: Some(owner.clone()), quiet_s: Some(seconds(waited)), ..event });
}

pub fn of_process(context: &mut Context, kind: EventKind, process: &Process) {
    let message = match process.visibility().1 {
        Some(why) => format!("{} cannot be watched: {why}", describe::title(process)),
        None => format!("{} answers again", describe::title(process)),
    };
    context.raise(process_event(context, kind, process, message));
}

pub fn of_qp_error(context: &mut Context, process: &Process, qp: &KernelQp) {
    let (number, device, title) = (qp.qp_num, &qp.device, describe::title(process));
    let message = format!("QP {number} on {device} of {title} stays in the error state while the process waits");
    context.raise(Event {
        qp_num: Some(qp.qp_num),
        device: Some(qp.device.clone()),
        port: qp.port,
        cause: Some(Cause::QpError),
        ..process_event(context, EventKind::QpError, process, message)
    });
}

/// `at` is the queue's position.
pub fn of_queue(context: &mut Context, kind: EventKind, process: &Process, at: usize, stall: &Stall) {
    let qp = describe::qp(process, at);
    let waited = if kind == EventKind::Unpolled { stall.age() } else { stall.counted() };
    // A process that is dying of the error no longer polls, so the cause from before that is the true one.
    let cause = stall.suspected().filter(|_| kind == EventKind::Lost).map_or(stall.cause(), |(_, cause)| cause);
    let has_drained = process.table().queues()[at].drained().is_some();
    let span = Span(waited);
    let what = match (kind, stall.confirmation()) {
        (EventKind::QpError, _) => "stays in the error state while the process waits".into(),
        (EventKind::Stuck, _) => format!("is stuck: no completion for {span} (cause: {cause})"),
        (EventKind::Recovered, _) if stall.is_presumed() => format!("is no longer suspected after {span}"),
        (EventKind::Recovered, _) => format!("moves again after {span}"),
        (EventKind::Gone, _) if has_drained => {
            format!("was closed, or its process ended, with no new work since its stall of {span}")
        }
        (EventKind::Gone, _) => format!("was closed, or its process ended, after being stuck for {span}"),
        (EventKind::Lost, _) => {
            format!("was closed, or its process ended, after {span} without a completion (cause: {cause})")
        }
        (EventKind::Unconfirmed, Confirmation::Unconfirmed(Doubt::Unsignalled)) => {
            format!("sent last before its job fell silent {span} ago, and its port keeps retrying")
        }
        (EventKind::Unconfirmed, Confirmation::Unconfirmed(Doubt::ReceiverBusy)) => {
            format!("has waited {span} for its receiver, which has no free buffers: it computes, or hangs")
        }
        (EventKind::Unconfirmed, _) => {
            format!("has had no completion for {span}, and its worker is not shown to be polled")
        }
        _ => format!("has not been polled for {span}"),
    };
    let name = qp.qp_num.map_or("a UD endpoint".into(), |number| format!("QP {number}"));
    let device = qp.device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
    let peer = if qp.peer.has_address() { format!(" to {}", qp.peer) } else { String::new() };
    let failure = Some(stall.snapshot()).filter(|snapshot| snapshot.cq.shows_failure() && kind != EventKind::Recovered);
    let failure = failure.map_or(String::new(), |snapshot| format!("; {}", snapshot.ruling.why));
    let message = format!("{name}{device}{peer} of {} {what}{failure}", describe::title(process));
    context.raise(Event {
        id: Some(qp.id),
        qp_num: qp.qp_num,
        device: qp.device,
        port: process.shown_by_kernel(at).and_then(|shown| shown.qp().port),
        transport: qp.transport,
        path: Some(qp.path),
        state: Some(if kind == EventKind::Recovered { QpState::Active } else { qp.state }),
        pi: qp.pi,
        ci: qp.ci,
        stalled_s: Some(seconds(waited)),
        cause: Some(cause),
        peer: qp.peer,
        ..process_event(context, kind, process, message)
    });
}
