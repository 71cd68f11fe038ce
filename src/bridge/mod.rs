//! The preloaded bridge, from the outside. `docs/development/bridge-protocol.md` has the protocol.

mod client;
pub mod environment;
pub mod library;
mod locate;
pub mod process_state;
pub mod socket;

pub use client::connect;

use node::proc::has_bridge_thread as listens;
