//! What a sleeping thread waits for.

use std::sync::Arc;

use super::descriptors::{Descriptors, Source};
use super::verdict::{Doing, Sign};
use super::{file_wait, origin};
use crate::libraries::{CodeMap, Kind, Library};
use crate::proc::Task;

/// Of a `poll` or a `select`.
const MAX_WAITED: u64 = 1024;
/// The usual ceiling on a process's descriptors, which `poll` does not let its count exceed.
const MAX_POLLED: u64 = 1 << 20;

/// A system call in progress.
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 2],
}

enum Wait {
    Epoll,
    Poll,
    Select,
    Read,
}

impl Call {
    /// The line is the number, six arguments, the stack pointer and the instruction pointer.
    fn parse(line: &str) -> Option<Self> {
        let (number, rest) = line.split_once(' ')?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<_> = rest.split_whitespace().map_while(hex).collect();
        Some(Self { number: number.parse().ok()?, arguments: *words.first_chunk()? })
    }

    fn wait(&self, task: Task) -> Option<Wait> {
        Some(match self.number {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => Wait::Epoll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => Wait::Poll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => Wait::Select,
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Wait::Epoll,
            libc::SYS_ppoll => Wait::Poll,
            libc::SYS_pselect6 => Wait::Select,
            libc::SYS_read => Wait::Read,
            libc::SYS_restart_syscall if self.continues_poll(task) => Wait::Poll,
            _ => return None,
        })
    }

    /// After a stop, `poll`, the sleeps and a futex wait all go on under one number, with their arguments in place.
    fn continues_poll(&self, task: Task) -> bool {
        // A sleep has a null pointer, an address or a flag where `poll` has its count, and then no address before it.
        let count = self.arguments[1];
        if !(1..=MAX_POLLED).contains(&count) {
            return false;
        }
        let entries = self.poll_entries(task);
        // A futex wait has an address and a small number too, but nothing like a list of descriptors there.
        let may_be_futex = count as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT
            || count as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET;
        let is_waiting = |entry: &libc::pollfd| entry.revents == 0 && (entry.fd < 0 || entry.events != 0);
        !entries.is_empty() && (!may_be_futex || entries.iter().all(is_waiting))
    }

    fn poll_entries(&self, task: Task) -> Vec<libc::pollfd> {
        let [address, count] = self.arguments;
        let bytes = task.peek(address, count.min(MAX_WAITED) as usize * size_of::<libc::pollfd>());
        let entry = |&[a, b, c, d, e, f, g, h]: &[u8; 8]| libc::pollfd {
            fd: i32::from_ne_bytes([a, b, c, d]),
            events: i16::from_ne_bytes([e, f]),
            revents: i16::from_ne_bytes([g, h]),
        };
        bytes.as_chunks().0.iter().map(entry).collect()
    }

    fn source(&self, task: Task, descriptors: &mut Descriptors) -> Option<Source> {
        let [first, second] = self.arguments;
        match self.wait(task)? {
            Wait::Epoll | Wait::Read => descriptors.among(&[first as u32], false),
            Wait::Poll => {
                let fds: Vec<_> = self.poll_entries(task).iter().map(|entry| entry.fd as u32).collect();
                descriptors.among(&fds, true)
            }
            Wait::Select => {
                let bits = task.peek(second, first.min(MAX_WAITED).div_ceil(8) as usize);
                let is_set = |fd: &u32| bits[*fd as usize / 8] >> (fd % 8) & 1 == 1;
                descriptors.among(&(0..bits.len() as u32 * 8).filter(is_set).collect::<Vec<_>>(), true)
            }
        }
    }
}

/// The thread is in an ordinary sleep, or was a moment ago.
pub fn sign(task: Task, map: &CodeMap, descriptors: &mut Descriptors) -> Sign {
    let call = match task.read("syscall") {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return unseen(task, map, descriptors),
        line => line.ok().as_deref().and_then(Call::parse),
    };
    let Some(call) = call else { return plain(task, None) };
    let is_ucxs_own_thread = || origin::library_of(task, map).is_some_and(|code| code.is_ucx());
    match call.source(task, descriptors) {
        Some(Source::UcxWorker) if map.has(Library::is_ucx) && !is_ucxs_own_thread() => {
            let ucp = Arc::new(Library { name: Some("libucp".into()), kind: Kind::Ucx });
            Sign::new(Doing::Polling, Some(ucp), "waits on UCX's event descriptor")
        }
        // Any other thread is likely to be one that a library keeps for the device's rare events.
        Some(Source::Verbs) if task.is_main() => Sign::new(Doing::Polling, None, "waits on a completion channel"),
        _ => plain(task, Some(&call)),
    }
}

fn plain(task: Task, call: Option<&Call>) -> Sign {
    match task.wchan() {
        Some(place) if file_wait::is_place_of_one(&place) => blocked(task),
        Some(place) => Sign::new(Doing::Sleeping, None, format!("sleeps in {place}")),
        None => {
            call.and_then(|call| file_wait::by_call(task, call)).unwrap_or(Sign::new(Doing::Sleeping, None, "sleeps"))
        }
    }
}

pub fn blocked(task: Task) -> Sign {
    Sign::new(Doing::Blocked, None, format!("is blocked in {}", task.wchan().unwrap_or("the kernel".into())))
}

/// Yama hides a thread's system call and stack even from its owner, which leaves only the kernel's side of the wait.
fn unseen(task: Task, map: &CodeMap, descriptors: &mut Descriptors) -> Sign {
    let place = task.wchan();
    let may_be = |parts: &[&str]| place.as_ref().is_none_or(|place| parts.iter().any(|part| place.contains(part)));
    let on_completions = may_be(&["poll", "select", "uverbs"])
        && descriptors.among_all().is_some_and(|source| source == Source::UcxWorker || task.is_main());
    let on_gpu = task.is_main() && map.has(|library| library.kind == Kind::Gpu) && may_be(&["poll", "futex", "kfd"]);
    let doing = if on_completions || on_gpu {
        Doing::Undecided
    } else if place.is_none() && file_wait::sleeps_without_wchan(task) {
        Doing::AsleepOrBlocked
    } else {
        return plain(task, None);
    };
    let words =
        "waits, and the kernel does not show on what: run qpwatch as root, or `sysctl kernel.yama.ptrace_scope=0`";
    Sign::new(doing, None, words)
}
