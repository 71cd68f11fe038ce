//! What every part of the core needs to know, and where its events go.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::budget::Overdraft;
use super::ports::{self, Ports};
use super::process::Process;
use super::queue::Queue;
use super::settings::Settings;
use super::stall::{Doubt, Stall, Standing};
use crate::report::{Cause, Event, EventKind, KernelQp, QpState, Workload};
use crate::units::{Span, Time, seconds};

/// All that a verdict depends on besides the evidence. A recording starts with this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub host: String,
    /// The wall-clock time at `Time(0)`.
    pub epoch: Timestamp,
    pub watch: Settings,
    pub ports: ports::Settings,
    /// For one look with no daemon: its interval, which stands in for `stuck_after`. No budget applies.
    pub check: Option<Span>,
    /// The job that such a look is about.
    pub job: Option<String>,
}

pub struct Context {
    pub rules: Rules,
    pub now: Time,
    pub ports: Ports,
    pub events: Vec<Event>,
    pub overdraft: Overdraft,
    serial: u64,
}

impl Context {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            now: Time::default(),
            ports: Ports::default(),
            events: Vec::new(),
            overdraft: Overdraft::default(),
            serial: 0,
        }
    }

    pub fn is_check(&self) -> bool {
        self.rules.check.is_some()
    }

    pub fn stuck_after(&self) -> Duration {
        self.rules.check.unwrap_or(self.rules.watch.stuck_after).0
    }

    pub fn interval(&self) -> Duration {
        match self.rules.check {
            Some(Span(whole)) => (whole / 10).clamp(Duration::from_millis(20), Duration::from_secs(1)),
            None => self.rules.watch.interval.0.max(Duration::from_millis(20)),
        }
    }

    /// A pause that is too short to mean anything.
    pub fn grace(&self) -> Duration {
        (self.stuck_after() / 3).min(Duration::from_secs(2))
    }

    /// Samples closer together than this say little that the first did not.
    pub fn shortest_gap(&self) -> Duration {
        (self.stuck_after() / 25).clamp(Duration::from_millis(5), Duration::from_millis(100))
    }

    /// What there is to share out, in cores.
    pub fn budget(&self) -> f64 {
        if self.is_check() { 1.0 } else { self.rules.watch.cpu_budget / 100.0 * self.overdraft.leaves() }
    }

    /// A `period` after `last`, on the nearest whole interval, so that routine work shares one wake-up.
    pub fn on_beat(&self, last: Time, period: Duration) -> Time {
        let beat = if period >= self.interval() { self.interval().as_millis() as u64 } else { 1 };
        Time((last + period).0.saturating_add(beat / 2) / beat * beat)
    }

    pub fn is_service(&self, command: &str) -> bool {
        super::settings::matches_any(&self.rules.watch.never_quiet, command)
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn timestamp(&self, time: Time) -> Timestamp {
        self.rules.epoch.checked_add(time - Time::default()).unwrap_or(self.rules.epoch)
    }

    pub fn event(&self, kind: EventKind, message: String) -> Event {
        Event::new(kind, self.timestamp(self.now), &self.rules.host, message)
    }

    fn event_of(&self, kind: EventKind, owner: &Workload, message: String) -> Event {
        Event { owner: Some(owner.clone()), ..self.event(kind, message) }
    }

    fn process_event(&self, kind: EventKind, process: &Process, message: String) -> Event {
        let facts = &process.facts;
        Event {
            pid: Some(facts.pid),
            command: facts.command.clone(),
            rank: facts.rank,
            activity: process.present_activity(),
            ..self.event_of(kind, &facts.owner, message)
        }
    }

    pub fn tell_of_job(&mut self, kind: EventKind, owner: &Workload, waited: Duration, what: String) {
        let message = format!("job {} {what}", owner.name().unwrap_or_default());
        self.events.push(Event { quiet_s: Some(seconds(waited)), ..self.event_of(kind, owner, message) });
    }

    pub fn tell_of_process(&mut self, kind: EventKind, process: &Process) {
        let message = match process.visibility().1 {
            Some(why) => format!("{} cannot be watched: {why}", process.title()),
            None => format!("{} answers again", process.title()),
        };
        self.events.push(self.process_event(kind, process, message));
    }

    pub fn tell_of_kernel_qp(&mut self, kind: EventKind, process: &Process, qp: &KernelQp) {
        let message = format!(
            "QP {} on {} of {} stays in the error state while the process waits",
            qp.qp_num,
            qp.device,
            process.title()
        );
        let event = self.process_event(kind, process, message);
        self.events.push(Event {
            qp_num: Some(qp.qp_num),
            device: Some(qp.device.clone()),
            port: qp.port,
            cause: Some(Cause::QpError),
            ..event
        });
    }

    pub fn tell_of_queue(&mut self, kind: EventKind, process: &Process, queue: &Queue, stall: &Stall) {
        let qp = process.describe(queue);
        let waited = if kind == EventKind::Unpolled { stall.age() } else { stall.counted() };
        let before_the_end = stall.suspected.filter(|_| kind == EventKind::Lost);
        let (span, cause) = (Span(waited), before_the_end.map_or(stall.cause, |(_, cause)| cause));
        let what = match kind {
            EventKind::Stuck => format!("is stuck: no completion for {span} (cause: {cause})"),
            EventKind::Recovered if stall.presumed => format!("is no longer suspected after {span}"),
            EventKind::Recovered => format!("moves again after {span}"),
            EventKind::Gone if queue.drained.is_some() => {
                format!("was closed, or its process ended, with no new work since its stall of {span}")
            }
            EventKind::Gone => format!("was closed, or its process ended, after being stuck for {span}"),
            EventKind::Lost => {
                format!("was closed, or its process ended, after {span} without a completion (cause: {cause})")
            }
            EventKind::Unconfirmed => match stall.standing {
                Standing::Unconfirmed(Doubt::Unsignalled) => {
                    format!("sent last before its job fell silent {span} ago, and its port keeps retrying")
                }
                Standing::Unconfirmed(Doubt::ReceiverBusy) => {
                    format!("has waited {span} for its receiver, which has no free buffers: it computes, or hangs")
                }
                _ => format!("has had no completion for {span}, and its worker is not shown to be polled"),
            },
            _ => format!("has not been polled for {span}"),
        };
        let name = qp.qp_num.map_or("a UD endpoint".into(), |number| format!("QP {number}"));
        let device = qp.device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
        let event = self.process_event(kind, process, format!("{name}{device} of {} {what}", process.title()));
        self.events.push(Event {
            id: Some(qp.id),
            qp_num: qp.qp_num,
            device: qp.device,
            port: process.kernel_qp(queue).and_then(|qp| qp.port),
            transport: qp.transport,
            path: Some(qp.path),
            state: Some(if matches!(kind, EventKind::Recovered) { QpState::Active } else { qp.state }),
            pi: qp.pi,
            ci: qp.ci,
            stalled_s: Some(seconds(waited)),
            cause: Some(cause),
            ..event
        });
    }
}
