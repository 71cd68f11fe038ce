//! Ending cleanly: on a signal or the parent's death, with no mount or file left behind.

use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{PidfdFlags, getppid, pidfd_open};

fn signals() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect()
}

/// Call this before any thread starts, so that all of them inherit it.
pub fn hold_signals() -> nix::Result<()> {
    // With SIGTTIN held, a node in a shell's background fails to read the terminal instead of being stopped.
    (signals() | Signal::SIGTTIN).thread_block()
}

/// Calls `end` from another thread on a signal, or when the parent process has gone.
pub fn when_told(end: impl Fn() + Clone + Send + 'static) {
    let on_signal = end.clone();
    std::thread::spawn(move || signals().wait().map(|_| on_signal()));
    // PR_SET_PDEATHSIG would fire as soon as the one thread that started this process ended.
    if let Some(parent) = getppid().and_then(|parent| pidfd_open(parent, PidfdFlags::empty()).ok()) {
        std::thread::spawn(move || {
            while poll(&mut [PollFd::new(&parent, PollFlags::IN)], None) == Err(Errno::INTR) {}
            end();
        });
    }
}

/// Removes a rank's directory, mounted or plain, without sending its server a request.
pub fn remove_tree(directory: &Path) {
    let is_mounted =
        || std::fs::remove_dir(directory).is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::BUSY));
    if is_mounted() && unmount(directory, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_err() {
        let _ = Command::new("fusermount3").args(["-uz", "--"]).arg(directory).stdin(Stdio::null()).status();
    }
    if is_mounted() {
        eprintln!("fake-vfs: cannot unmount {}", directory.display());
    } else {
        let _ = std::fs::remove_dir_all(directory);
    }
}
