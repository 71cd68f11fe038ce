//! The agent: one task for each concern, joined by the hub.

pub mod actions;
pub mod client;
pub mod hub;
pub mod journal;
pub mod stalls;
pub mod summaries;
