//! Abstract Unix sockets: they leave no file behind, and anyone can take any name, so each side
//! asks the kernel who the other is.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

/// The address of `name` in version 1 of the protocols.
pub fn address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("qpwatch.1/{name}"))
}

/// The process at the other end. Its pid is 0 if it lies outside this pid namespace, a value that
/// rustix's type for this cannot hold.
#[allow(unsafe_code)]
pub fn peer(stream: &UnixStream) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes of plain integers.
    let failed = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    if failed == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}
