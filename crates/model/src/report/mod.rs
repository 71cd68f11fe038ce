//! The report and the events: what scripts parse and people read.

pub mod event;
pub mod explanation;
pub mod json;
pub mod legacy;
mod peer;
pub mod port;
pub mod position;
pub mod print;
mod rank_end;
mod suspect;
pub mod text;
mod words;
pub mod workload;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::event::{Event, EventKind};
pub use self::explanation::Explanation;
pub use self::peer::Peer;
pub use self::port::Port;
pub use self::position::Position;
pub use self::rank_end::RankEnd;
pub use self::suspect::Suspect;
pub use self::words::*;
pub use self::workload::Workload;
use crate::units::{Pid, QpNum};

/// The version of every JSON object that qpwatch prints.
pub const SCHEMA: u32 = 1;

/// One node at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub host: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    pub status: Status,
    /// False when something could not be seen or decided.
    pub complete: bool,
    pub counts: Counts,
    /// What set the status or left the report incomplete, worst first.
    #[serde(default)]
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub jobs: Vec<Job>,
    #[serde(default)]
    pub processes: Vec<Process>,
    #[serde(default)]
    pub ports: Vec<Port>,
    /// QPs that the kernel holds in the error state while their job waits.
    #[serde(default)]
    pub qps_in_error: u64,
    /// Every QP that is not idle or active; all of them on request.
    #[serde(default)]
    pub qps: Vec<Qp>,
}

/// QPs by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub idle: u64,
    pub active: u64,
    pub suspect: u64,
    pub stuck: u64,
    pub unpolled: u64,
    pub unknown: u64,
}

impl Counts {
    pub fn of(&mut self, state: QpState) -> &mut u64 {
        match state {
            QpState::Idle => &mut self.idle,
            QpState::Active => &mut self.active,
            QpState::Suspect => &mut self.suspect,
            QpState::Stuck => &mut self.stuck,
            QpState::Unpolled => &mut self.unpolled,
            QpState::Unknown => &mut self.unknown,
        }
    }

    /// Each state with its count, worst first.
    pub fn each(mut self) -> impl Iterator<Item = (QpState, u64)> {
        <QpState as strum::IntoEnumIterator>::iter().map(move |state| (state, *self.of(state)))
    }

    pub fn total(self) -> u64 {
        self.each().map(|(_, count)| count).sum()
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        other.each().for_each(|(state, count)| *self.of(state) += count);
    }
}

/// A fault or a blind spot, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// What this finding alone makes the status.
    pub status: Status,
    /// Whether it makes the report incomplete.
    pub blind: bool,
    pub text: String,
    pub remedy: Option<String>,
}

impl Finding {
    /// An empty remedy is none.
    pub fn new(status: Status, blind: bool, text: String, remedy: &str) -> Self {
        Self { status, blind, text, remedy: (!remedy.is_empty()).then(|| remedy.to_owned()) }
    }

    pub fn blind_spot(text: String, remedy: &str) -> Self {
        Self::new(Status::Unknown, true, text, remedy)
    }

    /// Joins a list that has the worst first.
    pub fn join(self, findings: &mut Vec<Self>) {
        findings.insert(findings.partition_point(|other| other.status >= self.status), self);
    }
}

/// The part of one job that runs on this node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    #[serde(flatten)]
    pub owner: Workload,
    pub state: JobState,
    /// Seconds without traffic or work; 0 while it has either.
    pub quiet_s: Option<f64>,
    /// Whether the silence has lasted long enough to warn of. In a `check --job`: the whole interval.
    #[serde(default)]
    pub quiet: bool,
    /// Seconds since its last traffic, whether or not ranks have worked since. Null if none was seen.
    pub silent_s: Option<f64>,
    /// Why the state is unknown.
    pub reason: Option<String>,
    /// For how many seconds it must wait to count as hung. Absent for a service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit_s: Option<f64>,
    /// Present once it has waited for that long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basis: Option<Basis>,
    /// Seconds since the last sign of progress: traffic, a call that returned, or work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress_s: Option<f64>,
    /// It has used RDMA, and for `limit_s` has had neither traffic nor a call that returned.
    #[serde(default, skip_serializing_if = "is_false")]
    pub ceased: bool,
    /// Why a rank's calls cannot be watched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unwatched: Option<String>,
    /// How many ranks its launcher started in all, and on this node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub local_size: Option<u32>,
    /// The ranks that were seen here, and have gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exited: Vec<ExitedRank>,
    /// Each distinct position of its ranks, once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positions: Vec<Position>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExitedRank {
    pub rank: u32,
    pub pid: Pid,
}

/// A process of a job that is none of its ranks, and that keeps a hang of the job from being certain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OtherProcess {
    pub pid: Pid,
    #[serde(flatten)]
    pub owner: Workload,
    pub command: String,
    pub works: bool,
    /// It has `QPWATCH_KEEP=1`.
    pub keep: bool,
}

fn is_false(value: &bool) -> bool {
    !value
}

/// A rank of a parallel job, or a process that uses UCX or an RDMA device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    pub pid: Pid,
    #[serde(flatten)]
    pub owner: Workload,
    pub command: Option<String>,
    pub rank: Option<u32>,
    pub visibility: Visibility,
    /// Why it is not observed.
    pub reason: Option<String>,
    pub activity: Option<Activity>,
    /// The library that it was in when its activity was taken, such as `libucp`.
    pub library: Option<String>,
    #[serde(default)]
    pub counts: Counts,
    /// Its QPs' completions seen so far, in no exact unit: only growth means something.
    #[serde(default)]
    pub progress: u64,
    pub coverage: Option<Coverage>,
    /// The RDMA devices that it uses.
    #[serde(default)]
    pub devices: Vec<String>,
    /// The only ports that it may use, from `UCX_NET_DEVICES`; empty if it may use any.
    #[serde(default)]
    pub ports: Vec<String>,
    /// QPs that the kernel shows for it, and that are not read otherwise.
    #[serde(default)]
    pub kernel_qps: Vec<KernelQp>,
    /// Where it is, as an index into its job's `positions`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    /// For how many seconds its call is known not to have returned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waited_s: Option<f64>,
    /// A thread or a child computes, copies or moves file data.
    #[serde(default, skip_serializing_if = "is_false")]
    pub works: bool,
    /// One thread both polls and runs the program's own code.
    #[serde(default, skip_serializing_if = "is_false")]
    pub spins: bool,
    /// It has traffic of its own, over RDMA or TCP.
    #[serde(default, skip_serializing_if = "is_false")]
    pub sends: bool,
    /// A debugger or a tracer is attached to it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub traced: bool,
    /// It has `QPWATCH_KEEP=1`, so its job's hang is never certain.
    #[serde(default, skip_serializing_if = "is_false")]
    pub keep: bool,
    /// For NCCL, which posts receives on demand: the peers from which it waits for a message.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<Peer>,
}

/// How a process is read, and how fresh the reading is.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    pub source: TreeAccess,
    pub method: Method,
    /// Why its memory is not read.
    pub reason: Option<String>,
    /// The age of the oldest look at any of its QPs.
    pub oldest_look_s: Option<f64>,
    /// QPs that were found and not yet read. They count as unknown.
    pub unexamined: u64,
    /// QPs that it may have and that are not read, in words.
    #[serde(default)]
    pub unlisted: Vec<String>,
}

/// One send queue.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Qp {
    /// Opaque; the same in reports and events for as long as the daemon runs.
    pub id: String,
    pub pid: Pid,
    pub qp_num: Option<QpNum>,
    pub device: Option<String>,
    pub transport: Option<Transport>,
    pub path: String,
    pub state: QpState,
    /// Producer index: the last send that was posted.
    pub pi: Option<u16>,
    /// Consumer index: the last send that completed.
    pub ci: Option<u16>,
    /// The consumer index when the QP was first read.
    pub initial_ci: Option<u16>,
    /// What is posted and not retired: blocks on mlx5, sends on verbs, packets on UD.
    pub outstanding: Option<u16>,
    pub stalled_s: Option<f64>,
    /// A suspect that has waited for long enough to warn of, on evidence too weak to call it stuck.
    #[serde(default)]
    pub unconfirmed: bool,
    pub cause: Option<Cause>,
    /// Why the state is unknown, why a stall is unconfirmed, or how the QP has failed.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub peer: Peer,
}

/// A QP as the kernel shows it over RDMA netlink.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KernelQp {
    pub device: String,
    pub port: Option<u32>,
    pub qp_num: QpNum,
    pub peer_qp_num: Option<QpNum>,
    /// `RC`, `UD` and so on.
    pub kind: String,
    /// `RESET`, `INIT`, `RTR`, `RTS`, `SQD`, `SQE` or `ERR`.
    pub state: String,
    pub sq_psn: Option<u32>,
    pub rq_psn: Option<u32>,
}

/// Which part of the node a report or a stream of events covers.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Only this user's processes.
    pub uid: Option<u32>,
    /// Only this job's.
    pub job: Option<String>,
}

impl Scope {
    pub fn covers(&self, owner: &Workload) -> bool {
        self.uid.is_none_or(|uid| uid == owner.uid) && self.job.as_deref().is_none_or(|job| owner.is_called(job))
    }
}

impl Job {
    /// `rank` is one of this job's, in the same report.
    pub fn position_of(&self, rank: &Process) -> Option<&Position> {
        self.positions.get(rank.position?)
    }
}

impl Process {
    /// Whether it may have QPs that are not seen.
    pub fn hides_queues(&self) -> bool {
        match self.visibility {
            Visibility::Observed | Visibility::Stale => false,
            Visibility::NoUcx => !self.devices.is_empty(),
            _ => true,
        }
    }
}

impl Report {
    /// Adds a finding in its place, and lets it bear on the status.
    pub fn add(&mut self, finding: Finding) {
        self.status = self.status.max(finding.status);
        self.complete &= !finding.blind;
        finding.join(&mut self.findings);
    }
}
