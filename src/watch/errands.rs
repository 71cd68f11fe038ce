//! When to ask for evidence from outside the VFS: activity, ports and the kernel's QPs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::Access;
use super::judge::polls;
use super::order::Order;
use super::pace::{Account, FOR_ACTIVITY, Mean};
use super::process::Process;
use super::stall::{Standing, Told};
use super::{Context, Watch};
use crate::units::Time;

const PORTS_AT_REST: Duration = Duration::from_secs(5);
/// Each QP that the kernel is asked about costs the adapter a firmware command: 50 a second at most.
const PER_KERNEL_QP: Duration = Duration::from_millis(20);
const KERNEL_AT_REST: Duration = Duration::from_secs(60);

pub struct Errands {
    activity: Account,
    pub activity_cost: Mean,
    pub ports_busy: bool,
    pub ports_read: Option<Time>,
    pub devices: BTreeMap<String, DeviceDump>,
    /// Single QPs asked about this second.
    kernel_quota: (u64, u32),
}

#[derive(Default)]
pub struct DeviceDump {
    pub busy: bool,
    pub answered: Option<Time>,
    pub qps: usize,
}

impl Default for Errands {
    fn default() -> Self {
        Self {
            activity: Account::default(),
            activity_cost: Mean(1e-3),
            ports_busy: false,
            ports_read: None,
            devices: BTreeMap::new(),
            kernel_quota: (0, 0),
        }
    }
}

impl Watch {
    /// Adds the errands that are due, and says when the ports next will be.
    pub(super) fn run_errands(&mut self, orders: &mut Vec<Order>) -> Time {
        self.ask_for_activity(orders);
        self.ask_the_kernel(orders);
        let context = &self.context;
        let suspicion = self
            .processes
            .values()
            .any(|process| process.stalls().take(64).any(|(queue, stall)| process.is_undecided(queue, stall)));
        let period = match () {
            _ if suspicion || context.is_check() => {
                context.interval().min(Duration::from_secs(1)).max(Duration::from_millis(200))
            }
            _ => PORTS_AT_REST.min(5 * context.interval()),
        };
        let due = self.errands.ports_read.map_or(context.now, |time| context.on_beat(time + period));
        if due <= context.now && !self.errands.ports_busy {
            self.errands.ports_busy = true;
            orders.push(Order::Ports);
        }
        if self.errands.ports_busy { context.now + period } else { due }
    }

    fn ask_for_activity(&mut self, orders: &mut Vec<Order>) {
        let (context, errands) = (&self.context, &mut self.errands);
        errands.activity.earn(context.now, context.budget() * FOR_ACTIVITY);
        let mut wanted: Vec<_> = self
            .processes
            .iter_mut()
            .filter_map(|(&id, process)| {
                let silence = self.jobs.silence(&process.facts.owner, context.now);
                let pressing = process.wants_activity(silence, context)?;
                Some((
                    (!pressing, process.stalled.is_empty(), process.activity.as_ref().map(|reading| reading.0)),
                    id,
                    process,
                ))
            })
            .collect();
        wanted.sort_by_key(|want| want.0);
        for ((optional, ..), id, process) in wanted {
            if optional && !context.is_check() {
                if errands.activity.balance <= 0.0 {
                    break;
                }
                errands.activity.balance -= errands.activity_cost.0;
            }
            process.pace.activity_busy = true;
            orders.push(Order::Activity(id, process.facts.pid));
        }
    }

    fn ask_the_kernel(&mut self, orders: &mut Vec<Order>) {
        let (context, errands) = (&self.context, &mut self.errands);
        let now = context.now;
        if errands.kernel_quota.0 != now.0 / 1000 {
            errands.kernel_quota = (now.0 / 1000, 16);
        }
        let when_needed = (context.rules.watch.quiet_after.0 / 10).min(context.stuck_after()).max(context.interval());
        let mut periods = BTreeMap::new();
        for (&id, process) in self.processes.iter_mut().filter(|(_, process)| process.is_examinable()) {
            if process.pace.kernel_asked.is_none_or(|time| now - time >= context.grace()) && !process.stalled.is_empty()
            {
                let suspects = process.stalls().filter(|(queue, stall)| {
                    let followed = process.is_undecided(queue, stall) && stall.standing != Standing::Pending
                        || stall.told == Told::Unconfirmed;
                    followed && !process.kernel_is_silent_on(queue)
                });
                let asks = suspects.filter_map(|(queue, _)| {
                    Some(Order::KernelQp(id, process.iface_of(queue).device.clone()?, queue.number?))
                });
                let before = orders.len();
                orders.extend(asks.take(errands.kernel_quota.1.min(2) as usize));
                if orders.len() > before {
                    errands.kernel_quota.1 -= (orders.len() - before) as u32;
                    process.pace.kernel_asked = Some(now);
                }
            }
            let needed = process.queues.is_empty() || self.jobs.silence(&process.facts.owner, now).is_some();
            for device in &process.facts.devices {
                let period = periods.entry(device.clone()).or_insert(KERNEL_AT_REST);
                *period = if needed { when_needed.min(*period) } else { *period };
            }
        }
        for (device, period) in periods {
            let dump = errands.devices.entry(device.clone()).or_default();
            let period = if context.is_check() { context.stuck_after() / 3 } else { period };
            let period = period.max(PER_KERNEL_QP * dump.qps as u32);
            if !dump.busy && dump.answered.is_none_or(|time| now - time >= period) {
                dump.busy = true;
                orders.push(Order::DeviceQps(device));
            }
        }
    }
}

impl Process {
    /// Whether there is a process, and it may be looked at.
    fn is_examinable(&self) -> bool {
        self.facts.alive
            && matches!(self.facts.access, Access::Tree { .. } | Access::Nothing)
            && self.visibility().0 != crate::report::Visibility::Stale
    }

    /// Whether there is a reason to take its activity now, and if so whether that cannot wait for the budget.
    /// `silence` is how long its job has had no traffic.
    fn wants_activity(&self, silence: Option<Duration>, context: &Context) -> Option<bool> {
        if self.pace.activity_busy || self.facts.stopped || !self.is_examinable() {
            return None;
        }
        let (now, grace) = (context.now, context.grace());
        let age = self.activity.as_ref().map_or(Duration::MAX, |reading| now - reading.0);
        // A first reading cannot wait long, and a later one is of little use before the wait has lasted.
        let lasted = grace.min(context.stuck_after() / 5);
        let mut waits = self
            .stalls()
            .filter(|(queue, stall)| now - stall.since >= lasted && self.owes(queue) == Some(super::rules::Owed::Yes))
            .take(64)
            .peekable();
        if age >= grace.min(Duration::from_secs(2)) && waits.peek().is_some() {
            let open = waits.find(|(_, stall)| stall.told != Told::Stuck).map(|(_, stall)| stall.since);
            let polled_since = |since| {
                self.activity.as_ref().is_some_and(|(time, reading)| *time > since && polls(reading) == Some(true))
            };
            match open {
                Some(since) => return Some(self.facts.ucx && polled_since(since) && self.is_observed()),
                None if age >= context.stuck_after() => return Some(false),
                None => {}
            }
        }
        let longest = (context.rules.watch.quiet_after.0 / 5).min(Duration::from_secs(30));
        let period = (silence? / 4).min(longest).max(grace.min(Duration::from_secs(2)));
        (age >= period).then_some(false)
    }
}
