//! An endpoint: a send queue, the traffic that drives it, and the object in memory that holds its counters.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use fake_vfs::{Content, Counter, SendQueue, Transport, UD_CLOSED, UD_OPEN, Ucx};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::ring::Ring;

/// Verbs objects and buffers lie between real endpoints, so each is on a page of its own. Here each takes a page and
/// this many bytes, which also varies its place in the page.
const BEYOND_A_PAGE: usize = 320;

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
    object: Vec<AtomicU16>,
    /// On verbs, the `ibv_qp` that holds its number.
    verbs_qp: Option<Box<[u32; 16]>>,
    /// A DCI's entries.
    ring: Option<Ring>,
    /// A UD endpoint that is closed and not freed yet.
    lingering: bool,
}

impl Endpoint {
    /// An endpoint that has sent nothing yet. `iface` is its interface's address.
    pub fn new(transport: Transport, ucx: Ucx, iface: usize, qp_num: u32, burst: u16, mut rng: Rng) -> Self {
        let words = if transport == Transport::RcVerbs { 56 } else { 136 };
        let mut object = Vec::with_capacity((rustix::param::page_size() + BEYOND_A_PAGE) / size_of::<AtomicU16>());
        object.extend((0..words).map(|_| AtomicU16::new(filler(&mut rng))));
        let endpoint = Self {
            object,
            queue: SendQueue::new(transport, filler(&mut rng)),
            verbs_qp: (transport == Transport::RcVerbs).then(|| verbs_qp(qp_num)),
            ring: (transport == Transport::DcMlx5).then(Ring::new),
            qp_num,
            traffic: Traffic::Idle,
            stalled: false,
            lingering: false,
            ucx,
            burst,
            rng,
        };
        endpoint.store_bytes(0, &iface.to_ne_bytes());
        if let Some(qp) = &endpoint.verbs_qp {
            endpoint.store_bytes(4, &qp.as_ptr().expose_provenance().to_ne_bytes());
        }
        if transport.is_mlx5() {
            endpoint.store_bytes(endpoint.base() + 16, &qp_num.to_ne_bytes());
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
        match (content, &self.ring) {
            (Content::RingStart, Some(ring)) => format!("{:#x}\n", ring.addresses().start),
            (Content::RingEnd, Some(ring)) => format!("{:#x}\n", ring.addresses().end),
            (Content::Flags, _) => format!("{:#x}\n", self.flags()),
            _ => self.ucx.text(content, &self.queue, self.qp_num),
        }
    }

    fn flags(&self) -> u16 {
        if self.lingering { UD_CLOSED } else { UD_OPEN }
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
        match std::mem::take(&mut self.stalled) {
            true => self.queue.recover(),
            false => self.queue.drain(),
        }
        self.advance();
        self.mirror();
    }

    pub fn fail(&mut self) {
        (self.traffic, self.stalled) = (Traffic::Idle, false);
        self.queue.fail();
        self.mirror();
    }

    /// A DCI asks for flow-control credits, as it does for a blocked endpoint. The request completes.
    pub fn request_credits(&mut self) {
        let Some(ring) = &self.ring else { return };
        self.queue.post(2, true);
        ring.write_credit_request(self.queue.counter(Counter::PrevSwPi) as u16);
        self.queue.drain();
    }

    /// Closes a UD endpoint, which stays in memory and in the tree.
    pub fn linger(&mut self) {
        self.set_traffic(Traffic::Idle);
        self.lingering = true;
        self.mirror();
    }

    /// Frees it and leaves its directory. The heap's next user leaves bytes that look like a stall.
    pub fn free(&mut self) {
        self.lingering = false;
        self.stall();
        self.store_bytes(0, &self.address().to_ne_bytes());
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
        std::mem::replace(&mut self.object, copy).leak();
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
            if *content == Content::Flags {
                self.store(14, self.flags());
            }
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

    /// The first word after the pointers that every build has in the same place.
    fn base(&self) -> usize {
        12 + 4 * usize::from(self.ucx.minor % 5) + 2 * usize::from(self.ucx.assertions)
    }

    fn store(&self, word: usize, value: u16) {
        self.object[self.base() + word].store(value, Relaxed);
    }

    fn store_bytes(&self, first_word: usize, bytes: &[u8]) {
        for (word, pair) in self.object[first_word..].iter().zip(bytes.as_chunks().0) {
            word.store(u16::from_ne_bytes(*pair), Relaxed);
        }
    }
}

/// libibverbs keeps a QP's number at byte 52.
fn verbs_qp(qp_num: u32) -> Box<[u32; 16]> {
    let mut qp = Box::new([0; 16]);
    qp[13] = qp_num;
    qp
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_lie_a_page_or_more_apart() {
        let ucx = Ucx { minor: 22, assertions: false };
        let new = |number| Endpoint::new(Transport::RcVerbs, ucx, 0x1000, number, 3, Rng::with_seed(0));
        let endpoints: Vec<_> = (0..200).map(new).collect();
        let mut addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
        addresses.sort_unstable();
        assert!(addresses.windows(2).all(|pair| pair[1] - pair[0] >= rustix::param::page_size()));
    }
}
