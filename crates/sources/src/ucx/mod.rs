//! The send queues that UCX publishes in its VFS tree, read through their files or from memory.

// The half that blocks.
mod counters;
mod dci_requests;
mod direct;
mod files;
mod freed;
mod layout;
mod listing;
mod listing_pace;
mod memory;
mod queues;
mod session;
mod slot;
mod tree;
mod verbs_number;

// What passes between the halves.
mod packed;
pub mod raw;

// The pure half.
mod decoder;
mod history;
mod length;
mod rules;

pub use self::counters::parse;
pub use self::decoder::Decoder;
pub use self::files::Files;
pub use self::raw::TreeRead;
pub use self::session::{Session, trouble};
pub use self::tree::Tree;
