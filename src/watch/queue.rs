//! The state machine of one QP.

use super::evidence::Name;
use super::keepalive::Keepalives;
use super::length::QueueLength;
use super::rules::{self, Owed, Step};
use super::sample::{Counters, Fault, Reading, Sample};
use super::stall::{Stall, Standing, Told};
use crate::report::{Method, QpState};
use crate::units::{Index, QpNum, Time};

#[derive(Debug)]
pub struct Queue {
    pub name: Name,
    /// Position of its interface.
    pub iface: u32,
    /// With the pid, this makes its id.
    pub serial: u64,
    pub number: Option<QpNum>,
    /// The latest counters, and when they were last seen to hold.
    pub last: Option<Counters>,
    pub seen: Time,
    pub method: Method,
    pub initial_ci: Option<Index>,
    pub condition: Condition,
    /// The last two readings were the same.
    pub still: bool,
    /// It completed something between the last two readings, or a moment before.
    pub moving: bool,
    /// It was in its process's first listing, and may have been waiting ever since.
    pub unproven: bool,
    progressed: Option<Time>,
    /// When it was last seen to have posted a send, or else when it was first read.
    pub posted: Time,
    /// It has been seen to signal a send, so its `sig_pi` is no leftover.
    has_signalled: bool,
    keepalives: Keepalives,
    /// Kept from the second reading that shows it waiting.
    pub stall: Option<Box<Stall>>,
    /// A stall that was told of and has ended. The queue has done no new work since, so it may have failed.
    pub drained: Option<Box<Stall>>,
    pub notes: super::pace::QueueNotes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Unexamined,
    Readable,
    /// One failed read after good ones, which a value that is being written can cause.
    Slipped,
    Failed(Fault),
    Dormant,
}

/// What one sample showed.
#[derive(Debug, Default)]
pub struct Outcome {
    pub completed: bool,
    /// It completed or posted something.
    moved: bool,
    /// Sends that were not keepalives.
    pub traffic: bool,
    /// A stall that was told of, and is now shown to be over.
    pub recovered: Option<Box<Stall>>,
}

impl Queue {
    pub fn new(name: Name, iface: u32, serial: u64) -> Self {
        Self {
            name,
            iface,
            serial,
            number: None,
            last: None,
            seen: Time::default(),
            method: Method::Vfs,
            initial_ci: None,
            condition: Condition::Unexamined,
            still: false,
            moving: false,
            unproven: false,
            progressed: None,
            posted: Time::default(),
            has_signalled: false,
            keepalives: Keepalives::default(),
            stall: None,
            drained: None,
            notes: Default::default(),
        }
    }

    /// Whether the sample shows that this QP is no more.
    pub fn is_ended_by(&self, sample: &Sample) -> bool {
        let renumbered = self.number.zip(sample.number).is_some_and(|(known, read)| known != read);
        let closed = matches!(sample.reading, Reading::Dormant | Reading::Failed(Fault::Vanished));
        renumbered || closed && self.last.is_some() || self.is_reset_by(sample)
    }

    /// UCX resets a DCI that has failed, which keeps its number and looks new.
    fn is_reset_by(&self, sample: &Sample) -> bool {
        let was_waiting = self.stall.is_some() || self.drained.is_some();
        let looks_new = match sample.reading {
            Reading::Counters(Counters::Mlx5 { pi, outstanding, .. }) => pi == Index::BEFORE_FIRST && outstanding == 0,
            // The jump of its index makes the reader stop early, as it does for a fast stream.
            Reading::Counters(Counters::Posting { pi, .. }) => pi == Index::BEFORE_FIRST,
            _ => false,
        };
        was_waiting && looks_new && self.name.is_dci()
    }

    /// A queue that has moved after `active_since` still counts as active.
    pub fn take(&mut self, now: Time, sample: &Sample, length: &QueueLength, active_since: Option<Time>) -> Outcome {
        self.number = self.number.or(sample.number);
        let counters = match (sample.reading, self.last) {
            (Reading::Counters(counters), _) | (Reading::Unmoved, Some(counters)) => counters,
            (Reading::Unmoved, None) => return Outcome::default(),
            (Reading::Dormant, _) => return self.miss(now, Condition::Dormant),
            (Reading::Failed(_), _) if self.condition == Condition::Readable => {
                return self.miss(now, Condition::Slipped);
            }
            (Reading::Failed(fault), _) => return self.miss(now, Condition::Failed(fault)),
        };
        let outcome = match self.last {
            Some(last) => self.advance(now, last, counters, sample.method, length),
            None => {
                self.posted = now;
                Outcome::default()
            }
        };
        if outcome.moved {
            self.progressed = Some(now);
        }
        self.unproven = self.unproven && !outcome.moved && self.owed(counters, length).0 != Owed::No;
        self.moving = self.progressed.is_some_and(|time| Some(time) > active_since || time == now);
        self.initial_ci = self.initial_ci.or(counters.ci());
        (self.last, self.seen, self.method, self.condition) = (Some(counters), now, sample.method, Condition::Readable);
        outcome
    }

    fn miss(&mut self, now: Time, condition: Condition) -> Outcome {
        // On verbs, a value that changed under the reader may be the only sign of a busy queue.
        if self.last.is_some_and(Counters::is_verbs) && self.told() != Told::Stuck {
            self.stall = None;
        }
        (self.seen, self.condition, self.still) = (now, condition, false);
        Outcome::default()
    }

    fn advance(
        &mut self,
        now: Time,
        last: Counters,
        counters: Counters,
        method: Method,
        length: &QueueLength,
    ) -> Outcome {
        self.still = last == counters && (self.still || now > self.seen);
        self.has_signalled |= rules::has_signalled(last, counters);
        let posts = rules::posts(last, counters);
        if posts > 0 {
            self.posted = now;
        }
        let traffic = self.keepalives.are_exceeded(posts.into(), self.seen, now);
        let (had_owed, owed) = (self.owed(last, length).0, self.owed(counters, length).0);
        let Some(stall) = &mut self.stall else {
            let step = rules::step(last, counters);
            let waited = self.condition == Condition::Readable && may_stall(last, had_owed);
            if step == Step::Still && now > self.seen && may_stall(counters, owed) && waited {
                let mut stall = Stall::begin(self.seen, self.method, last);
                stall.hold(now, method, counters);
                self.stall = Some(Box::new(stall));
            }
            let completed = step == Step::Completed;
            // Verbs has no index, so any further completion has to stand for new work.
            let recovered = self.drained.take_if(|stall| {
                rules::has_done_new_work(stall.counters, counters) || completed && counters.is_verbs()
            });
            return Outcome { completed, moved: completed || step == Step::Posted && traffic, traffic, recovered };
        };
        stall.presumed &= had_owed != Owed::Yes || owed != Owed::Yes;
        let waits = owed != Owed::No || stall.presumed;
        let step = rules::step(stall.counters, counters);
        // A saturated verbs stream keeps returning to the same numbers, so any change clears a suspect.
        // An old suspect gets one more look, which shows whether it was closed instead.
        let verbs_suspect = counters.is_verbs() && stall.told != Told::Stuck;
        let ended = match step {
            _ if verbs_suspect && stall.doubted > 0 => true,
            Step::Still if waits => {
                stall.hold(now, method, counters);
                false
            }
            Step::Posted if !counters.is_verbs() => false,
            _ if verbs_suspect && !stall.is_worth_a_trace() => true,
            Step::Posted if waits && stall.told == Told::Stuck => {
                stall.hold(now, method, counters);
                false
            }
            // One sample can be torn.
            _ => stall.doubt(),
        };
        let recovered = if ended { self.end_stall(counters) } else { None };
        Outcome { completed: ended && step == Step::Completed, moved: ended, traffic, recovered }
    }

    /// Gives the stall whose recovery can be told, if there is one.
    fn end_stall(&mut self, counters: Counters) -> Option<Box<Stall>> {
        if let Some(stall) = self.stall.take().filter(|stall| stall.told != Told::Nothing) {
            self.drained = Some(stall);
        }
        // The warning of an unpolled queue was about its process, which has now polled.
        self.drained.take_if(|stall| stall.told == Told::Unpolled || rules::has_done_new_work(stall.counters, counters))
    }

    /// Takes it to have been waiting `since` then, although its counters owe nothing.
    pub fn presume_waiting(&mut self, since: Time) {
        let Some(counters) = self.last else { return };
        let mut stall = Stall::begin(since, self.method, counters);
        stall.hold(self.seen, self.method, counters);
        stall.presumed = true;
        self.stall = Some(Box::new(stall));
    }

    /// Other evidence has shown that the queue moves, although its counters look the same.
    /// Gives the stall that was told of, if there is one.
    pub fn acquit(&mut self, now: Time) -> Option<Box<Stall>> {
        (self.progressed, self.moving, self.still, self.unproven, self.seen) = (Some(now), true, false, false, now);
        let drained = self.drained.take();
        self.stall.take().filter(|stall| stall.told != Told::Nothing).or(drained)
    }

    /// What the counters say, in the light of the queue's history.
    #[inline(always)]
    fn owed(&self, counters: Counters, length: &QueueLength) -> rules::Ruling {
        match rules::owed(counters, length) {
            (Owed::Undecidable, _) if self.has_signalled && matches!(counters, Counters::Mlx5 { .. }) => {
                (Owed::Yes, "it was seen to signal a send, and has completed none")
            }
            ruling => ruling,
        }
    }

    #[inline(always)]
    pub fn told(&self) -> Told {
        self.stall.as_ref().map_or(Told::Nothing, |stall| stall.told)
    }

    /// A queue that owed a completion still does until its consumer index moves.
    #[inline(always)]
    pub fn ruling(&self, length: &QueueLength) -> Option<rules::Ruling> {
        let ruling = self.owed(self.last?, length);
        Some(match &self.stall {
            _ if ruling.0 == Owed::Yes => ruling,
            Some(stall) if stall.presumed => (Owed::Yes, "its last sends are unsignalled, and its port keeps retrying"),
            Some(stall) if !stall.counters.is_verbs() => self.owed(stall.first, length),
            Some(stall) if stall.doubted > 0 => self.owed(stall.counters, length),
            None if self.drained.is_some() => {
                (Owed::Undecidable, "its stall has ended with no new work since, as it does when a QP fails")
            }
            _ => ruling,
        })
    }

    /// `None` for what is not a live queue.
    #[inline(always)]
    pub fn state(&self, length: &QueueLength) -> Option<QpState> {
        let standing = self.stall.as_ref().map(|stall| stall.standing);
        Some(match (self.condition, self.ruling(length).map(|ruling| ruling.0)) {
            _ if self.told() == Told::Stuck => QpState::Stuck,
            (Condition::Dormant, _) => return None,
            (Condition::Failed(_), _) | (_, None) => QpState::Unknown,
            (_, Some(Owed::Yes)) if standing == Some(Standing::Unpolled) => QpState::Unpolled,
            (_, Some(Owed::Undecidable)) if self.drained.is_some() => QpState::Unknown,
            _ if self.moving || matches!(self.last, Some(Counters::Posting { .. })) && standing.is_none() => {
                QpState::Active
            }
            (_, Some(Owed::Yes)) => QpState::Suspect,
            (_, Some(Owed::No)) => QpState::Idle,
            (_, Some(Owed::Undecidable)) => QpState::Unknown,
        })
    }
}

/// On verbs the clock also runs while the queue's length is unknown, as that may be learned later.
fn may_stall(counters: Counters, owed: Owed) -> bool {
    owed == Owed::Yes || owed == Owed::Undecidable && counters.is_verbs()
}
