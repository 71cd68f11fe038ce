//! What the agent itself costs, with its readers.

use procfs::ProcResult;
use procfs::process::Process;

use model::units::Pid;

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub cpu_s: f64,
    pub memory_bytes: u64,
    pub readers: usize,
}

#[derive(Default)]
pub struct Meter {
    ticks: u64,
}

impl Meter {
    /// None where `/proc` does not show the daemon to itself.
    pub fn read(&mut self, readers: &[Pid]) -> Option<Cost> {
        let own = Process::myself().and_then(|own| usage(&own)).ok()?;
        let (mut ticks, mut pages) = (own.ticks, own.private_pages + own.shared_pages);
        for reader in readers.iter().flat_map(|pid| usage(&Process::new(pid.0 as i32)?)) {
            ticks += reader.ticks;
            // A reader is the daemon's binary, so its shared pages are counted already.
            pages += reader.private_pages;
        }
        // Between its end and its reaping a reader is counted nowhere, and Prometheus would take the dip for a restart.
        self.ticks = self.ticks.max(ticks);
        Some(Cost {
            cpu_s: self.ticks as f64 / procfs::ticks_per_second() as f64,
            memory_bytes: pages * procfs::page_size(),
            readers: readers.len(),
        })
    }
}

struct Usage {
    /// With those of the children that have been reaped.
    ticks: u64,
    private_pages: u64,
    shared_pages: u64,
}

/// Reads only files that do not wait for the process's memory lock, which `smaps` would.
fn usage(process: &Process) -> ProcResult<Usage> {
    let (stat, memory) = (process.stat()?, process.statm()?);
    Ok(Usage {
        ticks: (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
        private_pages: memory.resident.saturating_sub(memory.shared),
        shared_pages: memory.shared,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_adds_to_the_cost_and_its_end_takes_no_cpu_time_back() {
        let mut meter = Meter::default();
        while meter.read(&[]).unwrap().cpu_s < 0.05 {}
        let alone = meter.read(&[]).unwrap();
        let with_readers = meter.read(&[Pid(std::process::id()); 8]).unwrap();
        assert!(with_readers.cpu_s > 8.0 * alone.cpu_s && with_readers.memory_bytes > alone.memory_bytes);
        assert!(meter.read(&[Pid(u32::MAX)]).unwrap().cpu_s >= with_readers.cpu_s);
    }
}
