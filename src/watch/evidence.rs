//! Everything that the core is told. A recording is a list of these.

use serde::{Deserialize, Serialize};

use super::readings::{ActivityReading, AdapterFault, PortReading};
use super::sample::Sample;
use crate::report::{Finding, KernelQp, Source, Workload};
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
    Look(ProcId, Look),
    /// A read of the process's tree has not come back.
    Silent(ProcId),
    Activity(ProcId, ActivityReading),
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

/// Whether there is a tree to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// `path` is the tree's root as its process sees it. `mount` tells a new mount from the one it covers.
    Tree {
        source: Source,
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

/// A reader's answer to one order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Look {
    /// Why the tree could not be read at all.
    pub trouble: Option<Trouble>,
    /// Whether the directories were listed.
    pub listed: bool,
    /// Whether that showed a worker to have been destroyed.
    pub churning: bool,
    /// All queues, when they have changed. Samples count positions through it.
    pub listing: Option<Vec<Iface>>,
    /// Whether every queue that can be read from memory has a sample.
    pub swept: bool,
    /// In the order in which they were taken.
    pub samples: Vec<Sample>,
    /// `cq_available`, by position of the interface.
    pub gauges: Vec<(u32, i32)>,
    /// Why memory is not read.
    pub fallback: Option<String>,
    /// How many workers the listing showed, with or without queues.
    #[serde(default)]
    pub workers: usize,
    /// Queues were being made while the tree was listed, so UCX may have left one out.
    #[serde(default)]
    pub may_lack_a_queue: bool,
    /// By position, the DCIs that have moved by a send which is not known to be traffic.
    #[serde(default)]
    pub last_sends: Vec<(u32, LastSend)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LastSend {
    /// A request for flow-control credits, which a blocked sender repeats for as long as it is blocked.
    CreditRequest,
    Unreadable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trouble {
    /// The mount's server has gone.
    Disconnected,
    /// A plain directory with nothing in it: a mount point without its mount.
    Unmounted,
    Refused(String),
    /// The reader was killed or stopped, and is being replaced.
    NoReader,
}

/// One UCX interface: a transport on a device, within a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Iface {
    /// From the tree's root: `uct/worker/0x55d0/iface/0x55e0`.
    pub dir: String,
    pub device: Option<String>,
    pub queues: Vec<Name>,
}

/// A queue's directory below its interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Name {
    /// `ep/0x...`, named after the endpoint's address.
    Endpoint(u64),
    Other(Box<str>),
}

impl Name {
    pub fn below(&self, iface: &str) -> String {
        match self {
            Self::Endpoint(address) => format!("{iface}/ep/{address:#x}"),
            Self::Other(path) if path.is_empty() => iface.to_owned(),
            Self::Other(path) => format!("{iface}/{path}"),
        }
    }

    /// A DCI in the layout of UCX before 1.19.
    pub fn is_pooled_dci(&self) -> bool {
        matches!(self, Self::Other(path) if path.starts_with("dci_pool/"))
    }

    pub fn is_dci(&self) -> bool {
        matches!(self, Self::Other(path) if path.starts_with("dci"))
    }
}
