//! A child of `fork` has a copy of each of its parent's QPs, which stands still with whatever was pending in it.

use std::os::unix::fs::MetadataExt;

use model::units::Pid;
use procfs::process::{Process, StatFlags};

use super::public::Qp;
use super::raw::Name;
use crate::memory::Memory;

/// Where a process's memory has come from.
pub enum Origin {
    Exec,
    Fork(Memory),
    /// A fork of a process that has ended, or runs another program now.
    Orphan,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ownership {
    Own,
    Inherited,
    /// It is the process's own once it is seen to move.
    Unknown,
}

impl Origin {
    pub fn of(pid: Pid) -> Self {
        let Ok(stat) = Process::new(pid.0 as i32).and_then(|process| process.stat()) else { return Self::Orphan };
        if stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0 {
            return Self::Exec;
        }
        let program = |pid| std::fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
        let parent = Memory::open(Pid(stat.ppid as u32)).ok().filter(|_| program(stat.ppid) == program(stat.pid));
        parent.map_or(Self::Orphan, Self::Fork)
    }

    pub fn ownership(&self, qp: Name, context: u64) -> Ownership {
        let has_it = |parent| Qp::read(parent, qp.address, context).is_some_and(|found| found.number == qp.number);
        match self {
            Self::Fork(parent) if has_it(parent) => Ownership::Inherited,
            Self::Exec | Self::Fork(_) => Ownership::Own,
            Self::Orphan => Ownership::Unknown,
        }
    }
}
