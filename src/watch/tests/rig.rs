//! Drives the core as the pipeline does, with answers that the test chooses.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use fake_vfs::{SendQueue, Transport};

use super::world::{Shared, World};
use crate::config::WatchSettings;
use crate::watch::{Input, Order, Planner, Watch};
use detect::Rules;
use model::evidence::{Access, Evidence, Facts, ProcId};
use model::need::CallQuestion;
use model::observation::Trouble;
use model::readings::{ActivityReading, CallReading, CallSign, PortReading, RankFacts};
use model::report::{
    Activity, CallKind, Event, EventKind, KernelQp, Position, QpState, Report, Scope, TreeAccess, Workload,
};
use model::units::{Pid, QpNum, Span, Time};
use sources::ucx::Session;
use sources::{ReadResult, Reader};

pub const ID: ProcId = ProcId(1);
const STEP: Duration = Duration::from_millis(50);
/// What a file read is taken to cost its reader.
pub const FILE_COST: Duration = Duration::from_micros(40);

pub struct Rig {
    pub watch: Watch,
    pub now: Time,
    pub facts: Facts,
    pub activity: Activity,
    /// Its work is all in system calls.
    pub yields: bool,
    /// The call that each rank is found in, and what watching it shows.
    pub call: (CallKind, CallSign),
    pub ports: Vec<PortReading>,
    pub kernel: Vec<KernelQp>,
    pub events: Vec<Event>,
    pub orders: Vec<Order>,
    pub inputs: Vec<(Time, Input)>,
    /// What a sweep of one process's memory is taken to cost.
    pub sweep_cost: Duration,
    pub listing_cost: Duration,
    pub activity_cost: Duration,
    /// All the costs so far.
    pub spent: Duration,
    settings: WatchSettings,
    planner: Planner,
    world: Shared,
    sessions: BTreeMap<ProcId, Reader>,
}

pub fn kernel_qp(number: u32, state: &str, psn: u32) -> KernelQp {
    let (device, kind, state) = ("mlx5_0".into(), "RC".into(), state.into());
    KernelQp {
        device,
        port: Some(1),
        qp_num: QpNum(number),
        peer_qp_num: Some(QpNum(7)),
        kind,
        state,
        sq_psn: Some(psn),
        rq_psn: Some(0),
    }
}

pub fn port(state: &str, counters: &[(&str, u64)]) -> Vec<PortReading> {
    let counters = counters.iter().map(|(name, value)| (name.to_string(), *value)).collect();
    vec![PortReading {
        device: "mlx5_0".into(),
        port: 1,
        state: Some(state.into()),
        counters,
        ..PortReading::default()
    }]
}

impl Rig {
    /// One process with no UCX library mapped, read through its files.
    pub fn new() -> Self {
        Self::with(WatchSettings { direct: false, ..WatchSettings::default() })
    }

    pub fn with(settings: WatchSettings) -> Self {
        let rules = Rules {
            host: "n1".into(),
            epoch: jiff::Timestamp::UNIX_EPOCH,
            watch: settings.detection(),
            ports: Default::default(),
            check: None,
            job: None,
        };
        let world = Shared::default();
        let facts = Facts {
            pid: Pid(42),
            alive: true,
            owner: Workload { uid: 1001, job: Some("9912".into()), ..Workload::default() },
            command: Some("lmp".into()),
            rank: Some(3),
            as_rank: RankFacts::default(),
            ucx: false,
            other_rdma: false,
            devices: Vec::new(),
            ports: Vec::new(),
            stopped: false,
            access: Access::Tree { source: TreeAccess::Mount, path: "/tmp/ucx/42".into(), mount: 1 },
        };
        let (now, ports, kernel, events, orders, inputs, sweep_cost, listing_cost, sessions) = Default::default();
        let mut rig = Self {
            planner: Planner::new(&rules, &settings),
            settings,
            watch: Watch::new(rules),
            now,
            facts,
            activity: Activity::Polling,
            yields: false,
            call: (CallKind::Running, CallSign::NoCall),
            ports,
            kernel,
            events,
            orders,
            inputs,
            sweep_cost,
            activity_cost: Duration::ZERO,
            listing_cost,
            spent: Duration::ZERO,
            world,
            sessions,
        };
        rig.update(|_| {});
        rig.tell(Evidence::Searched(Vec::new()));
        rig
    }

    /// The same with UCX mapped, so that a stall needs confirming.
    pub fn real(mut self) -> Self {
        self.update(|facts| (facts.ucx, facts.devices) = (true, vec!["mlx5_0".into()]));
        self
    }

    /// Gives the job more ranks, which all show the same queues.
    pub fn grow_to(&mut self, ranks: u32) {
        for rank in 1..ranks {
            let facts = Facts { pid: Pid(self.facts.pid.0 + rank), ..self.facts.clone() };
            self.tell(Evidence::Found(ProcId((1 + rank).into()), facts));
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.0.lock().unwrap()
    }

    /// Adds a queue that has been in use, and is idle.
    pub fn add(&mut self, worker: u32, transport: Transport) -> usize {
        let mut queue = SendQueue::new(transport, 0);
        queue.run_to(999);
        self.world().add(worker, queue)
    }

    pub fn add_stalled(&mut self, transport: Transport) -> usize {
        let at = self.add(1, transport);
        self.change(at, |queue| queue.post(1, true));
        at
    }

    pub fn change<T>(&mut self, at: usize, change: impl FnOnce(&mut SendQueue) -> T) -> T {
        self.world().queues[at].change(change)
    }

    /// A round of healthy traffic.
    pub fn exchange(&mut self, at: usize) {
        let tail = self.now.0 / 50 % 7;
        self.change(at, |queue| {
            (0..3).for_each(|_| _ = queue.post(1, false));
            queue.post(1, true);
            queue.drain();
            // Verbs shows nothing of a round that ends as the last one did.
            if queue.transport().is_rc() {
                (0..tail).for_each(|_| _ = queue.post(1, false));
            }
        });
    }

    pub fn update(&mut self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.facts);
        self.tell(Evidence::Found(ID, self.facts.clone()));
    }

    pub fn tell(&mut self, evidence: Evidence) {
        self.take(Input::Evidence(evidence), Duration::ZERO);
    }

    pub fn fail(&mut self, trouble: Trouble) {
        self.take(Input::Read(ID, ReadResult::Failed(trouble)), Duration::ZERO);
    }

    fn take(&mut self, input: Input, cost: Duration) {
        self.events.extend(self.watch.observe(self.now, &input));
        self.planner.take(self.now, &input, cost, self.watch.detector());
        self.spent += cost;
        self.inputs.push((self.now, input));
    }

    pub fn note_failed_process(&mut self) {
        self.planner.note_failed_process();
    }

    pub fn become_a_check(&mut self, length: Span) {
        self.watch.rules_mut().check = Some(length);
        self.planner.configure(self.watch.detector().rules(), &self.settings);
    }

    pub fn set_cpu_budget(&mut self, percent: f64) {
        self.settings.cpu_budget = percent;
        self.planner.configure(self.watch.detector().rules(), &self.settings);
    }

    pub fn run(&mut self, seconds: f64) {
        self.run_with(seconds, |_| {});
    }

    /// `each` is called every 50 ms.
    pub fn run_with(&mut self, seconds: f64, mut each: impl FnMut(&mut Self)) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            each(self);
            if self.now.0.is_multiple_of(1000) {
                self.tell(Evidence::Tick);
            }
            // An answer can make another read due at once.
            while let orders @ [_, ..] = &self.planner.orders(self.now, self.watch.detector())[..] {
                orders.iter().for_each(|order| self.carry_out(order));
                self.orders.extend_from_slice(orders);
            }
            self.now = self.now + STEP;
        }
    }

    fn carry_out(&mut self, order: &Order) {
        let files_before = self.world().reads.len();
        let input = self.answer(order);
        let mut cost = FILE_COST * (self.world().reads.len() - files_before) as u32;
        if let Input::Read(_, result) = &input {
            cost += self.sweep_cost * u32::from(result.outline().samples > 0);
            cost += self.listing_cost * u32::from(result.outline().listed);
        }
        cost += self.activity_cost * u32::from(matches!(order, Order::Activity(..)));
        self.take(input, cost);
    }

    fn answer(&mut self, order: &Order) -> Input {
        Input::Evidence(match order {
            Order::Read(id, request) => {
                let (world, start) = (self.world.clone(), Instant::now());
                let clock = move || start + world.0.lock().unwrap().waited;
                let open = || {
                    Reader::Ucx(Box::new(Session::new(
                        Box::new(self.world.clone()),
                        Some(Pid(std::process::id())),
                        clock,
                    )))
                };
                return Input::Read(*id, self.sessions.entry(*id).or_insert_with(open).read(request));
            }
            Order::Ports => Evidence::Ports(self.ports.clone()),
            Order::DeviceQps(device) => {
                Evidence::DeviceQps(device.clone(), self.kernel.iter().map(|qp| (self.facts.pid, qp.clone())).collect())
            }
            Order::KernelQp(id, device, number) => Evidence::KernelQp(
                *id,
                device.clone(),
                *number,
                self.kernel.iter().find(|qp| qp.qp_num == *number).cloned(),
            ),
            Order::Call(id, _, question) => {
                let (kind, sign) = self.call.clone();
                let position = Position { kind, call: Some("MPI_Recv".into()), library: None, frames: Vec::new() };
                let position = (*question != CallQuestion::Check { with_lines: false }).then_some(position);
                Evidence::Call(*id, CallReading { is_new: *question == CallQuestion::Locate, position, sign })
            }
            Order::Activity(id, _) => {
                let activity = self.activity;
                let (works, gpu) = (matches!(activity, Activity::Computing | Activity::Io), activity == Activity::Gpu);
                let library = (activity == Activity::Polling).then(|| "libucp".into());
                Evidence::Activity(
                    *id,
                    ActivityReading {
                        works,
                        gpu,
                        library,
                        works_only_in_kernel: self.yields,
                        ..ActivityReading::new(activity, "as the test says".into())
                    },
                )
            }
        })
    }

    pub fn report(&self) -> Report {
        self.watch.report(self.now, &Scope::default(), true)
    }

    pub fn state(&self, at: usize) -> QpState {
        let dir = self.world().queues[at].dir.clone();
        self.report().qps.iter().find(|qp| qp.path.ends_with(&dir)).unwrap().state
    }

    pub fn kinds(&self) -> Vec<EventKind> {
        self.events.iter().map(|event| event.event).collect()
    }
}
