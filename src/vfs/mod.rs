//! UCX's tree: its layouts, and files or memory into samples.

pub mod counters;
pub mod files;
mod layout;
mod listing;
mod memory;
mod queues;
pub mod session;
pub mod tree;
