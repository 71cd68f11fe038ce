//! The raw values that are read from libibverbs. Recordings store them under these names, which must not change.

use model::report::Peer;
use model::units::{Index, QpNum, Time};
use serde::{Deserialize, Serialize};

use crate::Outline;

/// A QP with more receives than this has posted them in advance, so they do not show that it waits for its peer.
pub const MOST_RECEIVES_ON_DEMAND: u16 = 32;

/// What one request has read of a process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct VerbsRead {
    /// Whether new devices and QPs were looked for.
    pub listed: bool,
    /// All queues, when they have changed. Samples count positions through it.
    pub listing: Option<Vec<Device>>,
    pub samples: Vec<Sample>,
    /// By position, where the waiting requests of UD and DC queues are to go.
    pub targets: Vec<(u32, Peer)>,
    pub gap: Option<Gap>,
    /// The search has more to do.
    pub unfinished: bool,
    pub listing_due: Option<Time>,
}

impl VerbsRead {
    pub fn outline(&self) -> Outline {
        let queues = self.listing.as_ref().map(|listing| listing.iter().map(|device| device.qps.len()).sum());
        let Self { listed, unfinished, listing_due, .. } = *self;
        Outline { listed, queues, samples: self.samples.len(), unfinished, listing_due }
    }

    pub fn keep_only(&mut self, queues: &[u32]) {
        self.samples.retain(|sample| queues.contains(&sample.queue));
        self.samples.shrink_to_fit();
    }
}

/// One opening of a device, and the QPs that were made through it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// The address of its `ibv_context`.
    pub context: u64,
    pub qps: Vec<Name>,
}

/// Both an address and a number can be given out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name {
    pub address: u64,
    pub number: QpNum,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub queue: u32,
    /// `None` where the queue's parts disagree.
    pub counters: Option<Counters>,
}

/// These count requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub posted: Index,
    /// Whether or not the program has polled that completion.
    pub completed: Index,
    /// How many of the last sends are not known to have arrived, and ask for no completion.
    pub unsignalled: u16,
    pub sends: Sends,
    pub received: Index,
    /// Receives that are posted, and for which nothing has arrived.
    pub receives: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sends {
    /// The program has polled completions since the last sample, so nothing else was read.
    Moving,
    NothingOwed,
    /// It had been waiting, and other QPs' completions have overwritten the ones that would say how that ended.
    Overwritten,
    Owed,
    /// Completed, and waiting in the completion queue.
    Unpolled,
    Failed {
        error: QpError,
        polled: bool,
    },
    /// The process is a fork, and this may be a copy of a queue that it does not drive.
    MayBeACopy,
}

/// The status of an error completion.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QpError {
    /// What follows the first error, or the QP's move to the error state.
    Flushed,
    RetriesExceeded,
    ReceiverNotReady,
    RemoteAccess,
    Remote,
    Local,
}

/// Why some or all of a process's QPs are not read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gap {
    TurnedOff,
    Closed,
    Searching,
    NoContext,
    UnknownLayout,
    Bypassed,
    TooMany,
}

impl Gap {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TurnedOff => "its QPs are in its memory, and `[watch] direct` is off",
            Self::Closed => {
                "its memory is closed to its own user: it is not dumpable, or kernel.yama.ptrace_scope is set"
            }
            Self::Searching => "its memory is still being searched for QPs",
            Self::NoContext => "it has opened a device that its memory does not show as one of libibverbs' mlx5 or rxe",
            Self::UnknownLayout => "its libibverbs keeps QPs in a layout that qpwatch does not know",
            Self::Bypassed => "it posts to its QPs directly, not through libibverbs",
            Self::TooMany => "it has more than 65,536 QPs, or 256 open devices",
        }
    }
}
