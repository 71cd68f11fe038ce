//! The kernel's byte counters for TCP sockets, with the numbers of `linux/inet_diag.h` and `linux/tcp.h`.

use std::collections::HashMap;
use std::io::Result;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST};
use netlink_sys::Socket;

use super::message::{frame, unpack, values};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const ESTABLISHED: u32 = 1 << 1;
/// In `inet_diag_req_v2`: the socket's addresses, which a list leaves empty.
const SOCKET_ID_BYTES: usize = 48;
/// In `inet_diag_msg`, which the attributes follow.
const INODE_AT: usize = 68;
const MESSAGE_BYTES: usize = 72;
/// In `tcp_info`.
const BYTES_ACKED_AT: usize = 120;
const BYTES_RECEIVED_AT: usize = 128;
const MOST_SOCKETS: usize = 1 << 20;

/// The bytes that each connected socket of our network namespace has sent and received.
pub fn bytes_by_inode() -> Result<HashMap<u64, u64>> {
    let mut sockets = HashMap::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let socket = Socket::new(libc::NETLINK_SOCK_DIAG as isize)?;
        let head = [family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0];
        let request = [&head[..], &ESTABLISHED.to_ne_bytes(), &[0; SOCKET_ID_BYTES]].concat();
        socket.send(&frame(SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, &request), 0)?;
        let mut has_ended = false;
        while !has_ended && sockets.len() < MOST_SOCKETS {
            let mut datagram = Vec::with_capacity(32 << 10);
            socket.recv(&mut datagram, 0)?;
            // A kernel without IPv6 answers with an error.
            has_ended = unpack(&datagram, |message| sockets.extend(inode_and_bytes(message))).unwrap_or(true);
        }
    }
    Ok(sockets)
}

fn inode_and_bytes(message: &[u8]) -> Option<(u64, u64)> {
    let inode = u32::from_ne_bytes(*message.get(INODE_AT..)?.first_chunk()?);
    let info = values(message.get(MESSAGE_BYTES..)?, INET_DIAG_INFO).next()?;
    let counter = |at: usize| info.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes);
    Some((inode.into(), counter(BYTES_ACKED_AT)?.saturating_add(counter(BYTES_RECEIVED_AT)?)))
}
