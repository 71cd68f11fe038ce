//! Telling a live endpoint from a freed one whose directory UCX has left in the tree.
//!
//! The files of such a directory print freed memory. They can look like a stall, and they crash the process if
//! that memory has been unmapped. A live endpoint begins with its interface's address. That is part of UCX's
//! public ABI, and freeing an endpoint nearly always overwrites it.

use nix::errno::Errno;

use super::memory;
use model::units::Pid;

/// The part of an endpoint that holds its interface's address.
pub const FIRST_WORD: usize = size_of::<usize>();

/// Checks the endpoints of one interface.
#[derive(Clone, Copy)]
pub struct EndpointCheck {
    pid: Pid,
    iface: u64,
}

impl EndpointCheck {
    /// `None` where nothing can be told: the memory is closed, or the interface is not named after an address in it.
    pub fn new(pid: Pid, iface: u64) -> Option<Self> {
        memory::bytes::<1>(pid, iface).ok().map(|_| Self { pid, iface })
    }

    /// `endpoint` is a copy of its start.
    #[inline(always)]
    pub fn is_live(self, endpoint: &[u8]) -> bool {
        endpoint.first_chunk().is_some_and(|word| usize::from_ne_bytes(*word) as u64 == self.iface)
    }

    pub fn is_freed(self, endpoint: u64) -> bool {
        match memory::bytes::<FIRST_WORD>(self.pid, endpoint) {
            Ok(start) => !self.is_live(&start),
            Err(error) => error == Errno::EFAULT,
        }
    }
}
