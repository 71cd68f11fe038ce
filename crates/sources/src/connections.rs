//! The peers of a process's QPs, from the log that the bridge keeps in its memory. `bridge/peers.c` has the layout.

use std::collections::BTreeMap;

use model::observation::Connection;
use model::report::Peer;
use model::units::QpNum;
use procfs::process::MMPermissions;

use crate::memory::{Fields, Memory, file_name, words};

const MARK: [u8; 8] = *b"qpwpeer1";
/// After the mark: how many entries were ever written, and where they are.
const COUNT: usize = 8;
const ENTRIES: usize = 16;
/// The log is a ring of this many entries.
const CAPACITY: u64 = 16384;
const ENTRY: usize = 96;
/// The bridge's own variables take a page or two.
const LONGEST_DATA: u64 = 64 << 10;

#[derive(Default)]
pub struct ConnectionLog {
    address: Option<u64>,
    /// How many entries had been written at the last reading.
    count: u64,
}

impl ConnectionLog {
    /// All that it holds, if that has changed or if asked to `repeat`.
    pub fn read(&mut self, memory: &Memory, repeat: bool) -> Option<Vec<Connection>> {
        self.address = self.address.or_else(|| find(memory));
        let head = memory.array::<24>(self.address?)?;
        let count = head.u64_at(COUNT)?;
        if std::mem::replace(&mut self.count, count) == count && !repeat {
            return None;
        }
        let bytes = memory.read(head.u64_at(ENTRIES)?, count.min(CAPACITY) as usize * ENTRY);
        let mut entries: Vec<_> = bytes.chunks_exact(ENTRY).filter_map(parse).collect();
        // A number is given out again once its QP is closed, so the later entry counts.
        entries.sort_by_key(|(serial, _)| *serial);
        let latest: BTreeMap<_, _> = entries.into_iter().map(|(_, it)| ((it.device.clone(), it.qp_num), it)).collect();
        Some(latest.into_values().collect())
    }
}

fn find(memory: &Memory) -> Option<u64> {
    memory.mappings().ok()?.iter().find_map(|mapping| {
        let is_bridge = file_name(mapping)?.contains("libqpwatch_bridge");
        let (start, end) =
            Some(mapping.address).filter(|_| is_bridge && mapping.perms.contains(MMPermissions::WRITE))?;
        let data = memory.read(start, (end - start).min(LONGEST_DATA) as usize);
        let at = words(&data).position(|word| word.to_ne_bytes() == MARK)?;
        Some(start + 8 * at as u64)
    })
}

/// With its serial number, which is 0 while the entry is being written.
fn parse(entry: &[u8]) -> Option<(u32, Connection)> {
    let serial = entry.u32_at(0).filter(|serial| *serial != 0)?;
    let peer = Peer::new(entry.u32_at(8)?, entry.u32_at(12)? as u16, entry.array_at(16)?);
    Some((serial, Connection { device: entry.text_at::<64>(32)?, qp_num: QpNum(entry.u32_at(4)? & 0xff_ffff), peer }))
}
