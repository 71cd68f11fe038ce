//! The small files of `/proc`, read with few system calls: these are read for every thread of every rank.

use std::fs::File;
use std::io::{IoSliceMut, Read};
use std::path::Path;
use std::time::Duration;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use procfs::FromRead;

use model::units::Pid;

/// The kernel gives such a file whole in one read. Anything past 4 KiB is left out.
pub fn read(path: impl AsRef<Path>) -> std::io::Result<String> {
    let mut bytes = [0; 4096];
    let length = File::open(path)?.read(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

/// The number on the line that starts with `key`.
pub fn number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The numbered entries of a directory, in the kernel's order.
pub fn numbered(dir: String, limit: usize) -> std::io::Result<Vec<u32>> {
    let entries = std::fs::read_dir(dir)?.map_while(Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).take(limit).collect())
}

/// The state's letter in a `stat` file, or in its beginning.
pub fn state_in(stat: &str) -> Option<char> {
    stat.rsplit_once(')')?.1.chars().nth(1)
}

/// Whether a `wchan` file names a function.
pub fn is_place(wchan: &str) -> bool {
    !matches!(wchan, "" | "0")
}

/// Whether the process serves its UCX tree through the preloaded bridge. Never blocks, and never wakes it.
pub fn has_bridge_thread(pid: Pid) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut names = threads.filter_map(|thread| std::fs::read(thread.path().join("comm")).ok());
    names.any(|name| name == b"qpwatch-bridge\n")
}

/// One thread of a process.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: Pid,
    pub tid: u32,
}

/// The `stat` file of a process or a thread, which waits for no lock that a sick process holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stat {
    pub command: String,
    pub state: char,
    pub parent: u32,
    flags: u32,
    /// Counted in clock ticks, so a thread that wakes only briefly shows none.
    pub cpu: Duration,
    /// That of the children that it has waited for.
    pub children_cpu: Duration,
    /// In clock ticks from boot.
    pub start: u64,
    /// Changes when it loads a library or starts to use one.
    pub size: Size,
    /// Differs after an exec, and for a new process with an old pid.
    pub image: [u64; 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub virtual_bytes: u64,
    pub threads: i64,
}

impl Stat {
    pub fn read(pid: Pid) -> Option<Self> {
        Self::parse(&read(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(line: &str) -> Option<Self> {
        let stat = procfs::process::Stat::from_read(line.as_bytes()).ok()?;
        let time = |ticks: u64| Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
        Some(Self {
            command: stat.comm,
            state: stat.state,
            parent: stat.ppid as u32,
            flags: stat.flags,
            cpu: time(stat.utime + stat.stime),
            children_cpu: time((stat.cutime + stat.cstime) as u64),
            start: stat.starttime,
            size: Size { virtual_bytes: stat.vsize, threads: stat.num_threads },
            image: [stat.starttime, stat.startcode],
        })
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags & libc::PF_KTHREAD as u32 != 0
    }

    /// Whether it is a copy of its parent, with no program of its own.
    pub fn is_fork(&self) -> bool {
        self.flags & libc::PF_FORKNOEXEC as u32 != 0
    }

    /// False for a thread that has ended, or is about to.
    pub fn has_memory(&self) -> bool {
        self.size.virtual_bytes > 0
    }

    /// The first thread can end before the others.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.size.threads <= 1
    }
}

/// How much a thread has run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu: Duration,
    pub turns: u64,
}

impl Task {
    pub fn main(pid: Pid) -> Self {
        Self { pid, tid: pid.0 }
    }

    pub fn is_main(self) -> bool {
        self.tid == self.pid.0
    }

    pub fn path(self, file: &str) -> String {
        format!("/proc/{}/task/{}/{file}", self.pid, self.tid)
    }

    pub fn read(self, file: &str) -> std::io::Result<String> {
        read(self.path(file))
    }

    /// At most `length` bytes of its memory: a read stops where the mapping ends.
    pub fn peek(self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let remote = [RemoteIoVec { base: address as usize, len: length }];
        let thread = nix::unistd::Pid::from_raw(self.tid as i32);
        let read = process_vm_readv(thread, &mut [IoSliceMut::new(&mut bytes)], &remote);
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    pub fn peek_word(self, address: u64) -> Option<u64> {
        self.peek(address, size_of::<u64>()).first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// The letter that `ps` shows.
    pub fn state(self) -> Option<char> {
        state_in(&self.read("stat").ok()?)
    }

    pub fn stat(self) -> Option<Stat> {
        Stat::parse(&self.read("stat").ok()?)
    }

    /// `None` once the thread has ended.
    pub fn usage(self) -> Option<Usage> {
        let text = self.read("schedstat").unwrap_or_default();
        let mut numbers = text.split_whitespace().map_while(|number| number.parse().ok());
        match (numbers.next(), numbers.nth(1)) {
            (Some(nanos), Some(turns @ 1..)) => Some(Usage { cpu: Duration::from_nanos(nanos), turns }),
            // A kernel that keeps no scheduler statistics.
            _ => Some(Usage { cpu: self.stat()?.cpu, turns: self.naps() }),
        }
    }

    /// How often it has gone to sleep of its own accord.
    pub fn naps(self) -> u64 {
        self.read("status").ok().and_then(|status| number(&status, "voluntary_ctxt_switches:")).unwrap_or_default()
    }

    /// The kernel function that it sleeps in. `None` while it runs, and where the kernel does not tell.
    pub fn wchan(self) -> Option<String> {
        self.read("wchan").ok().filter(|name| is_place(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_forge_the_fields_behind_it() {
        let line =
            "7 (a) Z 1 (\n) S 3 7 7 0 -1 4194560 1 0 0 0 5 6 0 0 20 0 2 0 900 4096 1 2 3 4 0 0 0 0 0 0 0 0 0 0\n";
        let stat = Stat::parse(line).unwrap();
        assert_eq!((stat.command.as_str(), stat.state, stat.parent), ("a) Z 1 (\n", 'S', 3));
        assert_eq!(
            (stat.cpu.as_millis(), stat.size, stat.image),
            (110, Size { virtual_bytes: 4096, threads: 2 }, [900, 3])
        );
        assert_eq!(Stat::parse("7 (cut) S 3"), None);
    }

    #[test]
    fn a_thread_whose_name_is_not_utf8_has_a_stat() {
        let named = std::thread::spawn(|| {
            rustix::thread::set_name(c"rank\xff").unwrap();
            Task { pid: Pid(std::process::id()), tid: rustix::thread::gettid().as_raw_pid() as u32 }.stat()
        });
        assert_eq!(named.join().unwrap().unwrap().command, "rank\u{fffd}");
    }
}
