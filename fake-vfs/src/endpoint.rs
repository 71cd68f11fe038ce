//! An endpoint: a send queue, the traffic that drives it, and the object in memory that holds its counters.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use fake_vfs::{Content, Counter, SendQueue, Transport, Ucx};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Traffic {
    /// Nothing is owed
    Idle,
    /// A completion is always owed, and some come on each tick
    Streaming,
    /// Streams so fast that it also moves between any two reads through FUSE
    Saturated,
}

pub struct Endpoint {
    pub queue: SendQueue,
    pub qp_num: u32,
    traffic: Traffic,
    stalled: bool,
    ucx: Ucx,
    /// The most sends that one step of a stream posts.
    burst: u16,
    rng: Rng,
    /// Atomic, so that the compiler keeps stores which only another process reads.
    object: Box<[AtomicU16]>,
}

impl Endpoint {
    /// An endpoint that has sent nothing yet.
    pub fn new(transport: Transport, ucx: Ucx, qp_num: u32, burst: u16, mut rng: Rng) -> Self {
        let words = if transport == Transport::RcVerbs { 56 } else { 136 };
        let object: Box<[AtomicU16]> = (0..words).map(|_| AtomicU16::new(filler(&mut rng))).collect();
        let queue = SendQueue::new(transport, filler(&mut rng));
        let endpoint = Self { queue, qp_num, traffic: Traffic::Idle, stalled: false, ucx, burst, rng, object };
        if transport.is_mlx5() {
            let bytes = qp_num.to_ne_bytes();
            endpoint.store(16, u16::from_ne_bytes([bytes[0], bytes[1]]));
            endpoint.store(17, u16::from_ne_bytes([bytes[2], bytes[3]]));
        }
        if transport == Transport::Ud {
            endpoint.store(14, 0x198);
        }
        endpoint.mirror();
        endpoint
    }

    /// Gives it a past, which ends in unsignalled sends on every other RC queue.
    pub fn age(&mut self) {
        self.queue.run_to(self.rng.u16(..u16::MAX));
        if self.queue.transport().is_rc() && self.qp_num % 2 == 1 {
            for _ in 0..self.rng.u16(1..=self.burst.min(64)) {
                self.queue.post(self.rng.u16(1..=4), false);
            }
        }
        self.mirror();
    }

    pub fn address(&self) -> usize {
        self.object.as_ptr().expose_provenance()
    }

    pub fn is_streaming(&self) -> bool {
        self.traffic != Traffic::Idle && !self.stalled
    }

    pub fn is_saturated(&self) -> bool {
        self.traffic == Traffic::Saturated
    }

    pub fn text(&self, content: Content) -> String {
        self.ucx.text(content, &self.queue, self.qp_num)
    }

    pub fn set_traffic(&mut self, traffic: Traffic) {
        self.traffic = traffic;
        self.recover();
    }

    /// Posts a signalled send that gets no completion.
    pub fn stall(&mut self) {
        if !std::mem::replace(&mut self.stalled, true) {
            self.queue.post(self.rng.u16(1..=4), true);
            self.mirror();
        }
    }

    pub fn recover(&mut self) {
        self.stalled = false;
        self.queue.drain();
        self.advance();
        self.mirror();
    }

    pub fn keepalive(&mut self) {
        self.queue.keepalive();
        if !self.stalled && self.traffic == Traffic::Idle {
            self.queue.drain();
        }
        self.mirror();
    }

    /// Moves the counters elsewhere and leaves their last values at the old address, so that memory and files part.
    pub fn relocate(&mut self) {
        let copy = self.object.iter().map(|word| AtomicU16::new(word.load(Relaxed))).collect();
        Box::leak(std::mem::replace(&mut self.object, copy));
    }

    /// One step of a stream. It ends with a completion owed, the state that is hardest to tell from a stall.
    pub fn advance(&mut self) {
        if !self.is_streaming() {
            return;
        }
        self.queue.drain();
        let sends = self.rng.u16(1..=self.burst);
        let signalled = self.rng.u16(..sends);
        for send in 0..sends {
            self.queue.post(self.rng.u16(1..=4), send == signalled);
        }
        self.mirror();
    }

    /// Copies the counters into the object, each at a place that differs from one version and build to the next.
    fn mirror(&self) {
        for (_, content) in self.ucx.files(self.queue.transport()) {
            let Content::Counter(counter) = *content else { continue };
            let word = match counter {
                Counter::Unsignaled | Counter::Psn => 0,
                Counter::Available => 1,
                Counter::AckedPsn => 2,
                Counter::SwPi => 44,
                Counter::PrevSwPi => 45,
                Counter::BbMax => 60,
                Counter::SigPi => 61,
                Counter::HwCi => 62,
            };
            self.store(word, self.queue.counter(counter) as u16);
        }
        // A flow-control window, which changes with the traffic and has no file.
        self.store(8, 512 - self.queue.counter(Counter::SwPi) as u16 % 512);
    }

    fn store(&self, word: usize, value: u16) {
        let base = 12 + 4 * usize::from(self.ucx.minor % 5) + 2 * usize::from(self.ucx.assertions);
        self.object[base + word].store(value, Relaxed);
    }
}

/// What a heap holds: mostly zeros, some small numbers, and pieces of pointers.
fn filler(rng: &mut Rng) -> u16 {
    match rng.u8(..8) {
        0..4 => 0,
        4 => rng.u16(..64),
        5 => u16::MAX,
        _ => rng.u16(..),
    }
}
