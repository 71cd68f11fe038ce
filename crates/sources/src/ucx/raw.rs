//! The raw values that are read from a tree. Recordings store them under these names, which must not change.

use std::fmt;

use model::observation::LastSend;
use model::report::{Method, Peer};
use model::units::{Index, QpNum, Time};
use serde::{Deserialize, Serialize};

use crate::Outline;

/// What one request has read of a tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TreeRead {
    /// Whether the directories were listed.
    pub listed: bool,
    /// All queues, when they have changed. Samples count positions through it.
    pub listing: Option<Vec<Iface>>,
    /// Whether every queue that can be read from memory has a sample.
    pub swept: bool,
    /// In the order in which they were taken.
    #[serde(with = "super::packed")]
    pub samples: Vec<Sample>,
    /// The files have confirmed some of the stalls, so every sample from memory is of a live endpoint.
    pub vouched: bool,
    /// A sweep has left queues whose files are still to be read.
    pub unfinished: bool,
    /// A listing is needed, and may be made at this time.
    pub listing_due: Option<Time>,
    /// `cq_available`, by position of the interface.
    pub gauges: Vec<(u32, i32)>,
    /// Why memory is not read.
    pub fallback: Option<String>,
    /// How many workers the listing showed, with or without queues.
    pub workers: usize,
    /// Queues were being made while the tree was listed, so UCX may have left one out.
    pub may_lack_a_queue: bool,
    /// By position, the DCIs that have moved by a send which is not known to be traffic.
    pub last_sends: Vec<(u32, LastSend)>,
    /// By position, where the newest requests of DCIs that wait are to go.
    pub targets: Vec<(u32, Peer)>,
}

impl TreeRead {
    pub fn outline(&self) -> Outline {
        let queues = self.listing.as_ref().map(|listing| listing.iter().map(|iface| iface.queues.len()).sum());
        let Self { listed, unfinished, listing_due, .. } = *self;
        Outline { listed, queues, samples: self.samples.len(), unfinished, listing_due }
    }

    pub fn keep_only(&mut self, queues: &[u32]) {
        self.samples.retain(|sample| queues.contains(&sample.queue));
        self.samples.shrink_to_fit();
        self.swept = false;
    }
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

/// One reading of one send queue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The queue's position in the listing.
    pub queue: u32,
    pub method: Method,
    /// Only where it was read along with the counters.
    pub number: Option<QpNum>,
    pub reading: Reading,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Counters(Counters),
    /// Nothing was owed, and nothing has been posted since.
    Unmoved,
    /// Not a live queue: a closed UD endpoint, or a DCI that is not made yet.
    Dormant,
    Failed(Fault),
}

impl Reading {
    /// Whether it shows that there is no live queue.
    pub fn is_closed(self) -> bool {
        matches!(self, Self::Dormant | Self::Failed(Fault::Vanished))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Counters {
    /// RC or DC on mlx5. `outstanding` counts blocks. What the verdict did not need was not read.
    Mlx5 {
        pi: Index,
        outstanding: u16,
        unsignalled: Option<u16>,
        signalled: Option<Index>,
    },
    /// An mlx5 queue whose producer index moved too fast to read the rest. It holds at most `capacity` blocks.
    Posting {
        pi: Index,
        capacity: u16,
    },
    #[serde(rename = "Verbs")]
    RcVerbs {
        available: i16,
        unsignalled: u16,
    },
    Ud {
        psn: Index,
        acked: Index,
    },
}

impl Counters {
    /// The last send that was posted.
    pub fn pi(self) -> Option<Index> {
        match self {
            Self::Mlx5 { pi, .. } | Self::Posting { pi, .. } => Some(pi),
            Self::Ud { psn, .. } => Some(psn.back(1)),
            Self::RcVerbs { .. } => None,
        }
    }
}

/// The files that qpwatch reads in a queue's directory. It opens no others.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumCount, strum::IntoStaticStr, strum::Display,
)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    QpNum,
    PrevSwPi,
    HwCi,
    BbMax,
    Available,
    Unsignaled,
    SigPi,
    #[strum(serialize = "tx/psn")]
    Psn,
    #[strum(serialize = "tx/acked_psn")]
    AckedPsn,
    Flags,
}

/// Why a queue gave no counters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Vanished,
    Missing(Field),
    Cut(Field),
    Junk(Field),
    Impossible,
    NotAQueue,
    BadName,
    /// An error number of the operating system.
    Os(u16),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Vanished => f.write_str("it was closed while it was read"),
            Self::Missing(field) => write!(f, "its file {field} is missing"),
            Self::Cut(field) => write!(f, "its file {field} is empty or cut short"),
            Self::Junk(field) => write!(f, "its file {field} does not hold one number in range"),
            Self::Impossible => f.write_str("its counters are impossible, as those of a freed endpoint are"),
            Self::NotAQueue => f.write_str("its directory has none of a send queue's files"),
            Self::BadName => f.write_str("its directory's name is not UTF-8"),
            Self::Os(code) => write!(f, "it cannot be read: {}", std::io::Error::from_raw_os_error(code.into())),
        }
    }
}
