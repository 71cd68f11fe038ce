//! The state machine of one QP.

use std::time::Duration;

use model::observation::{CqState, Observation, Owed, Position, Ruling, Seen, Snapshot};
use model::report::{QpState, Transport};
use model::units::{Index, QpNum, Time};

use crate::keepalive::Keepalives;
use crate::progress::{self, Step};
use crate::stall::{Confirmation, Reported, Sample, Stall};

const DRAINED: Ruling =
    Ruling { owed: Owed::Undecidable, why: "its stall has ended with no new work since, as it does when a QP fails" };

#[derive(Debug)]
pub struct Queue {
    /// With the pid, this makes its id.
    serial: u64,
    number: Option<QpNum>,
    /// The latest counters.
    last: Option<Sample>,
    initial_ci: Option<Index>,
    condition: Condition,
    /// When it was last read, with or without success.
    seen: Time,
    /// The last two samples were the same.
    still: bool,
    /// It completed something between the last two samples, or a moment before.
    moving: bool,
    /// It was in its process's first listing, and may have been waiting ever since.
    unproven: bool,
    progressed: Option<Time>,
    /// When it was last seen to have posted a send, or else when it was first read.
    posted: Time,
    keepalives: Keepalives,
    /// Kept from the second sample that shows it waiting.
    stall: Option<Box<Stall>>,
    /// A stall that was reported and has ended. The queue has done no new work since, so it may have failed.
    drained: Option<Box<Stall>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Unexamined,
    Readable,
    /// One failed read after good ones, which a value that is being written can cause.
    Slipped,
    Vanished,
    Unreadable(Box<str>),
    Dormant,
}

/// What one observation showed.
#[derive(Debug, Default)]
pub struct Outcome {
    pub completed: bool,
    /// It completed or posted something.
    pub moved: bool,
    /// Sends that were not keepalives.
    pub traffic: bool,
    /// A stall that was reported, and is now shown to be over.
    pub recovered: Option<Box<Stall>>,
}

impl Queue {
    pub fn new(serial: u64, unproven: bool) -> Self {
        Self {
            serial,
            number: None,
            last: None,
            initial_ci: None,
            condition: Condition::Unexamined,
            seen: Time::default(),
            still: false,
            moving: false,
            unproven,
            progressed: None,
            posted: Time::default(),
            keepalives: Keepalives::default(),
            stall: None,
            drained: None,
        }
    }

    /// Whether the observation shows that this QP is no more.
    #[inline(always)]
    pub fn is_ended_by(&self, observation: &Observation) -> bool {
        observation.replaced || self.last.is_some() && matches!(observation.seen, Seen::Dormant | Seen::Vanished)
    }

    /// A queue that has moved within `grace` still counts as active.
    #[inline(always)]
    pub fn take(&mut self, now: Time, observation: &Observation, grace: Duration) -> Outcome {
        self.number = self.number.or(observation.number);
        let condition = match &observation.seen {
            Seen::Counters(snapshot) => {
                let Observation { method, confirmed, .. } = *observation;
                return self.take_sample(Sample { time: now, snapshot: *snapshot, method, confirmed }, grace);
            }
            Seen::Reassessed(snapshot) => {
                self.reassess(*snapshot);
                return Outcome::default();
            }
            Seen::Dormant => Condition::Dormant,
            Seen::Vanished | Seen::Unreadable(_) if self.condition == Condition::Readable => Condition::Slipped,
            Seen::Vanished => Condition::Vanished,
            Seen::Unreadable(why) => Condition::Unreadable(why.as_str().into()),
        };
        // Without an index, a value that changed under the reader may be the only sign of a busy queue.
        self.stall.take_if(|stall| !stall.has_index() && stall.reported() != Reported::Stuck);
        (self.seen, self.condition, self.still) = (now, condition, false);
        Outcome::default()
    }

    fn reassess(&mut self, snapshot: Snapshot) {
        self.last.iter_mut().for_each(|last| last.snapshot = snapshot);
        self.stall.iter_mut().for_each(|stall| stall.reassess(snapshot));
    }

    #[inline(always)]
    fn take_sample(&mut self, sample: Sample, grace: Duration) -> Outcome {
        let now = sample.time;
        let outcome = match self.last {
            Some(last) => self.advance(Sample { time: self.seen, ..last }, sample),
            None => {
                self.posted = now;
                Outcome::default()
            }
        };
        if outcome.moved {
            self.progressed = Some(now);
        }
        self.unproven &= !outcome.moved && sample.snapshot.ruling.owed != Owed::No;
        self.moving = self.progressed.is_some_and(|time| now - time < grace || time == now);
        self.initial_ci = self.initial_ci.or(sample.snapshot.position.completed());
        (self.last, self.seen, self.condition) = (Some(sample), now, Condition::Readable);
        outcome
    }

    #[inline(always)]
    fn advance(&mut self, last: Sample, sample: Sample) -> Outcome {
        let (before, position) = (last.snapshot.position, sample.snapshot.position);
        let is_later = sample.time > last.time;
        self.still = before == position && (self.still || is_later);
        let posts = progress::posts(before, position);
        if posts > 0 {
            self.posted = sample.time;
        }
        let traffic = match sample.snapshot.transport {
            Transport::Verbs => posts > 0,
            _ => self.keepalives.are_exceeded(posts.into(), last.time, sample.time),
        };
        if self.stall.is_some() {
            return Outcome { traffic, ..self.advance_stall(sample) };
        }

        let step = progress::step(before, position);
        let was_waiting = self.condition == Condition::Readable && may_stall(last.snapshot);
        if step == Step::Still && is_later && was_waiting && may_stall(sample.snapshot) {
            self.stall = Some(Box::new(Stall::begin(last, sample)));
        }
        let completed = step == Step::Completed;
        // Without an index, any further completion has to stand for new work.
        let recovered = self.drained.take_if(|stall| {
            progress::has_done_new_work(stall.snapshot().position, position) || completed && !position.has_index()
        });
        Outcome { completed, moved: completed || step == Step::Posted && traffic, traffic, recovered }
    }

    fn advance_stall(&mut self, sample: Sample) -> Outcome {
        let Some(stall) = &mut self.stall else { return Outcome::default() };
        let position = sample.snapshot.position;
        let step = progress::step(stall.snapshot().position, position);
        let waits = sample.snapshot.ruling.owed != Owed::No || stall.is_presumed();
        let is_stuck = stall.reported() == Reported::Stuck;
        // A saturated stream without an index keeps returning to the same numbers, so any change clears such a
        // suspect. An old one gets one more sample, which shows whether it was closed instead.
        let may_be_saturated = !position.has_index() && !is_stuck;
        let ended = match step {
            _ if may_be_saturated && stall.is_doubted() => true,
            Step::Still if waits => {
                stall.hold(sample);
                false
            }
            Step::Posted if position.has_index() => false,
            _ if may_be_saturated && !stall.is_noteworthy() => true,
            Step::Posted if waits && is_stuck => {
                stall.hold(sample);
                false
            }
            _ => stall.doubt(),
        };
        let recovered = if ended { self.end_stall(sample.snapshot) } else { None };
        Outcome { completed: ended && step == Step::Completed, moved: ended, traffic: false, recovered }
    }

    /// Gives the stall whose recovery can be reported, if there is one.
    fn end_stall(&mut self, snapshot: Snapshot) -> Option<Box<Stall>> {
        if let Some(stall) = self.stall.take().filter(|stall| stall.reported() != Reported::Nothing) {
            self.drained = Some(stall);
        }
        self.drained.take_if(|stall| {
            // The warning of an unpolled queue was about its process, which has now polled.
            stall.reported() == Reported::Unpolled
                // Where the completion queue is read, a failure would show.
                || snapshot.cq != CqState::NotRead
                || progress::has_done_new_work(stall.snapshot().position, snapshot.position)
        })
    }

    /// Takes it to have been waiting `since` then, although its counters owe nothing.
    pub fn presume_waiting(&mut self, since: Time) {
        self.stall = self.last.map(|last| Box::new(Stall::presume(since, last)));
    }

    /// Other evidence has shown that the queue moves, although its counters look the same.
    /// Gives the stall that was reported, if there is one.
    pub fn clear_stall(&mut self, now: Time) -> Option<Box<Stall>> {
        (self.progressed, self.seen) = (Some(now), now);
        (self.moving, self.still, self.unproven) = (true, false, false);
        let drained = self.drained.take();
        self.stall.take().filter(|stall| stall.reported() != Reported::Nothing).or(drained)
    }

    /// Its process was out of sight between these times, and could not poll if it was stopped.
    pub fn excuse_interruption(&mut self, from: Time, until: Time) {
        match &mut self.stall {
            Some(stall) => stall.excuse(from, until),
            None if self.condition == Condition::Readable => self.condition = Condition::Slipped,
            None => {}
        }
    }

    /// What had vanished and is listed again is a new queue in the old place.
    pub fn note_listing(&mut self) {
        if self.condition == Condition::Vanished {
            self.condition = Condition::Unexamined;
        }
    }

    /// A queue that owed a completion still does until its consumer index moves.
    #[inline(always)]
    pub fn ruling(&self) -> Option<&'static Ruling> {
        let ruling = self.last.as_ref()?.snapshot.ruling;
        Some(match &self.stall {
            _ if ruling.owed == Owed::Yes => ruling,
            Some(stall) => stall.lasting_ruling().unwrap_or(ruling),
            None if self.drained.is_some() => &DRAINED,
            None => ruling,
        })
    }

    pub fn is_owed(&self) -> bool {
        self.ruling().is_some_and(|ruling| ruling.owed == Owed::Yes)
    }

    /// Whether it has a stall of which more samples can change what is reported.
    pub fn is_undecided(&self) -> bool {
        self.stall().is_some_and(|stall| !stall.is_decided()) && self.is_owed()
    }

    /// Whether it has waited since its first sample, and is not decided.
    pub fn has_waited_from_the_start(&self) -> bool {
        let lacks_a_second_sample = self.snapshot().is_some_and(|last| !last.position.has_index()) && !self.still;
        let is_open = if self.stall.is_some() { self.is_undecided() } else { self.is_owed() || lacks_a_second_sample };
        self.unproven && self.is_being_read() && is_open
    }

    /// `None` for what is not a live queue.
    #[inline(always)]
    pub fn state(&self) -> Option<QpState> {
        let confirmation = self.stall().map(Stall::confirmation);
        let is_racing = self.snapshot().is_some_and(|last| matches!(last.position, Position::Racing { .. }));
        Some(match (&self.condition, self.ruling().map(|ruling| ruling.owed)) {
            _ if self.reported() == Reported::Stuck => QpState::Stuck,
            (Condition::Dormant, _) => return None,
            (Condition::Vanished | Condition::Unreadable(_), _) | (_, None) => QpState::Unknown,
            (_, Some(Owed::Yes)) if confirmation == Some(Confirmation::Unpolled) => QpState::Unpolled,
            (_, Some(Owed::Undecidable)) if self.drained.is_some() => QpState::Unknown,
            _ if self.moving || is_racing && confirmation.is_none() => QpState::Active,
            (_, Some(Owed::Yes)) => QpState::Suspect,
            (_, Some(Owed::No)) => QpState::Idle,
            (_, Some(Owed::Undecidable)) => QpState::Unknown,
        })
    }

    #[inline(always)]
    pub fn reported(&self) -> Reported {
        self.stall().map_or(Reported::Nothing, Stall::reported)
    }

    pub fn is_being_read(&self) -> bool {
        matches!(self.condition, Condition::Readable | Condition::Slipped)
    }

    /// Whether its last two samples were good, and the same.
    pub fn is_at_rest(&self) -> bool {
        self.still && self.condition == Condition::Readable
    }

    #[inline(always)]
    pub fn stall(&self) -> Option<&Stall> {
        self.stall.as_deref()
    }

    pub fn stall_mut(&mut self) -> Option<&mut Stall> {
        self.stall.as_deref_mut()
    }

    pub fn drained(&self) -> Option<&Stall> {
        self.drained.as_deref()
    }

    pub fn last(&self) -> Option<&Sample> {
        self.last.as_ref()
    }

    #[inline(always)]
    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.last.as_ref().map(|last| &last.snapshot)
    }

    pub fn condition(&self) -> &Condition {
        &self.condition
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn number(&self) -> Option<QpNum> {
        self.number
    }

    pub fn initial_ci(&self) -> Option<Index> {
        self.initial_ci
    }

    pub fn seen(&self) -> Time {
        self.seen
    }

    pub fn posted(&self) -> Time {
        self.posted
    }
}

/// Without an index the clock also runs while the source cannot tell, as it may learn the queue's length later.
#[inline(always)]
fn may_stall(snapshot: Snapshot) -> bool {
    match snapshot.ruling.owed {
        Owed::Yes => true,
        Owed::Undecidable => !snapshot.position.has_index(),
        Owed::No => false,
    }
}
