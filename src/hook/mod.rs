//! What the batch scheduler calls. Each hook does its work in a child, so that nothing in it can outlast the deadline.

mod batch;
mod call;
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
mod stored;
mod summary;
mod vfs;

pub use self::call::Call;
pub use self::clear::clear;
pub use self::hold::HoldFile;
pub use self::phases::work;
pub use crate::hook_phase::Phase;
