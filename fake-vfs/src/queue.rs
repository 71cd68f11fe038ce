//! One send queue: posts, signalling and completions, counted as UCX counts them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// RC signals a send by itself after this many that were not.
const MODERATION: u16 = 64;
/// Stands in `unsignaled` when the next send has to be signalled.
const MARK: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Transport {
    RcMlx5,
    DcMlx5,
    RcVerbs,
    Ud,
}

impl Transport {
    pub fn is_mlx5(self) -> bool {
        matches!(self, Self::RcMlx5 | Self::DcMlx5)
    }

    pub fn is_rc(self) -> bool {
        matches!(self, Self::RcMlx5 | Self::RcVerbs)
    }
}

/// A 16-bit field of an endpoint, named after its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    PrevSwPi,
    SwPi,
    SigPi,
    HwCi,
    BbMax,
    Available,
    Unsignaled,
    Psn,
    AckedPsn,
}

/// Indices count basic blocks on mlx5, and sends elsewhere.
#[derive(Clone, Debug)]
pub struct SendQueue {
    transport: Transport,
    capacity: u16,
    next: u16,
    last_posted: u16,
    last_signalled: u16,
    last_completed: u16,
    unsignalled: u16,
    /// The signalled sends that have not completed, oldest first.
    awaited: VecDeque<u16>,
    completed: u64,
}

impl SendQueue {
    /// A new queue of UCX's default length. UCX leaves `sig_pi` unset, so it starts as `leftover`.
    pub fn new(transport: Transport, leftover: u16) -> Self {
        let capacity = match transport {
            Transport::RcMlx5 => 1016,
            Transport::DcMlx5 => 504,
            Transport::RcVerbs => 256,
            Transport::Ud => 1024,
        };
        Self {
            transport,
            capacity,
            next: 0,
            last_posted: u16::MAX,
            last_signalled: leftover,
            last_completed: u16::MAX,
            unsignalled: 0,
            awaited: VecDeque::new(),
            completed: 0,
        }
    }

    /// The same queue with another `bb_max`, or on verbs another `TX_QUEUE_LEN`.
    pub fn with_capacity(self, capacity: u16) -> Self {
        Self { capacity, ..self }
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Posts a send of 1 to 4 blocks, unless the queue is full. DC and UD signal every send, asked or not.
    pub fn post(&mut self, blocks: u16, signal: bool) -> bool {
        if self.outstanding() >= self.capacity {
            return false;
        }
        self.last_posted = self.next;
        self.next = self.next.wrapping_add(if self.transport.is_mlx5() { blocks.clamp(1, 4) } else { 1 });
        if signal || !self.transport.is_rc() || self.unsignalled >= MODERATION {
            self.last_signalled = self.last_posted;
            self.awaited.push_back(self.last_posted);
            self.unsignalled = 0;
        } else {
            self.unsignalled += 1;
        }
        true
    }

    /// A keepalive is a send of one block that asks for no completion.
    pub fn keepalive(&mut self) -> bool {
        self.post(1, false)
    }

    /// A send found the interface short of CQ credits and was then refused, which leaves 65535 in RC's `unsignaled`.
    pub fn run_low_on_credits(&mut self) {
        if self.transport.is_rc() {
            self.unsignalled = MARK;
        }
    }

    /// Collects the oldest completion that is owed, which retires every send before it too.
    pub fn complete(&mut self) -> bool {
        let Some(index) = self.awaited.pop_front() else { return false };
        self.last_completed = index;
        self.completed += 1;
        true
    }

    /// Collects every completion that is owed.
    pub fn drain(&mut self) {
        while self.complete() {}
    }

    /// The QP fails. Every send gets an error completion, signalled or not, and UCX resets a DCI.
    pub fn fail(&mut self) {
        self.drain();
        self.last_completed = self.last_posted;
        if self.transport == Transport::DcMlx5 {
            *self = Self { completed: self.completed, ..Self::new(self.transport, self.last_signalled) };
        }
    }

    /// A stall ends well: what was owed completes, and so does the next send.
    pub fn recover(&mut self) {
        self.drain();
        self.post(1, true);
        self.drain();
        // Verbs shows new work only by the unsignalled sends that it leaves behind.
        if self.transport == Transport::RcVerbs {
            (0..7).for_each(|_| _ = self.post(1, false));
        }
    }

    /// Stands for a long healthy run, whose last send was signalled, had this index and has completed.
    pub fn run_to(&mut self, index: u16) {
        self.drain();
        (self.last_posted, self.last_signalled, self.last_completed) = (index, index, index);
        self.next = index.wrapping_add(1);
        self.unsignalled = 0;
        self.completed += 1;
    }

    /// The truth: is a completion still to come?
    pub fn owed(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// The truth: how many completions have been collected.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// The credits in use. On mlx5 a send is charged for the blocks of the one before it.
    pub fn outstanding(&self) -> u16 {
        self.last_posted.wrapping_sub(self.last_completed)
    }

    /// What the counter's file says. Only `Available` can be negative.
    pub fn counter(&self, counter: Counter) -> i32 {
        i32::from(match counter {
            Counter::Available => return i32::from(self.capacity) - i32::from(self.outstanding()),
            Counter::PrevSwPi => self.last_posted,
            Counter::SwPi => self.next,
            Counter::SigPi => self.last_signalled,
            Counter::HwCi => self.last_completed,
            Counter::BbMax => self.capacity,
            Counter::Unsignaled => self.unsignalled,
            // UD numbers its packets from 1.
            Counter::Psn => self.next.wrapping_add(1),
            Counter::AckedPsn => self.last_completed.wrapping_add(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Counter::*;
    use super::*;

    fn shown(queue: &SendQueue) -> [i32; 5] {
        [PrevSwPi, SigPi, Available, Unsignaled, HwCi].map(|counter| queue.counter(counter))
    }

    fn post_many(queue: &mut SendQueue, sends: usize, blocks: u16) {
        for _ in 0..sends {
            queue.post(blocks, false);
        }
    }

    #[test]
    fn the_sixty_fifth_send_is_signalled() {
        let mut queue = SendQueue::new(Transport::RcMlx5, 31337);
        post_many(&mut queue, 64, 1);
        assert_eq!((shown(&queue), queue.owed()), ([63, 31337, 952, 64, 65535], false));
        queue.keepalive();
        assert_eq!((shown(&queue), queue.owed()), ([64, 64, 951, 0, 65535], true));
    }

    #[test]
    fn the_mark_signals_the_next_send_across_the_wrap() {
        let mut queue = SendQueue::new(Transport::RcMlx5, 0);
        queue.run_to(65533);
        queue.post(4, false);
        queue.run_low_on_credits();
        assert_eq!((shown(&queue), queue.owed()), ([65534, 65533, 1015, 65535, 65533], false));
        queue.post(1, false);
        assert_eq!((shown(&queue), queue.owed()), ([2, 2, 1011, 0, 65533], true));
    }

    /// The figures are those that real UCX 1.13 and 1.22 show on Soft-RoCE.
    #[test]
    fn verbs_rests_and_fills_up_as_real_ucx_does() {
        let mut queue = SendQueue::new(Transport::RcVerbs, 0);
        post_many(&mut queue, 65 + 26, 1);
        queue.drain();
        assert_eq!([Available, Unsignaled].map(|counter| queue.counter(counter)), [230, 26]);
        post_many(&mut queue, 1000, 1);
        assert_eq!([Available, Unsignaled].map(|counter| queue.counter(counter)), [0, 61]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn credits_stay_in_range_and_only_completions_move_the_consumer(
            start: u16,
            steps in prop::collection::vec((0..8u16, prop::bool::weighted(0.1)), 0..400),
        ) {
            let mut queue = SendQueue::new(Transport::RcMlx5, 0).with_capacity(56);
            queue.run_to(start);
            for (blocks, signal) in steps {
                let before = queue.counter(HwCi);
                let completed = blocks == 0 && queue.complete();
                queue.post(blocks, signal);
                prop_assert_eq!(queue.counter(HwCi) != before, completed);
                prop_assert!((-3..=56).contains(&queue.counter(Available)));
                prop_assert_eq!(queue.owed(), queue.counter(SigPi) != queue.counter(HwCi));
            }
        }
    }
}
