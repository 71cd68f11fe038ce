//! One QP of the mlx5 provider. Its structure is private, so its queues are found by their shape.

use model::report::Peer;
use model::units::Index;

use super::completions::{Completion, CompletionQueues};
use super::mlx5_completions;
use super::public::{Kind, Qp};
use super::raw::{Counters, MOST_RECEIVES_ON_DEMAND, Name, QpError, Sends};
use crate::memory::{Fields, Memory};
use crate::mlx5_request::{BLOCK, Request};

/// `struct mlx5_qp` is searched this far from its `ibv_qp`.
const WINDOW: usize = 1280;
/// The fields of `struct mlx5_wq`, whose order has never changed.
const CAPACITY: usize = 28;
const MOST_REQUESTS: usize = 32;
const HEAD: usize = 36;
const TAIL: usize = 40;
const BLOCKS_POSTED: usize = 44;
const END: usize = 64;
const QUEUE_SIZE: usize = 80;
/// The send queue follows its ring's address, and is followed by its doorbell record's. The receive queue is at one
/// of these distances from that.
const TO_RECEIVE_QUEUE: [usize; 4] = [8, 16, 24, 32];
const LARGEST_CAPACITY: u32 = 1 << 15;

/// The offsets of the two queues from the `ibv_qp`.
#[derive(Clone, Copy)]
struct Layout {
    send: usize,
    receive: Option<usize>,
}

/// The provider's own counters. `head` and `tail` count the requests that were posted, and that were polled.
#[derive(Clone, Copy, PartialEq)]
struct State {
    qp: Qp,
    ring: u64,
    capacity: u32,
    doorbell: u64,
    head: u32,
    tail: u32,
    blocks_posted: u32,
    receive_head: u32,
    receive_tail: u32,
}

/// The index of a pending request, and whether it asks for a completion.
type Pending = (u16, bool);

pub struct Mlx5Qp {
    name: Name,
    layout: Layout,
    last: Option<(State, Counters)>,
    /// It owed a completion in two samples, with nothing polled in between.
    has_waited: bool,
    /// Newest first, as of `last`. Kept while they owe a completion.
    pending: Option<Vec<Pending>>,
    /// For UD and DC: where the oldest of those is to go.
    target: Option<Peer>,
    is_bypassed: bool,
}

fn queue_at(bytes: &[u8], at: usize) -> Option<(u32, u32, u32)> {
    let (capacity, head, tail) = (bytes.u32_at(at + CAPACITY)?, bytes.u32_at(at + HEAD)?, bytes.u32_at(at + TAIL)?);
    let has_room = (1..=capacity).contains(&bytes.u32_at(at + MOST_REQUESTS)?);
    // Its first field points to the ids of its requests.
    let is_allocated = bytes.u64_at(at)? > u64::from(LARGEST_CAPACITY);
    (capacity.is_power_of_two() && capacity <= LARGEST_CAPACITY && has_room && is_allocated)
        .then_some((capacity, head, tail))
}

impl State {
    fn parse(bytes: &[u8], Layout { send, receive }: Layout) -> Option<Self> {
        let (capacity, head, tail) = queue_at(bytes, send)?;
        let ring = bytes.u64_at(send - 8)?;
        if bytes.u64_at(send + END)?.checked_sub(ring)? != u64::from(capacity) * BLOCK as u64 {
            return None;
        }
        let (_, receive_head, receive_tail) = receive.map_or(Some((0, 0, 0)), |at| queue_at(bytes, at))?;
        let (doorbell, blocks_posted) = (bytes.u64_at(send + QUEUE_SIZE)?, bytes.u32_at(send + BLOCKS_POSTED)?);
        Some(Self {
            qp: Qp::parse(bytes)?,
            ring,
            capacity,
            doorbell,
            head,
            tail,
            blocks_posted,
            receive_head,
            receive_tail,
        })
    }

    /// What the provider's counters alone show.
    fn counters(&self, sends: Sends) -> Counters {
        Counters {
            posted: Index(self.head as u16).back(1),
            completed: Index(self.tail as u16).back(1),
            unsignalled: 0,
            sends,
            received: Index(self.receive_tail as u16),
            receives: self.receive_head.wrapping_sub(self.receive_tail) as u16,
        }
    }

    /// Reads the ring backwards. A request's first block is known by its own index and its QP's number.
    fn pending_requests(&self, memory: &Memory) -> Option<(Vec<Pending>, Option<Request>)> {
        const BLOCKS_AT_A_TIME: u32 = 64;

        let wanted = Some(self.head.wrapping_sub(self.tail)).filter(|count| *count <= self.capacity)? as usize;
        let (mut pending, mut oldest, mut end) = (Vec::with_capacity(wanted), None, self.blocks_posted);
        while pending.len() < wanted && self.blocks_posted.wrapping_sub(end) < self.capacity {
            let last_slot = end.wrapping_sub(1) % self.capacity;
            let count = BLOCKS_AT_A_TIME.min(last_slot + 1).min(4 * wanted as u32);
            let bytes =
                memory.read(self.ring + u64::from(last_slot + 1 - count) * BLOCK as u64, count as usize * BLOCK);
            end = end.wrapping_sub(count);
            for (at, block) in bytes.as_chunks().0.iter().enumerate().rev() {
                let request = Request(*block);
                let is_first_block =
                    request.index() == end.wrapping_add(at as u32) as u16 && request.qp_num() == self.qp.number.0;
                if is_first_block && pending.len() < wanted {
                    pending.push((request.index(), request.is_signalled()));
                    oldest = Some(request);
                }
            }
        }
        (pending.len() == wanted).then_some((pending, oldest))
    }
}

impl Mlx5Qp {
    /// `None` for a layout that is not known, and for a QP without a send queue.
    pub fn learn(memory: &Memory, name: Name) -> Option<Self> {
        let bytes = memory.read(name.address, WINDOW);
        let send =
            (64..WINDOW).step_by(8).find(|&send| State::parse(&bytes, Layout { send, receive: None }).is_some())?;
        let receive =
            TO_RECEIVE_QUEUE.iter().map(|it| send + QUEUE_SIZE + it).find(|&at| queue_at(&bytes, at).is_some());
        let layout = Layout { send, receive };
        Some(Self { name, layout, last: None, has_waited: false, pending: None, target: None, is_bypassed: false })
    }

    /// Whether another library, such as UCX, writes its requests and rings its doorbell.
    pub fn is_bypassed(&self) -> bool {
        self.is_bypassed
    }

    pub fn target(&self) -> Option<Peer> {
        self.target
    }

    /// Gives the QP that is at its address now, and its counters unless its parts disagree.
    pub fn sample(&mut self, memory: &Memory, queues: &mut CompletionQueues) -> (Option<Qp>, Option<Counters>) {
        let mut buffer = [0; WINDOW + 2 * QUEUE_SIZE];
        let length = self.layout.receive.unwrap_or(self.layout.send + 8) + QUEUE_SIZE;
        let bytes = memory.read_into(self.name.address, &mut buffer[..length.min(WINDOW + 2 * QUEUE_SIZE)]);
        let state = State::parse(bytes, self.layout).filter(|state| state.qp.number == self.name.number);
        let counters = state.and_then(|state| self.counters(memory, state, queues));
        (Qp::parse(bytes), counters)
    }

    fn counters(&mut self, memory: &Memory, state: State, queues: &mut CompletionQueues) -> Option<Counters> {
        let has_polled = self.last.is_some_and(|(last, _)| last.tail != state.tail);
        if self.last.is_none_or(|(last, _)| last != state) {
            (self.pending, self.target) = (None, None);
        }
        let counters = match self.last {
            Some((last, counters)) if last == state && is_settled(&state, &counters) => counters,
            _ if has_polled && !self.has_waited => state.counters(Sends::Moving),
            _ => match self.examine(memory, &state, has_polled && self.has_waited, queues) {
                Some(counters) => counters,
                // The parts of a queue in use are never read at the same moment.
                None if self.last.is_none_or(|(last, _)| last != state) => state.counters(Sends::Moving),
                None => return None,
            },
        };
        let was_owed = self.last.is_some_and(|(_, last)| last.sends == Sends::Owed);
        let has_failed = matches!(counters.sends, Sends::Failed { .. });
        self.has_waited = has_failed || was_owed && counters.sends == Sends::Owed && !has_polled;
        self.last = Some((state, counters));
        Some(counters)
    }

    /// Checks the doorbell record, and matches the pending requests with the completion queue.
    fn examine(
        &mut self,
        memory: &Memory,
        state: &State,
        wait_has_ended: bool,
        queues: &mut CompletionQueues,
    ) -> Option<Counters> {
        let record = memory.array::<8>(state.doorbell)?;
        let told_to_hardware = u32::from_be_bytes(record.array_at(4)?) as u16;
        if told_to_hardware != state.blocks_posted as u16 {
            self.is_bypassed = state.blocks_posted == 0 && self.last.is_some_and(|(last, _)| last == *state);
            return None;
        }
        let (mut counters, qp) = (state.counters(Sends::NothingOwed), state.qp);
        if (1..=MOST_RECEIVES_ON_DEMAND).contains(&counters.receives) {
            let completions = queues.get(memory, qp.receive_cq, || mlx5_completions::ring(memory, qp.receive_cq))?;
            let arrived = completions.waiting(qp.number).filter(|entry| !entry.is_send).count() as u16;
            counters.receives = counters.receives.saturating_sub(arrived);
        }
        if state.blocks_posted == 0 && state.head == 0 {
            return Some(counters);
        }

        let completions = queues.get(memory, qp.send_cq, || mlx5_completions::ring(memory, qp.send_cq))?;
        let is_recent =
            |entry: &Completion| u32::from((state.blocks_posted as u16).wrapping_sub(entry.index)) <= state.capacity;
        match completions.failure(memory, qp.number, wait_has_ended, is_recent) {
            Some(Sends::Failed { error: QpError::Flushed, .. }) | None if qp.is_halted => return Some(counters),
            Some(sends) => return Some(Counters { sends, ..counters }),
            None => {}
        }
        if self.pending.is_none() {
            let (pending, oldest) = state.pending_requests(memory)?;
            self.target = oldest.filter(|_| qp.kind != Kind::Connected).map(|request| request.destination());
            self.pending = Some(pending);
        }
        let pending = self.pending.as_deref()?;
        let newest_completion = completions.waiting(qp.number).filter(|entry| entry.is_send).last();
        let unfinished = match newest_completion {
            Some(entry) => &pending[..pending.iter().position(|(index, _)| *index == entry.index)?],
            None => pending,
        };
        counters.completed = counters.posted.back(unfinished.len() as u16);
        counters.unsignalled = unfinished.iter().take_while(|(_, is_signalled)| !is_signalled).count() as u16;
        if usize::from(counters.unsignalled) < unfinished.len() {
            counters.sends = Sends::Owed;
        } else if newest_completion.is_some() {
            counters.sends = Sends::Unpolled;
        } else if wait_has_ended && !completions.has_send_of(qp.number) {
            counters.sends = Sends::Overwritten;
        }
        Some(counters)
    }
}

/// Whether nothing but the program can change what the queue shows. One that has had no send may be another library's.
fn is_settled(state: &State, counters: &Counters) -> bool {
    let awaits_a_message =
        counters.sends == Sends::NothingOwed && (1..=MOST_RECEIVES_ON_DEMAND).contains(&counters.receives);
    let has_ended =
        matches!(counters.sends, Sends::NothingOwed | Sends::Overwritten | Sends::Failed { polled: true, .. });
    has_ended && !awaits_a_message && state.blocks_posted != 0
}
