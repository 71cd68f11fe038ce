//! When to ask for evidence from outside the VFS: activity, ports and the kernel's QPs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::budget::{Account, Mean};
use super::evidence::Access;
use super::jobs::Silence;
use super::judge::polls;
use super::order::Order;
use super::pace::FOR_ACTIVITY;
use super::process::Process;
use super::stall::{Standing, Told};
use super::{Context, Watch};
use crate::units::Time;

const PORTS_AT_REST: Duration = Duration::from_secs(5);
/// Each QP that the kernel is asked about costs the adapter a firmware command: 50 a second at most.
const PER_KERNEL_QP: Duration = Duration::from_millis(20);
const KERNEL_AT_REST: Duration = Duration::from_secs(60);

/// The oldest that a waiting process's activity may get, whatever the budget says: when its wait is due
/// for a verdict, and when it was last seen not to poll.
const OLDEST_FOR_A_NEW_WAIT: Duration = Duration::from_secs(30);
const OLDEST_WHILE_UNPOLLED: Duration = Duration::from_secs(60);

/// Why a process's activity is wanted, most pressing first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Now,
    ForAStall,
    ForItsJob,
}

pub struct Errands {
    activity: Account,
    pub activity_cost: Mean,
    pub ports_busy: bool,
    pub ports_read: Option<Time>,
    /// A port has begun to retry while a job on it is silent.
    pub ports_urgent: bool,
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
            activity_cost: Mean::guess(1e-3),
            ports_busy: false,
            ports_read: None,
            ports_urgent: false,
            devices: BTreeMap::new(),
            kernel_quota: (0, 0),
        }
    }
}

impl Errands {
    /// The list that failed may be the dearest of all to ask for.
    pub fn back_off(&mut self, device: &str, now: Time) {
        let dump = self.devices.entry(device.to_owned()).or_default();
        (dump.busy, dump.answered) = (false, Some(now + 5 * KERNEL_AT_REST));
    }
}

impl Watch {
    /// Adds the errands that are due, and says when the ports next will be.
    /// `spare` is the part of the budget, in cores, that sampling leaves unused.
    pub(super) fn run_errands(&mut self, spare: f64, orders: &mut Vec<Order>) -> Time {
        self.ask_for_activity(spare, orders);
        self.ask_the_kernel(orders);
        let context = &self.context;
        let suspicion = self.processes.values().any(|process| process.pace.stalls.undecided);
        let period = match () {
            _ if suspicion || self.errands.ports_urgent || context.is_check() => {
                context.interval().min(Duration::from_secs(1)).max(Duration::from_millis(200))
            }
            _ => PORTS_AT_REST.min(5 * context.interval()),
        };
        let due = self.errands.ports_read.map_or(context.now, |time| context.on_beat(time, period));
        if due <= context.now && !self.errands.ports_busy {
            self.errands.ports_busy = true;
            orders.push(Order::Ports);
        }
        if self.errands.ports_busy { context.now + period } else { due }
    }

    fn ask_for_activity(&mut self, spare: f64, orders: &mut Vec<Order>) {
        let (context, errands) = (&self.context, &mut self.errands);
        errands.activity.earn(context.now, context.budget() * FOR_ACTIVITY + spare, errands.activity_cost.0);
        // Where one rank hangs, the others that wait are likely to.
        let hung = self.processes.values().filter(|process| process.pace.stalls.stuck);
        let hung: BTreeSet<_> = hung.map(|process| &process.facts.owner).collect();
        let mut wanted = Vec::new();
        for (&id, process) in &self.processes {
            let owner = &process.facts.owner;
            if let Some(need) =
                process.needs_activity(self.jobs.silence(owner, context.now), hung.contains(owner), context)
            {
                wanted.push((need, process.activity.as_ref().map(|reading| reading.0), id));
            }
        }
        wanted.sort_unstable();
        for (need, _, id) in wanted {
            if need != Need::Now && !context.is_check() {
                if errands.activity.balance <= 0.0 {
                    break;
                }
                errands.activity.balance -= errands.activity_cost.0;
            }
            let Some(process) = self.processes.get_mut(&id) else { continue };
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
            if process.pace.kernel_asked.is_none_or(|time| now - time >= context.grace())
                && (process.pace.stalls.undecided || process.pace.stalls.unconfirmed)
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
                let period = periods.entry(device.as_str()).or_insert(KERNEL_AT_REST);
                *period = if needed { when_needed.min(*period) } else { *period };
            }
        }
        for (device, period) in periods {
            let dump = errands.devices.entry(device.to_owned()).or_default();
            let period = if context.is_check() { context.stuck_after() / 3 } else { period };
            let period = period.max(PER_KERNEL_QP * dump.qps as u32);
            if !dump.busy && dump.answered.is_none_or(|time| now - time >= period) {
                dump.busy = true;
                orders.push(Order::DeviceQps(device.to_owned()));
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

    /// Whether there is a reason to take its activity now.
    fn needs_activity(&self, silence: Option<Silence>, job_hangs: bool, context: &Context) -> Option<Need> {
        let (now, stalls) = (context.now, &self.pace.stalls);
        let age = self.activity.as_ref().map_or(Duration::MAX, |reading| now - reading.0);
        if age < context.grace() || self.pace.activity_busy || self.facts.stopped || !self.is_examinable() {
            return None;
        }
        // A reading is of little use before the wait has lasted a moment.
        if let Some(since) =
            stalls.open_since.filter(|since| now - *since >= context.grace().min(context.stuck_after() / 5))
        {
            let reading = self.activity.as_ref().filter(|(time, _)| *time > since);
            let pressing = match reading.map(|(_, reading)| polls(reading)) {
                Some(Some(true)) => stalls.undecided,
                Some(_) => age >= if job_hangs { context.stuck_after() } else { OLDEST_WHILE_UNPOLLED },
                None => {
                    job_hangs || age >= OLDEST_FOR_A_NEW_WAIT && now - since + context.grace() >= context.stuck_after()
                }
            };
            return Some(if pressing && self.facts.ucx && self.is_observed() { Need::Now } else { Need::ForAStall });
        }
        let quiet_after = context.rules.watch.quiet_after.0;
        match silence {
            Some(silence)
                if silence.may_hang
                    && age >= (quiet_after / 2).min(2 * OLDEST_WHILE_UNPOLLED)
                    && silence.span >= quiet_after / 4 =>
            {
                Some(Need::Now)
            }
            Some(silence) if age >= (silence.span / 4).min(quiet_after / 5).min(OLDEST_FOR_A_NEW_WAIT) => {
                Some(Need::ForItsJob)
            }
            _ => (stalls.stuck && age >= context.stuck_after()).then_some(Need::ForItsJob),
        }
    }
}
