//! What is learned of the node and its processes, apart from their queues.

use serde::{Deserialize, Serialize};

use crate::readings::{ActivityReading, AdapterFault, CallReading, PortReading, RankFacts};
use crate::report::{Finding, KernelQp, TreeAccess, Workload};
use crate::units::{Pid, QpNum};

/// One process with one tree, for as long as both last. Never reused, unlike a pid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ProcId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Evidence {
    /// A process appeared, or what is known of it changed.
    Found(ProcId, Facts),
    Left(ProcId),
    /// The node has been searched for processes, with these blind spots.
    Searched(Vec<Finding>),
    /// A read of the process's tree has not come back.
    Silent(ProcId),
    Activity(ProcId, ActivityReading),
    Call(ProcId, CallReading),
    Ports(Vec<PortReading>),
    AdapterFault(AdapterFault),
    /// Every QP that the kernel shows on a device.
    DeviceQps(String, Vec<(Pid, KernelQp)>),
    /// The kernel's answer about one QP of a process.
    KernelQp(ProcId, String, QpNum, Option<KernelQp>),
    /// Time has passed.
    Tick,
    /// The kernel gave no list of this device's QPs.
    KernelSilent(String),
}

/// What `/proc` and the mount table say of a process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub pid: Pid,
    /// False for a tree whose process cannot be found.
    pub alive: bool,
    pub owner: Workload,
    pub command: Option<String>,
    pub rank: Option<u32>,
    pub as_rank: RankFacts,
    /// Whether a UCX library is mapped, or may be.
    pub ucx: bool,
    /// Whether it also has a library that makes QPs of its own, such as NCCL.
    pub other_rdma: bool,
    /// The RDMA devices that it holds open.
    pub devices: Vec<String>,
    /// The only ports that it may use, as `mlx5_0:1`; empty if it may use any.
    #[serde(default)]
    pub ports: Vec<String>,
    pub stopped: bool,
    pub access: Access,
}

/// Whether there are queues to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// `path` is the tree's root as its process sees it. `mount` tells a new mount from the one it covers.
    Tree {
        source: TreeAccess,
        path: String,
        mount: u32,
    },
    /// There is no tree.
    Nothing,
    Stale,
    OptedOut(String),
    /// Its files in `/proc` do not answer, so it may have opted out.
    Hidden,
}
