//! What a completion queue says of one QP, whatever the provider.

use std::collections::HashMap;
use std::ops::Range;

use model::units::QpNum;

use super::raw::{QpError, Sends};
use crate::memory::Memory;

/// Entries are read this many at a time.
const BATCH: u32 = 32;
/// Of those that wait for the program. With more, their QPs are unreadable.
const MOST_WAITING: u32 = 65536;
/// Entries that were polled stay in the ring. So many are searched for a QP's failure where there is a sign of one.
const MOST_POLLED: u32 = 4096;

#[derive(Clone, Copy)]
pub struct Completion {
    pub qp: u32,
    pub is_send: bool,
    /// On mlx5, the index of the request that it completes.
    pub index: u16,
    pub error: Option<QpError>,
}

/// A completion queue's ring of entries.
pub struct Ring {
    pub start: u64,
    /// A power of two.
    pub entries: u32,
    pub stride: u32,
    /// The count of the first entry that the program has not polled, and the number from there on that may be valid.
    pub next: u32,
    pub most_waiting: u32,
    /// Takes an entry with its count, and the number of entries. `None` for one that has not been written.
    pub parse: fn(&[u8], u32, u32) -> Option<Completion>,
}

impl Ring {
    /// The entries with these counts, less `next`. They are no more than `BATCH`.
    fn batch(&self, memory: &Memory, offsets: Range<i64>) -> Vec<Option<Completion>> {
        let (first, count) = (self.next.wrapping_add(offsets.start as u32), (offsets.end - offsets.start) as u32);
        let slot = first % self.entries;
        let before_the_end = count.min(self.entries - slot);
        let address = self.start.wrapping_add(u64::from(slot) * u64::from(self.stride));
        let mut bytes = memory.read(address, (before_the_end * self.stride) as usize);
        if before_the_end < count {
            bytes.extend(memory.read(self.start, ((count - before_the_end) * self.stride) as usize));
        }
        let entries = bytes.chunks_exact(self.stride as usize).zip(0..);
        entries.map(|(entry, at)| (self.parse)(entry, first.wrapping_add(at), self.entries)).collect()
    }

    /// Oldest first.
    fn waiting(&self, memory: &Memory) -> Option<Vec<Completion>> {
        let end = i64::from(self.most_waiting.min(MOST_WAITING + 1));
        let batches = (0..end).step_by(BATCH as usize).map(|from| from..end.min(from + i64::from(BATCH)));
        let waiting: Vec<_> = batches.flat_map(|offsets| self.batch(memory, offsets)).map_while(|it| it).collect();
        (waiting.len() <= MOST_WAITING as usize).then_some(waiting)
    }

    /// Newest first.
    fn polled(&self, memory: &Memory, most: u32) -> Vec<Completion> {
        let end = i64::from(most.min(self.entries));
        let batches = (0..end).step_by(BATCH as usize).map(|from| -end.min(from + i64::from(BATCH))..-from);
        batches.flat_map(|offsets| self.batch(memory, offsets).into_iter().rev()).map_while(|it| it).collect()
    }
}

/// One completion queue at one moment.
pub struct Completions {
    ring: Ring,
    waiting: HashMap<u32, Vec<Completion>>,
    /// The entries that were polled last, and whether that is all that will be read of them.
    polled: Option<(Vec<Completion>, bool)>,
}

impl Completions {
    /// Those that wait for the program, oldest first.
    pub fn waiting(&self, qp: QpNum) -> impl Iterator<Item = &Completion> {
        self.waiting.get(&qp.0).into_iter().flatten()
    }

    /// Whether any entry that has been read is of the QP's sends.
    pub fn has_send_of(&self, qp: QpNum) -> bool {
        let polled = self.polled.iter().flat_map(|(entries, _)| entries);
        self.waiting(qp).chain(polled).any(|entry| entry.qp == qp.0 && entry.is_send)
    }

    /// The QP's failure, if its last send has ended in an error. `is_recent` says whether a polled entry can be of the
    /// QP as it is now. `look_far`: it had been waiting, so many others' entries may have come since.
    pub fn failure(
        &mut self,
        memory: &Memory,
        qp: QpNum,
        look_far: bool,
        is_recent: impl Fn(&Completion) -> bool,
    ) -> Option<Sends> {
        let (polled, is_all) = self.polled.get_or_insert_with(|| (self.ring.polled(memory, BATCH), false));
        if !*is_all && (look_far || polled.iter().any(|entry| entry.error.is_some())) {
            (*polled, *is_all) = (self.ring.polled(memory, MOST_POLLED), true);
        }
        let waiting = self.waiting.get(&qp.0).into_iter().flatten().rev().map(|entry| (entry, false));
        let polled = polled.iter().filter(|entry| entry.qp == qp.0 && is_recent(entry)).map(|entry| (entry, true));
        let newest_first = waiting.chain(polled).filter(|(entry, _)| entry.is_send);
        let errors: Vec<_> = newest_first.map_while(|(entry, polled)| Some((entry.error?, polled))).collect();
        let first = errors.iter().rfind(|(error, _)| *error != QpError::Flushed).or(errors.last())?;
        Some(Sends::Failed { error: first.0, polled: first.1 })
    }
}

/// The completion queues of one sweep, each of which is read once. Many QPs can share one.
#[derive(Default)]
pub struct CompletionQueues(HashMap<u64, Option<Completions>>);

impl CompletionQueues {
    /// `address` is that of the `ibv_cq`.
    pub fn get(
        &mut self,
        memory: &Memory,
        address: u64,
        ring: impl FnOnce() -> Option<Ring>,
    ) -> Option<&mut Completions> {
        let read = || {
            let (ring, mut waiting) = (ring()?, HashMap::<_, Vec<_>>::new());
            ring.waiting(memory)?.into_iter().for_each(|entry| waiting.entry(entry.qp).or_default().push(entry));
            Some(Completions { ring, waiting, polled: None })
        };
        self.0.entry(address).or_insert_with(read).as_mut()
    }
}
