//! The sources of send queues, one folder for each.
//!
//! A source has two halves. Its [`Reader`] may block, runs in a reader process, and returns raw values, which a
//! recording stores. Its decoder is pure, and turns those values into what every queue has in common.

pub mod ucx;

use std::time::Duration;

use model::need::Suspects;
use model::observation::{QueueUpdate, Trouble};
use model::units::Time;
use serde::{Deserialize, Serialize};

/// A process has one of these under way at most.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadRequest {
    pub wanted: Wanted,
    pub now: Time,
    /// Whether the site allows a process's memory to be read.
    pub direct: bool,
    pub interval: Duration,
    pub stuck_after: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    /// Every queue, after a listing if there has been none.
    Sweep,
    /// Which queues there are. A source may put this off, to protect the job.
    Listing,
    /// By their positions in the last listing.
    Suspects(Suspects),
}

/// The half of a source that reads one process.
pub trait Reader: Send {
    /// May block for good. After `ReadResult::Failed`, the reader is dropped.
    fn read(&mut self, request: &ReadRequest) -> ReadResult;
    fn queue_count(&self) -> usize;
}

/// The raw values that one request has brought.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ReadResult {
    Failed(Trouble),
    Ucx(ucx::TreeRead),
}

/// What a read has brought, in terms that hold for every source.
#[derive(Clone, Copy, Default)]
pub struct Outline {
    pub listed: bool,
    /// How many queues there are, if they have changed.
    pub queues: Option<usize>,
    pub samples: usize,
    /// A sweep has left queues for the next request.
    pub unfinished: bool,
    /// A listing is needed, and may be made at this time.
    pub listing_due: Option<Time>,
}

impl ReadResult {
    pub fn outline(&self) -> Outline {
        match self {
            Self::Failed(_) => Outline::default(),
            Self::Ucx(read) => read.outline(),
        }
    }

    /// Drops the samples of all other queues, and keeps the listing.
    pub fn keep_only(&mut self, queues: &[u32]) {
        match self {
            Self::Failed(_) => {}
            Self::Ucx(read) => read.keep_only(queues),
        }
    }
}

/// The pure halves, for one process.
#[derive(Default)]
pub struct Decoder {
    ucx: ucx::Decoder,
}

impl Decoder {
    pub fn decode(&mut self, now: Time, result: &ReadResult) -> Result<QueueUpdate, Trouble> {
        match result {
            ReadResult::Failed(trouble) => Err(trouble.clone()),
            ReadResult::Ucx(read) => Ok(self.ucx.decode(now, read)),
        }
    }
}
