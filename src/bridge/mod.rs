//! The preloaded bridge, from the outside. `docs/bridge.md` has the protocol.

mod client;
pub mod environment;
pub mod library;
mod locate;
pub mod process_state;
pub mod socket;

use std::fs;

pub use client::connect;

use crate::units::Pid;

/// Whether the process serves its tree through the bridge. Never blocks, and never wakes it.
pub fn listens(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.into_iter().any(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"qpwatch-bridge\n"))
}
