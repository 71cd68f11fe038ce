//! What each process's reads cost, and so how often the CPU budget lets them be made.

use std::time::Duration;

use super::Context;
use super::budget::{Account, Mean, Round};
use super::evidence::{Look, ProcId};
use super::order::{Cost, Extent};
use super::process::Process;
use super::queue::Condition;
use super::rules::Owed;
use crate::units::Time;

/// How the budget is divided. `Overdraft` takes from all parts what discovery, the jobs' states and the ports need.
const FOR_SWEEPS_AND_LISTINGS: f64 = 0.95;
const FOR_FILES: f64 = 0.02;
pub const FOR_ACTIVITY: f64 = 0.02;
/// Listings get the least of this that keeps them `LONGEST_UNLISTED` apart, and sweeps the rest.
const FOR_LISTINGS: (f64, f64) = (0.09, 0.25);
/// So that a QP which stalls as it is created is reported within two minutes.
const LONGEST_UNLISTED: f64 = 90.0;

/// A listing runs in the job. Pausing this many times as long keeps it to 1% of one of the job's cores.
const PAUSE_PER_LISTING: u32 = 100;
/// A listing that seems to need more than this has waited for a busy or stopped process.
const LONGEST_PAUSE_FOR_THE_JOB: Duration = Duration::from_secs(30);

/// What it costs to wake a reader with an order.
const ROUND_TRIP: f64 = 10e-6;
/// FUSE forgets a path after a second, and walking one anew costs several files' worth. So they are read in batches.
const FILES_A_LOOK: usize = 32;
const LONGEST_BACK_OFF: Duration = Duration::from_secs(16);

/// The plan's notes on one process.
#[derive(Clone, Debug)]
pub struct Pace {
    /// An order is under way, and nothing more may be sent.
    pub busy: bool,
    /// The last routine look, which takes in all queues in their turn.
    pub routine: Option<Time>,
    pub ordered: Option<Time>,
    /// The last order that the tree's server had to answer.
    pub asked: Time,
    pub listed: Option<Time>,
    pub looks: Round,
    pub listings: Round,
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
    /// How long the last listing kept the process's VFS thread busy, at most.
    listing_wait: Duration,
    /// Of the shortest read of one queue's files.
    pub queue_cost: Mean,
    pub activity_busy: bool,
    pub kernel_asked: Option<Time>,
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
    pub fn new(id: ProcId) -> Self {
        Self::starting(Round::of(id))
    }

    fn starting(round: Round) -> Self {
        Self {
            busy: false,
            routine: None,
            ordered: None,
            asked: Time::default(),
            listed: None,
            looks: round,
            listings: round,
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
            listing_wait: Duration::ZERO,
            queue_cost: Mean::guess(50e-6),
            activity_busy: false,
            kernel_asked: None,
        }
    }

    /// For a tree that is reached in a new way.
    pub fn restarted(&self) -> Self {
        Self {
            stale: true,
            busy: self.busy,
            activity_busy: self.activity_busy,
            ..Self::starting(self.looks.restarted())
        }
    }

    /// `share` is this process's part of the budget, in cores.
    pub fn look_period(&self, share: f64, interval: Duration, direct: bool) -> Duration {
        let files = if direct { 0 } else { self.through_files.min(FILES_A_LOOK) };
        interval.max(period(self.look_cost(files), self.for_sweeps(share)))
    }

    /// In cores, as is `share`.
    fn for_listings(&self, share: f64) -> f64 {
        (self.listing_cost.evened() / LONGEST_UNLISTED).clamp(share * FOR_LISTINGS.0, share * FOR_LISTINGS.1)
    }

    /// Where memory cannot be read, this goes to the files.
    fn for_sweeps(&self, share: f64) -> f64 {
        share * FOR_SWEEPS_AND_LISTINGS - self.for_listings(share)
    }

    /// Of one look that reads this many queues through their files.
    fn look_cost(&self, files: usize) -> f64 {
        self.sweep_cost.evened() + ROUND_TRIP + files as f64 * self.queue_cost.0
    }

    pub fn listing_period(&self, share: f64, interval: Duration) -> Duration {
        let for_the_job = (PAUSE_PER_LISTING * self.listing_wait).min(LONGEST_PAUSE_FOR_THE_JOB);
        let for_the_budget = period(self.listing_cost.evened(), self.for_listings(share));
        (2 * interval).max(self.back_off).max(for_the_job).max(for_the_budget)
    }

    /// What its sampling leaves of its share, in cores.
    pub fn spare(&self, share: f64) -> f64 {
        (self.for_sweeps(share) - self.look_cost(self.through_files) / self.period.as_secs_f64()).max(0.0)
    }

    /// The rate at which file reads are paid for, given the part of the queues that needs them.
    pub fn files_rate(&self, share: f64, part: f64) -> f64 {
        share * FOR_FILES * (1.0 - part) + self.for_sweeps(share) * part
    }

    pub fn whole_read_cost(&self) -> f64 {
        f64::from(Extent::Whole.weight()) * self.queue_cost.0
    }

    pub fn charge(&mut self, look: &Look, cost: Cost) {
        if look.listed {
            self.listing_cost.take(cost.listing.as_secs_f64());
            self.listing_wait = cost.listing_wait;
        }
        // New queues' first sweep has their layout to learn.
        if look.listing.is_none() || look.samples.is_empty() {
            let expected = self.sweep_cost.0;
            self.sweep_cost.take(cost.sweep.as_secs_f64());
            // Each rank learns this at its own look, so the early ones would slow down first and be caught up with.
            if !self.sweep_cost.is_like(expected) {
                self.looks = self.looks.restarted();
            }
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
    /// Sums up the queues after a look, in one pass.
    pub fn take_stock(&mut self, context: &Context) {
        let (mut through_files, mut unexamined, mut new_wait) = (0, 0, false);
        let mut stalled = Vec::new();
        for (at, queue) in self.queues.iter().enumerate() {
            through_files += usize::from(!queue.notes.swept);
            unexamined += usize::from(matches!(queue.condition, Condition::Unexamined));
            if queue.stall.is_some() {
                stalled.push(at as u32);
            } else if !queue.moving && !queue.still && queue.seen == context.now {
                new_wait |= self.owes(queue) == Some(Owed::Yes);
            }
        }
        self.stalled = stalled;
        (self.pace.through_files, self.pace.unexamined) = (through_files, unexamined);
        self.pace.new_wait = new_wait && self.pace.period > context.stuck_after() / 2;
    }

    /// Backs off if any queue had `vanished`.
    pub fn note_look(&mut self, look: &Look, vanished: bool, context: &Context) {
        let pace = &mut self.pace;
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
