//! The evidence behind one verdict, in words.

use super::Watch;
use super::ports::Testimony;
use super::process::Process;
use super::queue::Queue;
use super::stall::{Ground, Stall, Standing};
use crate::report::explanation::ExplainedSample;
use crate::report::text::or_dash;
use crate::report::{Activity, Cause, Explanation, Qp, QpState, SCHEMA, Scope};
use crate::units::{QpNum, Span, Time, seconds};

impl Watch {
    /// `qp` is an id, or a number that only one QP in the scope has.
    pub fn explain(&self, now: Time, scope: &Scope, qp: &str) -> Result<Explanation, String> {
        let (process, queue) = self.find(scope, qp.trim())?;
        let (iface, described) = (process.iface_of(queue), process.describe(queue));
        let stall = queue.stall.as_deref();
        let kernel = process.kernel_qp(queue);
        let since = stall.map_or(Time(now.0.saturating_sub(10_000)), |stall| stall.since);
        let port = iface
            .device
            .as_ref()
            .map(|device| {
                self.context.ports.testimony_for(&process.facts.devices, device, kernel.and_then(|qp| qp.port), since)
            })
            .unwrap_or_default();
        let trail = stall.map_or_else(
            || Vec::from_iter(queue.last.map(|last| (queue.seen, queue.method, last))),
            |stall| stall.trail.clone(),
        );
        Ok(Explanation {
            schema: SCHEMA,
            process: process.summarize(&process.tally(), now),
            samples: trail
                .into_iter()
                .map(|(time, method, counters)| ExplainedSample {
                    age_s: seconds(now - time),
                    method,
                    counters: counters.to_string(),
                })
                .collect(),
            rule: queue.ruling(&iface.length).map_or("none, since it gave no counters", |ruling| ruling.1).to_owned(),
            process_evidence: match (&process.activity, process.visibility().1) {
                (_, Some(why)) => why.to_owned(),
                (Some((time, reading)), _) => {
                    format!("{}, {} ago: {}", reading.activity, Span(now - *time), reading.detail)
                }
                (None, _) => "its activity was not taken".into(),
            },
            kernel_evidence: kernel.map_or("it does not show this QP, or was not asked".into(), |qp| {
                format!(
                    "{} QP in state {}, send PSN {}, peer QP {}",
                    qp.kind,
                    qp.state,
                    or_dash(qp.sq_psn),
                    or_dash(qp.peer_qp_num)
                )
            }),
            confidence: confidence(&described, stall, kernel.is_some()),
            points_at: points_at(&described, &port).into(),
            next: next_steps(&described, process),
            port_evidence: if port.detail.is_empty() {
                "nothing is known of its device's ports".into()
            } else {
                port.detail
            },
            qp: described,
        })
    }

    fn find(&self, scope: &Scope, name: &str) -> Result<(&Process, &Queue), String> {
        let id = name
            .split_once('-')
            .and_then(|(pid, serial)| Some((pid.parse::<u32>().ok()?, serial.parse::<u64>().ok()?)));
        // The kernel's tools print numbers in decimal, and UCX prints them in hexadecimal.
        let numbers = [name.parse::<QpNum>().ok(), name.parse().ok().map(QpNum)];
        let processes = self.processes.values().filter(|process| scope.covers(&process.facts.owner));
        let queues = processes.flat_map(|process| process.queues.iter().map(move |queue| (process, queue)));
        let named = |(process, queue): &(&Process, &Queue)| {
            id == Some((process.facts.pid.0, queue.serial)) || queue.number.is_some() && numbers.contains(&queue.number)
        };
        match queues.filter(named).take(8).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            [] => Err(format!("no QP here has the id or number {name:?}; `qpwatch dump -a` lists them")),
            ref several => {
                let ids: Vec<_> = several.iter().map(|(process, queue)| process.id_of(queue)).collect();
                Err(format!("several QPs have the number {name}; give an id, such as {}", ids.join(", ")))
            }
        }
    }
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
    let ground = match stall.standing {
        Standing::Pending => "the process's activity is not known yet",
        Standing::Unpolled => "the process does not poll, so the sends may well have completed",
        Standing::Unconfirmed(_) => qp.reason.as_deref().unwrap_or("nothing confirms it"),
        Standing::Confirmed(Ground::NoUcxMapped) => "the process has no UCX library whose polling could be checked",
        Standing::Confirmed(Ground::QpError) => "the kernel has the QP in the error state",
        Standing::Confirmed(Ground::LinkDown) => "its port is down",
        Standing::Confirmed(Ground::WorkerAdvances) => "other QPs of the same worker complete, so it is polled",
        Standing::Confirmed(Ground::Polls) => "the process is shown to poll",
        Standing::Confirmed(Ground::PortRetries) => "its port keeps retrying",
    };
    let weak = stall.counters.is_verbs() && !kernel_shows_it;
    let level = match qp.state {
        QpState::Stuck if weak => "fair (rc_verbs counts no completions)",
        QpState::Stuck | QpState::Unpolled => "high",
        _ => "low",
    };
    format!("{level}: {} samples over {} show no completion, and {ground}", stall.samples, Span(stall.age()))
}

fn points_at(qp: &Qp, port: &Testimony) -> &'static str {
    match qp.cause {
        None => "no fault",
        Some(Cause::NotPolling) => "this process, which does not call UCX; that is normal in a compute phase",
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
    let job = process.facts.owner.name().as_deref().and_then(quoted).map(|job| format!("qpwatch job {job}"));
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
