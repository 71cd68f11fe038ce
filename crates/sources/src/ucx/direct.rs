//! What is known of reading one interface's endpoints from memory, and whether that works at all.

use std::ops::{Range, RangeInclusive};

use nix::errno::Errno;

use super::counters::{Kind, Values};
use super::layout::{Decoder, Layout, Lesson};
use super::raw::{Fault, Field};
use super::verbs_number::QpPointer;

/// Sweeps to sit out before memory is tried again. The pause doubles with each failure in a row.
const PAUSES: RangeInclusive<u32> = 2..=256;

#[derive(Default)]
pub struct Direct {
    /// All the endpoints of an interface are of one kind.
    kind: Option<Kind>,
    layout: Layout,
    pub qp_pointer: QpPointer,
    /// A comparison has ruled out offsets since this was last asked.
    narrowed: bool,
    failure: Option<String>,
    pause: u32,
    next_pause: u32,
}

impl Direct {
    pub fn is_paused(&self) -> bool {
        self.pause > 0
    }

    /// Why memory is not read.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn begin_sweep(&mut self) {
        self.pause = self.pause.saturating_sub(1);
    }

    pub fn note_success(&mut self) {
        self.failure = None;
    }

    pub fn give_up(&mut self, why: String) {
        let pause = (2 * self.next_pause).clamp(*PAUSES.start(), *PAUSES.end());
        *self = Self { failure: Some(why), pause, next_pause: pause, ..Self::default() };
    }

    pub fn note_refusal(&mut self, error: Errno) {
        self.give_up(match error {
            Errno::EFAULT => "its endpoints' names are not addresses in its memory".into(),
            error => format!("its memory is closed to the reader ({})", error.desc()),
        });
    }

    pub fn note_kind(&mut self, kind: Kind) {
        if *self.kind.get_or_insert(kind) != kind {
            self.give_up("one interface has endpoints of several kinds".into());
        }
    }

    /// `before` and `after` are copies of an endpoint from either side of the reading of one of its files.
    pub fn compare(&mut self, field: Field, value: u32, before: &[u8], after: &[u8]) -> Lesson {
        let lesson = self.layout.learn(field, value, before, after);
        self.narrowed |= lesson == Lesson::Narrowed;
        lesson
    }

    pub fn take_narrowed(&mut self) -> bool {
        std::mem::take(&mut self.narrowed)
    }

    /// The endpoints' kind and the part of each that has to be copied, once something has been learned.
    pub fn shape(&self) -> Option<(Kind, Range<usize>)> {
        Some((self.kind?, 0..self.layout.span()?.end))
    }

    pub fn decoder(&self) -> Decoder<'_> {
        self.layout.decoder()
    }
}

/// Memory that the candidates disagree on, or that holds impossible values.
pub struct NotUnderstood;

impl From<Fault> for NotUnderstood {
    fn from(_: Fault) -> Self {
        Self
    }
}

/// An endpoint's bytes.
pub struct Copied<'a> {
    pub decoder: &'a Decoder<'a>,
    pub bytes: &'a [u8],
}

impl Values for Copied<'_> {
    type Error = NotUnderstood;

    #[inline(always)]
    fn get(&mut self, field: Field) -> Result<u32, NotUnderstood> {
        self.decoder.value(field, self.bytes).ok_or(NotUnderstood)
    }
}
