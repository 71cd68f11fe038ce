//! What a source is asked to read, and the outline of its answer.

use std::time::Duration;

use model::need::Suspects;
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
