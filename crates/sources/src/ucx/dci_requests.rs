//! What the requests in a DCI's send queue show: where they go, and whether they only ask for flow-control credits.
//!
//! An endpoint that has run out of credits asks its receiver for more every 5 s, for as long as the job hangs.
//! Each such request completes like any send, so only the send queue's entry tells it from the job's own traffic.

use std::ops::Range;

use model::report::Peer;
use model::units::{Index, Pid};

use super::memory;
use crate::mlx5_request::{BLOCK, Request};

const OPCODE_SEND_WITH_IMMEDIATE: u8 = 0x0b;
/// Where inline data begins after a short address.
const AFTER_SHORT_ADDRESS: usize = 32;
/// Inline data has 4 bytes of length, a byte for tag matching, and then UCX's message id.
const MESSAGE_ID: usize = 5;
/// `UCT_RC_EP_FLAG_FC_HARD_REQ`.
const CREDIT_REQUEST: u8 = 0x40;

fn block(pid: Pid, ring: &Range<u64>, number: u64) -> Option<[u8; BLOCK]> {
    let blocks = ring.end.checked_sub(ring.start)? / BLOCK as u64;
    memory::bytes(pid, ring.start + number.checked_rem(blocks)? * BLOCK as u64).ok()
}

/// Whether the send at `index` of the queue in `ring` asks for credits. `None` where that cannot be read.
pub fn asks_for_credits(pid: Pid, ring: &Range<u64>, index: Index) -> Option<bool> {
    let request = Request(block(pid, ring, index.0.into())?);
    // A ring that has gone round since the index was read carries a stream.
    if request.index() != index.0 || request.opcode() != OPCODE_SEND_WITH_IMMEDIATE {
        return Some(false);
    }
    let message_id = match request.has_long_address() {
        false => request.0[AFTER_SHORT_ADDRESS + MESSAGE_ID],
        true => block(pid, ring, u64::from(index.0) + 1)?[MESSAGE_ID],
    };
    Some(message_id == CREDIT_REQUEST)
}

pub fn destination(pid: Pid, ring: &Range<u64>, index: Index) -> Option<Peer> {
    let request = Request(block(pid, ring, index.0.into())?);
    Some(request.destination()).filter(|peer| request.index() == index.0 && peer.has_address())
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
            asks_for_credits(Pid(std::process::id()), &(start..start + 256), Index(index))
        };
        assert_eq!(asks(&[(66, 5), (67, 0x0b), (101, 0x40)], 5), Some(true));
        assert_eq!(asks(&[(194, 7), (195, 0x0b), (216, 0x80), (5, 0x40)], 7), Some(true));
        assert_eq!(asks(&[(66, 5), (67, 0x0a), (101, 0x40)], 5), Some(false), "an ordinary send");
        assert_eq!(asks(&[(66, 5), (67, 0x0b)], 5), Some(false), "a tagged message");
        assert_eq!(asks(&[(66, 9), (67, 0x0b), (101, 0x40)], 5), Some(false), "a later send");
        for ring in [4096..8192, 64..64, Range { start: 128, end: 64 }] {
            assert_eq!(asks_for_credits(Pid(std::process::id()), &ring, Index(1)), None);
        }
    }
}
