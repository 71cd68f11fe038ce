//! The QPs of Soft-RoCE. The kernel fixes the layout of their rings, which the process maps from the device.

use std::collections::BTreeSet;

use model::units::Index;
use procfs::process::{MMPermissions, MemoryMap};

use super::completions::{Completion, CompletionQueues, Ring};
use super::public::Qp;
use super::raw::{Counters, Name, QpError, Sends};
use crate::memory::{Fields, Memory, file_name};

/// The provider's structures are searched this far for their rings.
const WINDOW: usize = 640;
/// A ring's header.
const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const ENTRIES: usize = 384;
/// In a send request, once the kernel has sent it.
const LAST_PACKET_NUMBER: u64 = 168;

/// A ring as the provider notes it: its offset in the device, which is never given out again, and its address.
pub type Mapped = (u64, u64);

pub fn mapped_rings(mappings: &[MemoryMap]) -> BTreeSet<Mapped> {
    let is_ring = |mapping: &&MemoryMap| {
        let is_shared = mapping.perms == MMPermissions::READ | MMPermissions::WRITE | MMPermissions::SHARED;
        is_shared && file_name(mapping).is_some_and(|name| name.starts_with("uverbs"))
    };
    mappings.iter().filter(is_ring).map(|mapping| (mapping.offset, mapping.address.0)).collect()
}

/// The rings that the structure at `address` notes, in order.
fn rings_of(memory: &Memory, address: u64, mapped: &BTreeSet<Mapped>) -> Vec<Mapped> {
    let bytes = memory.read(address, WINDOW);
    let noted = (0..WINDOW).step_by(8).filter_map(|at| bytes.u64_at(at).zip(bytes.u64_at(at + 16)));
    noted.filter(|ring| mapped.contains(ring)).collect()
}

struct Header {
    stride: u32,
    entries: u32,
    producer: u32,
    consumer: u32,
}

impl Header {
    fn read(memory: &Memory, ring: u64) -> Option<Self> {
        let bytes = memory.array::<ENTRIES>(ring)?;
        let stride = 1 << bytes.u32_at(0).filter(|shift| (4..=12).contains(shift))?;
        let entries = bytes.u32_at(4)?.checked_add(1).filter(|entries| entries.is_power_of_two())?;
        Some(Self { stride, entries, producer: bytes.u32_at(PRODUCER)?, consumer: bytes.u32_at(CONSUMER)? })
    }

    fn distance(&self, from: u32, to: u32) -> u32 {
        to.wrapping_sub(from) % self.entries
    }

    fn filled(&self) -> u32 {
        self.distance(self.consumer, self.producer)
    }
}

pub struct RxeQp {
    name: Name,
    send_ring: Mapped,
    receive_ring: Option<u64>,
    completion_ring: u64,
    /// The send ring's consumer, and the packet number of the request before it. A short ring repeats its indices.
    last_completion: Option<(u32, u32)>,
    completed: Index,
    was_owed: bool,
}

impl RxeQp {
    /// `None` for a QP that has been freed, since its rings are no longer mapped.
    pub fn learn(memory: &Memory, name: Name, qp: &Qp, mapped: &BTreeSet<Mapped>) -> Option<Self> {
        let mut rings = rings_of(memory, name.address, mapped).into_iter();
        let receive_ring = if qp.shares_receives { None } else { Some(rings.next()?.1) };
        let (send_ring, completion_ring) = (rings.next()?, rings_of(memory, qp.send_cq, mapped).first()?.1);
        let completed = Index::BEFORE_FIRST;
        Some(Self { name, send_ring, receive_ring, completion_ring, last_completion: None, completed, was_owed: false })
    }

    pub fn send_ring(&self) -> Mapped {
        self.send_ring
    }

    /// Gives the QP that is at its address now, and its counters unless its parts disagree.
    pub fn sample(&mut self, memory: &Memory, queues: &mut CompletionQueues) -> (Option<Qp>, Option<Counters>) {
        let qp = memory.array::<64>(self.name.address).and_then(|bytes| Qp::parse(&bytes));
        (qp, qp.filter(|qp| qp.number == self.name.number).and_then(|qp| self.counters(memory, &qp, queues)))
    }

    /// The kernel takes a request off the ring when it is acknowledged, whether or not it asks for a completion.
    fn counters(&mut self, memory: &Memory, qp: &Qp, queues: &mut CompletionQueues) -> Option<Counters> {
        let sends = Header::read(memory, self.send_ring.1)?;
        let slot = u64::from(sends.distance(1, sends.consumer)) * u64::from(sends.stride);
        let packet = u32::from_ne_bytes(memory.array(self.send_ring.1 + ENTRIES as u64 + slot + LAST_PACKET_NUMBER)?);
        let before = self.last_completion.replace((sends.consumer, packet)).unwrap_or_default();
        let has_completed = before != (sends.consumer, packet);
        if has_completed {
            self.completed.0 = self.completed.0.wrapping_add(sends.distance(before.0, sends.consumer).max(1) as u16);
        }

        let wait_has_ended = self.was_owed && sends.filled() == 0;
        let completions = queues.get(memory, qp.send_cq, || completion_ring(memory, self.completion_ring))?;
        let state = match completions.failure(memory, qp.number, wait_has_ended, |_| true) {
            Some(Sends::Failed { error: QpError::Flushed, .. }) | None if qp.is_halted => Sends::NothingOwed,
            Some(failed) => failed,
            None if sends.filled() > 0 => Sends::Owed,
            None if completions.waiting(qp.number).any(|entry| entry.is_send) => Sends::Unpolled,
            None if wait_has_ended && !completions.has_send_of(qp.number) => Sends::Overwritten,
            None => Sends::NothingOwed,
        };
        self.was_owed = matches!(state, Sends::Owed | Sends::Overwritten | Sends::Failed { .. });
        let receives = self.receive_ring.and_then(|ring| Header::read(memory, ring));
        Some(Counters {
            posted: Index(self.completed.0.wrapping_add(sends.filled() as u16)),
            completed: self.completed,
            unsignalled: 0,
            sends: state,
            received: Index(receives.as_ref().map_or(0, |ring| ring.consumer as u16)),
            receives: receives.map_or(0, |ring| ring.filled() as u16),
        })
    }
}

fn completion_ring(memory: &Memory, address: u64) -> Option<Ring> {
    let header = Header::read(memory, address)?;
    let Header { stride, entries, consumer, .. } = header;
    Some(Ring {
        start: address + ENTRIES as u64,
        entries,
        stride,
        next: consumer,
        most_waiting: header.filled(),
        parse,
    })
}

/// A `struct ib_uverbs_wc`.
fn parse(entry: &[u8], _count: u32, _entries: u32) -> Option<Completion> {
    const IS_RECEIVE: u32 = 1 << 7;

    let error = match entry.u32_at(8)? {
        0 => None,
        5 => Some(QpError::Flushed),
        12 => Some(QpError::RetriesExceeded),
        13 => Some(QpError::ReceiverNotReady),
        10 => Some(QpError::RemoteAccess),
        7 | 9 | 11 | 16 => Some(QpError::Remote),
        _ => Some(QpError::Local),
    };
    let qp = entry.u32_at(28).filter(|number| *number != 0)?;
    Some(Completion { qp, is_send: entry.u32_at(12)? & IS_RECEIVE == 0, index: 0, error })
}
