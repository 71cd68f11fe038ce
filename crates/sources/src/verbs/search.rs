//! A search of a process's heap for pointers into given ranges, a slice at a time.

use std::io;
use std::ops::Range;
use std::time::Instant;

use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use crate::memory::{Memory, words};

/// `pagemap` is read for this much at a time, and memory itself in pieces that stay in the processor's cache.
const STEP: u64 = 4 << 20;
const PIECE: usize = 128 << 10;
/// Sanitizers and language runtimes reserve address space of this size. No heap is.
const LARGEST_MAPPING: u64 = 1 << 40;

pub struct Search {
    targets: Vec<Range<u64>>,
    /// The smallest comes last, and is searched first: a program's bulk data lies in the large ones.
    left: Vec<Range<u64>>,
}

impl Search {
    pub fn new(mappings: &[MemoryMap], targets: Vec<Range<u64>>) -> Self {
        let may_be_heap = |mapping: &&MemoryMap| {
            let is_anonymous = matches!(mapping.pathname, MMapPath::Heap | MMapPath::Anonymous | MMapPath::Other(_));
            let is_private = mapping.perms == MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE;
            is_anonymous && is_private && mapping.address.1 - mapping.address.0 <= LARGEST_MAPPING
        };
        let heap = mappings.iter().filter(may_be_heap).filter(|_| !targets.is_empty());
        let mut left: Vec<_> = heap.map(|mapping| mapping.address.0..mapping.address.1).collect();
        left.sort_by_key(|range| std::cmp::Reverse(range.end - range.start));
        Self { targets, left }
    }

    pub fn is_finished(&self) -> bool {
        self.left.is_empty()
    }

    /// Goes on until about `deadline`. Calls `each` with the address and the value of every pointer that it finds.
    pub fn advance(&mut self, memory: &Memory, deadline: Instant, mut each: impl FnMut(u64, u64)) -> io::Result<()> {
        let lowest = self.targets.iter().map(|target| target.start).min().unwrap_or(0);
        let span = self.targets.iter().map(|target| target.end).max().unwrap_or(0) - lowest;
        let mut piece = vec![0; PIECE];
        while let Some(range) = self.left.last_mut() {
            let step = range.start..range.end.min(range.start + STEP);
            range.start = step.end;
            self.left.pop_if(|range| range.is_empty());
            for part in memory.resident(step)? {
                for start in part.clone().step_by(PIECE) {
                    let bytes = memory.read_into(start, &mut piece[..PIECE.min((part.end - start) as usize)]);
                    for (at, word) in words(bytes).enumerate() {
                        if word.wrapping_sub(lowest) < span && self.targets.iter().any(|it| it.contains(&word)) {
                            each(start + 8 * at as u64, word);
                        }
                    }
                }
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }
}
