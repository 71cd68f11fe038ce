//! All that is known of one process. `intake` says how evidence changes it.

use std::collections::HashSet;

use model::evidence::{Access, Facts};
use model::readings::{ActivityReading, CallReading};
use model::report::{Activity, CallKind, EventKind, Peer, TreeAccess, Visibility};
use model::units::{QpNum, Time};

use crate::call::Call;
use crate::kernel::{KernelView, ShownQp};
use crate::peers::Peers;
use crate::reach::{self, Reach};
use crate::settings::Rules;
use crate::table::QueueTable;
use crate::traffic::Traffic;

pub struct Process {
    facts: Facts,
    reach: Reach,
    table: QueueTable,
    kernel: KernelView,
    peers: Peers,
    traffic: Traffic,
    activity: Option<(Time, ActivityReading)>,
    call: Call,
    /// When it was last seen to work, to poll and work in one thread, and to move data over TCP.
    worked: Option<Time>,
    spun: Option<Time>,
    moved_tcp: Option<Time>,
    /// When it appeared or last got new queues, unless the first search found it and it has got none since.
    grew: Option<Time>,
}

impl Process {
    pub fn new(facts: Facts, appeared: Option<Time>) -> Self {
        let (reach, table, kernel, peers, traffic, activity, call, worked, spun, moved_tcp) = Default::default();
        Self { facts, reach, table, kernel, peers, traffic, activity, call, worked, spun, moved_tcp, grew: appeared }
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn set_facts(&mut self, facts: Facts) {
        if facts.access != self.facts.access {
            self.reach.forget_trouble();
        }
        self.facts = facts;
    }

    pub fn reach(&self) -> &Reach {
        &self.reach
    }

    pub fn reach_mut(&mut self) -> &mut Reach {
        &mut self.reach
    }

    pub fn table(&self) -> &QueueTable {
        &self.table
    }

    pub fn table_mut(&mut self) -> &mut QueueTable {
        &mut self.table
    }

    pub fn kernel(&self) -> &KernelView {
        &self.kernel
    }

    pub fn kernel_mut(&mut self) -> &mut KernelView {
        &mut self.kernel
    }

    pub fn peers_mut(&mut self) -> &mut Peers {
        &mut self.peers
    }

    /// The other end of the queue at `at`, as far as it is known.
    pub fn peer(&self, at: usize) -> Peer {
        let queue = &self.table.queues()[at];
        let is_stalled = queue.stall().is_some() || queue.drained().is_some();
        let known = self.kernel_key(at).and_then(|(device, number)| self.peers.of(device, number, is_stalled));
        let by_kernel = || self.shown_by_kernel(at).and_then(|shown| shown.qp().peer_qp_num);
        known.unwrap_or_else(|| Peer { peer_qp_num: by_kernel(), ..Peer::default() })
    }

    /// The peers from which NCCL waits for a message. Other libraries post their receives in advance.
    pub fn awaited_peers(&self) -> impl Iterator<Item = Peer> {
        let is_known = self.facts.other_rdma && self.is_observed();
        self.peers.receiving().filter(move |&at| is_known && at < self.table.queues().len()).map(|at| self.peer(at))
    }

    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub fn traffic_mut(&mut self) -> &mut Traffic {
        &mut self.traffic
    }

    pub fn grew(&self) -> Option<Time> {
        self.grew
    }

    pub fn note_growth(&mut self, now: Time) {
        self.grew = Some(now);
    }

    /// With the reason, unless it is observed.
    pub fn visibility(&self) -> (Visibility, Option<&str>) {
        self.reach.visibility(&self.facts)
    }

    pub fn review_reach(&mut self, now: Time) -> Option<EventKind> {
        self.reach.review(&self.facts, now)
    }

    pub fn is_observed(&self) -> bool {
        self.visibility().0 == Visibility::Observed
    }

    /// Whether it has UCX, and only the QPs of its other libraries can be read.
    pub fn lacks_ucx_tree(&self) -> bool {
        self.facts.ucx && reach::tree_access(&self.facts) == Some(TreeAccess::Verbs)
    }

    pub fn is_being_searched(&self) -> bool {
        self.table.coverage().verbs.is_some_and(|verbs| verbs.is_searching)
    }

    /// Whether it has QPs of libibverbs, and all of them are read.
    pub fn shows_its_verbs_qps(&self) -> bool {
        self.is_observed() && self.table.coverage().verbs.is_some_and(|verbs| verbs.has_queues && verbs.gap.is_none())
    }

    /// Whether its queues have yet to be asked for with any result.
    pub fn is_unread(&self) -> bool {
        self.reach.answered().is_none() && self.reach.trouble().is_none()
    }

    /// Whether there is a process, and it may be looked at.
    pub fn is_examinable(&self) -> bool {
        let is_open_to_us = matches!(self.facts.access, Access::Tree { .. } | Access::Nothing);
        self.facts.alive && is_open_to_us && self.visibility().0 != Visibility::Stale
    }

    /// The devices that it holds or has queues on. One can come twice.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        let in_use = self.table.groups().iter().filter(|group| !group.positions().is_empty());
        self.facts.devices.iter().map(String::as_str).chain(in_use.filter_map(|group| group.device()))
    }

    /// The latest reading of its activity, however old.
    pub fn activity(&self) -> Option<(Time, &ActivityReading)> {
        self.activity.as_ref().map(|(time, reading)| (*time, reading))
    }

    pub fn activity_after(&self, since: Time) -> Option<(Time, &ActivityReading)> {
        self.activity().filter(|(time, _)| *time > since)
    }

    pub fn set_activity(&mut self, now: Time, mut reading: ActivityReading) {
        correct_by_call(&mut reading, &self.call);
        self.worked = reading.works.then_some(now).or(self.worked);
        self.spun = reading.spins.then_some(now).or(self.spun);
        self.moved_tcp = reading.moves_tcp.then_some(now).or(self.moved_tcp);
        self.activity = Some((now, reading));
    }

    pub fn has_calls(&self) -> bool {
        self.facts.as_rank.has_calls && self.is_examinable()
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn call_mut(&mut self) -> &mut Call {
        &mut self.call
    }

    pub fn take_call(&mut self, now: Time, reading: &CallReading) {
        self.call.take(now, reading);
        self.activity.iter_mut().for_each(|(_, reading)| correct_by_call(reading, &self.call));
    }

    pub fn worked(&self) -> Option<Time> {
        self.worked.max(self.call.copied())
    }

    pub fn works(&self, now: Time, rules: &Rules) -> bool {
        let by_activity = self.present_reading().is_some_and(|reading| reading.works);
        !self.facts.stopped && (by_activity || self.call.is_copying(now, rules))
    }

    pub fn spun(&self) -> Option<Time> {
        self.spun
    }

    /// When a call last returned, or data passed over TCP.
    pub fn advanced(&self) -> Option<Time> {
        self.call.returned().max(self.moved_tcp)
    }

    pub fn moves_tcp(&self) -> bool {
        !self.facts.stopped && self.present_reading().is_some_and(|reading| reading.moves_tcp)
    }

    /// Its activity, unless that is from before its last traffic.
    pub fn present_activity(&self) -> Option<Activity> {
        if self.facts.stopped {
            return Some(Activity::Stopped);
        }
        self.present_reading().map(|reading| reading.activity)
    }

    pub fn present_reading(&self) -> Option<&ActivityReading> {
        let (time, reading) = self.activity()?;
        let is_during_a_stall = || self.table.stalls().any(|(_, _, stall)| stall.since() <= time);
        let is_current = Some(time) >= self.traffic.last() || is_during_a_stall();
        (is_current && reading.activity != Activity::Stopped).then_some(reading)
    }

    /// The device and the number by which the kernel would know the queue at `at`.
    pub fn kernel_key(&self, at: usize) -> Option<(&str, QpNum)> {
        self.table.group_of(at).device().zip(self.table.queues()[at].number())
    }

    pub fn shown_by_kernel(&self, at: usize) -> Option<&ShownQp> {
        let (device, number) = self.kernel_key(at)?;
        self.kernel.get(device, number)
    }

    /// Whether asking the kernel about this queue is known to be in vain.
    pub fn is_unknown_to_kernel(&self, at: usize) -> bool {
        self.kernel_key(at).is_none_or(|(device, number)| self.kernel.is_unshown(device, number))
    }

    /// The QPs that the kernel shows and its source does not.
    pub fn kernel_only(&self) -> impl Iterator<Item = &ShownQp> {
        let mut own = HashSet::new();
        let mut has_unnumbered = false;
        if self.kernel.all().next().is_some() {
            for (at, queue) in self.table.queues().iter().enumerate() {
                own.extend(self.kernel_key(at));
                has_unnumbered |= queue.number().is_none() && !queue.snapshot().is_some_and(|it| it.acked_in_software);
            }
        }
        self.kernel.all().filter(move |shown| {
            let qp = shown.qp();
            let may_be_own = has_unnumbered && qp.kind == "RC";
            !own.contains(&(qp.device.as_str(), qp.qp_num)) && !may_be_own
        })
    }
}

/// A stack shows what samples of the program counter cannot.
fn correct_by_call(reading: &mut ActivityReading, call: &Call) {
    let Some(position) = call.pending() else { return };
    let activity = match reading.activity {
        Activity::Sleeping if position.kind == CallKind::Gpu => Activity::Gpu,
        // A library that spins on `sched_yield` is seldom caught in its own code.
        Activity::Computing | Activity::Polling if position.kind.communicates() && reading.works_only_in_kernel => {
            Activity::Polling
        }
        _ => return,
    };
    if reading.activity != activity {
        reading.library.clone_from(&position.library);
        reading.detail = format!("it is inside {}", position.call_name().unwrap_or("a call"));
    }
    (reading.activity, reading.works) = (activity, false);
    reading.gpu |= activity == Activity::Gpu;
}
