//! What the batch scheduler calls. Each hook does its work in a child, so that nothing in it can outlast the deadline.

mod batch;
mod clear;
mod context;
mod drain;
mod evidence;
pub mod guard;
mod health;
mod hold;
mod ledger;
mod phases;
mod ports;
pub mod private_tmp;
mod stale;
mod summary;
mod vfs;

pub use self::clear::clear;
pub use self::hold::HoldFile;
pub use self::phases::{Call, work};
pub use crate::hook_phase::Phase;
