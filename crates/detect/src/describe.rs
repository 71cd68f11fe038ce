//! One process and its queues in the report's terms.

use std::collections::BTreeSet;

use model::evidence::Access;
use model::observation::Owed;
use model::report::{self, Cause, Counts, Coverage, Peer, QpState, Visibility};
use model::units::{Time, seconds};

use crate::process::Process;
use crate::queue::{Condition, Queue};
use crate::reach;
use crate::settings::Rules;
use crate::stall::{Confirmation, Doubt, Reported, Stall};

/// A process lists this many of the kernel's QPs at most, those in trouble first.
const MOST_KERNEL_QPS: usize = 256;
const MOST_AWAITED_PEERS: usize = 256;

/// Queues, counted.
#[derive(Clone, Copy, Default)]
pub struct QueueCounts<'a> {
    pub by_state: Counts,
    /// The unconfirmed stalls: those that are not shown to be polled, those whose receiver is not ready, and those
    /// that only their port's retries point to.
    pub unconfirmed: u64,
    pub receiver_busy: u64,
    pub presumed: u64,
    /// Those whose failure the program has polled.
    pub failed: u64,
    pub long_unpolled: u64,
    /// The unknown ones of an observed process, by why.
    pub unreadable: u64,
    pub unexamined: u64,
    pub undecided: u64,
    /// Why the first of the unreadable ones is.
    pub first_fault: Option<&'a str>,
    pub oldest_sample: Option<Time>,
}

impl std::ops::AddAssign for QueueCounts<'_> {
    fn add_assign(&mut self, other: Self) {
        self.by_state += other.by_state;
        self.unconfirmed += other.unconfirmed;
        self.receiver_busy += other.receiver_busy;
        self.presumed += other.presumed;
        self.failed += other.failed;
        self.long_unpolled += other.long_unpolled;
        self.unreadable += other.unreadable;
        self.unexamined += other.unexamined;
        self.undecided += other.undecided;
        self.first_fault = self.first_fault.or(other.first_fault);
    }
}

/// "lmp (pid 4242, job 9912, rank 3)".
pub fn title(process: &Process) -> String {
    let facts = process.facts();
    let job = facts.owner.job.as_ref().map(|job| format!(", job {job}")).unwrap_or_default();
    let rank = facts.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
    format!("{} (pid {}{job}{rank})", facts.command.as_deref().unwrap_or("a process"), facts.pid)
}

pub fn id(process: &Process, queue: &Queue) -> String {
    format!("{}-{}", process.facts().pid, queue.serial())
}

/// What was last read of a process that is out of sight no longer holds, except that a stuck QP is stuck.
#[inline(always)]
pub fn state(queue: &Queue, is_observed: bool) -> Option<QpState> {
    let state = queue.state()?;
    Some(if is_observed || state == QpState::Stuck { state } else { QpState::Unknown })
}

fn is_unconfirmed(queue: &Queue, state: QpState) -> bool {
    state == QpState::Suspect && queue.reported() == Reported::Unconfirmed
}

pub fn counts(process: &Process) -> QueueCounts<'_> {
    let is_observed = process.is_observed();
    let mut counts = QueueCounts::default();
    for queue in process.table().queues() {
        let Some(state) = state(queue, is_observed) else { continue };
        *counts.by_state.of(state) += 1;
        match queue.stall().filter(|_| is_unconfirmed(queue, state)) {
            Some(stall) if stall.snapshot().cq.shows_failure() => counts.failed += 1,
            Some(stall) if stall.is_presumed() => counts.presumed += 1,
            Some(stall) if stall.cause() == Cause::ReceiverNotReady => counts.receiver_busy += 1,
            Some(_) => counts.unconfirmed += 1,
            None => {}
        }
        counts.long_unpolled += u64::from(state == QpState::Unpolled && queue.reported() == Reported::Unpolled);
        match queue.condition() {
            _ if state != QpState::Unknown || !is_observed => {}
            Condition::Unexamined => counts.unexamined += 1,
            Condition::Unreadable(why) => {
                counts.unreadable += 1;
                counts.first_fault.get_or_insert(why);
            }
            _ => counts.undecided += 1,
        }
        if queue.is_being_read() {
            counts.oldest_sample = Some(counts.oldest_sample.map_or(queue.seen(), |oldest| oldest.min(queue.seen())));
        }
    }
    counts
}

/// Without its position, which is its job's to store.
pub fn process(process: &Process, counts: &QueueCounts, now: Time, rules: &Rules) -> report::Process {
    let (facts, table) = (process.facts(), process.table());
    let (visibility, reason) = match process.visibility() {
        (Visibility::Observed, _) if process.lacks_ucx_tree() => {
            (Visibility::NoVfs, Some("it runs UCX and publishes no VFS, so only its other libraries' QPs are read"))
        }
        unchanged => unchanged,
    };
    let awaited: BTreeSet<_> = process.awaited_peers().map(|peer| Peer { peer_qp_num: None, ..peer }).collect();
    let unlisted = table.coverage().unlisted.iter().map(|what| (*what).to_owned());
    let verbs_gap = table.coverage().verbs.and_then(|verbs| verbs.gap).map(|why| format!("QPs of libibverbs: {why}"));
    let mut kernel_qps: Vec<_> = process.kernel_only().map(|shown| shown.qp()).collect();
    kernel_qps.sort_by_key(|qp| qp.state == "RTS");
    let mut devices: Vec<_> = process.devices().map(str::to_owned).collect();
    devices.sort();
    devices.dedup();
    let access =
        reach::tree_access(facts).filter(|_| process.reach().answered().is_some() && visibility != Visibility::NoUcx);
    let is_recent = |time: Option<Time>| time.is_some_and(|time| now - time <= rules.quiet_after() / 2);
    report::Process {
        pid: facts.pid,
        owner: facts.owner.clone(),
        command: facts.command.clone(),
        rank: facts.rank,
        visibility,
        reason: reason.map(str::to_owned),
        activity: process.present_activity(),
        library: process.present_reading().and_then(|reading| reading.library.clone()),
        counts: counts.by_state,
        progress: process.traffic().progress(),
        coverage: access.map(|source| Coverage {
            source,
            method: table.method(),
            reason: table.coverage().fallback.clone(),
            oldest_look_s: counts.oldest_sample.map(|time| seconds(now - time)),
            unexamined: counts.unexamined,
            unlisted: unlisted.chain(verbs_gap).collect(),
        }),
        devices,
        ports: facts.ports.clone(),
        kernel_qps: kernel_qps.into_iter().take(MOST_KERNEL_QPS).cloned().collect(),
        position: None,
        waited_s: process.call().wait(now, rules).map(|(since, until)| seconds(until - since)),
        works: process.works(now, rules),
        spins: is_recent(process.spun()),
        sends: is_recent(process.traffic().last()) || process.moves_tcp(),
        traced: process.activity().is_some_and(|(_, reading)| reading.traced),
        keep: facts.as_rank.keep,
        waits_for: awaited.into_iter().take(MOST_AWAITED_PEERS).collect(),
    }
}

/// The queue at this position.
pub fn qp(process: &Process, at: usize) -> report::Qp {
    let (table, queue) = (process.table(), &process.table().queues()[at]);
    let state = state(queue, process.is_observed()).unwrap_or(QpState::Unknown);
    let stall = queue.stall().filter(|_| matches!(state, QpState::Suspect | QpState::Stuck | QpState::Unpolled));
    let snapshot = stall.map(Stall::snapshot).or(queue.snapshot().copied());
    let waited = stall.map(|stall| if state == QpState::Unpolled { stall.age() } else { stall.counted() });
    let root = if let Access::Tree { path, .. } = &process.facts().access { path.as_str() } else { "" };
    report::Qp {
        id: id(process, queue),
        pid: process.facts().pid,
        qp_num: queue.number(),
        device: table.group_of(at).device().map(str::to_owned),
        transport: table.transport(at),
        path: format!("{root}/{}", table.path(at)),
        state,
        pi: snapshot.and_then(|snapshot| snapshot.position.posted()).map(|index| index.0),
        ci: snapshot.and_then(|snapshot| snapshot.position.completed()).map(|index| index.0),
        initial_ci: queue.initial_ci().map(|index| index.0),
        outstanding: snapshot.and_then(|snapshot| snapshot.outstanding),
        stalled_s: waited.map(seconds),
        unconfirmed: is_unconfirmed(queue, state),
        cause: stall.map(Stall::cause),
        reason: match (state, stall.map(Stall::confirmation)) {
            (QpState::Unknown, _) => Some(why_unknown(process, queue)),
            _ if let Some(failed) = snapshot.filter(|it| it.cq.shows_failure()) => Some(failed.ruling.why.into()),
            (QpState::Suspect, Some(Confirmation::Unconfirmed(doubt))) => Some(why_unconfirmed(process, doubt)),
            _ => None,
        },
        peer: process.peer(at),
    }
}

fn why_unknown(process: &Process, queue: &Queue) -> String {
    match (process.visibility().1, queue.condition(), queue.ruling()) {
        (Some(why), ..) => format!("its process cannot be watched: {why}"),
        (_, Condition::Vanished, _) => "it was closed while it was read".into(),
        (_, Condition::Unreadable(why), _) => why.to_string(),
        (.., Some(ruling)) if ruling.owed == Owed::Undecidable => ruling.why.into(),
        _ => "it has not been read yet".into(),
    }
}

fn why_unconfirmed(process: &Process, doubt: Doubt) -> String {
    match doubt {
        Doubt::OtherPoller => "its process polls, but perhaps only another worker".into(),
        Doubt::ReceiverBusy => "its receiver has no free buffers, as when it computes".into(),
        Doubt::Unsignalled => "it is among the last to have sent, and its port keeps retrying".into(),
        Doubt::ErrorWasPolled => "it has failed".into(),
        Doubt::ActivityUnknown => {
            let detail = process.present_reading().map_or("no answer", |reading| &reading.detail);
            format!("its process's activity is unknown: {detail}")
        }
    }
}
