//! The bookkeeping of the history: which bytes are on disk, which only in memory, and which may be shown.
//!
//! All events form one stream of lines, cut into segments. A reader's place is a position in that
//! stream, so it can lag by any amount at no cost, and learns of whatever was dropped before it came.

use std::collections::VecDeque;
use std::sync::Arc;

const LARGEST_SEGMENT: u64 = 4 << 20;
const MOST_SEGMENTS: usize = 4096;
/// What may wait for a disk that works: more than a stall of every QP on a large node.
const UNSAVED: u64 = 128 << 20;
/// What is kept while the disk fails, which can be for weeks.
const UNSAVED_WHILE_FAILING: u64 = 32 << 20;

/// This run's events start at 0, and those of earlier runs lie below.
pub type Position = i64;

/// Whole lines, and where they belong on disk.
#[derive(Clone)]
pub struct Piece {
    pub file: u64,
    pub offset: u64,
    pub lines: Arc<[u8]>,
}

/// What a reader finds at a position.
pub enum Found {
    Saved {
        file: u64,
        offset: u64,
        length: u64,
    },
    Unsaved(Arc<[u8]>),
    /// This many bytes were dropped before the reader came to them.
    Gap(u64),
    Nothing,
}

struct Segment {
    file: u64,
    start: Position,
    saved: u64,
    unsaved: VecDeque<Arc<[u8]>>,
}

impl Segment {
    fn unsaved_length(&self) -> u64 {
        self.unsaved.iter().map(|lines| lines.len() as u64).sum()
    }

    fn end(&self) -> Position {
        self.start + (self.saved + self.unsaved_length()) as Position
    }
}

#[derive(Default)]
pub struct Log {
    limit: u64,
    segments: VecDeque<Segment>,
    /// The size of the last segment, if this run began it.
    filled: Option<u64>,
    unsaved: u64,
    end: Position,
    shown: Position,
    failing: bool,
}

impl Log {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn start(&self) -> Position {
        self.segments.front().map_or(0, |segment| segment.start)
    }

    pub fn end(&self) -> Position {
        self.end
    }

    /// How far readers may go: over what is saved, and while the disk fails over the rest too.
    pub fn shown(&self) -> Position {
        self.shown
    }

    pub fn is_failing(&self) -> bool {
        self.failing
    }

    pub fn set_failing(&mut self, failing: bool) {
        self.failing = failing;
        self.bound_memory();
    }

    /// Puts the files of earlier runs, given by rising number with their lengths, before all else.
    pub fn adopt(&mut self, files: &[(u64, u64)]) {
        // A clock that was set back must not sort new events before old ones. Nothing is saved yet.
        let mut newest = files.last().map_or(0, |(file, _)| *file);
        for segment in &mut self.segments {
            newest = segment.file.max(newest + 1);
            segment.file = newest;
        }
        for &(file, saved) in files.iter().rev() {
            let start = self.start() - saved as Position;
            self.segments.push_front(Segment { file, start, saved, unsaved: VecDeque::new() });
        }
    }

    /// Adds whole lines. A new file gets `clock` as its number where that keeps the numbers rising.
    pub fn append(&mut self, lines: Arc<[u8]>, clock: u64) {
        let length = lines.len() as u64;
        if self.filled.is_none_or(|filled| filled + length > LARGEST_SEGMENT.min(self.limit / 4)) {
            let file = self.segments.back().map_or(clock, |last| clock.max(last.file + 1));
            self.segments.push_back(Segment { file, start: self.end, saved: 0, unsaved: VecDeque::new() });
            self.filled = None;
        }
        if let Some(segment) = self.segments.back_mut() {
            segment.unsaved.push_back(lines);
        }
        *self.filled.get_or_insert(0) += length;
        self.unsaved += length;
        self.end += length as Position;
        self.bound_memory();
    }

    fn bound_memory(&mut self) {
        if self.failing {
            self.shown = self.end;
        }
        while self.unsaved > if self.failing { UNSAVED_WHILE_FAILING } else { UNSAVED } {
            // The last segment stays, as the next lines are placed after it.
            let mut closed = self.segments.iter().take(self.segments.len() - 1);
            let Some(oldest) = closed.position(|segment| !segment.unsaved.is_empty()) else { return };
            self.unsaved -= self.segments[oldest].unsaved_length();
            self.segments[oldest].unsaved.clear();
            if self.segments[oldest].saved == 0 {
                self.segments.remove(oldest);
            }
        }
    }

    pub fn has_unsaved(&self) -> bool {
        self.unsaved > 0
    }

    /// All unsaved lines of the oldest file that has any. Smaller writes would fall behind while every QP of a node stalls.
    pub fn next_to_save(&self) -> Option<Piece> {
        let segment = self.segments.iter().find(|segment| !segment.unsaved.is_empty())?;
        let lines = segment.unsaved.iter().map(|lines| &lines[..]).collect::<Vec<_>>().concat();
        Some(Piece { file: segment.file, offset: segment.saved, lines: lines.into() })
    }

    /// False if the piece's segment was given up while it was being written, so that its file is nobody's.
    pub fn mark_saved(&mut self, piece: &Piece) -> bool {
        let Some(segment) = self.segments.iter_mut().find(|segment| segment.file == piece.file) else { return false };
        // Lines may have been added to the segment, or dropped from memory, during the write.
        let mut left = piece.lines.len();
        while let Some(lines) = segment.unsaved.pop_front_if(|_| left > 0) {
            left -= lines.len();
            self.unsaved -= lines.len() as u64;
        }
        segment.saved += piece.lines.len() as u64;
        self.shown = self.shown.max(segment.start + segment.saved as Position);
        true
    }

    /// Forgets the oldest file if the disk holds too much, and gives its number for removal.
    pub fn expire(&mut self) -> Option<u64> {
        let saved: u64 = self.segments.iter().map(|segment| segment.saved).sum();
        let too_much = (saved > self.limit || self.segments.len() > MOST_SEGMENTS) && self.segments.len() > 1;
        Some(self.segments.pop_front_if(|oldest| too_much && oldest.unsaved.is_empty())?.file)
    }

    pub fn find(&self, at: Position) -> Found {
        let segment = self.segments.iter().find(|segment| segment.end() > at);
        let Some(segment) = segment.filter(|_| at < self.shown) else { return Found::Nothing };
        let Ok(offset) = u64::try_from(at - segment.start) else { return Found::Gap(at.abs_diff(segment.start)) };
        if offset < segment.saved {
            return Found::Saved { file: segment.file, offset, length: segment.saved - offset };
        }
        let mut start = segment.saved;
        for lines in &segment.unsaved {
            if start == offset {
                return Found::Unsaved(lines.clone());
            }
            start += lines.len() as u64;
        }
        Found::Gap(at.abs_diff(segment.end()))
    }
}

#[cfg(test)]
mod tests;
