//! What the core asks to have read next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::ProcId;
use crate::units::{Index, Pid, QpNum};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Look(ProcId, LookOrder),
    Activity(ProcId, Pid),
    Ports,
    DeviceQps(String),
    KernelQp(ProcId, String, QpNum),
}

/// Positions are those of the last listing. A process has one of these under way at most.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LookOrder {
    /// List the directories first.
    pub list: bool,
    /// Whether memory may be read at all.
    pub direct: bool,
    /// Read all queues from memory, as far as that works.
    pub sweep: bool,
    /// With nothing to list or read, do not even see that the tree answers.
    pub memory_only: bool,
    /// Queues to read through their files, most pressing first.
    pub reads: Vec<(u32, Extent)>,
    /// Interfaces whose `cq_available` is wanted.
    pub gauges: Vec<u32>,
}

/// How much of a queue to read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// The producer index first, and no more if that decides. `settled`: nothing was owed at `pi`.
    Since { pi: Index, settled: bool },
    /// The counters that a verdict needs.
    Counters,
    /// The constants too, which shows whether it is still the same QP.
    Whole,
}

impl Extent {
    /// What it costs, as a multiple of the shortest read.
    pub fn weight(self) -> u32 {
        match self {
            Self::Since { .. } => 1,
            Self::Counters => 2,
            Self::Whole => 6,
        }
    }
}

/// The CPU time that a look took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    pub listing: Duration,
    /// The listing's time by the clock, which includes all that it took of the process's own time.
    pub listing_wait: Duration,
    /// Reading memory, seeing that the tree still answers, and passing the answer on.
    pub sweep: Duration,
    pub files: Duration,
    /// The weight of the reads that `files` went into.
    pub reads: u32,
}
