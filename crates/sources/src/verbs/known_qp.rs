//! One QP over time: whether it is reported, whichever provider it has.

use std::collections::BTreeSet;

use model::report::Peer;

use super::completions::CompletionQueues;
use super::contexts::Provider;
use super::fork::{Origin, Ownership};
use super::mlx5::Mlx5Qp;
use super::public::{Kind, Qp};
use super::raw::{Counters, Gap, Name, Sends};
use super::rxe::{Mapped, RxeQp};
use crate::memory::Memory;
use model::units::Index;

enum Queues {
    Mlx5(Box<Mlx5Qp>),
    Rxe(RxeQp),
    /// It has no send queue, or a layout that is not known.
    NotFound,
}

pub struct KnownQp {
    name: Name,
    context: u64,
    kind: Kind,
    queues: Queues,
    ownership: Ownership,
    /// Those of the latest sample.
    counters: Option<Counters>,
    /// It has had a send through libibverbs.
    is_used: bool,
}

impl KnownQp {
    /// `None` unless there is a QP of `context` at the address. `rings` are those that the process has mapped.
    pub fn learn(
        memory: &Memory,
        address: u64,
        (context, provider): (u64, Provider),
        rings: &BTreeSet<Mapped>,
        origin: &Origin,
    ) -> Option<Self> {
        let qp = Qp::read(memory, address, context)?;
        let name = Name { address, number: qp.number };
        let queues = match provider {
            Provider::Mlx5 => Mlx5Qp::learn(memory, name).map_or(Queues::NotFound, |qp| Queues::Mlx5(Box::new(qp))),
            Provider::Rxe => Queues::Rxe(RxeQp::learn(memory, name, &qp, rings)?),
        };
        let ownership = origin.ownership(name, context);
        Some(Self { name, context, kind: qp.kind, queues, ownership, counters: None, is_used: false })
    }

    /// Says whether it is still there.
    pub fn sample(&mut self, memory: &Memory, completion_queues: &mut CompletionQueues) -> bool {
        let (qp, counters) = match &mut self.queues {
            Queues::Mlx5(qp) if !qp.is_bypassed() => qp.sample(memory, completion_queues),
            Queues::Rxe(qp) => qp.sample(memory, completion_queues),
            Queues::Mlx5(_) | Queues::NotFound => (Qp::read(memory, self.name.address, self.context), None),
        };
        let position = |counters: Counters| (counters.posted, counters.received);
        if self.counters.zip(counters).is_some_and(|(before, now)| position(before) != position(now)) {
            self.ownership = Ownership::Own;
        }
        self.is_used |= counters.is_some_and(|counters| counters.posted != Index::BEFORE_FIRST);
        self.counters = counters;
        qp.is_some_and(|qp| qp.context == self.context && qp.number == self.name.number)
    }

    /// Beside UCX, a QP with no sends so far may be UCX's, and so is one for datagrams.
    pub fn is_reported(&self, beside_ucx: bool) -> bool {
        let may_be_of_ucx = beside_ucx && (!self.is_used || self.kind == Kind::Datagram);
        let is_readable = self.gap().is_none() && !matches!(self.queues, Queues::NotFound);
        is_readable && self.ownership != Ownership::Inherited && !may_be_of_ucx
    }

    pub fn gap(&self) -> Option<Gap> {
        match &self.queues {
            Queues::Mlx5(qp) if qp.is_bypassed() => Some(Gap::Bypassed),
            // A DC target has no send queue.
            Queues::NotFound if self.kind != Kind::OfTheProvider => Some(Gap::UnknownLayout),
            _ => None,
        }
    }

    pub fn name(&self) -> Name {
        self.name
    }

    pub fn counters(&self) -> Option<Counters> {
        let counters = self.counters?;
        let may_be_a_copy = self.ownership == Ownership::Unknown && counters.sends != Sends::NothingOwed;
        Some(if may_be_a_copy { Counters { sends: Sends::MayBeACopy, ..counters } } else { counters })
    }

    pub fn target(&self) -> Option<Peer> {
        if let Queues::Mlx5(qp) = &self.queues { qp.target() } else { None }
    }

    /// On rxe.
    pub fn send_ring(&self) -> Option<Mapped> {
        if let Queues::Rxe(qp) = &self.queues { Some(qp.send_ring()) } else { None }
    }
}
