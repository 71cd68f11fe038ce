//! The entries of a DCI's send queue. Only requests for credits are written: the rest stays zero.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const BLOCKS: usize = 512;
const BLOCK_BYTES: usize = 64;

pub struct Ring(Box<[AtomicU8]>);

impl Ring {
    pub fn new() -> Self {
        Self((0..BLOCKS * BLOCK_BYTES).map(|_| AtomicU8::new(0)).collect())
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr().expose_provenance();
        start..start + self.0.len()
    }

    /// A send with immediate data, to a short address, whose message id is that of a hard request.
    pub fn write_credit_request(&self, index: u16) {
        let block = &self.0[usize::from(index) % BLOCKS * BLOCK_BYTES..];
        let [high, low] = index.to_be_bytes();
        for (at, byte) in [(1, high), (2, low), (3, 0x0b), (32, 0x80), (37, 0x40)] {
            block[at].store(byte, Relaxed);
        }
    }
}
