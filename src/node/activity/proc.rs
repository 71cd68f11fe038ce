//! The small files of `/proc`, read with few system calls: these are read for every thread of every rank.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use crate::units::Pid;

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

/// One thread of a process.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: Pid,
    pub tid: u32,
}

pub struct Stat {
    pub name: String,
    pub state: char,
    /// Counted in clock ticks, so a thread that wakes only briefly shows none.
    pub cpu: Duration,
    /// Differs after an exec, and for a new process with an old pid.
    pub image: [u64; 2],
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

    /// The letter that `ps` shows.
    pub fn state(self) -> Option<char> {
        state_in(&self.read("stat").ok()?)
    }

    pub fn stat(self) -> Option<Stat> {
        let text = self.read("stat").ok()?;
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').take(24).collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let ticks = field(14)? + field(15)?;
        Some(Stat {
            name: name.to_owned(),
            state: rest.chars().next()?,
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            image: [field(22)?, field(26)?],
        })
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
