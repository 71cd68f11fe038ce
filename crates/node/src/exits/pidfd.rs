//! A descriptor that becomes readable when a process has ended, and that process's status.

use std::os::fd::{AsRawFd, OwnedFd};

use procfs::process::Process;
use rustix::process::PidfdFlags;

use model::units::Pid;

/// `None` before Linux 5.3.
pub fn open(pid: Pid) -> Option<OwnedFd> {
    rustix::process::pidfd_open(rustix::process::Pid::from_raw(pid.0 as i32)?, PidfdFlags::empty()).ok()
}

/// The status of a process that has ended, as `wait` gives it. `/proc` has it until the parent has reaped the
/// process, and from Linux 6.15 the descriptor has it from then on.
pub fn status(pid: Pid, start: u64, pidfd: Option<&OwnedFd>) -> Option<i32> {
    let stat = Process::new(pid.0 as i32).and_then(|process| process.stat()).ok();
    // To a reader without the right to see it, the kernel shows 0 there, and no channel that it waits on.
    let of_zombie = stat.filter(|stat| stat.starttime == start && (stat.exit_code != Some(0) || stat.wchan != 0));
    of_zombie.and_then(|stat| stat.exit_code).or_else(|| after_reaping(pidfd?))
}

#[allow(unsafe_code)]
fn after_reaping(pidfd: &OwnedFd) -> Option<i32> {
    const PIDFD_GET_INFO: libc::Ioctl = libc::_IOWR::<Info>(0xff, 11);
    const HAS_EXIT_CODE: u64 = 1 << 3;

    /// The first version of `struct pidfd_info`.
    #[repr(C)]
    struct Info {
        mask: u64,
        ids: [u32; 13],
        exit_code: i32,
    }

    let mut info = Info { mask: HAS_EXIT_CODE, ids: [0; 13], exit_code: 0 };
    // SAFETY: the request has the size of `info` in it, and the kernel writes no more than that.
    let has_answered = unsafe { libc::ioctl(pidfd.as_raw_fd(), PIDFD_GET_INFO, &raw mut info) } == 0;
    (has_answered && info.mask & HAS_EXIT_CODE != 0).then_some(info.exit_code)
}
