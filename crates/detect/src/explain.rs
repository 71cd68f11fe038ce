//! The evidence behind one verdict, in words.

use model::observation::CqState;
use model::report::explanation::ExplainedSample;
use model::report::text::or_dash;
use model::report::{Activity, Cause, Explanation, KernelQp, Qp, QpState, SCHEMA};
use model::units::{QpNum, Span, Time, seconds};

use crate::context::Context;
use crate::ports::PortEvidence;
use crate::process::Process;
use crate::stall::{Confirmation, Ground, Stall, TrailEntry};
use crate::{describe, judge};

/// For a QP that does not wait, its port is described over this long.
const RECENT_MS: u64 = 10_000;
/// Of the QPs that share a number, this many are named.
const MOST_NAMESAKES: usize = 8;

/// The process and the position of the one QP that has this id or number.
pub fn find<'a>(processes: impl Iterator<Item = &'a Process>, name: &str) -> Result<(&'a Process, usize), String> {
    let id = name.split_once('-').and_then(|(pid, serial)| pid.parse::<u32>().ok().zip(serial.parse::<u64>().ok()));
    // The kernel's tools print numbers in decimal, and UCX prints them in hexadecimal.
    let numbers = [name.parse::<QpNum>().ok(), name.parse().ok().map(QpNum)];
    let all = processes.flat_map(|process| (0..process.table().queues().len()).map(move |at| (process, at)));
    let named = all.filter(|(process, at)| {
        let queue = &process.table().queues()[*at];
        let has_the_number = queue.number().is_some() && numbers.contains(&queue.number());
        has_the_number || id == Some((process.facts().pid.0, queue.serial()))
    });
    match named.take(MOST_NAMESAKES).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(format!("no QP here has the id or number {name:?}; `qpwatch dump -a` lists them")),
        ref several => {
            let id = |(process, at): &(&Process, usize)| describe::id(process, &process.table().queues()[*at]);
            let ids: Vec<_> = several.iter().map(id).collect();
            Err(format!("several QPs have the number {name}; give an id, such as {}", ids.join(", ")))
        }
    }
}

pub fn explain(process: &Process, at: usize, now: Time, context: &Context) -> Explanation {
    let (queue, qp) = (&process.table().queues()[at], describe::qp(process, at));
    let kernel = process.shown_by_kernel(at).map(|shown| shown.qp());
    let since = queue.stall().map_or(Time(now.0.saturating_sub(RECENT_MS)), Stall::since);
    let port = judge::port_evidence(process, at, since, context);
    let trail = match queue.stall() {
        Some(stall) => stall.trail().to_vec(),
        None => queue.last().map(|last| TrailEntry::from(*last)).into_iter().collect(),
    };
    let explained = |entry: TrailEntry| ExplainedSample {
        age_s: seconds(now - entry.time),
        method: entry.method,
        counters: entry.position.to_string(),
    };
    Explanation {
        schema: SCHEMA,
        process: describe::process(process, &describe::counts(process), now, context.rules()),
        samples: trail.into_iter().map(explained).collect(),
        rule: queue.ruling().map_or("none, since it gave no counters", |ruling| ruling.why).to_owned(),
        process_evidence: match (process.activity(), process.visibility().1) {
            (_, Some(why)) => why.to_owned(),
            (Some((time, reading)), _) => format!("{}, {} ago: {}", reading.activity, Span(now - time), reading.detail),
            (None, _) => "its activity was not taken".into(),
        },
        kernel_evidence: kernel.map_or("it does not show this QP, or was not asked".into(), kernel_evidence),
        confidence: confidence(&qp, queue.stall(), kernel.is_some()),
        points_at: points_at(&qp, &port).into(),
        next: next_steps(&qp, process),
        port_evidence: if port.detail.is_empty() {
            "nothing is known of its device's ports".into()
        } else {
            port.detail
        },
        qp,
    }
}

fn kernel_evidence(qp: &KernelQp) -> String {
    let (psn, peer) = (or_dash(qp.sq_psn), or_dash(qp.peer_qp_num));
    format!("{} QP in state {}, send PSN {psn}, peer QP {peer}", qp.kind, qp.state)
}

fn confidence(qp: &Qp, stall: Option<&Stall>, kernel_shows_it: bool) -> String {
    let Some(stall) = stall.filter(|_| qp.stalled_s.is_some()) else {
        return qp
            .reason
            .clone()
            .map_or("it is not waiting, but a lost unsignalled send would look the same".into(), |why| {
                format!("none: {why}")
            });
    };
    let ground = match stall.confirmation() {
        Confirmation::Pending => "the process's activity is not known yet",
        Confirmation::Unpolled if stall.snapshot().cq == CqState::HasCompletion => "the process has not polled it",
        Confirmation::Unpolled => "the process does not poll, so the sends may well have completed",
        Confirmation::Unconfirmed(_) => qp.reason.as_deref().unwrap_or("nothing confirms it"),
        Confirmation::Confirmed(Ground::NoLibraryMapped) => {
            "the process has no UCX library whose polling could be checked"
        }
        Confirmation::Confirmed(Ground::QpError) => "the QP is in the error state",
        Confirmation::Confirmed(Ground::NoCompletion) => "its completion queue has nothing for it",
        Confirmation::Confirmed(Ground::LinkDown) => "its port is down",
        Confirmation::Confirmed(Ground::NeighboursAdvance) => "other QPs of the same worker complete, so it is polled",
        Confirmation::Confirmed(Ground::Polls) => "the process is shown to poll",
        Confirmation::Confirmed(Ground::PortRetries) => "its port keeps retrying",
    };
    let weak = !stall.has_index() && !kernel_shows_it;
    let level = match qp.state {
        QpState::Stuck if weak => "fair (its queue counts no completions)",
        QpState::Stuck | QpState::Unpolled => "high",
        _ => "low",
    };
    format!("{level}: {} samples over {} show no completion, and {ground}", stall.samples(), Span(stall.age()))
}

fn points_at(qp: &Qp, port: &PortEvidence) -> &'static str {
    match qp.cause {
        None => "no fault",
        Some(Cause::NotPolling) => "this process, which does not poll; that is normal in a compute phase",
        Some(Cause::LinkDown) => "this node: its port, the cable, or the port at the cable's other end",
        Some(Cause::LinkErrors) => "this node: its link is damaging packets",
        Some(Cause::ReceiverNotReady) => {
            "beyond this node: the receiver posts no buffers, so it computes, is stopped or is stuck itself"
        }
        Some(Cause::Retransmitting) => "beyond this node: the peer, or the path to it, does not answer",
        Some(Cause::QpError) => "either end: the QP has failed, most often because its peer stopped answering",
        Some(Cause::Unknown) if !port.heard => "nowhere yet",
        Some(Cause::Unknown) => "probably beyond this node, as its own port shows no fault",
    }
}

fn next_steps(qp: &Qp, process: &Process) -> Vec<String> {
    // Names come from the job, and these lines get pasted into root's shell.
    let quoted =
        |word: &str| shlex::try_quote(word).ok().filter(|_| !word.starts_with('-')).map(|word| word.into_owned());
    let device = qp.device.as_deref().and_then(quoted);
    let job = process.facts().owner.name().as_deref().and_then(quoted).map(|job| format!("qpwatch job {job}"));
    let kernel = device
        .as_ref()
        .zip(qp.qp_num)
        .map(|(device, number)| format!("rdma -d res show qp link {device} lqpn {}", number.0));
    let fabric = Some("qpwatch fabric errors".to_owned());
    let lacks_activity = qp.unconfirmed && process.present_activity().is_none_or(|seen| seen == Activity::Unknown);
    let steps = match qp.cause {
        Some(Cause::NotPolling) => vec![Some(format!("perf top -p {}", qp.pid)), job],
        Some(Cause::LinkDown | Cause::LinkErrors) => {
            vec![device.map(|device| format!("ibstat {device}")), Some("journalctl -k -n 50".into()), fabric]
        }
        Some(_) => vec![job, kernel, fabric, lacks_activity.then(|| "qpwatch doctor".into())],
        None => vec![job],
    };
    steps.into_iter().flatten().collect()
}
