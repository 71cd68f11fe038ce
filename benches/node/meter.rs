//! The CPU time, memory and descriptors of a process together with its readers.

use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::support::node::children;

fn family(pid: u32) -> impl Iterator<Item = Process> {
    std::iter::once(pid).chain(children(pid)).filter_map(|pid| Process::new(pid as i32).ok())
}

/// Unlike `schedstat`, a process's CPU clock keeps the time of threads that have ended.
#[expect(unsafe_code)]
fn cpu_clock(pid: i32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the local that it is given.
    let _read =
        unsafe { libc::clock_getcpuclockid(pid, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0 };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Children that have been reaped count too.
pub fn cpu(pid: u32) -> Duration {
    let reaped = |process: &Process| process.stat().map_or(0, |stat| stat.cutime + stat.cstime) as f64;
    let tick = 1.0 / procfs::ticks_per_second() as f64;
    family(pid).map(|process| cpu_clock(process.pid) + Duration::from_secs_f64(reaped(&process) * tick)).sum()
}

pub fn own_cpu() -> Duration {
    cpu_clock(0)
}

/// Proportional set size in MiB.
pub fn pss(pid: u32) -> f64 {
    let rollups = family(pid).filter_map(|process| process.smaps_rollup().ok());
    let bytes = rollups.flat_map(|it| it.memory_map_rollup).filter_map(|map| map.extension.map.get("Pss").copied());
    bytes.sum::<u64>() as f64 / f64::from(1 << 20)
}

pub fn descriptors(pid: u32) -> usize {
    family(pid).filter_map(|process| process.fd_count().ok()).sum()
}

pub fn threads(pid: u32) -> i64 {
    family(pid).filter_map(|process| process.stat().ok()).map(|stat| stat.num_threads).sum()
}

/// Counts a family's CPU time from now on.
pub struct Meter {
    pid: u32,
    cpu: Duration,
    pub started: Instant,
}

impl Meter {
    pub fn start(pid: u32) -> Self {
        Self { pid, cpu: cpu(pid), started: Instant::now() }
    }

    pub fn seconds(&self) -> f64 {
        cpu(self.pid).saturating_sub(self.cpu).as_secs_f64()
    }

    /// Percent of one core.
    pub fn percent(&self) -> f64 {
        100.0 * self.seconds() / self.started.elapsed().as_secs_f64()
    }
}

/// The median of several timings, in seconds.
pub fn median_time(runs: usize, mut run: impl FnMut()) -> f64 {
    let mut time = || {
        let started = Instant::now();
        run();
        started.elapsed().as_secs_f64()
    };
    median((0..runs).map(|_| time()).collect())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
