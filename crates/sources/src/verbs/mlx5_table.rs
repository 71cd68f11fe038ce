//! The table in which an mlx5 context indexes its live QPs. A QP leaves it before it is freed.

use std::io;

use super::public::{CONTEXT_SIZE, Qp};
use crate::memory::{Memory, words};

/// A context begins with three directories of tables: of QPs by number, of shared receive queues, and of both by an
/// index. The adapter decides which is used. Each has 4,096 pairs of a table's address and its number of entries.
const DIRECTORIES: u64 = 3 * (64 << 10) + 1024;
const ENTRIES: usize = 4096;
const MOST_TABLES: usize = 32;
/// An entry points to the provider's structure, in which the `ibv_qp` comes after this much.
const BEFORE_THE_QP: u64 = 8;

/// The addresses at which the context points to tables that have a QP of its own.
pub fn find(memory: &Memory, context: u64) -> io::Result<Vec<u64>> {
    let start = context + CONTEXT_SIZE as u64;
    let mut candidates = Vec::new();
    for part in memory.resident(start..start + DIRECTORIES)? {
        // One more word, as a pair can cross into the next page.
        let directory: Vec<_> = words(&memory.read(part.start, (part.end - part.start) as usize + 8)).collect();
        let is_table = |pair: &[u64]| pair[0] > ENTRIES as u64 && (1..=ENTRIES as u64).contains(&pair[1]);
        let pairs = directory.windows(2).enumerate().filter(|(_, pair)| is_table(pair));
        candidates.extend(pairs.map(|(at, _)| part.start + 8 * at as u64));
    }
    candidates.truncate(MOST_TABLES);
    candidates.retain(|&table| entries(memory, table).into_iter().any(|qp| Qp::read(memory, qp, context).is_some()));
    Ok(candidates)
}

/// The address of the `ibv_qp` in each entry. Not every entry is a QP.
pub fn entries(memory: &Memory, table: u64) -> Vec<u64> {
    // A table whose last entry has left is freed, and only its count shows that.
    let pair: Vec<_> = words(&memory.read(table, 16)).collect();
    let [address, 1..=u64::MAX] = pair[..] else { return Vec::new() };
    let bytes = memory.read(address, 8 * ENTRIES);
    words(&bytes).filter(|entry| *entry != 0).map(|entry| entry.wrapping_add(BEFORE_THE_QP)).collect()
}
