//! The state machines of a node's queues, processes, ports and jobs. Pure: it does no I/O and reads no clock.
//!
//! Evidence and the time go in; events, reports and the reads that are needed come out. Verdicts depend on the
//! evidence alone, so a recording replays to the same ones.

mod call;
mod call_plan;
mod context;
mod describe;
mod device_users;
mod events;
mod explain;
mod first_pass;
mod intake;
mod job;
mod job_ranks;
mod job_traffic;
mod jobs;
mod judge;
mod keepalive;
mod kernel;
mod needs;
mod overview;
mod peers;
mod port_traffic;
pub mod ports;
mod process;
mod progress;
mod queue;
mod reach;
mod retries;
mod rising;
mod settings;
mod stall;
mod table;
mod traffic;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use model::evidence::{Evidence, Facts, ProcId};
use model::need::{CallQuestion, Need, Suspects};
use model::observation::{QueueUpdate, Trouble};
use model::readings::PortReading;
use model::report::{
    Activity, Event, EventKind, Explanation, Finding, KernelQp, Qp, Report, Scope, Visibility, Workload,
};
use model::units::{Pid, QpNum, Time};

use self::context::Context;
use self::device_users::DeviceUsers;
use self::first_pass::FirstPass;
use self::jobs::Jobs;
pub use self::overview::Cursor;
use self::process::Process;
pub use self::settings::{Rules, Settings};

/// A device whose list of QPs failed is left alone for this long, as that list may be the dearest of all to ask for.
const KERNEL_BACK_OFF: Duration = Duration::from_secs(300);

pub struct Detector {
    context: Context,
    processes: BTreeMap<ProcId, Process>,
    /// Of all the processes together.
    queue_count: usize,
    jobs: Jobs,
    device_users: DeviceUsers,
    /// `None` until the node has been searched.
    blind_spots: Option<Vec<Finding>>,
    /// The last of the processes that the first search found.
    first_found: ProcId,
    ports_were_read: bool,
    /// A job has fallen silent, and its port's next readings may show why.
    awaits_retries: bool,
    /// How many processes had suspects to ask the kernel about, at the last tick.
    kernel_askers: usize,
    /// When the kernel last listed each device's QPs.
    kernel_answered: BTreeMap<String, Time>,
}

impl Detector {
    pub fn new(rules: Rules) -> Self {
        Self {
            context: Context::new(rules),
            processes: BTreeMap::new(),
            queue_count: 0,
            jobs: Jobs::default(),
            device_users: DeviceUsers::default(),
            blind_spots: None,
            first_found: ProcId(0),
            ports_were_read: false,
            awaits_retries: false,
            kernel_askers: 0,
            kernel_answered: BTreeMap::new(),
        }
    }

    pub fn rules(&self) -> &Rules {
        self.context.rules()
    }

    pub fn rules_mut(&mut self) -> &mut Rules {
        self.context.rules_mut()
    }

    /// How often `Evidence::Tick` is due, if there is anything for it to do.
    pub fn tick_interval(&self) -> Option<Duration> {
        (!self.processes.is_empty()).then(|| self.context.interval())
    }

    /// How many processes and queues it holds.
    pub fn size(&self) -> usize {
        self.processes.len() + self.queue_count
    }

    pub fn observe_queues(&mut self, now: Time, id: ProcId, update: Result<QueueUpdate, Trouble>) -> Vec<Event> {
        self.context.advance_to(now);
        self.change(id, |process, context| match update {
            Ok(update) => intake::take_queues(process, update, context),
            Err(trouble) => intake::take_trouble(process, trouble, context),
        });
        self.context.take_events()
    }

    pub fn observe(&mut self, now: Time, evidence: &Evidence) -> Vec<Event> {
        self.context.advance_to(now);
        match evidence {
            Evidence::Found(id, facts) => self.take_facts(*id, facts),
            Evidence::Left(id) => self.remove(*id),
            Evidence::Searched(blind_spots) => {
                if self.blind_spots.replace(blind_spots.clone()).is_none() {
                    self.first_found = self.processes.keys().next_back().copied().unwrap_or_default();
                    self.review();
                }
            }
            Evidence::Silent(id) => self.change(*id, |process, context| {
                process.reach_mut().note_silence();
                intake::review_visibility(process, context);
            }),
            Evidence::Activity(id, reading) => {
                self.change(*id, |process, context| intake::take_activity(process, reading, context));
            }
            Evidence::Call(id, reading) => {
                self.change(*id, |process, context| process.take_call(context.now(), reading))
            }
            Evidence::KernelQp(id, device, number, qp) => self.change(*id, |process, context| {
                intake::take_kernel_qp(process, device, *number, qp.as_ref(), context);
            }),
            Evidence::DeviceQps(device, qps) => self.take_device_qps(device, qps),
            Evidence::KernelSilent(device) => {
                self.kernel_answered.insert(device.clone(), self.context.now() + KERNEL_BACK_OFF);
                self.processes.values_mut().for_each(|process| process.kernel_mut().lose_track(device));
            }
            Evidence::Ports(readings) => self.take_ports(readings),
            Evidence::AdapterFault(fault) => {
                let event = self.context.new_event(EventKind::AdapterFault, format!("the kernel logs: {}", fault.text));
                self.raise_for_device(Event { device: fault.device.clone(), ..event });
            }
            Evidence::Tick => self.review(),
        }
        self.context.take_events()
    }

    /// Every change that can give or take a process's queues goes through here, which keeps their count.
    fn change(&mut self, id: ProcId, change: impl FnOnce(&mut Process, &mut Context)) {
        if let Some(process) = self.processes.get_mut(&id) {
            self.queue_count -= process.table().queues().len();
            change(process, &mut self.context);
            self.queue_count += process.table().queues().len();
        }
    }

    fn take_facts(&mut self, id: ProcId, facts: &Facts) {
        let now = self.context.now();
        if let Some(process) = self.processes.get(&id).filter(|_| !facts.alive) {
            self.device_users.note_departure(now, process);
        }
        let appeared = self.blind_spots.is_some().then_some(now);
        self.processes.entry(id).or_insert_with(|| Process::new(facts.clone(), appeared));
        self.change(id, |process, context| intake::take_facts(process, facts.clone(), context));
    }

    fn remove(&mut self, id: ProcId) {
        if let Some(process) = self.processes.get(&id) {
            self.device_users.note_departure(self.context.now(), process);
        }
        self.change(id, intake::end);
        self.processes.remove(&id);
        if self.processes.is_empty() {
            (self.jobs, self.awaits_retries) = (Jobs::default(), false);
        }
    }

    fn review(&mut self) {
        self.jobs.review(&self.processes, &mut self.context);
        self.awaits_retries = retries::review(&mut self.processes, &mut self.context);
        let (context, mut queue_count) = (&mut self.context, 0);
        for process in self.processes.values_mut() {
            let waits = process.present_reading().is_some_and(|it| !it.works && it.activity != Activity::Unknown);
            if waits && self.jobs.silence(&process.facts().owner, context.now()).is_some() {
                intake::review_qp_errors(process, context);
            }
            if self.jobs.is_suspended_whole(&process.facts().owner) {
                process.reach_mut().hush_until(context.now() + 2 * context.interval());
            }
            if !process.is_observed() {
                intake::review_visibility(process, context);
            }
            queue_count += process.table().queues().len();
        }
        self.queue_count = queue_count;
        self.kernel_askers = self.processes.values().filter(|process| needs::asks_the_kernel(process)).count();
    }

    fn take_device_qps(&mut self, device: &str, qps: &[(Pid, KernelQp)]) {
        self.kernel_answered.insert(device.to_owned(), self.context.now());
        let mut by_process: HashMap<Pid, Vec<&KernelQp>> = HashMap::new();
        qps.iter().for_each(|(pid, qp)| by_process.entry(*pid).or_default().push(qp));
        for process in self.processes.values_mut() {
            if process.facts().alive && process.visibility().0 != Visibility::OptedOut {
                let own = by_process.get(&process.facts().pid).map_or(&[][..], Vec::as_slice);
                intake::take_device_qps(process, device, own, &mut self.context);
            }
        }
    }

    fn take_ports(&mut self, readings: &[PortReading]) {
        self.ports_were_read = true;
        let changes = self.context.take_ports(readings);
        self.jobs.take_ports(readings, &self.context);
        for change in changes {
            let event = self.context.new_event(change.kind, change.message);
            self.raise_for_device(Event { device: Some(change.device), port: Some(change.port), ..event });
        }
    }

    fn raise_for_device(&mut self, event: Event) {
        let event = self.device_users.name_in(event, self.context.now(), self.processes.values());
        self.context.raise(event);
    }

    pub fn process_ids(&self) -> impl Iterator<Item = ProcId> {
        self.processes.keys().copied()
    }

    pub fn facts(&self, id: ProcId) -> Option<&Facts> {
        self.processes.get(&id).map(Process::facts)
    }

    /// These change with each piece of evidence about the process, and with each tick.
    pub fn process_needs(&self, id: ProcId) -> Vec<Need> {
        let needs = |process| needs::of_process(id, process, &self.jobs, self.kernel_askers, &self.context);
        self.processes.get(&id).map(needs).unwrap_or_default()
    }

    /// What is needed of the ports and the devices.
    pub fn node_needs(&self) -> Vec<Need> {
        let has_suspects = self.processes.values().any(|process| process.table().summary().undecided);
        let mut needs = needs::of_devices(self.processes.values(), &self.jobs, &self.kernel_answered, &self.context);
        needs.push(needs::of_ports(has_suspects || self.awaits_retries, &self.context));
        needs
    }

    /// The queues that `Read::Suspects` is for.
    pub fn suspects(&self, id: ProcId, now: Time) -> Suspects {
        self.processes.get(&id).map(|process| needs::suspects(process, now, &self.context)).unwrap_or_default()
    }

    /// The QPs that `Read::KernelQps` is for: the device and the number of each.
    pub fn kernel_suspects(&self, id: ProcId) -> Vec<(String, QpNum)> {
        self.processes.get(&id).map(needs::kernel_suspects).unwrap_or_default()
    }

    /// What `Read::Call` is for.
    pub fn call_question(&self, id: ProcId, now: Time) -> Option<CallQuestion> {
        let process = self.processes.get(&id)?;
        let has_pending_call = self.jobs.get(&process.facts().owner).is_some_and(|job| job.calls().has_pending_call());
        Some(process.call().question(now, has_pending_call, self.rules()))
    }

    /// How many QPs on a device ran out of retries between the readings around these times.
    pub fn failed_qps(&self, device: &str, from: Timestamp, until: Timestamp) -> u64 {
        let time = |time| self.context.timestamp(time);
        let around = self.context.ports().intervals(device).filter(|it| time(it.until) > from && time(it.from) < until);
        around.map(|interval| interval.gave_up).sum()
    }

    /// Whether a process of one of these jobs may still have an event to raise as it is missed.
    pub fn has_ranks_of(&self, jobs: &[Workload]) -> bool {
        self.processes.values().any(|process| process.facts().alive && jobs.contains(&process.facts().owner))
    }

    pub fn has_queues(&self, id: ProcId) -> bool {
        self.processes.get(&id).is_some_and(|process| !process.table().queues().is_empty())
    }

    /// The positions of the process's queues that have a stall.
    pub fn stalled(&self, id: ProcId) -> &[usize] {
        self.processes.get(&id).map_or(&[], |process| process.table().stalled())
    }

    fn first_pass(&self) -> FirstPass<'_> {
        FirstPass::of(self.processes.range(..=self.first_found).map(|(_, process)| process))
    }

    /// Whether every process found at the start has answered, or is known not to.
    pub fn is_settled(&self) -> bool {
        self.blind_spots.is_some() && self.first_pass().has_answered()
    }

    /// How many of their QPs have been read, of how many.
    pub fn examined(&self) -> (usize, usize) {
        self.first_pass().examined()
    }

    /// For a check whose interval is over: whether more evidence could still change the report.
    pub fn has_open_questions(&self, now: Time) -> bool {
        let is_awaited = |it: &Process| it.is_observed() && (it.is_unread() || it.table().unexamined() > 0);
        !self.ports_were_read
            || self.processes.values().any(|process| is_awaited(process) || process.is_being_searched())
            || self.jobs.iter().any(|(_, job)| job.is_nearly_decided())
            || self.first_pass().left_open(now, &Scope::default()) > 0
    }

    pub fn is_observed(&self, id: ProcId) -> bool {
        self.processes.get(&id).is_some_and(Process::is_observed)
    }

    pub fn has_read_activity(&self, id: ProcId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.activity().is_some())
    }

    /// The report, with `qps` left empty: `qps` gives them a page at a time.
    pub fn overview(&self, now: Time, scope: &Scope) -> Report {
        let node = overview::Node {
            context: &self.context,
            processes: &self.processes,
            jobs: &self.jobs,
            blind_spots: self.blind_spots.as_deref(),
            left_open: if self.context.is_check() { self.first_pass().left_open(now, scope) } else { 0 },
        };
        node.overview(now, scope)
    }

    /// Up to `limit` QPs from `from` on, and where to go on if there are more.
    pub fn qps(&self, scope: &Scope, all: bool, from: Cursor, limit: usize) -> (Vec<Qp>, Option<Cursor>) {
        overview::qps(&self.processes, scope, all, from, limit)
    }

    /// `qp` is an id, or a number that only one QP in the scope has.
    pub fn explain(&self, now: Time, scope: &Scope, qp: &str) -> Result<Explanation, String> {
        let in_scope = self.processes.values().filter(|process| scope.covers(&process.facts().owner));
        let (process, at) = explain::find(in_scope, qp.trim())?;
        Ok(explain::explain(process, at, now, &self.context))
    }
}
