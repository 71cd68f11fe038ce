//! The verdict on a job, as `qpwatch job --json` prints it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::end::End;
use super::groups::Group;
use super::rule::Condition;
use super::summary::{ActionTaken, Stall};
use model::report::{JobState, Status, Suspect};

/// How many stalls a verdict lists. The rest are counted.
pub const MOST_STALLS: usize = 1000;

/// One job across all its nodes.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Verdict {
    pub schema: u32,
    /// The raw id, or the array's.
    pub job: Option<String>,
    /// For one task of an array: its id in array form.
    pub job_alias: Option<String>,
    /// What the user calls the job.
    #[serde(skip)]
    pub name: Option<String>,
    pub uid: Option<u32>,
    pub status: Status,
    pub complete: bool,
    /// Why nothing of the job could be seen, as the end of a sentence that begins with the job.
    pub reason: Option<String>,
    /// No rank moves, on any node that answered.
    pub hung: bool,
    /// It is hung, all of it was seen, and nothing outside the job could set it moving.
    pub certain: bool,
    /// For a hung job: why that is not certain.
    pub doubt: Option<String>,
    pub condition: Condition,
    /// For how many seconds the wait has lasted that `condition` speaks of.
    pub waited_s: Option<f64>,
    /// How many ranks its launcher started.
    pub size: Option<u32>,
    /// Every report is a summary, so the verdict is of the job as it was last seen.
    pub ended: bool,
    /// How it ended. Null unless the verdict comes from summaries; for an array, that of its worst task.
    pub end: Option<End>,
    pub state: JobState,
    /// When the earliest stall or silence that still lasts began.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// How many nodes answered.
    pub nodes: u64,
    pub ranks: u64,
    /// The hosts that did not answer.
    pub silent: Vec<String>,
    /// Likeliest first; empty when the evidence points nowhere.
    pub suspects: Vec<Suspect>,
    /// The node that the stalls point at.
    #[serde(skip)]
    pub unreachable: Option<String>,
    /// The ranks by where they are, largest group first.
    pub groups: Vec<Group>,
    /// How many QPs are stuck, or were at the end.
    pub stuck: u64,
    /// Up to 1,000: those that last before those that recovered, earliest first.
    pub stalls: Vec<HostStall>,
    pub stalls_omitted: u64,
    /// The smallest share of the job's time for which a node watched it, from 0 to 1. Only summaries tell.
    pub watched: Option<f64>,
    /// The site's actions on it, by its summaries.
    pub actions: Vec<ActionTaken>,
    /// What could not be seen, and which port counters grew.
    pub notes: Vec<String>,
    /// For an array: its tasks that have started, worst first.
    pub tasks: Vec<Task>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct HostStall {
    pub host: String,
    /// In the verdict on an array: whose stall it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(flatten)]
    pub stall: Stall,
    /// The QP's other end, where its address is known and is that of one of the job's nodes.
    pub peer_host: Option<String>,
    /// Such as `mlx5_2:1`.
    pub peer_port: Option<String>,
    pub peer_rank: Option<u32>,
}

/// One task of an array.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Task {
    pub job: Option<String>,
    pub job_alias: Option<String>,
    pub status: Status,
    pub complete: bool,
    pub hung: bool,
    pub ended: bool,
    /// The task and its verdict in words.
    pub text: String,
}
