//! A queue that waits for a completion: for how long, on what evidence, and what has been said of it.

use std::time::Duration;

use super::sample::Counters;
use crate::report::{Cause, Method};
use crate::units::Time;

/// A 16-bit index repeats by chance in one pair of samples in 65,536.
const SAMPLES_WITH_AN_INDEX: u32 = 3;
/// Verbs has no index, and a healthy stream can show a stall's numbers again and again.
const SAMPLES_ON_VERBS: u32 = 12;
const LATE_IN_A_RUN: Duration = Duration::from_millis(500);
/// From this many times `stuck_after` on no run is asked for, so that a slow reader hides nothing.
const RUN_GIVEN_UP: u32 = 6;
const LONGEST_TRAIL: usize = 6;

#[derive(Debug)]
pub struct Stall {
    pub since: Time,
    pub first: Counters,
    /// The latest counters that agreed, and when they were read.
    pub counters: Counters,
    pub held: Time,
    pub samples: u32,
    /// The first and the last of the latest samples that had no long gap between them.
    run: (Time, Time),
    /// Samples that disagreed.
    pub doubted: u8,
    /// When the VFS last showed it. Memory alone may be a freed endpoint's.
    pub confirmed: Option<Time>,
    /// When it was last both confirmed and old enough for its end to be worth an event, and its cause then.
    pub suspected: Option<(Time, Cause)>,
    /// Time in which the process was shown not to poll, or did not run.
    pub excused: Duration,
    excused_until: Time,
    /// Its counters owe nothing. It is taken to wait because it sent last, and its port retries.
    pub presumed: bool,

    pub standing: Standing,
    pub cause: Cause,
    pub told: Told,
    /// The first sample and the latest few.
    pub trail: Vec<(Time, Method, Counters)>,
}

/// Whether the wait is the network's doing, as far as the process, its port and the kernel show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// The process's activity has not been taken yet.
    Pending,
    Unpolled,
    Unconfirmed(Doubt),
    Confirmed(Ground),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    ActivityUnknown,
    OtherWorkerPolled,
    /// The receiver has no buffers, as is normal while it computes.
    ReceiverBusy,
    /// See `Stall::presumed`.
    Unsignalled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ground {
    NoUcxMapped,
    QpError,
    LinkDown,
    WorkerAdvances,
    Polls,
    PortRetries,
}

/// The gravest event that this stall has raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Told {
    Nothing,
    Unpolled,
    Unconfirmed,
    Stuck,
}

impl Stall {
    pub fn begin(since: Time, method: Method, first: Counters) -> Self {
        Self {
            since,
            first,
            counters: first,
            held: since,
            samples: 1,
            run: (since, since),
            doubted: 0,
            confirmed: None,
            suspected: None,
            excused: Duration::ZERO,
            excused_until: since,
            presumed: false,

            standing: Standing::Pending,
            cause: Cause::Unknown,
            told: Told::Nothing,
            trail: vec![(since, method, first)],
        }
    }

    /// Takes a sample that shows no completion.
    pub fn hold(&mut self, now: Time, method: Method, counters: Counters) {
        self.samples = self.samples.saturating_add((now > self.held).into());
        // A verbs stream passes through the same numbers, so there a doubt outlives the next sample.
        if !counters.is_verbs() || self.samples.is_multiple_of(SAMPLES_ON_VERBS) {
            self.doubted = 0;
        }
        (self.counters, self.held) = (counters, now);
        if method == Method::Vfs {
            self.confirmed = Some(now);
        }
        if self.trail.len() == LONGEST_TRAIL {
            self.trail.remove(1);
        }
        self.trail.push((now, method, counters));
    }

    /// Takes a sample that disagrees, and says whether that ends the stall.
    pub fn doubt(&mut self) -> bool {
        self.doubted += 1;
        self.doubted > 1
    }

    pub fn samples_missing(&self) -> u32 {
        // Nothing streams through a dead link or a failed QP.
        let may_stream = self.counters.is_verbs()
            && !matches!(self.standing, Standing::Confirmed(Ground::LinkDown | Ground::QpError));
        (if may_stream { SAMPLES_ON_VERBS } else { SAMPLES_WITH_AN_INDEX }).saturating_sub(self.samples)
    }

    /// Adds the latest sample to the run, or starts a new run with it if it came late.
    pub fn extend_run(&mut self, stuck_after: Duration) {
        let step = run_step(stuck_after);
        let late = self.held - self.run.1 > step + LATE_IN_A_RUN.max(step / 2);
        self.run = (if late { self.held } else { self.run.0 }, self.held);
    }

    /// When the run needs its next sample, unless it is long enough. Samples with gaps between them can all fall
    /// within brief verbs stalls that leave the same numbers.
    pub fn run_continues_at(&self, stuck_after: Duration) -> Option<Time> {
        let enough = self.run.1 - self.run.0 >= stuck_after || self.counted() >= RUN_GIVEN_UP * stuck_after;
        (self.counters.is_verbs() && !enough)
            .then(|| (self.run.1 + run_step(stuck_after)).min(self.run.0 + stuck_after))
    }

    /// How long it is known to have waited.
    pub fn age(&self) -> Duration {
        self.held - self.since
    }

    /// The part of that time which counts toward `stuck`.
    pub fn counted(&self) -> Duration {
        self.age().saturating_sub(self.excused)
    }

    pub fn excuse(&mut self, from: Time, until: Time) {
        self.excused += until - from.max(self.excused_until);
        self.excused_until = self.excused_until.max(until);
    }

    /// Whether it has been suspect for long enough that its end is worth an event.
    pub fn is_worth_a_trace(&self) -> bool {
        self.told == Told::Unconfirmed
            || self.standing != Standing::Unpolled && self.counted() >= Duration::from_secs(2)
    }
}

fn run_step(stuck_after: Duration) -> Duration {
    stuck_after / SAMPLES_ON_VERBS
}
