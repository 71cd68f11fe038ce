//! One process and its queues in the report's terms.

use super::evidence::Access;
use super::process::Process;
use super::queue::{Condition, Queue};
use super::rules::Owed;
use super::sample::{Counters, Fault};
use super::stall::{Doubt, Standing, Told};
use crate::report::{self, Cause, Counts, Coverage, Method, QpState, Transport};
use crate::units::{Time, seconds};

/// A process lists this many of the kernel's QPs at most, those in trouble first.
const MOST_KERNEL_QPS: usize = 256;

/// A process's queues, counted.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub counts: Counts,
    /// The unconfirmed stalls: those whose worker is not shown to be polled, those whose receiver is not ready,
    /// and those that only their port's retries point to.
    pub unconfirmed: u64,
    pub receiver_busy: u64,
    pub presumed: u64,
    pub long_unpolled: u64,
    /// The unknown ones of an observed process, by why.
    pub unreadable: u64,
    pub unexamined: u64,
    pub undecided: u64,
    pub first_fault: Option<Fault>,
    pub oldest_look: Option<Time>,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.counts += other.counts;
        self.unconfirmed += other.unconfirmed;
        self.receiver_busy += other.receiver_busy;
        self.presumed += other.presumed;
        self.long_unpolled += other.long_unpolled;
        self.unreadable += other.unreadable;
        self.unexamined += other.unexamined;
        self.undecided += other.undecided;
        self.first_fault = self.first_fault.or(other.first_fault);
    }
}

impl Process {
    /// "lmp (pid 4242, job 9912, rank 3)".
    pub fn title(&self) -> String {
        let facts = &self.facts;
        let job = facts.owner.job.as_ref().map(|job| format!(", job {job}")).unwrap_or_default();
        let rank = facts.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        format!("{} (pid {}{job}{rank})", facts.command.as_deref().unwrap_or("a process"), facts.pid)
    }

    /// What was last read of a process that is out of sight no longer holds, except that a stuck QP is stuck.
    #[inline(always)]
    pub fn state_of(&self, queue: &Queue, observed: bool) -> Option<QpState> {
        let state = queue.state(&self.iface_of(queue).length)?;
        Some(if observed || state == QpState::Stuck { state } else { QpState::Unknown })
    }

    fn is_unconfirmed(queue: &Queue, state: QpState) -> bool {
        state == QpState::Suspect && queue.told() == Told::Unconfirmed
    }

    pub fn tally(&self) -> Tally {
        let observed = self.is_observed();
        let mut tally = Tally::default();
        for queue in &self.queues {
            let Some(state) = self.state_of(queue, observed) else { continue };
            *tally.counts.of(state) += 1;
            match queue.stall.as_deref().filter(|_| Self::is_unconfirmed(queue, state)) {
                Some(stall) if stall.presumed => tally.presumed += 1,
                Some(stall) if stall.cause == Cause::ReceiverNotReady => tally.receiver_busy += 1,
                Some(_) => tally.unconfirmed += 1,
                None => {}
            }
            tally.long_unpolled += u64::from(state == QpState::Unpolled && queue.told() == Told::Unpolled);
            match queue.condition {
                _ if state != QpState::Unknown || !observed => {}
                Condition::Unexamined => tally.unexamined += 1,
                Condition::Failed(fault) if fault != Fault::Vanished => {
                    tally.unreadable += 1;
                    tally.first_fault.get_or_insert(fault);
                }
                _ => tally.undecided += 1,
            }
            if matches!(queue.condition, Condition::Readable | Condition::Slipped) {
                tally.oldest_look = Some(tally.oldest_look.map_or(queue.seen, |oldest| oldest.min(queue.seen)));
            }
        }
        tally
    }

    pub fn summarize(&self, tally: &Tally, now: Time) -> report::Process {
        let (facts, (visibility, reason)) = (&self.facts, self.visibility());
        let direct = self.pace.through_files < self.queues.len();
        let mut kernel_qps: Vec<_> = self.kernel_only().map(|shown| &shown.qp).collect();
        kernel_qps.sort_by_key(|qp| qp.state == "RTS");
        let mut devices: Vec<_> = self.devices().map(str::to_owned).collect();
        devices.sort();
        devices.dedup();
        report::Process {
            pid: facts.pid,
            owner: facts.owner.clone(),
            command: facts.command.clone(),
            rank: facts.rank,
            visibility,
            reason: reason.map(str::to_owned),
            activity: self.present_activity(),
            library: self.present_reading().and_then(|reading| reading.library.clone()),
            counts: tally.counts,
            progress: self.progress,
            coverage: self.source().filter(|_| self.answered.is_some()).map(|source| Coverage {
                source,
                method: if direct { Method::Direct } else { Method::Vfs },
                reason: self.fallback.clone(),
                oldest_look_s: tally.oldest_look.map(|time| seconds(now - time)),
                unexamined: tally.unexamined,
                unlisted: self.unlisted(),
            }),
            devices,
            ports: facts.ports.clone(),
            kernel_qps: kernel_qps.into_iter().take(MOST_KERNEL_QPS).cloned().collect(),
        }
    }

    /// The QPs that it may have and that its tree does not show.
    fn unlisted(&self) -> Vec<String> {
        let mut first_queues = self.ifaces.iter().filter_map(|iface| self.queues[iface.queues.clone()].first());
        let has_pooled_dcis = first_queues.any(|queue| queue.name.is_pooled_dci());
        let kinds = [
            (self.may_lack_a_queue, "a QP that was made while UCX added others to its tree"),
            (has_pooled_dcis, "the DCI that sends keepalives, which UCX before 1.18 has and does not publish"),
        ];
        kinds.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what.to_owned()).collect()
    }

    pub fn id_of(&self, queue: &Queue) -> String {
        format!("{}-{}", self.facts.pid, queue.serial)
    }

    pub fn describe(&self, queue: &Queue) -> report::Qp {
        let iface = self.iface_of(queue);
        let (blind, state) =
            (self.visibility().1, self.state_of(queue, self.is_observed()).unwrap_or(QpState::Unknown));
        let stall =
            queue.stall.as_deref().filter(|_| matches!(state, QpState::Suspect | QpState::Stuck | QpState::Unpolled));
        let unconfirmed = Self::is_unconfirmed(queue, state);
        let reason = match (state, queue.condition, stall.map(|stall| stall.standing)) {
            (QpState::Unknown, ..) if blind.is_some() => {
                blind.map(|why| format!("its process cannot be watched: {why}"))
            }
            (QpState::Unknown, Condition::Failed(fault), _) => Some(fault.to_string()),
            (QpState::Unknown, ..) => Some(
                queue
                    .ruling(&iface.length)
                    .filter(|ruling| ruling.0 == Owed::Undecidable)
                    .map_or("it has not been read yet", |ruling| ruling.1)
                    .into(),
            ),
            (QpState::Suspect, _, Some(Standing::Unconfirmed(Doubt::OtherWorkerPolled))) => {
                Some("its process polls, but perhaps only another worker".into())
            }
            (QpState::Suspect, _, Some(Standing::Unconfirmed(Doubt::ReceiverBusy))) => {
                Some("its receiver has no free buffers, as when it computes".into())
            }
            (QpState::Suspect, _, Some(Standing::Unconfirmed(Doubt::Unsignalled))) => {
                Some("it is among the last to have sent, and its port keeps retrying".into())
            }
            (QpState::Suspect, _, Some(Standing::Unconfirmed(Doubt::ActivityUnknown))) => Some(format!(
                "its process's activity is unknown: {}",
                self.present_reading().map_or("no answer", |reading| &reading.detail)
            )),
            _ => None,
        };
        let counters = stall.map(|stall| stall.counters).or(queue.last);
        let root = if let Access::Tree { path, .. } = &self.facts.access { path.as_str() } else { "" };
        report::Qp {
            id: self.id_of(queue),
            pid: self.facts.pid,
            qp_num: queue.number,
            device: iface.device.clone(),
            transport: match counters {
                _ if queue.name.is_dci() => Some(Transport::DcMlx5),
                Some(Counters::Mlx5 { .. } | Counters::Posting { .. }) => Some(Transport::RcMlx5),
                Some(Counters::Verbs { .. }) => Some(Transport::RcVerbs),
                Some(Counters::Ud { .. }) => Some(Transport::Ud),
                None => None,
            },
            path: format!("{root}/{}", queue.name.below(&iface.dir)),
            state,
            pi: counters.and_then(Counters::pi).map(|index| index.0),
            ci: counters.and_then(Counters::ci).map(|index| index.0),
            initial_ci: queue.initial_ci.map(|index| index.0),
            outstanding: counters.and_then(|counters| match counters {
                Counters::Verbs { available, .. } => u16::try_from(iface.length.at_least() - i32::from(available)).ok(),
                _ => Some(counters.pi()?.past(counters.ci()?)),
            }),
            stalled_s: stall
                .map(|stall| seconds(if state == QpState::Unpolled { stall.age() } else { stall.counted() })),
            unconfirmed,
            cause: stall.map(|stall| stall.cause),
            reason,
            peer_qp_num: self.kernel_qp(queue).and_then(|qp| qp.peer_qp_num),
        }
    }
}
