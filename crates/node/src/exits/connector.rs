//! The kernel's process connector, which tells of every exit on the node with its status.

use std::io::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use model::units::Pid;

/// The connector speaks only to the first pid namespace, which has this inode, and in its pids.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
/// Offsets in a message: a netlink header, a `cn_msg`, and a `proc_event`.
const KIND: usize = 36;
const THREAD: usize = 52;
const PROCESS: usize = 56;
const STATUS: usize = 60;
/// Room for all the ranks of a large node to end at once.
const BUFFER: usize = 4 << 20;

pub struct Connector(OwnedFd);

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Connector {
    /// Before Linux 6.6 this takes `CAP_NET_ADMIN`.
    pub fn open() -> Result<Self> {
        if std::fs::metadata("/proc/self/ns/pid")?.ino() != FIRST_PID_NAMESPACE {
            return Err(Error::other("the process connector does not serve this pid namespace"));
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::CONNECTOR))?;
        keep_only_exits_of_main_threads(&socket)?;
        let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER);
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::CN_IDX_PROC))?;
        let this = Self(socket);
        // Outside the first network namespace, this is refused.
        this.send(libc::PROC_CN_MCAST_LISTEN)?;
        Ok(this)
    }

    fn send(&self, operation: u32) -> Result<()> {
        let short = |first: u16, second: u16| [first.to_ne_bytes(), second.to_ne_bytes()].concat();
        let word = |value: u32| value.to_ne_bytes().to_vec();
        let header = [word(40), short(libc::NLMSG_DONE as u16, 0), word(0), word(0)];
        let body = [word(libc::CN_IDX_PROC), word(libc::CN_VAL_PROC), word(0), word(0), short(4, 0), word(operation)];
        rustix::net::send(&self.0, &[header.concat(), body.concat()].concat(), SendFlags::empty())?;
        Ok(())
    }

    /// A process and its status, as `wait` gives it. `None` when no more are waiting.
    pub fn next_exit(&self) -> Option<(Pid, i32)> {
        let mut message = [0; 128];
        loop {
            let sender = match rustix::net::recvfrom(&self.0, &mut message, RecvFlags::empty()) {
                Ok((.., sender)) => sender,
                // Some were lost, and a search of the node will miss those processes.
                Err(rustix::io::Errno::NOBUFS) => continue,
                Err(_) => return None,
            };
            let field = |at: usize| message[at..].first_chunk().copied().map(u32::from_ne_bytes);
            if SocketAddrNetlink::try_from(sender?).is_ok_and(|sender| sender.pid() == 0) {
                return Some((Pid(field(PROCESS)?), field(STATUS)? as i32));
            }
        }
    }
}

impl Drop for Connector {
    /// An old kernel would otherwise go on composing a message for every fork.
    fn drop(&mut self) {
        let _ = self.send(libc::PROC_CN_MCAST_IGNORE);
    }
}

/// Without this, every fork and every thread on the node would wake the reader.
#[allow(unsafe_code)]
fn keep_only_exits_of_main_threads(socket: &OwnedFd) -> Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_MISC, BPF_RET, BPF_W, BPF_X};
    const COPY_TO_X: u32 = BPF_MISC;

    let step = |code: u32, k: u32, skip_unless: u8| libc::sock_filter { code: code as u16, jt: 0, jf: skip_unless, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    // A filter loads its words as big-endian.
    let mut steps = [
        load(KIND),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::PROC_EVENT_EXIT.to_be(), 5),
        load(THREAD),
        step(COPY_TO_X, 0, 0),
        load(PROCESS),
        step(BPF_JMP | BPF_JEQ | BPF_X, 0, 1),
        step(BPF_RET | BPF_K, u32::MAX, 0),
        step(BPF_RET | BPF_K, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (value, length) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: the kernel copies `length` bytes from `value`, and the steps that those point to. Both outlive the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, length) } {
        0 => Ok(()),
        _ => Err(Error::last_os_error()),
    }
}
