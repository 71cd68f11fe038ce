//! What every send queue has in common, whichever source it was read from.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::report::{Method, Peer, Transport};
use crate::units::{Index, QpNum};

/// What one read of a process has shown of its queues.
#[derive(Default)]
pub struct QueueUpdate {
    /// Whether the process's queues were listed.
    pub listed: bool,
    /// All its queues, if they have changed. Positions count through the groups in order.
    pub listing: Option<Vec<ListedGroup>>,
    /// In the order in which they were made.
    pub observations: Vec<Observation>,
    pub coverage: QueueCoverage,
    /// The peers of its connected QPs, if they have changed.
    pub connections: Option<Vec<Connection>>,
    /// Where the waiting requests of QPs that have no fixed peer are to go.
    pub targets: Vec<Connection>,
    /// Whether a message has arrived since the last read, where the source can tell.
    pub has_received: bool,
    /// The positions of the QPs with a few receives posted, for which nothing has arrived since the last read.
    pub receiving: Vec<u32>,
}

/// A QP and its other end. Recordings store it under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    pub device: String,
    pub qp_num: QpNum,
    pub peer: Peer,
}

/// How a process's queues are read, and what may be missing.
#[derive(Clone, Debug, Default)]
pub struct QueueCoverage {
    /// Whether some of them are read from memory.
    pub direct: bool,
    /// Why its memory is not read.
    pub fallback: Option<String>,
    /// The QPs that it may have and that are not listed, in words.
    pub unlisted: Vec<&'static str>,
    /// One of those may carry the job's own traffic.
    pub may_lack_a_queue: bool,
    /// How many sets of queues it polls apart from each other. See `ListedGroup::poller`.
    pub pollers: usize,
    /// `None` unless its libibverbs is read.
    pub verbs: Option<VerbsCoverage>,
}

#[derive(Clone, Copy, Debug)]
pub struct VerbsCoverage {
    pub has_queues: bool,
    pub is_searching: bool,
    /// Why some or all of its QPs are not read.
    pub gap: Option<&'static str>,
}

/// Queues that are on one device, and are polled together.
pub struct ListedGroup {
    pub names: Arc<dyn QueueNames>,
    pub device: Option<String>,
    /// One call collects the completions of all the groups that have the same poller. `None` where the source
    /// reads the completion queue, and so need not know.
    pub poller: Option<String>,
    /// Its position among the groups of the listing before.
    pub previous: Option<u32>,
    /// Each queue's position in the listing before, unless it is new.
    pub queues: Vec<Option<u32>>,
}

/// What a source can say of a group's queues without reading them. `at` counts within the group.
pub trait QueueNames: Send + Sync {
    /// Where the queue is found, below the place at which the process publishes its queues.
    fn path(&self, at: usize) -> String;
    fn transport(&self, at: usize) -> Option<Transport>;
}

pub struct Observation {
    /// The queue's position in the listing.
    pub queue: u32,
    pub method: Method,
    /// The source is sure that this is a live queue, and not the bytes that a freed one has left.
    pub confirmed: bool,
    /// It is another queue than the one that was last seen at this position.
    pub replaced: bool,
    pub number: Option<QpNum>,
    pub seen: Seen,
}

pub enum Seen {
    Counters(Snapshot),
    /// No new reading: the source has learned what the last one means.
    Reassessed(Snapshot),
    /// Not a live queue: it is closed, or not made yet.
    Dormant,
    /// It went away while it was read.
    Vanished,
    /// With the reason.
    Unreadable(String),
}

/// One queue's counters at one moment, and what they mean.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    pub position: Position,
    pub ruling: &'static Ruling,
    /// What is posted and not retired, in the queue's own unit.
    pub outstanding: Option<u16>,
    pub transport: Transport,
    /// A thread of the library acknowledges and repeats its sends. So its completions do not show that the program
    /// polls, and its losses do not show as retries of the port.
    pub acked_in_software: bool,
    pub last_send: LastSend,
    pub cq: CqState,
}

/// What a queue's completion queue holds for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqState {
    /// Only the process's activity can tell a completion that never came from one that was not polled.
    NotRead,
    LacksCompletion,
    HasCompletion,
    HasError,
    ErrorWasPolled,
}

impl CqState {
    pub fn shows_failure(self) -> bool {
        matches!(self, Self::HasError | Self::ErrorWasPolled)
    }
}

/// How far a queue has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// The indices of the last send that was posted and of the last that completed.
    Indexed { posted: Index, completed: Index, unsignalled: u16 },
    /// Sends were posted too fast to read the rest. The queue holds at most `capacity`.
    Racing { posted: Index, capacity: u16 },
    /// A queue that counts no completions, only its free room. `unsignalled` is `None` while that count is hidden.
    Unindexed { free: i16, unsignalled: Option<u16> },
}

impl Position {
    pub fn posted(self) -> Option<Index> {
        match self {
            Self::Indexed { posted, .. } | Self::Racing { posted, .. } => Some(posted),
            Self::Unindexed { .. } => None,
        }
    }

    pub fn completed(self) -> Option<Index> {
        match self {
            Self::Indexed { completed, .. } => Some(completed),
            Self::Racing { .. } | Self::Unindexed { .. } => None,
        }
    }

    /// Without an index, a queue that is always full looks the same whether or not it moves.
    pub fn has_index(self) -> bool {
        !matches!(self, Self::Unindexed { .. })
    }

    /// Whether the last sends asked for no completion, so that nothing in the queue would show their loss.
    pub fn ends_unsignalled(self) -> bool {
        matches!(self, Self::Indexed { unsignalled: 1.., .. } | Self::Unindexed { unsignalled: Some(1..) | None, .. })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Indexed { posted, completed, unsignalled: 0 } => write!(f, "pi={} ci={}", posted.0, completed.0),
            Self::Indexed { posted, completed, unsignalled } => {
                write!(f, "pi={} ci={} unsignaled={unsignalled}", posted.0, completed.0)
            }
            Self::Racing { posted, .. } => write!(f, "pi={} and moving", posted.0),
            Self::Unindexed { free, unsignalled: Some(count) } => write!(f, "available={free} unsignaled={count}"),
            Self::Unindexed { free, unsignalled: None } => write!(f, "available={free}"),
        }
    }
}

/// Whether a queue is owed a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owed {
    No,
    Yes,
    /// The source cannot tell.
    Undecidable,
}

/// The rule that decides that.
#[derive(Debug, PartialEq, Eq)]
pub struct Ruling {
    pub owed: Owed,
    /// In the words that `explain` and a QP's `reason` use.
    pub why: &'static str,
}

/// What the newest send was, as far as that decides whether the job has traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum LastSend {
    #[default]
    Ordinary,
    /// A request for flow-control credits, which a blocked sender repeats for as long as it is blocked.
    CreditRequest,
    /// It may be either.
    Unreadable,
}

/// Why a process's queues could not be read at all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trouble {
    /// What served them has gone.
    Disconnected,
    /// A plain directory with nothing in it: a mount point without its mount.
    Unmounted,
    Refused(String),
    /// The reader was killed or stopped, and is being replaced.
    NoReader,
}
