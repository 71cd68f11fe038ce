//! Hands the process over to `run`'s command as `run` received it.
//!
//! Before `main`, Rust's runtime ignores SIGPIPE and opens /dev/null in place of a closed standard stream, and
//! `Command::exec` would set SIGPIPE to its default. So the first state is noted even earlier, and restored.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigHandler, Signal};

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
static STREAM_WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// The C library calls what is in this section before it starts Rust's runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_first_state;

extern "C" fn note_first_state() {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        action
    };
    SIGPIPE_WAS_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Ordering::Relaxed);
    for (number, was_closed) in (0..).zip(&STREAM_WAS_CLOSED) {
        // SAFETY: F_GETFD changes nothing, whether or not the descriptor is open.
        was_closed.store(unsafe { libc::fcntl(number, libc::F_GETFD) } < 0, Ordering::Relaxed);
    }
}

/// Says whether it was ignored before.
fn set_ignored(signal: Signal, ignored: bool) -> io::Result<bool> {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code, and the old one is only compared.
    let before = unsafe { nix::sys::signal::signal(signal, handler) }?;
    Ok(matches!(before, SigHandler::SigIgn))
}

/// While SIGCHLD is ignored, a child's status cannot be had. Setting it back also discards a SIGCHLD that `work`
/// has left pending.
pub fn with_waitable_children<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let was_ignored = set_ignored(Signal::SIGCHLD, false)?;
    let outcome = work();
    set_ignored(Signal::SIGCHLD, was_ignored)?;
    Ok(outcome)
}

/// Replaces this process with the command, whose program is its first word. Returns only on failure.
pub fn exec(command: &[OsString], environment: &[OsString]) -> io::Error {
    let Err(error) = try_exec(command, environment);
    error
}

fn try_exec(command: &[OsString], environment: &[OsString]) -> io::Result<Infallible> {
    let (command, environment) = (c_strings(command)?, c_strings(environment)?);
    let program = command.first().ok_or(io::ErrorKind::InvalidInput)?;
    set_ignored(Signal::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed))?;
    for (number, was_closed) in (0..).zip(&STREAM_WAS_CLOSED) {
        if was_closed.load(Ordering::Relaxed) {
            // SAFETY: the descriptor stays open until the exec.
            unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(nix::unistd::execvpe(program, &command, &environment)?)
}

fn c_strings(words: &[OsString]) -> io::Result<Vec<CString>> {
    words.iter().map(|word| Ok(CString::new(word.as_bytes())?)).collect()
}
