//! What a reader remembers of one queue, and when and how deep its files are read.

use model::report::Method;
use model::units::Time;

use super::counters::{Constants, Kind, ReadDepth};
use super::history::History;
use super::raw::{Counters, Fault, Name, Reading, Sample};

/// A producer index that goes exactly round, or a reused address, hides behind at most twice this many short reads.
const SHORT_READS: u8 = 24;

pub struct Slot {
    pub name: Name,
    /// What keeps it from being read until the next listing.
    pub barred: Option<Fault>,
    pub known: Known,
    pub history: History,
    pub turn: Turn,
}

/// What does not change for as long as a queue stays listed.
#[derive(Default)]
pub struct Known {
    pub kind: Option<Kind>,
    pub constants: Constants,
    /// Its files were read to learn from, and its memory is still not understood.
    pub studied: bool,
    /// A closed UD endpoint. UCX frees it some minutes later and leaves its files, so they are not opened again.
    pub closed: bool,
}

/// Its place in the round of the queues that are read through their files.
#[derive(Default)]
pub struct Turn {
    /// The last sweep read it from memory.
    swept: bool,
    files_were_read: bool,
    read_in_this_round: bool,
    /// It has outlived a listing, so it is less likely to be torn down under a read.
    established: bool,
    /// Since the last whole one.
    short_reads: u8,
}

impl Turn {
    pub fn is_swept(&self) -> bool {
        self.swept
    }

    pub fn is_established(&self) -> bool {
        self.established
    }

    pub fn is_first(&self) -> bool {
        !self.files_were_read
    }

    pub fn note_listed_again(&mut self) {
        self.established = true;
    }

    pub fn begin_memory_sweep(&mut self) {
        self.swept = false;
    }

    pub fn begin_round(&mut self) {
        self.read_in_this_round = false;
    }
}

impl Slot {
    pub fn new(name: Name) -> Self {
        Self { name, barred: None, known: Known::default(), history: History::default(), turn: Turn::default() }
    }

    #[inline(always)]
    pub fn take(&mut self, now: Time, sample: &Sample) {
        self.history.take(now, sample.reading);
        match sample.method {
            Method::Direct => self.turn.swept = true,
            Method::Vfs => (self.turn.files_were_read, self.turn.read_in_this_round) = (true, true),
        }
    }

    /// Whether this round has yet to read its files. While `wary` of a teardown, a young queue is left alone.
    #[inline(always)]
    pub fn is_due(&self, wary: bool) -> bool {
        let is_spared = wary && !self.turn.established;
        if self.turn.swept {
            // Any read can overlap the endpoint's teardown, so none is made of what memory shows.
            let is_rc_verbs = matches!(self.history.last(), Some(Counters::RcVerbs { .. }));
            return is_rc_verbs && self.known.constants.number.is_none() && self.turn.is_first() && !is_spared;
        }
        let may_wait = self.history.last().is_some() && !self.history.is_settled();
        !self.turn.read_in_this_round && (self.turn.is_first() || may_wait || !is_spared)
    }

    /// The fewest files that can decide it. `position` staggers the whole reads, so that one round has not all of them.
    pub fn next_depth(&mut self, position: u32) -> ReadDepth {
        let settled = self.history.is_settled();
        let has_an_index = self.history.last().and_then(Counters::pi).is_some();
        let waits = has_an_index && self.history.is_still() && !settled;
        let is_overdue = self.turn.short_reads >= SHORT_READS + (position % u32::from(SHORT_READS)) as u8;
        if waits || is_overdue || self.turn.swept || !self.history.is_readable() {
            self.turn.short_reads = 0;
            return ReadDepth::Whole;
        }
        self.turn.short_reads += 1;
        self.history.last().and_then(Counters::pi).map_or(ReadDepth::Counters, |pi| ReadDepth::Since { pi, settled })
    }

    /// Whether a sample from its files shows what the sweep just before has read from memory.
    pub fn is_confirmed_by(&self, sample: &Sample) -> bool {
        self.turn.swept && self.history.last().map(Reading::Counters) == Some(sample.reading)
    }
}
