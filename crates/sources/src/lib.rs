//! The sources of send queues, one folder for each.
//!
//! A source has two halves. Its session may block, runs in a reader process, and returns raw values, which a
//! recording stores. Its decoder is pure, and turns those values into what every queue has in common.

mod combined;
mod connections;
mod memory;
mod mlx5_request;
mod request;
pub mod ucx;
pub mod verbs;

use model::observation::{QueueUpdate, Trouble};
use model::units::Time;
use serde::{Deserialize, Serialize};

pub use self::combined::{CombinedRead, CombinedReader};
pub use self::request::{Outline, ReadRequest, Wanted};

/// Reads one process.
pub enum Reader {
    Ucx(Box<ucx::Session>),
    Combined(Box<CombinedReader>),
}

impl Reader {
    /// May block for good. After `ReadResult::Failed`, the reader is dropped.
    pub fn read(&mut self, request: &ReadRequest) -> ReadResult {
        let result = match self {
            Self::Ucx(session) => session.read(request).map(ReadResult::Ucx),
            Self::Combined(reader) => reader.read(request).map(|read| ReadResult::Combined(Box::new(read))),
        };
        result.unwrap_or_else(ReadResult::Failed)
    }

    pub fn queue_count(&self) -> usize {
        match self {
            Self::Ucx(session) => session.queue_count(),
            Self::Combined(reader) => reader.queue_count(),
        }
    }
}

/// The raw values that one request has brought.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ReadResult {
    Failed(Trouble),
    Ucx(ucx::TreeRead),
    Combined(Box<CombinedRead>),
}

impl ReadResult {
    pub fn outline(&self) -> Outline {
        match self {
            Self::Failed(_) => Outline::default(),
            Self::Ucx(read) => read.outline(),
            Self::Combined(read) => read.outline(),
        }
    }

    /// Drops the samples of all other queues, and keeps the listing.
    pub fn keep_only(&mut self, queues: &[u32]) {
        match self {
            Self::Failed(_) => {}
            Self::Ucx(read) => read.keep_only(queues),
            Self::Combined(read) => read.keep_only(queues),
        }
    }
}

/// The pure halves, for one process.
#[derive(Default)]
pub struct Decoder {
    ucx: ucx::Decoder,
    verbs: verbs::Decoder,
}

impl Decoder {
    pub fn decode(&mut self, now: Time, result: &ReadResult) -> Result<QueueUpdate, Trouble> {
        match result {
            ReadResult::Failed(trouble) => Err(trouble.clone()),
            ReadResult::Ucx(read) => Ok(self.ucx.decode(now, read)),
            ReadResult::Combined(read) => Ok(read.decode(now, &mut self.ucx, &mut self.verbs)),
        }
    }
}
