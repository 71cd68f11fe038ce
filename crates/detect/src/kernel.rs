//! What the kernel has shown of a process's QPs.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use model::report::KernelQp;
use model::units::{QpNum, Time};

use crate::keepalive::Keepalives;

const CONNECTED_KINDS: [&str; 3] = ["RC", "UC", "XRC_INI"];
const PSN_MASK: u32 = (1 << 24) - 1;
/// No retransmission takes a sequence number further back than this.
const LONGEST_RETRANSMISSION: u32 = 1 << 18;
/// QPs that the kernel does not show and that are remembered as such.
const MOST_UNSHOWN: usize = 64;

#[derive(Default)]
pub struct KernelView {
    /// By device, then by number.
    shown: BTreeMap<String, BTreeMap<QpNum, ShownQp>>,
    /// Asked for in vain, as QPs made through DEVX are.
    unshown: Vec<(String, QpNum)>,
}

pub struct ShownQp {
    qp: KernelQp,
    /// The latest answer, and the one before.
    seen: Time,
    seen_before: Option<Time>,
    sending: Direction,
    receiving: Direction,
    error_since: Option<Time>,
    error_reported: bool,
}

/// A QP's packets in one direction.
#[derive(Default)]
struct Direction {
    /// The furthest that its sequence number has been, as a retransmission takes it back.
    furthest: Option<u32>,
    keepalives: Keepalives,
}

/// Whether a QP has had more than keepalives between two answers.
#[derive(Clone, Copy, Default)]
pub struct Movement {
    pub sent: bool,
    pub received: bool,
}

impl Direction {
    /// How far the sequence number has gone beyond where it ever was.
    fn advance(&mut self, psn: Option<u32>, is_ready: bool) -> u32 {
        let ahead = psn.zip(self.furthest).map_or(0, |(psn, furthest)| psn.wrapping_sub(furthest) & PSN_MASK);
        let has_gone_back = ahead >= PSN_MASK - LONGEST_RETRANSMISSION;
        if !has_gone_back || !is_ready {
            self.furthest = psn;
        }
        if is_ready && !has_gone_back { ahead } else { 0 }
    }
}

impl ShownQp {
    fn new(now: Time, qp: &KernelQp) -> Self {
        Self {
            qp: qp.clone(),
            seen: now,
            seen_before: None,
            sending: Direction { furthest: qp.sq_psn, ..Direction::default() },
            receiving: Direction { furthest: qp.rq_psn, ..Direction::default() },
            error_since: (qp.state == "ERR").then_some(now),
            error_reported: false,
        }
    }

    fn take(&mut self, now: Time, qp: &KernelQp, has_keepalives: bool) -> Movement {
        let (is_ready, before) = (self.qp.state == "RTS" && qp.state == "RTS", self.seen);
        let has_moved = |direction: &mut Direction, psn| match direction.advance(psn, is_ready) {
            packets if has_keepalives => direction.keepalives.are_exceeded(packets, before, now),
            packets => packets > 0,
        };
        let sent = has_moved(&mut self.sending, qp.sq_psn);
        let received = has_moved(&mut self.receiving, qp.rq_psn);
        self.error_since = (qp.state == "ERR").then(|| self.error_since.unwrap_or(now));
        self.error_reported &= self.error_since.is_some();
        (self.qp, self.seen_before, self.seen) = (qp.clone(), Some(before), now);
        Movement { sent, received }
    }

    pub fn qp(&self) -> &KernelQp {
        &self.qp
    }

    pub fn is_in_error(&self) -> bool {
        self.error_since.is_some()
    }

    /// Whether it has been in the error state for this long, and that has not been reported.
    pub fn has_unreported_error(&self, limit: Duration) -> bool {
        !self.error_reported && self.error_since.is_some_and(|since| self.seen - since >= limit)
    }

    pub fn has_reported_error(&self) -> bool {
        self.error_reported
    }

    /// Whether two answers have come since then, so that movement would have shown.
    pub fn was_compared_after(&self, time: Time) -> bool {
        self.seen_before > Some(time)
    }
}

impl KernelView {
    pub fn all(&self) -> impl Iterator<Item = &ShownQp> {
        self.shown.values().flat_map(BTreeMap::values)
    }

    pub fn get(&self, device: &str, number: QpNum) -> Option<&ShownQp> {
        self.shown.get(device)?.get(&number)
    }

    pub fn take(&mut self, now: Time, qp: &KernelQp, has_keepalives: bool) -> Movement {
        let on_device = self.shown.entry(qp.device.clone()).or_default();
        match on_device.get_mut(&qp.qp_num) {
            Some(shown) => shown.take(now, qp, has_keepalives),
            None => {
                on_device.insert(qp.qp_num, ShownQp::new(now, qp));
                Movement::default()
            }
        }
    }

    /// Forgets the QPs of a device that a list of all of them lacks.
    pub fn keep_only(&mut self, device: &str, listed: &HashSet<QpNum>) {
        if let Some(shown) = self.shown.get_mut(device) {
            shown.retain(|number, _| listed.contains(number));
        }
    }

    pub fn note_unshown(&mut self, device: &str, number: QpNum) {
        self.shown.get_mut(device).and_then(|shown| shown.remove(&number));
        self.unshown.truncate(MOST_UNSHOWN);
        self.unshown.insert(0, (device.to_owned(), number));
    }

    pub fn is_unshown(&self, device: &str, number: QpNum) -> bool {
        self.unshown.iter().any(|unshown| unshown.0 == device && unshown.1 == number)
    }

    pub fn note_error_reported(&mut self, qp: &KernelQp) {
        if let Some(shown) = self.shown.get_mut(&qp.device).and_then(|shown| shown.get_mut(&qp.qp_num)) {
            shown.error_reported = true;
        }
    }

    /// What was last shown stands, but no longer tells of traffic or its absence.
    pub fn lose_track(&mut self, device: &str) {
        let on_device = self.shown.get_mut(device).into_iter().flat_map(BTreeMap::values_mut);
        on_device.for_each(|shown| shown.seen_before = None);
    }

    /// When its connected QPs were last compared with an earlier answer. A UD QP alone says nothing of a process:
    /// the kernel shows UCX's, and leaves out the RC and DC QPs that UCX makes through DEVX.
    pub fn compared(&self) -> Option<Time> {
        let connected = self.all().filter(|shown| CONNECTED_KINDS.contains(&shown.qp.kind.as_str()));
        let compared = connected.filter(|shown| shown.seen_before.is_some() && shown.qp.sq_psn.is_some());
        compared.map(|shown| shown.seen).max()
    }
}
