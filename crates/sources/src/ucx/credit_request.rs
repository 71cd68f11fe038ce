//! Recognising a DC sender's request for flow-control credits.
//!
//! An endpoint that has run out of credits asks its receiver for more every 5 s, for as long as the job hangs.
//! Each request completes like any send, so only the send queue's entry tells it from the job's own traffic.

use std::ops::Range;

use super::memory;
use model::units::{Index, Pid};

/// An mlx5 send queue is a ring of blocks of this size.
const BLOCK: u64 = 64;
const OPCODE_SEND_WITH_IMMEDIATE: u8 = 0x0b;
/// The top bit of this byte is set where the peer's address has its long form, which fills the first block.
const ADDRESS_FORM: usize = 24;
/// Where inline data begins after a short address.
const AFTER_SHORT_ADDRESS: usize = 32;
/// Inline data has 4 bytes of length, a byte for tag matching, and then UCX's message id.
const MESSAGE_ID: usize = 5;
/// `UCT_RC_EP_FLAG_FC_HARD_REQ`.
const CREDIT_REQUEST: u8 = 0x40;

/// Whether the send at `index` of the queue in `ring` asks for credits. `None` where that cannot be read.
pub fn is_at(pid: Pid, ring: &Range<u64>, index: Index) -> Option<bool> {
    let blocks = ring.end.checked_sub(ring.start)? / BLOCK;
    let block = |number: u64| {
        let address = ring.start + number.checked_rem(blocks)? * BLOCK;
        memory::bytes::<{ BLOCK as usize }>(pid, address).ok()
    };
    let first = block(index.0.into())?;
    let [_, index_high, index_low, opcode, ..] = first;
    let overwritten = u16::from_be_bytes([index_high, index_low]) != index.0;
    // A ring that has gone round since the index was read carries a stream.
    if overwritten || opcode != OPCODE_SEND_WITH_IMMEDIATE {
        return Some(false);
    }
    let message_id = match first[ADDRESS_FORM] & 0x80 {
        0 => first[AFTER_SHORT_ADDRESS + MESSAGE_ID],
        _ => block(u64::from(index.0) + 1)?[MESSAGE_ID],
    };
    Some(message_id == CREDIT_REQUEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_known_with_either_form_of_address_and_across_the_rings_end() {
        let asks = |bytes: &[(usize, u8)], index| {
            let mut ring = [0_u8; 256];
            bytes.iter().for_each(|&(at, value)| ring[at] = value);
            let start = std::hint::black_box(&ring).as_ptr() as u64;
            is_at(Pid(std::process::id()), &(start..start + 256), Index(index))
        };
        assert_eq!(asks(&[(66, 5), (67, 0x0b), (101, 0x40)], 5), Some(true));
        assert_eq!(asks(&[(194, 7), (195, 0x0b), (216, 0x80), (5, 0x40)], 7), Some(true));
        assert_eq!(asks(&[(66, 5), (67, 0x0a), (101, 0x40)], 5), Some(false), "an ordinary send");
        assert_eq!(asks(&[(66, 5), (67, 0x0b)], 5), Some(false), "a tagged message");
        assert_eq!(asks(&[(66, 9), (67, 0x0b), (101, 0x40)], 5), Some(false), "a later send");
        for ring in [4096..8192, 64..64, Range { start: 128, end: 64 }] {
            assert_eq!(is_at(Pid(std::process::id()), &ring, Index(1)), None);
        }
    }
}
