//! The pure core: evidence and the time go in; events, reports and what to read next come out.
//!
//! Verdicts depend on the evidence alone, never on the plan, so a recording replays to the same ones.

mod budget;
mod completion;
mod context;
mod describe;
mod errands;
pub mod evidence;
mod explain;
mod intake;
mod jobs;
mod judge;
mod keepalive;
mod kernel;
mod length;
pub mod order;
mod overview;
mod pace;
mod plan;
pub mod ports;
mod process;
mod queue;
pub mod readings;
mod retries;
mod rules;
pub mod sample;
pub mod settings;
mod shares;
mod stall;
#[cfg(test)]
mod tests;
mod visibility;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use self::context::Context;
pub use self::context::Rules;
use self::errands::Errands;
use self::evidence::{Evidence, ProcId};
use self::jobs::Jobs;
use self::order::{Cost, Order};
pub use self::overview::Cursor;
use self::process::Process;
use self::readings::PortReading;
pub use self::settings::Settings;
use crate::report::event::DeviceUser;
use crate::report::{Activity, Event, EventKind, Finding, KernelQp, Visibility};
use crate::units::{Pid, Time};

/// A link that drops can kill its users before the port is next read, and its event should name them.
const DEPARTED_FOR: Duration = Duration::from_secs(10);
const MOST_DEPARTED: usize = 4096;

pub struct Watch {
    context: Context,
    processes: BTreeMap<ProcId, Process>,
    /// Of all the processes together.
    queue_count: usize,
    jobs: Jobs,
    /// The users of each device that have just left, oldest first.
    departed: VecDeque<(Time, String, DeviceUser)>,
    errands: Errands,
    /// `None` until the node has been searched.
    blind_spots: Option<Vec<Finding>>,
    /// The processes that the first search found.
    first_found: ProcId,
}

/// What to read now, and when to ask again if no evidence comes before.
pub struct Plan {
    pub orders: Vec<Order>,
    pub next: Time,
}

impl Watch {
    pub fn new(rules: Rules) -> Self {
        let context = Context::new(rules);
        Self {
            context,
            processes: BTreeMap::new(),
            queue_count: 0,
            jobs: Jobs::default(),
            departed: VecDeque::new(),
            errands: Errands::default(),
            blind_spots: None,
            first_found: ProcId(0),
        }
    }

    pub fn rules(&self) -> &Rules {
        &self.context.rules
    }

    pub fn rules_mut(&mut self) -> &mut Rules {
        &mut self.context.rules
    }

    pub fn set_host(&mut self, host: String) {
        self.context.rules.host = host;
    }

    pub fn host(&self) -> &str {
        &self.context.rules.host
    }

    /// How often `Evidence::Tick` is due, if there is anything for it to do.
    pub fn beat(&self) -> Option<Duration> {
        (!self.processes.is_empty()).then(|| self.context.interval())
    }

    pub fn observe(&mut self, now: Time, evidence: &Evidence) -> Vec<Event> {
        self.context.now = now.max(self.context.now);
        match evidence {
            Evidence::Left(id) => self.note_departure(*id),
            Evidence::Found(id, facts) if !facts.alive => self.note_departure(*id),
            _ => {}
        }
        let queues_before = self.queues_of_subject(evidence);
        let context = &mut self.context;
        match evidence {
            Evidence::Found(id, facts) => {
                let appeared = self.blind_spots.is_some().then_some(context.now);
                let process = self.processes.entry(*id).or_insert_with(|| Process::new(*id, facts.clone(), appeared));
                process.update(facts.clone(), context);
            }
            Evidence::Left(id) => {
                self.processes.remove(id).into_iter().for_each(|mut process| process.end(context));
                if self.processes.is_empty() {
                    self.jobs = Jobs::default();
                }
            }
            Evidence::Searched(blind_spots) => {
                if self.blind_spots.replace(blind_spots.clone()).is_none() {
                    self.first_found = self.processes.keys().next_back().copied().unwrap_or_default();
                    self.review();
                }
            }
            Evidence::Look(id, look) => self.with(*id, |process, context| {
                process.pace.busy = false;
                process.take_look(look, context);
            }),
            Evidence::Silent(id) => self.with(*id, |process, context| {
                process.silent = true;
                process.review_visibility(context);
            }),
            Evidence::Activity(id, reading) => self.with(*id, |process, context| {
                process.pace.activity_busy = false;
                process.take_activity(reading, context);
            }),
            Evidence::KernelQp(id, device, number, qp) => {
                self.with(*id, |process, context| process.take_kernel_qp(device, *number, qp.as_ref(), context))
            }
            Evidence::DeviceQps(device, qps) => self.take_device_qps(device, qps),
            Evidence::KernelSilent(device) => {
                self.errands.back_off(device, self.context.now);
                self.processes.values_mut().for_each(|process| process.kernel.lose_track(device));
            }
            Evidence::Ports(readings) => self.take_ports(readings),
            Evidence::AdapterFault(fault) => self.tell_of_device(
                EventKind::AdapterFault,
                fault.device.clone(),
                None,
                format!("the kernel logs: {}", fault.text),
            ),
            Evidence::Tick => self.review(),
        }
        self.queue_count = self.queue_count + self.queues_of_subject(evidence) - queues_before;
        std::mem::take(&mut self.context.events)
    }

    /// How many queues the processes have that this evidence can give or take any.
    fn queues_of_subject(&self, evidence: &Evidence) -> usize {
        match evidence {
            Evidence::Found(id, _) | Evidence::Left(id) | Evidence::Look(id, _) | Evidence::Silent(id) => {
                self.processes.get(id).map_or(0, |process| process.queues.len())
            }
            Evidence::Tick => self.processes.values().map(|process| process.queues.len()).sum(),
            _ => 0,
        }
    }

    /// Notes what a piece of evidence cost to gather. This steers the plan, and no verdict.
    pub fn charge(&mut self, evidence: &Evidence, cost: Cost) {
        match evidence {
            Evidence::Look(id, look) => self.with(*id, |process, _| process.pace.charge(look, cost)),
            Evidence::Activity(..) => self.errands.activity_cost.take(cost.files.as_secs_f64()),
            _ => {}
        }
    }

    /// Notes all the CPU time that the watching took in a while.
    pub fn charge_in_all(&mut self, used: Duration, during: Duration) {
        self.context.overdraft.take(used, during, self.context.rules.watch.cpu_budget / 100.0);
    }

    /// The orders under way with the privileged reader will not be answered.
    pub fn forget_errands(&mut self) {
        self.errands = Errands::default();
        self.processes.values_mut().for_each(|process| process.pace.activity_busy = false);
    }

    pub fn plan(&mut self, now: Time) -> Plan {
        self.context.now = now.max(self.context.now);
        let weight: usize = self.processes.values().map(Process::weight).sum();
        let per_weight = self.context.budget() / weight.max(1) as f64;
        let mut orders = Vec::new();
        let (mut next, mut spare) = (Time(u64::MAX), 0.0);
        for (&id, process) in &mut self.processes {
            let share = per_weight * process.weight() as f64;
            process.note_stalls(&self.context);
            match process.next_look(share, &self.context) {
                Ok(order) => orders.push(Order::Look(id, order)),
                Err(due) => next = next.min(due.unwrap_or(next)),
            }
            spare += process.pace.spare(share);
        }
        // With no tree to read, none of the budget is shared out.
        let spare = if weight == 0 { self.context.budget() / 2.0 } else { spare };
        let next = next.min(self.run_errands(spare, &mut orders));
        Plan { orders, next }
    }

    /// How many processes and queues it holds.
    pub fn size(&self) -> usize {
        self.processes.len() + self.queue_count
    }

    fn with(&mut self, id: ProcId, act: impl FnOnce(&mut Process, &mut Context)) {
        if let Some(process) = self.processes.get_mut(&id) {
            act(process, &mut self.context);
        }
    }

    fn review(&mut self) {
        self.jobs.review(&self.processes, &mut self.context);
        self.errands.ports_urgent = retries::review(&mut self.processes, &mut self.context);
        shares::post_lookouts(&mut self.processes);
        shares::even_out(&mut self.processes);
        for process in self.processes.values_mut() {
            let waits = process
                .present_reading()
                .is_some_and(|reading| !reading.works && reading.activity != Activity::Unknown);
            if waits && self.jobs.silence(&process.facts.owner, self.context.now).is_some() {
                process.review_errors(&mut self.context);
            }
            if self.jobs.is_suspended_whole(&process.facts.owner) {
                process.hushed_until = self.context.now + 2 * self.context.interval();
            }
            if !process.is_observed() {
                process.review_visibility(&mut self.context);
            }
        }
    }

    fn take_device_qps(&mut self, device: &str, qps: &[(Pid, KernelQp)]) {
        let dump = self.errands.devices.entry(device.to_owned()).or_default();
        (dump.busy, dump.answered, dump.qps) = (false, Some(self.context.now), qps.len());
        let mut by_process: HashMap<Pid, Vec<&KernelQp>> = HashMap::new();
        qps.iter().for_each(|(pid, qp)| by_process.entry(*pid).or_default().push(qp));
        for process in self
            .processes
            .values_mut()
            .filter(|process| process.facts.alive && process.visibility().0 != Visibility::OptedOut)
        {
            process.take_device_qps(
                device,
                by_process.get(&process.facts.pid).map_or(&[], Vec::as_slice),
                &mut self.context,
            );
        }
    }

    fn take_ports(&mut self, readings: &[PortReading]) {
        let context = &mut self.context;
        (self.errands.ports_busy, self.errands.ports_read) = (false, Some(context.now));
        let changes = context.ports.observe(context.now, readings, &context.rules.ports);
        self.jobs.take_ports(readings, context);
        for change in changes {
            self.tell_of_device(change.kind, Some(change.device), Some(change.port), change.message);
        }
    }

    fn note_departure(&mut self, id: ProcId) {
        let Some(process) = self.processes.get(&id) else { return };
        let now = self.context.now;
        self.departed.extend(process.devices().map(|device| (now, device.to_owned(), process.as_device_user())));
        while self.departed.len() > MOST_DEPARTED
            || self.departed.front().is_some_and(|left| now - left.0 > DEPARTED_FOR)
        {
            self.departed.pop_front();
        }
    }

    fn tell_of_device(&mut self, kind: EventKind, device: Option<String>, port: Option<u32>, message: String) {
        let is_it = |used: &str| Some(used) == device.as_deref();
        let present = self.processes.values().filter(|process| process.devices().any(is_it));
        let departed =
            self.departed.iter().filter(|(left, used, _)| self.context.now - *left <= DEPARTED_FOR && is_it(used));
        let users = departed.map(|(_, _, user)| user.clone()).chain(present.map(Process::as_device_user));
        let users: BTreeMap<_, _> = users.map(|user| (user.pid, user)).collect();
        let event = Event {
            processes: users.into_values().collect(),
            device: device.clone(),
            port,
            ..self.context.event(kind, message)
        };
        self.context.events.push(event);
    }
}
