//! What to read next, and when. Pure: it does no I/O and reads no clock.
//!
//! Each need has a deadline in one queue. An urgent need's is the time that detection asks for. A routine one comes
//! round in proportion to what it costs on the whole node: a sweep, for one, after 100 times its CPU time. Reads that
//! are due start at once, urgent ones first, unless the [`Budget`] is spent. That is a token bucket, charged with the
//! CPU time that the reads are measured to take.

mod budget;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::evidence::ProcId;
use model::need::{Need, Read, Task};
use model::units::Time;

use self::budget::{Budget, Priority};

pub const DEFAULT_CPU_BUDGET: f64 = 5.0;

/// Sweeps take 1% of a core, until that would put them too far apart.
const TIME_PER_SWEEP_COST: u32 = 100;
/// Listings and routine readings of activity take 0.2% each.
const TIME_PER_OTHER_COST: u32 = 500;
/// A check has only its interval, and ends then.
const TIME_PER_COST_IN_A_CHECK: u32 = 4;
/// So that a QP which stalls as it is made is reported within a minute.
const LONGEST_BETWEEN_LISTINGS: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The shortest time between sweeps, and the step on which routine reads fall, so that they share one wake-up.
    pub interval: Duration,
    pub stuck_after: Duration,
    /// In percent of one core. A check has none.
    pub cpu_budget: Option<f64>,
}

pub struct Scheduler {
    settings: Settings,
    budget: Budget,
    entries: BTreeMap<Task, Entry>,
    deadlines: BTreeSet<(Time, Task)>,
    /// What one round of each kind of read last cost, over all processes.
    node_costs: BTreeMap<Read, Duration>,
}

#[derive(Default)]
struct Entry {
    need: Option<Need>,
    /// Who pays. The node's own reads have nobody, and never wait for the budget.
    user: Option<u32>,
    deadline: Option<Time>,
    /// When its latest round began.
    started: Option<Time>,
    /// When it is due next, in place of its period.
    rescheduled: Option<Time>,
    /// When the read that is under way began.
    running: Option<Time>,
    /// The CPU time of its last whole round, and of the one that is not finished.
    round_cost: Duration,
    unfinished: Option<Duration>,
    /// That of its last read. It is charged in advance, so that many reads cannot all start on the same last token.
    last_cost: Duration,
}

/// How a read has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// It goes on as soon as the budget lets it.
    Unfinished,
    /// It did more or less than usual, so its cost says nothing of the next round's.
    Untypical,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        let budget = Budget::new(settings.cpu_budget);
        Self { settings, budget, entries: BTreeMap::new(), deadlines: BTreeSet::new(), node_costs: BTreeMap::new() }
    }

    pub fn configure(&mut self, settings: Settings) {
        self.budget.set_percent(settings.cpu_budget);
        self.settings = settings;
        self.entries.keys().cloned().collect::<Vec<_>>().iter().for_each(|task| self.set_deadline(task));
    }

    /// Replaces all that is needed of one process.
    pub fn set_process_needs(&mut self, id: ProcId, user: u32, needs: Vec<Need>) {
        self.budget.add_process(id, user);
        self.replace_needs(Read::ALL.map(|read| Task::Process(id, read)).into(), Some(user), needs);
    }

    /// Replaces all that is needed of the ports and devices.
    pub fn set_node_needs(&mut self, needs: Vec<Need>) {
        let known = self.entries.range(Task::Ports..).map(|(task, _)| task);
        let tasks = known.chain(needs.iter().map(|need| &need.task)).cloned().collect();
        self.replace_needs(tasks, None, needs);
    }

    fn replace_needs(&mut self, tasks: Vec<Task>, user: Option<u32>, needs: Vec<Need>) {
        for task in tasks {
            let need = needs.iter().find(|need| need.task == task);
            let entry = self.entries.entry(task.clone()).or_default();
            entry.user = user;
            if entry.need.as_ref() != need {
                entry.need = need.cloned();
                self.set_deadline(&task);
            }
        }
    }

    pub fn remove_process(&mut self, id: ProcId) {
        self.budget.remove_process(id);
        for read in Read::ALL {
            let task = Task::Process(id, read);
            let Some(entry) = self.entries.remove(&task) else { continue };
            *self.node_costs.entry(read).or_default() -= entry.round_cost;
            if let Some(deadline) = entry.deadline {
                self.deadlines.remove(&(deadline, task));
            }
        }
    }

    /// Starts the reads that are due and can be paid for. Each must be answered with `finish`.
    pub fn start_due(&mut self, now: Time) -> Vec<Task> {
        self.budget.refill(now);
        let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
        let mut due: Vec<_> = due.map(|(_, task)| task.clone()).collect();
        // Stable, so that within a priority the one that has waited longest goes first.
        due.sort_by_cached_key(|task| self.priority(task));
        let mut started = Vec::new();
        for task in due {
            let (priority, is_blocked) = (self.priority(&task), self.is_source_busy(&task));
            let Some(entry) = self.entries.get_mut(&task) else { continue };
            if is_blocked || !self.budget.allows(entry.user, priority) {
                continue;
            }
            self.budget.charge(entry.user, priority, entry.last_cost.as_secs_f64());
            (entry.running, entry.rescheduled) = (Some(now), None);
            if entry.unfinished.is_none() {
                entry.started = Some(now);
            }
            self.set_deadline(&task);
            started.push(task);
        }
        started
    }

    /// Takes the CPU time that a read took.
    pub fn finish(&mut self, task: &Task, cost: Duration, outcome: Outcome) {
        let priority = self.priority(task);
        let Some(entry) = self.entries.get_mut(task) else { return };
        let since = entry.running.take();
        let prepaid = since.map_or(Duration::ZERO, |_| entry.last_cost);
        self.budget.charge(entry.user, priority, cost.as_secs_f64() - prepaid.as_secs_f64());
        entry.last_cost = cost;
        let so_far = entry.unfinished.take().unwrap_or_default() + cost;
        match (outcome, task) {
            // Behind the reads that were due before this one began.
            (Outcome::Unfinished, _) => (entry.unfinished, entry.rescheduled) = (Some(so_far), since),
            (Outcome::Done, Task::Process(_, read)) => {
                let total = self.node_costs.entry(*read).or_default();
                *total = *total - entry.round_cost + so_far;
                entry.round_cost = so_far;
            }
            (Outcome::Done | Outcome::Untypical, _) => {}
        }
        self.set_deadline(task);
    }

    /// Sets the time of one read, as for queues that have just been found.
    pub fn reschedule(&mut self, task: &Task, time: Time) {
        if let Some(entry) = self.entries.get_mut(task) {
            entry.rescheduled = Some(time);
            self.set_deadline(task);
        }
    }

    /// Starts a routine read's period anew, as another read has just done its work.
    pub fn postpone(&mut self, task: &Task, now: Time) {
        if let Some(entry) = self.entries.get_mut(task) {
            (entry.started, entry.rescheduled) = (Some(now), None);
            self.set_deadline(task);
        }
    }

    /// Takes CPU time that no read accounts for, such as that of the search for processes.
    pub fn charge_overhead(&mut self, cost: Duration, during: Duration) {
        self.budget.charge_overhead(cost.as_secs_f64(), during.as_secs_f64());
    }

    /// The next deadline after `now`. Reads that are overdue wait for an answer or for tokens, and not for a time.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        self.deadlines.iter().map(|(deadline, _)| *deadline).find(|deadline| *deadline > now)
    }

    /// The reads that have started and not finished, with the time of their start.
    pub fn running(&self) -> impl Iterator<Item = (&Task, Time)> {
        self.entries.iter().filter_map(|(task, entry)| Some((task, entry.running?)))
    }

    /// The read that a process's source is busy with.
    pub fn running_in_source(&self, id: ProcId) -> Option<Read> {
        let is_running = |read| self.entries.get(&Task::Process(id, read)).is_some_and(|it| it.running.is_some());
        Read::ALL.into_iter().find(|read| read.is_of_queues() && is_running(*read))
    }

    fn is_source_busy(&self, task: &Task) -> bool {
        matches!(task, Task::Process(id, read) if read.is_of_queues() && self.running_in_source(*id).is_some())
    }

    fn priority(&self, task: &Task) -> Priority {
        let Some(entry) = self.entries.get(task) else { return Priority::Routine };
        match task {
            _ if entry.need.as_ref().is_some_and(|need| need.urgent) => Priority::Urgent,
            Task::Process(_, Read::Listing) => self.budget.priority_of_listing(entry.user),
            _ => Priority::Routine,
        }
    }

    fn set_deadline(&mut self, task: &Task) {
        let deadline = self.entries.get(task).and_then(|entry| self.deadline_of(entry));
        let Some(entry) = self.entries.get_mut(task) else { return };
        if let Some(old) = std::mem::replace(&mut entry.deadline, deadline) {
            self.deadlines.remove(&(old, task.clone()));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, task.clone())));
    }

    fn deadline_of(&self, entry: &Entry) -> Option<Time> {
        let need = entry.need.as_ref().filter(|_| entry.running.is_none())?;
        let (None, Some(started)) = (entry.rescheduled, entry.started) else {
            return Some(entry.rescheduled.unwrap_or(need.by));
        };
        let period = match need.task {
            Task::Process(_, read) if !need.urgent => self.routine_period(read).max(need.gap),
            _ => need.gap,
        };
        let step = self.settings.interval.as_millis().max(1) as u64;
        let mut next = started + period;
        if !need.urgent && period >= self.settings.interval {
            next = Time(next.0.saturating_add(step / 2) / step * step);
        }
        Some(next.max(need.by))
    }

    fn routine_period(&self, read: Read) -> Duration {
        let Settings { interval, stuck_after, cpu_budget } = self.settings;
        let (time_per_cost, shortest, longest) = match read {
            Read::Sweep => (TIME_PER_SWEEP_COST, interval, stuck_after / 2),
            Read::Listing => (TIME_PER_OTHER_COST, 2 * interval, LONGEST_BETWEEN_LISTINGS),
            _ => (TIME_PER_OTHER_COST, Duration::ZERO, Duration::MAX),
        };
        let time_per_cost = if cpu_budget.is_some() { time_per_cost } else { TIME_PER_COST_IN_A_CHECK };
        let cost = self.node_costs.get(&read).copied().unwrap_or_default();
        (time_per_cost * cost).min(longest).max(shortest)
    }
}
