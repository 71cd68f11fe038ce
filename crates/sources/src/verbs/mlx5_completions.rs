//! The mlx5 provider's completion queue.

use super::completions::{Completion, Ring};
use super::raw::QpError;
use crate::memory::{Fields, Memory};

/// `struct mlx5_cq` is searched this far.
const WINDOW: usize = 768;
/// In the public `ibv_cq`: the number of entries, less one.
const LAST_ENTRY: usize = 28;
/// From `active_buf`, which is known by pointing into the same structure.
const CONSUMER_INDEX: usize = 40;
const DOORBELL: usize = 48;
/// `cqe_sz` is at one of these. No field after it can look like a size, and one before it can.
const ENTRY_SIZE: [usize; 5] = [76, 72, 68, 64, 60];

/// `None` unless the structure has the known shape, and agrees with its doorbell record.
pub fn ring(memory: &Memory, address: u64) -> Option<Ring> {
    let bytes = memory.read(address, WINDOW);
    let entries = bytes.u32_at(LAST_ENTRY)?.checked_add(1).filter(|it| it.is_power_of_two() && *it <= 1 << 24)?;
    (0..WINDOW).step_by(8).find_map(|at| {
        let buffer = bytes.u64_at(at)?.checked_sub(address).filter(|offset| *offset < at as u64)? as usize;
        let (start, length) = (bytes.u64_at(buffer)?, bytes.u64_at(buffer + 8)?);
        let stride = ENTRY_SIZE.iter().find_map(|size| bytes.u32_at(at + size).filter(|it| matches!(it, 64 | 128)))?;
        let next = bytes.u32_at(at + CONSUMER_INDEX)?;
        let told_to_hardware = u32::from_be_bytes(memory.array(bytes.u64_at(at + DOORBELL)?)?);
        let agrees = told_to_hardware == next & 0xff_ffff && length >= u64::from(entries) * u64::from(stride);
        agrees.then_some(Ring { start, entries, stride, next, most_waiting: entries, parse })
    })
}

/// The hardware fixes an entry's last 64 bytes. Its owner bit changes each time that the ring goes round.
fn parse(entry: &[u8], count: u32, entries: u32) -> Option<Completion> {
    const SEND: u8 = 0;
    const FAILED_SEND: u8 = 13;
    const NEVER_WRITTEN: u8 = 15;

    let [.., syndrome, _, qp_high, qp_middle, qp_low, index_high, index_low, _, opcode_and_owner] = *entry else {
        return None;
    };
    let (opcode, is_odd_round) = (opcode_and_owner >> 4, opcode_and_owner & 1 == 1);
    (opcode != NEVER_WRITTEN && is_odd_round == (count & entries != 0)).then(|| Completion {
        qp: u32::from_be_bytes([0, qp_high, qp_middle, qp_low]),
        is_send: matches!(opcode, SEND | FAILED_SEND),
        index: u16::from_be_bytes([index_high, index_low]),
        error: (opcode == FAILED_SEND).then_some(match syndrome {
            0x05 => QpError::Flushed,
            0x15 => QpError::RetriesExceeded,
            0x16 => QpError::ReceiverNotReady,
            0x13 => QpError::RemoteAccess,
            0x10 | 0x12 | 0x14 | 0x22 => QpError::Remote,
            _ => QpError::Local,
        }),
    })
}
