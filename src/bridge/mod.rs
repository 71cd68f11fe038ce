//! The preloaded bridge, from the outside.

use crate::units::Pid;
use crate::vfs::tree::Tree;

/// Whether the process serves its tree through the bridge. Never blocks, and never wakes it.
pub fn listens(_pid: Pid) -> bool {
    false
}

/// Connects as the process's owner. Refuses a socket that another process serves.
pub fn connect(_pid: Pid) -> std::io::Result<Box<dyn Tree>> {
    Err(std::io::ErrorKind::Unsupported.into())
}
