//! Turns what was read from one process's tree into observations. Pure, so a recording decodes as the live read did.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use model::observation::{
    Connection, LastSend, ListedGroup, Observation, QueueCoverage, QueueNames, QueueUpdate, Seen, Snapshot,
};
use model::report::{Method, Peer, Transport};
use model::units::{QpNum, Time};

use super::history::History;
use super::length::QueueLength;
use super::raw::{Counters, Fault, Iface, Name, Reading, Sample, TreeRead};
use super::rules;

const MADE_DURING_A_LISTING: &str = "a QP that was made while UCX added others to its tree";
const KEEPALIVE_DCI: &str = "the DCI that sends keepalives, which UCX before 1.18 has and does not publish";

#[derive(Default)]
pub struct Decoder {
    ifaces: Vec<KnownIface>,
    workers: usize,
}

struct KnownIface {
    listed: Arc<Iface>,
    /// The position of its first queue in the listing.
    first: u32,
    queues: Vec<KnownQueue>,
    length: QueueLength,
    has_rc_verbs: bool,
}

#[derive(Clone, Copy, Default)]
struct KnownQueue {
    history: History,
    number: Option<QpNum>,
    /// The last sweep read it from memory.
    swept: bool,
}

impl QueueNames for Iface {
    fn path(&self, at: usize) -> String {
        self.queues[at].below(&self.dir)
    }

    fn transport(&self, at: usize) -> Option<Transport> {
        self.queues[at].is_dci().then_some(Transport::DcMlx5)
    }
}

impl Decoder {
    pub fn decode(&mut self, now: Time, read: &TreeRead) -> QueueUpdate {
        if read.listed {
            self.workers = read.workers;
        }
        let listing = read.listing.as_ref().map(|listing| self.relist(listing));
        if read.swept {
            self.ifaces.iter_mut().flat_map(|iface| &mut iface.queues).for_each(|queue| queue.swept = false);
        }
        let last_sends: HashMap<_, _> = read.last_sends.iter().copied().collect();
        let mut observations = Vec::with_capacity(read.samples.len());
        let mut iface = 0;
        for sample in &read.samples {
            // Samples come in runs of one interface.
            if !self.ifaces.get(iface).is_some_and(|iface| iface.has(sample.queue)) {
                iface = self.ifaces.partition_point(|iface| iface.first <= sample.queue).saturating_sub(1);
            }
            if let Some(iface) = self.ifaces.get_mut(iface).filter(|iface| iface.has(sample.queue)) {
                let last_send = last_sends.get(&sample.queue).copied().unwrap_or_default();
                iface.take(now, sample, last_send, read.vouched, &mut observations);
            }
        }
        for (at, iface) in (0..).zip(&mut self.ifaces).filter(|(_, iface)| iface.has_rc_verbs) {
            let gauge = read.gauges.iter().find(|(of, _)| *of == at).map(|(_, gauge)| *gauge);
            iface.learn_length(gauge, &mut observations);
        }
        let targets = read.targets.iter().filter_map(|&(position, peer)| self.connection(position, peer)).collect();
        let coverage = self.coverage(read);
        QueueUpdate { listed: read.listed, listing, observations, coverage, targets, ..QueueUpdate::default() }
    }

    /// How many groups and queues the last listing had.
    pub fn size(&self) -> (u32, u32) {
        (self.ifaces.len() as u32, self.ifaces.iter().map(|iface| iface.queues.len() as u32).sum())
    }

    /// The device and the number of each QP of which both are known.
    pub fn numbers(&self) -> HashSet<(&str, QpNum)> {
        let of_ifaces = self.ifaces.iter().map(|iface| (iface.listed.device.as_deref(), &iface.queues));
        of_ifaces.flat_map(|(device, queues)| queues.iter().filter_map(move |queue| device.zip(queue.number))).collect()
    }

    fn connection(&self, position: u32, peer: Peer) -> Option<Connection> {
        let iface = self.ifaces.iter().find(|iface| iface.has(position))?;
        let qp_num = iface.queues[(position - iface.first) as usize].number?;
        Some(Connection { device: iface.listed.device.clone()?, qp_num, peer })
    }

    fn coverage(&self, read: &TreeRead) -> QueueCoverage {
        let has_pooled_dcis =
            self.ifaces.iter().any(|iface| iface.listed.queues.first().is_some_and(Name::is_pooled_dci));
        let unlisted =
            [read.may_lack_a_queue.then_some(MADE_DURING_A_LISTING), has_pooled_dcis.then_some(KEEPALIVE_DCI)];
        QueueCoverage {
            direct: self.ifaces.iter().flat_map(|iface| &iface.queues).any(|queue| queue.swept),
            fallback: read.fallback.clone(),
            unlisted: unlisted.into_iter().flatten().collect(),
            may_lack_a_queue: read.may_lack_a_queue,
            pollers: self.workers,
            verbs: None,
        }
    }

    /// Carries what is known over to a new listing.
    fn relist(&mut self, listing: &[Iface]) -> Vec<ListedGroup> {
        let old_ifaces = std::mem::take(&mut self.ifaces);
        let mut by_dir: HashMap<_, _> = (0..).zip(&old_ifaces).map(|(at, old)| (&old.listed.dir, (at, old))).collect();
        let (mut groups, mut first) = (Vec::new(), 0);
        for listed in listing {
            let (previous, old) =
                by_dir.remove(&listed.dir).filter(|(_, old)| old.listed.device == listed.device).unzip();
            let (iface, queues) = KnownIface::new(listed, first, old);
            first += queues.len() as u32;
            groups.push(ListedGroup {
                names: iface.listed.clone(),
                device: listed.device.clone(),
                // One call to `ucp_worker_progress` polls all the interfaces of a worker.
                poller: listed.dir.split("/iface/").next().map(str::to_owned),
                previous,
                queues,
            });
            self.ifaces.push(iface);
        }
        groups
    }
}

impl KnownIface {
    /// Also gives each queue's position in the listing before, unless it is new.
    fn new(listed: &Iface, first: u32, old: Option<&Self>) -> (Self, Vec<Option<u32>>) {
        let mut known = HashMap::new();
        if let Some(old) = old {
            known.extend(old.listed.queues.iter().zip((old.first..).zip(old.queues.iter().copied())));
        }
        let (previous, queues) = listed
            .queues
            .iter()
            .map(|name| known.remove(name).map_or((None, KnownQueue::default()), |(at, queue)| (Some(at), queue)))
            .unzip();
        let length = old.map(|old| old.length.clone()).unwrap_or_default();
        let has_rc_verbs = old.is_some_and(|old| old.has_rc_verbs);
        (Self { listed: Arc::new(listed.clone()), first, queues, length, has_rc_verbs }, previous)
    }

    #[inline(always)]
    fn has(&self, position: u32) -> bool {
        (position.wrapping_sub(self.first) as usize) < self.queues.len()
    }

    #[inline(always)]
    fn take(
        &mut self,
        now: Time,
        sample: &Sample,
        last_send: LastSend,
        vouched: bool,
        observations: &mut Vec<Observation>,
    ) {
        let at = (sample.queue - self.first) as usize;
        let (queue, is_dci) = (&mut self.queues[at], self.listed.queues[at].is_dci());
        let replaced = queue.is_replaced_by(sample, is_dci);
        if replaced || sample.reading.is_closed() {
            *queue = KnownQueue::default();
        }
        queue.number = queue.number.or(sample.number);
        queue.swept |= sample.method == Method::Direct;
        let before = queue.history;
        let seen = match (queue.history.take(now, sample.reading), sample.reading) {
            (Some(counters), _) => {
                self.has_rc_verbs |= matches!(counters, Counters::RcVerbs { .. });
                let has_learned = queue.history.has_signalled() != before.has_signalled();
                if let Some(last) = before.last().filter(|_| has_learned) {
                    observations.push(reassessed(sample.queue, queue.history.assess(last, is_dci, &self.length)));
                }
                Seen::Counters(Snapshot { last_send, ..queue.history.assess(counters, is_dci, &self.length) })
            }
            (None, Reading::Dormant) => Seen::Dormant,
            (None, Reading::Failed(Fault::Vanished)) => Seen::Vanished,
            (None, Reading::Failed(fault)) => Seen::Unreadable(fault.to_string()),
            (None, Reading::Unmoved | Reading::Counters(_)) => return,
        };
        let Sample { queue, method, number, .. } = *sample;
        let confirmed = method == Method::Vfs || vouched;
        observations.push(Observation { queue, method, confirmed, replaced, number, seen });
    }

    /// What rc_verbs counters mean depends on the queues' length, so a change of that reassesses them all.
    fn learn_length(&mut self, gauge: Option<i32>, observations: &mut Vec<Observation>) {
        let before = (self.length.at_least(), self.length.is_default());
        self.length.learn(self.queues.iter().map(|queue| queue.history.credits()), gauge);
        if before == (self.length.at_least(), self.length.is_default()) {
            return;
        }
        for (position, KnownQueue { history, .. }) in (self.first..).zip(&self.queues) {
            if let Some(last @ Counters::RcVerbs { .. }) = history.last() {
                observations.push(reassessed(position, history.assess(last, false, &self.length)));
            }
        }
    }
}

impl KnownQueue {
    #[inline(always)]
    fn is_replaced_by(&self, sample: &Sample, is_dci: bool) -> bool {
        let is_renumbered = self.number.zip(sample.number).is_some_and(|(known, read)| known != read);
        match (self.history.last(), sample.reading) {
            (Some(last), Reading::Counters(counters)) if is_dci => is_renumbered || rules::was_reset(last, counters),
            _ => is_renumbered,
        }
    }
}

fn reassessed(queue: u32, snapshot: Snapshot) -> Observation {
    let seen = Seen::Reassessed(snapshot);
    Observation { queue, method: Method::Vfs, confirmed: false, replaced: false, number: None, seen }
}
