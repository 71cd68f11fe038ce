//! A queue that waits for a completion: for how long, on what evidence, and what has been reported of it.

use std::time::Duration;

use model::observation::{CqState, Owed, Position, Ruling, Snapshot};
use model::report::{Cause, Method};
use model::units::Time;

/// A 16-bit index repeats by chance in one pair of samples in 65,536.
const SAMPLES_WITH_AN_INDEX: u32 = 3;
/// Without an index, a healthy stream can show a stall's numbers again and again.
const SAMPLES_WITHOUT_AN_INDEX: u32 = 12;
/// How many samples of a run are planned within `stuck_after`. A gap of over twice their spacing starts a new run.
const SAMPLES_IN_A_RUN: u32 = 20;
/// A gap up to this long never starts a new run, or a busy node could not finish one with a short `stuck_after`.
const GAP_ALWAYS_ALLOWED: Duration = Duration::from_secs(1);
/// From this many times `stuck_after` on no run is asked for, so that a slow reader hides nothing.
const RUN_GIVEN_UP: u32 = 6;
/// The first sample and the latest three.
const LONGEST_TRAIL: usize = 4;
/// A wait that has lasted this long is worth an event if its queue then ends.
const NOTEWORTHY: Duration = Duration::from_secs(2);

const PRESUMED: Ruling = Ruling { owed: Owed::Yes, why: "its last sends are unsignalled, and its port keeps retrying" };

/// One observation of a queue's counters.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub time: Time,
    pub snapshot: Snapshot,
    pub method: Method,
    /// See `Observation::confirmed`.
    pub confirmed: bool,
}

/// What `explain` shows of a sample.
#[derive(Clone, Copy, Debug)]
pub struct TrailEntry {
    pub time: Time,
    pub method: Method,
    pub position: Position,
}

impl From<Sample> for TrailEntry {
    fn from(sample: Sample) -> Self {
        Self { time: sample.time, method: sample.method, position: sample.snapshot.position }
    }
}

#[derive(Debug)]
pub struct Stall {
    since: Time,
    first_ruling: &'static Ruling,
    /// The latest counters that agreed, and when they were read.
    snapshot: Snapshot,
    held: Time,
    samples: u32,
    /// The first and the last of the latest samples that had no long gap between them.
    run: (Time, Time),
    /// Samples that disagreed.
    doubts: u8,
    /// When a confirmed sample last showed it.
    confirmed: Option<Time>,
    /// When it was last both blamed on the network and noteworthy, and its cause then.
    suspected: Option<(Time, Cause)>,
    /// Time in which the process was shown not to poll, or did not run.
    excused: Duration,
    excused_until: Time,
    /// Its counters owe nothing. It is taken to wait because it sent last, and its port retries.
    presumed: bool,
    confirmation: Confirmation,
    cause: Cause,
    reported: Reported,
    trail: Vec<TrailEntry>,
}

/// Whether the wait is the network's doing, as far as the process, its port and the kernel show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Confirmation {
    /// The process's activity has not been read yet.
    Pending,
    Unpolled,
    Unconfirmed(Doubt),
    Confirmed(Ground),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    ActivityUnknown,
    /// The process may poll only other queues.
    OtherPoller,
    /// The receiver has no buffers, as is normal while it computes.
    ReceiverBusy,
    /// The stall is only presumed.
    Unsignalled,
    /// The QP has failed. The program knows, and may go on without it.
    ErrorWasPolled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ground {
    NoLibraryMapped,
    QpError,
    LinkDown,
    /// Queues that are polled together with it complete.
    NeighboursAdvance,
    Polls,
    PortRetries,
    /// Its completion queue has nothing for it.
    NoCompletion,
}

/// The gravest event that a stall has raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reported {
    Nothing,
    Unpolled,
    Unconfirmed,
    Stuck,
}

impl Stall {
    /// Begins with two samples that show no completion.
    pub fn begin(first: Sample, second: Sample) -> Self {
        let mut trail = Vec::with_capacity(LONGEST_TRAIL);
        trail.push(first.into());
        let mut stall = Self {
            since: first.time,
            first_ruling: first.snapshot.ruling,
            snapshot: first.snapshot,
            held: first.time,
            samples: 1,
            run: (first.time, first.time),
            doubts: 0,
            confirmed: None,
            suspected: None,
            excused: Duration::ZERO,
            excused_until: first.time,
            presumed: false,
            confirmation: Confirmation::Pending,
            cause: Cause::Unknown,
            reported: Reported::Nothing,
            trail,
        };
        stall.hold(second);
        stall
    }

    /// For a queue whose counters owe nothing, and that is taken to have been waiting `since` then.
    pub fn presume(since: Time, latest: Sample) -> Self {
        Self { presumed: true, ..Self::begin(Sample { time: since, ..latest }, latest) }
    }

    /// Takes a sample that shows no completion.
    pub fn hold(&mut self, sample: Sample) {
        let position = sample.snapshot.position;
        if self.snapshot.cq == CqState::HasCompletion {
            self.excuse(self.held, sample.time);
        }
        self.samples = self.samples.saturating_add((sample.time > self.held).into());
        // A stream passes through the same numbers, so without an index a doubt outlives the next sample.
        if position.has_index() || self.samples.is_multiple_of(SAMPLES_WITHOUT_AN_INDEX) {
            self.doubts = 0;
        }
        // From two such samples on, its own counters show it to wait.
        if self.snapshot.ruling.owed == Owed::Yes && sample.snapshot.ruling.owed == Owed::Yes {
            self.presumed = false;
        }
        (self.snapshot, self.held) = (sample.snapshot, sample.time);
        if sample.confirmed {
            self.confirmed = Some(sample.time);
        }
        if self.trail.len() == LONGEST_TRAIL {
            self.trail.remove(1);
        }
        self.trail.push(sample.into());
    }

    /// Takes a sample that disagrees, and says whether that ends the stall. One sample alone can be torn.
    pub fn doubt(&mut self) -> bool {
        self.doubts += 1;
        self.doubts > 1
    }

    /// Takes a better reading of the counters that it holds.
    pub fn reassess(&mut self, snapshot: Snapshot) {
        if snapshot.position == self.snapshot.position {
            self.snapshot = snapshot;
        }
    }

    /// The rule by which it still waits, while its queue's latest counters owe nothing or cannot tell.
    pub fn lasting_ruling(&self) -> Option<&'static Ruling> {
        if self.presumed {
            Some(&PRESUMED)
        } else if self.has_index() {
            Some(self.first_ruling)
        } else {
            self.is_doubted().then_some(self.snapshot.ruling)
        }
    }

    /// Takes what the process, the port and the kernel show now.
    pub fn assess(&mut self, now: Time, confirmation: Confirmation, cause: Cause) {
        // A stuck QP keeps its cause when the evidence for it ages.
        if self.reported != Reported::Stuck || !matches!(cause, Cause::Unknown | Cause::NotPolling) {
            (self.confirmation, self.cause) = (confirmation, cause);
        }
        let blames_the_network = matches!(
            confirmation,
            Confirmation::Confirmed(_) | Confirmation::Unconfirmed(Doubt::Unsignalled | Doubt::ErrorWasPolled)
        );
        if blames_the_network && self.is_noteworthy() {
            self.suspected = Some((now, cause));
        }
    }

    /// Says whether this is graver than what was reported before.
    pub fn escalate(&mut self, reported: Reported) -> bool {
        let is_graver = reported > self.reported;
        self.reported = self.reported.max(reported);
        is_graver
    }

    /// Time between `from` and `until` does not count toward `stuck`.
    pub fn excuse(&mut self, from: Time, until: Time) {
        if self.reported != Reported::Stuck {
            self.excused += until - from.max(self.excused_until);
            self.excused_until = self.excused_until.max(until);
        }
    }

    /// Adds the latest sample to the run, or starts a new run with it if it came late.
    pub fn extend_run(&mut self, stuck_after: Duration) {
        let late = self.held - self.run.1 > GAP_ALWAYS_ALLOWED.max(2 * run_step(stuck_after));
        self.run = (if late { self.held } else { self.run.0 }, self.held);
    }

    /// When the run needs its next sample, unless it is long enough. Without an index, samples with gaps between
    /// them can all fall within brief stalls that leave the same numbers.
    pub fn run_continues_at(&self, stuck_after: Duration) -> Option<Time> {
        let (first, last) = self.run;
        let enough = last - first >= stuck_after || self.counted() >= RUN_GIVEN_UP * stuck_after;
        (!self.has_index() && !enough).then(|| (last + run_step(stuck_after)).min(first + stuck_after))
    }

    pub fn samples_missing(&self) -> u32 {
        // Nothing streams through a dead link or a failed QP.
        let cannot_stream = matches!(self.confirmation, Confirmation::Confirmed(Ground::LinkDown | Ground::QpError));
        let wanted = if self.has_index() || cannot_stream { SAMPLES_WITH_AN_INDEX } else { SAMPLES_WITHOUT_AN_INDEX };
        wanted.saturating_sub(self.samples)
    }

    /// Whether more samples can no longer change what is reported.
    pub fn is_decided(&self) -> bool {
        match self.confirmation {
            _ if self.reported == Reported::Stuck => true,
            Confirmation::Unpolled => true,
            Confirmation::Pending | Confirmation::Unconfirmed(_) => self.reported == Reported::Unconfirmed,
            Confirmation::Confirmed(_) => false,
        }
    }

    /// Whether it has been suspect for long enough that its end is worth an event.
    pub fn is_noteworthy(&self) -> bool {
        let has_lasted = self.confirmation != Confirmation::Unpolled && self.counted() >= NOTEWORTHY;
        has_lasted || self.reported == Reported::Unconfirmed
    }

    /// How long it is known to have waited.
    pub fn age(&self) -> Duration {
        self.held - self.since
    }

    /// The part of that time which counts toward `stuck`.
    pub fn counted(&self) -> Duration {
        self.age().saturating_sub(self.excused)
    }

    pub fn has_index(&self) -> bool {
        self.snapshot.position.has_index()
    }

    pub fn is_doubted(&self) -> bool {
        self.doubts > 0
    }

    pub fn is_presumed(&self) -> bool {
        self.presumed
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn held(&self) -> Time {
        self.held
    }

    pub fn snapshot(&self) -> Snapshot {
        self.snapshot
    }

    pub fn samples(&self) -> u32 {
        self.samples
    }

    pub fn confirmed(&self) -> Option<Time> {
        self.confirmed
    }

    pub fn suspected(&self) -> Option<(Time, Cause)> {
        self.suspected
    }

    pub fn confirmation(&self) -> Confirmation {
        self.confirmation
    }

    pub fn cause(&self) -> Cause {
        self.cause
    }

    pub fn reported(&self) -> Reported {
        self.reported
    }

    pub fn trail(&self) -> &[TrailEntry] {
        &self.trail
    }
}

fn run_step(stuck_after: Duration) -> Duration {
    stuck_after / SAMPLES_IN_A_RUN
}
