//! Passes detection's needs to the scheduler, and turns the reads that are due into orders for the readers.

use std::time::Duration;

use detect::{Detector, Rules};
use model::evidence::{Evidence, ProcId};
use model::need::{CallQuestion, Read, Task};
use model::units::{Pid, QpNum, Time};
use schedule::{Outcome, Scheduler};
use serde::{Deserialize, Serialize};
use sources::{ReadRequest, ReadResult, Wanted};

use super::Input;
use crate::config::WatchSettings;

/// A check waits for an answer that is this late, as its process may be about to turn out unresponsive.
const LATE: Duration = Duration::from_millis(500);
/// However many processes fail, the ports are read for them no more often than this.
const BETWEEN_READINGS_FOR_FAILURES: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Read(ProcId, ReadRequest),
    Activity(ProcId, Pid),
    Call(ProcId, Pid, CallQuestion),
    Ports,
    DeviceQps(String),
    KernelQp(ProcId, String, QpNum),
}

pub struct Planner {
    scheduler: Scheduler,
    direct: bool,
    node_needs_are_stale: bool,
    /// A process has failed, and the ports have yet to be read because of it.
    has_new_failure: bool,
    /// The earliest time for that reading.
    next_reading_for_failure: Time,
}

impl Planner {
    pub fn new(rules: &Rules, settings: &WatchSettings) -> Self {
        Self {
            scheduler: Scheduler::new(pacing(rules, settings)),
            direct: settings.direct,
            node_needs_are_stale: true,
            has_new_failure: false,
            next_reading_for_failure: Time::default(),
        }
    }

    pub fn configure(&mut self, rules: &Rules, settings: &WatchSettings) {
        self.scheduler.configure(pacing(rules, settings));
        (self.direct, self.node_needs_are_stale) = (settings.direct, true);
    }

    /// Takes what the detector has just seen, with the CPU time that it cost.
    pub fn take(&mut self, now: Time, input: &Input, cost: Duration, detector: &Detector) {
        let evidence = match input {
            Input::Read(id, result) => {
                self.finish_read(now, *id, result, cost);
                return self.update_needs(*id, detector);
            }
            Input::Evidence(evidence) => evidence,
        };
        self.node_needs_are_stale = true;
        match evidence {
            Evidence::Left(id) => self.scheduler.remove_process(*id),
            Evidence::Found(id, _) | Evidence::Silent(id) | Evidence::KernelQp(id, ..) => {
                self.update_needs(*id, detector)
            }
            Evidence::Activity(id, _) => {
                self.scheduler.finish(&Task::Process(*id, Read::Activity), cost, Outcome::Done);
                self.update_needs(*id, detector);
            }
            Evidence::Call(id, _) => {
                self.scheduler.finish(&Task::Process(*id, Read::Call), cost, Outcome::Done);
                self.update_needs(*id, detector);
            }
            Evidence::Ports(_) => self.scheduler.finish(&Task::Ports, cost, Outcome::Done),
            Evidence::DeviceQps(device, _) | Evidence::KernelSilent(device) => {
                self.scheduler.finish(&Task::DeviceQps(device.clone()), cost, Outcome::Done);
            }
            Evidence::Tick | Evidence::Searched(_) => {
                detector.process_ids().for_each(|id| self.update_needs(id, detector))
            }
            Evidence::AdapterFault(_) => {}
        }
    }

    fn finish_read(&mut self, now: Time, id: ProcId, result: &ReadResult, cost: Duration) {
        let Some(read) = self.scheduler.running_in_source(id) else { return };
        let outline = result.outline();
        let outcome = match read {
            _ if outline.unfinished => Outcome::Unfinished,
            _ if outline.listed != (read == Read::Listing) => Outcome::Untypical,
            _ => Outcome::Done,
        };
        self.scheduler.finish(&Task::Process(id, read), cost, outcome);
        let (listing, sweep) = (Task::Process(id, Read::Listing), Task::Process(id, Read::Sweep));
        if outline.listed && read != Read::Listing {
            self.scheduler.postpone(&listing, now);
        }
        if let Some(time) = outline.listing_due {
            self.scheduler.reschedule(&listing, time);
        }
        if outline.queues.is_some() && read != Read::Sweep {
            self.scheduler.reschedule(&sweep, now);
        }
    }

    fn update_needs(&mut self, id: ProcId, detector: &Detector) {
        if let Some(facts) = detector.facts(id) {
            self.scheduler.set_process_needs(id, facts.owner.uid, detector.process_needs(id));
        }
    }

    /// A process has ended with an error. Only the ports' counters can still show that a QP of it ran out of retries,
    /// and its job's summary may be taken before their next routine reading.
    pub fn note_failed_process(&mut self) {
        self.has_new_failure = true;
    }

    /// Takes the CPU time that no read accounts for.
    pub fn charge_overhead(&mut self, cost: Duration, during: Duration) {
        self.scheduler.charge_overhead(cost, during);
    }

    /// The orders that the node reader had under way will not be answered.
    pub fn forget_node_requests(&mut self) {
        let is_of_a_source = |task: &Task| matches!(task, Task::Process(_, read) if read.is_of_queues());
        let lost = self.scheduler.running().map(|(task, _)| task.clone()).filter(|task| !is_of_a_source(task));
        for task in lost.collect::<Vec<_>>() {
            self.scheduler.finish(&task, Duration::ZERO, Outcome::Unfinished);
        }
    }

    /// What to read now.
    pub fn orders(&mut self, now: Time, detector: &Detector) -> Vec<Order> {
        if std::mem::take(&mut self.node_needs_are_stale) {
            self.scheduler.set_node_needs(detector.node_needs());
        }
        if self.has_new_failure && now >= self.next_reading_for_failure {
            (self.has_new_failure, self.next_reading_for_failure) = (false, now + BETWEEN_READINGS_FOR_FAILURES);
            self.scheduler.reschedule(&Task::Ports, now);
        }
        let (rules, direct) = (detector.rules(), self.direct);
        let request =
            |wanted| ReadRequest { wanted, now, direct, interval: rules.interval(), stuck_after: rules.stuck_after() };
        let mut orders = Vec::new();
        for task in self.scheduler.start_due(now) {
            match task {
                Task::Ports => orders.push(Order::Ports),
                Task::DeviceQps(device) => orders.push(Order::DeviceQps(device)),
                Task::Process(id, Read::Sweep) => orders.push(Order::Read(id, request(Wanted::Sweep))),
                Task::Process(id, Read::Listing) => orders.push(Order::Read(id, request(Wanted::Listing))),
                Task::Process(id, Read::Suspects) => {
                    orders.push(Order::Read(id, request(Wanted::Suspects(detector.suspects(id, now)))));
                }
                Task::Process(id, Read::Activity) => {
                    orders.extend(detector.facts(id).map(|facts| Order::Activity(id, facts.pid)));
                }
                Task::Process(id, Read::Call) => {
                    let question = detector.call_question(id, now);
                    orders.extend(detector.facts(id).zip(question).map(|(it, asked)| Order::Call(id, it.pid, asked)));
                }
                Task::Process(id, Read::KernelQps) => {
                    let qps = detector.kernel_suspects(id).into_iter();
                    orders.extend(qps.map(|(device, number)| Order::KernelQp(id, device, number)));
                    // Nothing waits for these answers, as the kernel may give none.
                    self.scheduler.finish(&task, Duration::ZERO, Outcome::Done);
                }
            }
        }
        orders
    }

    /// When to ask for orders again, if no input comes before.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let for_failure = self.has_new_failure.then_some(self.next_reading_for_failure);
        self.scheduler.next_deadline(now).into_iter().chain(for_failure).min()
    }

    /// For a check whose interval is over: whether an answer is under way that could change the report.
    pub fn awaits_an_answer(&self, now: Time, detector: &Detector) -> bool {
        self.scheduler.running().any(|(task, since)| match *task {
            Task::Process(id, Read::Activity) => !detector.has_read_activity(id),
            Task::Process(_, Read::Call) => false,
            Task::Process(id, _) => detector.is_observed(id) && now - since > LATE,
            Task::Ports | Task::DeviceQps(_) => false,
        })
    }
}

fn pacing(rules: &Rules, settings: &WatchSettings) -> schedule::Settings {
    let cpu_budget = rules.check.is_none().then_some(settings.cpu_budget);
    schedule::Settings { interval: rules.interval(), stuck_after: rules.stuck_after(), cpu_budget }
}
