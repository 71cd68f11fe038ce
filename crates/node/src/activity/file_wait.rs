//! Whether a thread in an ordinary sleep waits for a file server, as FUSE, Lustre and NFS let it do.

use libc::c_long;

use super::asleep::Call;
use super::verdict::{Doing, Sign};
use crate::proc::{self, Task};

/// Parts of the names of the kernel functions in which they wait.
const PLACES: &[&str] = &["request_wait_answer", "fuse_get_req", "ptlrpc", "cl_sync_io", "ldlm_", "rpc_wait", "p9_"];

/// System calls that sleep for nothing but a file system.
const FILE_CALLS: &[c_long] = &[
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_preadv,
    libc::SYS_pwritev,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_lseek,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_statfs,
    libc::SYS_faccessat,
    libc::SYS_getdents64,
    libc::SYS_readlinkat,
    libc::SYS_mkdirat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
];
#[cfg(target_arch = "x86_64")]
const OLD_FILE_CALLS: &[c_long] = &[
    libc::SYS_stat,
    libc::SYS_lstat,
    libc::SYS_access,
    libc::SYS_readlink,
    libc::SYS_mkdir,
    libc::SYS_unlink,
    libc::SYS_rename,
];
#[cfg(not(target_arch = "x86_64"))]
const OLD_FILE_CALLS: &[c_long] = &[];

pub fn is_place_of_one(wchan: &str) -> bool {
    PLACES.iter().any(|place| wchan.contains(place))
}

/// For a thread whose `wchan` has just been empty, which it also is while the thread runs.
pub fn sleeps_without_wchan(task: Task) -> bool {
    task.state() == Some('S') && task.wchan().is_none()
}

/// Many kernels before 5.16 show no `wchan`, which leaves the system call to go by. `None` if that is no file's.
pub fn by_call(task: Task, call: &Call) -> Option<Sign> {
    let is_certain = match call.number {
        number if FILE_CALLS.contains(&number) || OLD_FILE_CALLS.contains(&number) => true,
        libc::SYS_openat => false,
        libc::SYS_read | libc::SYS_write | libc::SYS_readv | libc::SYS_writev => {
            // A FIFO has a path too, but stays at position 0.
            position_in_file(task, call.arguments[0])? > 0
        }
        _ => return None,
    };
    let sign = match is_certain {
        true => Sign::new(Doing::Blocked, None, "waits for a file system"),
        false => {
            Sign::new(Doing::AsleepOrBlocked, None, "waits for a file server or a FIFO: this kernel shows no wchan")
        }
    };
    sleeps_without_wchan(task).then_some(sign)
}

/// `None` for a pipe, a socket or a device. The file itself is not touched, since that would wait for its server too.
fn position_in_file(task: Task, fd: u64) -> Option<u64> {
    let path = std::fs::read_link(task.path(&format!("fd/{fd}"))).ok()?;
    if !path.is_absolute() || path.starts_with("/dev") {
        return None;
    }
    proc::number(&task.read(&format!("fdinfo/{fd}")).ok()?, "pos:")
}
