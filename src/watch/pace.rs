//! The CPU budget: what each process's reads cost, and so how often they can be made.

use std::time::Duration;

use super::Context;
use super::evidence::Look;
use super::order::Cost;
use super::process::Process;
use super::queue::{Condition, Queue};
use super::rules::Owed;
use crate::units::Time;

/// How the budget is divided. The rest pays for discovery, the jobs' states and the ports.
const FOR_SWEEPS: f64 = 0.66;
const FOR_LISTINGS: f64 = 0.15;
const FOR_FILES: f64 = 0.02;
/// In place of the sweeps' part, where memory cannot be read. It is less, as theirs includes the core's time.
const FOR_FILES_ALONE: f64 = 0.62;
pub const FOR_ACTIVITY: f64 = 0.02;

/// What it costs to wake a reader with an order.
const ROUND_TRIP: f64 = 10e-6;
/// FUSE forgets a path after a second, and walking one anew costs several files' worth. So they are read in batches.
const FILES_A_LOOK: usize = 32;
/// Unspent budget is kept for this long, so that a new process is examined at once.
const SAVINGS: f64 = 30.0;
const LONGEST_BACK_OFF: Duration = Duration::from_secs(16);

/// What the daemon and its readers have used beyond the budget, in seconds of that budget. The parts above are
/// estimates, and this corrects them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overdraft(f64);

impl Overdraft {
    const AIM: f64 = 0.93;
    const LARGEST: f64 = 10.0;
    /// Clients and bursts cost CPU too, and must not be able to stop the watching.
    const DEEPEST_CUT: f64 = 0.35;

    /// `budget` is in cores.
    pub fn take(&mut self, used: Duration, during: Duration, budget: f64) {
        self.0 = (self.0 + used.as_secs_f64() / budget - Self::AIM * during.as_secs_f64()).clamp(0.0, Self::LARGEST);
    }

    /// The part of the budget that is shared out.
    pub fn leaves(self) -> f64 {
        1.0 - Self::DEEPEST_CUT * self.0 / Self::LARGEST
    }
}

/// Seconds of CPU, earned at a steady rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub balance: f64,
    updated: Option<Time>,
}

impl Account {
    pub fn earn(&mut self, now: Time, rate: f64) {
        let seconds = self.updated.replace(now).map_or(SAVINGS, |then| (now - then).as_secs_f64());
        // A burst leaves a debt, which must not starve the routine for long.
        self.balance = (self.balance.max(-rate * SAVINGS) + seconds * rate).min(rate * (SAVINGS + seconds));
    }
}

/// A running mean of seconds that one dear reading cannot throw far. The first reading replaces the guess.
#[derive(Clone, Copy, Debug)]
pub struct Mean(pub f64, u8);

impl Mean {
    pub fn guess(seconds: f64) -> Self {
        Self(seconds, 0)
    }

    pub fn take(&mut self, seconds: f64) {
        const REMEMBERED: u8 = 12;
        self.1 = (self.1 + 1).min(REMEMBERED);
        self.0 = (self.0 + (seconds.min(4.0 * self.0) - self.0) / f64::from(self.1)).max(1e-6);
    }
}

/// The plan's notes on one process.
#[derive(Clone, Debug)]
pub struct Pace {
    /// An order is under way, and nothing more may be sent.
    pub busy: bool,
    /// The last routine look, which takes in all queues in their turn.
    pub routine: Option<Time>,
    pub ordered: Option<Time>,
    pub listed: Option<Time>,
    /// The pause between listings of a process whose directories are vanishing.
    pub back_off: Duration,
    pub vanished: Option<Time>,
    /// Queues that have to be read through their files.
    pub through_files: usize,
    pub unexamined: usize,
    /// A queue that was at rest has begun to wait, and has been seen to only once.
    pub new_wait: bool,
    pub stalls: StallNotes,
    /// `stalls` has to be worked out again.
    pub stale: bool,
    /// The time between routine looks, at the last plan.
    pub period: Duration,
    /// Its extra weight, if it is its job's lookout.
    pub as_lookout: usize,
    pub files: Account,
    pub sweep_cost: Mean,
    pub listing_cost: Mean,
    /// Of the shortest read of one queue's files.
    pub queue_cost: Mean,
    pub activity_busy: bool,
    pub kernel_asked: Option<Time>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            busy: false,
            routine: None,
            ordered: None,
            listed: None,
            back_off: Duration::ZERO,
            vanished: None,
            through_files: 0,
            unexamined: 0,
            new_wait: false,
            stalls: StallNotes::default(),
            stale: false,
            period: Duration::ZERO,
            as_lookout: 0,
            files: Account::default(),
            sweep_cost: Mean::guess(200e-6),
            listing_cost: Mean::guess(600e-6),
            queue_cost: Mean::guess(50e-6),
            activity_busy: false,
            kernel_asked: None,
        }
    }
}

/// A process's stalls in sum, so that planning does not walk them each time.
#[derive(Clone, Copy, Debug, Default)]
pub struct StallNotes {
    /// When one next needs a sample.
    pub urgent: Option<Time>,
    /// The start of the oldest that owes a completion and is not stuck yet.
    pub open_since: Option<Time>,
    pub undecided: bool,
    pub unconfirmed: bool,
    pub stuck: bool,
}

/// The plan's notes on one queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueNotes {
    /// The last sweep read it from memory.
    pub swept: bool,
    /// It has outlived a change of the listing, so it is less likely to be torn down under a read.
    pub established: bool,
    /// Short reads since the last whole one.
    pub shortcuts: u8,
    pub files_read: Time,
}

impl Pace {
    /// For a tree that is reached in a new way.
    pub fn restarted(&self) -> Self {
        Self { stale: true, busy: self.busy, activity_busy: self.activity_busy, ..Self::default() }
    }

    /// `share` is this process's part of the budget, in cores.
    pub fn look_period(&self, share: f64, interval: Duration, direct: bool) -> Duration {
        let (files, part) =
            if direct { (0, FOR_SWEEPS) } else { (self.through_files.min(FILES_A_LOOK), FOR_FILES_ALONE) };
        interval.max(period(self.look_cost(files), share * part))
    }

    /// Of one look that reads this many queues through their files.
    fn look_cost(&self, files: usize) -> f64 {
        self.sweep_cost.0 + ROUND_TRIP + files as f64 * self.queue_cost.0
    }

    pub fn listing_period(&self, share: f64, interval: Duration) -> Duration {
        (2 * interval).max(self.back_off).max(period(self.listing_cost.0, share * FOR_LISTINGS))
    }

    /// What its sampling leaves of its share, in cores.
    pub fn spare(&self, share: f64) -> f64 {
        (share * FOR_SWEEPS - self.look_cost(self.through_files) / self.period.as_secs_f64()).max(0.0)
    }

    /// The rate at which file reads are paid for, given the part of the queues that needs them.
    pub fn files_rate(share: f64, part: f64) -> f64 {
        share * (FOR_FILES + FOR_FILES_ALONE * part)
    }

    pub fn charge(&mut self, look: &Look, cost: Cost) {
        if look.listed {
            self.listing_cost.take(cost.listing.as_secs_f64());
        }
        // New queues' first sweep has their layout to learn.
        if look.listing.is_none() || look.samples.is_empty() {
            self.sweep_cost.take(cost.sweep.as_secs_f64());
        }
        if cost.reads > 0 {
            self.queue_cost.take(cost.files.as_secs_f64() / f64::from(cost.reads));
        }
        self.files.balance -= cost.files.as_secs_f64();
    }
}

fn period(cost: f64, rate: f64) -> Duration {
    Duration::from_secs_f64((cost / rate).clamp(0.0, 3600.0))
}

impl Process {
    /// Notes which queues a look reached, and backs off if any had `vanished`.
    pub fn note_look(&mut self, look: &Look, vanished: bool, context: &Context) {
        if look.swept {
            self.queues.iter_mut().for_each(|queue| queue.notes.swept = false);
        }
        for sample in &look.samples {
            let Some(queue) = self.queues.get_mut(sample.queue as usize) else { continue };
            match sample.method {
                crate::report::Method::Direct => queue.notes.swept = true,
                crate::report::Method::Vfs => queue.notes.files_read = context.now,
            }
        }
        let begins_to_wait = |queue: &Queue| {
            !queue.moving
                && !queue.still
                && queue.stall.is_none()
                && queue.seen == context.now
                && self.owes(queue) == Some(Owed::Yes)
        };
        self.pace.new_wait = self.pace.period > context.stuck_after() / 2 && self.queues.iter().any(begins_to_wait);
        let pace = &mut self.pace;
        (pace.through_files, pace.unexamined) = self.queues.iter().fold((0, 0), |(files, unexamined), queue| {
            (
                files + usize::from(!queue.notes.swept),
                unexamined + usize::from(queue.condition == Condition::Unexamined),
            )
        });
        if look.listed {
            pace.listed = Some(context.now);
            pace.back_off = match vanished {
                true => (2 * pace.back_off).max(4 * context.interval()).min(LONGEST_BACK_OFF),
                false => pace.back_off / 2,
            };
        } else if vanished {
            pace.vanished = Some(context.now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_that_were_not_foreseen_are_cut_from_the_sampling_but_never_stop_it() {
        let settled = |unforeseen: f64| {
            let (mut overdraft, during) = (Overdraft::default(), Duration::from_secs(5));
            for _ in 0..100 {
                overdraft.take(during.mul_f64(0.01 * (0.9 * overdraft.leaves() + unforeseen)), during, 0.01);
            }
            (100.0 * overdraft.leaves()).round()
        };
        assert_eq!([0.0, 0.21, 20.0].map(settled), [100.0, 80.0, 65.0]);
    }
}
