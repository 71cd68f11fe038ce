//! What the kernel has shown of a process's QPs.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use super::Context;
use super::keepalive::Keepalives;
use super::process::Process;
use super::queue::Queue;
use super::sample::Counters;
use super::stall::Told;
use crate::report::{EventKind, KernelQp};
use crate::units::{QpNum, Time};

const CONNECTED_KINDS: [&str; 3] = ["RC", "UC", "XRC_INI"];
const PSN_MASK: u32 = (1 << 24) - 1;
/// QPs that the kernel does not show and that are remembered as such.
const MOST_UNSHOWN: usize = 64;

#[derive(Default)]
pub struct KernelView {
    /// By device, then by number.
    shown: BTreeMap<String, BTreeMap<QpNum, Shown>>,
    /// Asked for in vain, as QPs made through DEVX are.
    unshown: Vec<(String, QpNum)>,
}

pub struct Shown {
    pub qp: KernelQp,
    /// The latest answer, and the one before.
    seen: Time,
    seen_before: Option<Time>,
    /// The furthest that each sequence number has been, as a retransmission takes it back.
    furthest: [Option<u32>; 2],
    keepalives: [Keepalives; 2],
    error_since: Option<Time>,
    pub error_told: bool,
}

impl Shown {
    /// How far the send and the receive sequence numbers have gone beyond where they ever were.
    fn take(&mut self, now: Time, qp: &KernelQp) -> [u32; 2] {
        let mut advance = [0; 2];
        let ready = self.qp.state == "RTS" && qp.state == "RTS";
        for ((furthest, psn), advance) in self.furthest.iter_mut().zip([qp.sq_psn, qp.rq_psn]).zip(&mut advance) {
            let ahead = psn.zip(*furthest).map_or(0, |(psn, furthest)| psn.wrapping_sub(furthest) & PSN_MASK);
            // No retransmission goes back as far as this, so such a number has gone most of the way round.
            if ahead < PSN_MASK - (1 << 18) || !ready {
                (*furthest, *advance) = (psn, if ready { ahead } else { 0 });
            }
        }
        self.error_since = (qp.state == "ERR").then(|| self.error_since.unwrap_or(now));
        self.error_told &= self.error_since.is_some();
        (self.qp, self.seen_before, self.seen) = (qp.clone(), Some(self.seen), now);
        advance
    }

    pub fn in_error_for(&self) -> Option<Duration> {
        self.error_since.map(|since| self.seen - since)
    }
}

impl KernelView {
    pub fn all(&self) -> impl Iterator<Item = &Shown> {
        self.shown.values().flat_map(BTreeMap::values)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Shown> {
        self.shown.values_mut().flat_map(BTreeMap::values_mut)
    }

    /// What was last shown stands, but no longer tells of traffic or its absence.
    pub fn lose_track(&mut self, device: &str) {
        self.shown
            .get_mut(device)
            .into_iter()
            .flat_map(BTreeMap::values_mut)
            .for_each(|shown| shown.seen_before = None);
    }

    /// When its connected QPs were last compared with an earlier answer. A UD QP alone says nothing of a process:
    /// the kernel shows UCX's, and leaves out the RC and DC QPs that UCX makes through DEVX.
    pub fn compared(&self) -> Option<Time> {
        self.all()
            .filter(|shown| CONNECTED_KINDS.contains(&shown.qp.kind.as_str()))
            .filter(|shown| shown.seen_before.is_some() && shown.qp.sq_psn.is_some())
            .map(|shown| shown.seen)
            .max()
    }
}

impl Process {
    fn shown(&self, queue: &Queue) -> Option<&Shown> {
        self.kernel.shown.get(self.iface_of(queue).device.as_ref()?)?.get(&queue.number?)
    }

    pub fn kernel_qp(&self, queue: &Queue) -> Option<&KernelQp> {
        self.shown(queue).map(|shown| &shown.qp)
    }

    pub fn is_in_error(&self, queue: &Queue) -> bool {
        self.shown(queue).is_some_and(|shown| shown.error_since.is_some())
    }

    /// Whether asking the kernel about this queue is known to be in vain.
    pub fn kernel_is_silent_on(&self, queue: &Queue) -> bool {
        let key = self.iface_of(queue).device.as_ref().zip(queue.number);
        key.is_none_or(|key| self.kernel.unshown.iter().any(|(device, number)| (device, *number) == key))
    }

    /// Whether the kernel has had its chance to show movement since `since`.
    pub fn kernel_has_answered(&self, queue: &Queue, since: Time) -> bool {
        self.shown(queue).is_some_and(|shown| shown.seen_before > Some(since))
    }

    /// The QPs that the kernel shows and UCX's tree does not.
    pub fn kernel_only(&self) -> impl Iterator<Item = &Shown> {
        let mut own = HashSet::new();
        let mut unnumbered = false;
        for queue in self.queues.iter().take_while(|_| !self.kernel.shown.is_empty()) {
            own.extend(self.iface_of(queue).device.as_deref().zip(queue.number));
            unnumbered |= queue.number.is_none() && !queue.last.is_some_and(Counters::is_ud);
        }
        self.kernel.all().filter(move |shown| {
            !(own.contains(&(shown.qp.device.as_str(), shown.qp.qp_num)) || unnumbered && shown.qp.kind == "RC")
        })
    }

    pub fn take_device_qps(&mut self, device: &str, qps: &[&KernelQp], context: &mut Context) {
        let numbers: HashSet<_> = qps.iter().map(|qp| qp.qp_num).collect();
        if let Some(shown) = self.kernel.shown.get_mut(device) {
            shown.retain(|number, _| numbers.contains(number));
        }
        let moved = qps.iter().filter(|qp| self.take_shown(qp, context.now)).map(|qp| qp.qp_num).collect();
        self.acquit(device, &moved, context);
    }

    pub fn take_kernel_qp(&mut self, device: &str, number: QpNum, qp: Option<&KernelQp>, context: &mut Context) {
        let moved = qp.filter(|qp| self.take_shown(qp, context.now)).map(|_| number).into_iter().collect();
        if qp.is_none() {
            self.kernel.shown.get_mut(device).and_then(|shown| shown.remove(&number));
            self.kernel.unshown.truncate(MOST_UNSHOWN);
            self.kernel.unshown.insert(0, (device.to_owned(), number));
        }
        self.acquit(device, &moved, context);
    }

    /// Says whether the QP sent more than keepalives between two answers.
    fn take_shown(&mut self, qp: &KernelQp, now: Time) -> bool {
        let shown = self.kernel.shown.entry(qp.device.clone()).or_default();
        let Some(shown) = shown.get_mut(&qp.qp_num) else {
            let error_since = (qp.state == "ERR").then_some(now);
            let furthest = [qp.sq_psn, qp.rq_psn];
            shown.insert(
                qp.qp_num,
                Shown {
                    qp: qp.clone(),
                    seen: now,
                    seen_before: None,
                    furthest,
                    keepalives: Default::default(),
                    error_since,
                    error_told: false,
                },
            );
            return false;
        };
        let (before, advance) = (shown.seen, shown.take(now, qp));
        let [sent, received] = [0, 1].map(|way| match self.facts.ucx {
            true => shown.keepalives[way].are_exceeded(advance[way], before, now),
            false => advance[way] > 0,
        });
        // UCX's one UD QP carries every endpoint's keepalives, acknowledgements and retries.
        if (sent || received) && !(self.facts.ucx && qp.kind == "UD" && !self.queues.is_empty()) {
            self.traffic = Some(now);
            self.progress += 1;
        }
        sent
    }

    /// A verbs queue that sends new packets while its counters stand still is saturated, not stalled.
    fn acquit(&mut self, device: &str, moved: &HashSet<QpNum>, context: &mut Context) {
        for at in self.stalled.clone().into_iter().map(|at| at as usize) {
            let queue = &self.queues[at];
            let Some(stall) = queue.stall.as_deref().filter(|stall| stall.counters.is_verbs()) else { continue };
            let within_stall = self
                .shown(queue)
                .is_some_and(|shown| shown.qp.device == device && shown.seen_before > Some(stall.since));
            // Retries of a stuck QP can reach further than any answer so far, so only its counters clear it.
            if within_stall
                && stall.told != Told::Stuck
                && queue.number.is_some_and(|number| moved.contains(&number))
                && let Some(stall) = self.queues[at].acquit(context.now)
            {
                context.tell_of_queue(EventKind::Recovered, self, &self.queues[at], &stall);
            }
        }
        self.stalled.retain(|&at| self.queues[at as usize].stall.is_some());
        self.judge(context);
    }

    /// Tells of QPs that stay in the error state while their process goes on waiting.
    pub fn review_errors(&mut self, context: &mut Context) {
        let overdue =
            |shown: &Shown| !shown.error_told && shown.in_error_for().is_some_and(|span| span >= context.stuck_after());
        if !self.kernel.all().any(overdue) {
            return;
        }
        let stalled: HashSet<_> =
            self.stalls().filter_map(|(queue, _)| self.iface_of(queue).device.clone().zip(queue.number)).collect();
        let due: Vec<_> = self
            .kernel
            .all_mut()
            .filter(|shown| overdue(shown) && !stalled.contains(&(shown.qp.device.clone(), shown.qp.qp_num)))
            .map(|shown| {
                shown.error_told = true;
                shown.qp.clone()
            })
            .collect();
        due.iter().for_each(|qp| context.tell_of_kernel_qp(EventKind::QpError, self, qp));
    }
}
