//! What is kept of a process from one look to the next: its code map, which is dear to read, and its I/O totals.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::io::Totals;
use super::tcp::TcpTotals;
use crate::libraries::{CodeMap, Library};
use crate::proc::{self, Task};
use model::units::Pid;

const MAX_PROCESSES: usize = 1024;
const KEPT_FOR: Duration = Duration::from_secs(120);

static KEPT: Mutex<BTreeMap<Pid, (Instant, CacheEntry)>> = Mutex::new(BTreeMap::new());

fn kept() -> MutexGuard<'static, BTreeMap<Pid, (Instant, CacheEntry)>> {
    sys::pool::lock(&KEPT)
}

pub struct CacheEntry {
    image: [u64; 2],
    /// Kilobytes of library code, which change whenever a library is loaded.
    code_size: Option<u64>,
    pub code: Code,
    pub io: Option<Totals>,
    pub tcp: Option<TcpTotals>,
}

impl CacheEntry {
    pub fn take(pid: Pid, task: Task) -> std::io::Result<Self> {
        let image = task.stat().ok_or(std::io::ErrorKind::NotFound)?.image;
        let code_size = proc::number(&task.read("status")?, "VmLib:");
        let old = kept().remove(&pid).map(|(_, cached)| cached).filter(|cached| cached.image == image);
        match old {
            Some(old) if old.code_size == code_size => Ok(Self { code: Code { fresh: false, ..old.code }, ..old }),
            old => {
                let code = Code { owner: pid, map: CodeMap::read(pid)?, fresh: true };
                let (io, tcp) = old.map_or((None, None), |old| (old.io, old.tcp));
                Ok(Self { image, code_size, code, io, tcp })
            }
        }
    }

    pub fn keep(self, pid: Pid) {
        let mut kept = kept();
        kept.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        if kept.len() < MAX_PROCESSES {
            kept.insert(pid, (Instant::now(), self));
        }
    }
}

/// A code map that is read again, once in a look, when it proves out of date.
pub struct Code {
    owner: Pid,
    pub map: CodeMap,
    fresh: bool,
}

impl Code {
    /// `address` is one at which a thread was running.
    pub fn at(&mut self, address: u64) -> Option<&Arc<Library>> {
        if !self.fresh && self.map.at(address).is_none() {
            self.fresh = true;
            self.map = CodeMap::read(self.owner).ok()?;
        }
        self.map.at(address)
    }
}
