//! UCX's tree: its layouts, and files or memory into samples.

pub mod counters;
mod credit_request;
mod direct;
pub mod files;
mod freed;
mod layout;
mod listing;
mod memory;
mod queues;
pub mod session;
pub mod tree;
mod verbs_number;
