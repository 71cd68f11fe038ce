//! Where one thread runs, from a `cpu-clock` perf event that samples user space only.

use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;

use perf_event::events::Software;
use perf_event::{Builder, Counter, SampleFlag};

/// The kernel pauses the sampling when this many wait to be read, so a stopped reader costs the job nothing. They
/// fill one page.
const MAX_SAMPLES: usize = 250;
const PERF_EVENT_IOC_REFRESH: u32 = 0x2402;

pub struct Sampler {
    ring: perf_event::Sampler,
    /// Of the thread's own CPU time.
    pub period: Duration,
    taken: usize,
}

impl Sampler {
    pub fn attach(tid: u32, period: Duration) -> std::io::Result<Self> {
        // With the node's first event and after its last, the kernel patches itself, which interrupts every core.
        // One idle event that stays open spares the job that.
        static ANCHOR: OnceLock<Option<Counter>> = OnceLock::new();
        ANCHOR.get_or_init(|| Builder::new(Software::DUMMY).build().ok());

        let mut builder = Builder::new(Software::CPU_CLOCK);
        builder.observe_pid(tid as i32).sample(SampleFlag::IP).sample_period(period.as_nanos() as u64);
        let ring = builder.exclude_kernel(true).exclude_hv(true).enabled(false).build()?.sampled(1)?;
        let sampler = Self { ring, period, taken: 0 };
        sampler.allow(MAX_SAMPLES)?;
        Ok(sampler)
    }

    /// Lets the kernel take this many more samples.
    fn allow(&self, samples: usize) -> std::io::Result<()> {
        #[allow(unsafe_code)]
        // SAFETY: the descriptor is an open perf event, and this request takes a number, not a pointer.
        let outcome = unsafe { libc::ioctl(self.ring.as_raw_fd(), PERF_EVENT_IOC_REFRESH as _, samples) };
        if outcome < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Lets the kernel replace the samples that were taken out.
    pub fn resume(&mut self) -> std::io::Result<()> {
        match std::mem::take(&mut self.taken) {
            0 => Ok(()),
            taken => self.allow(taken),
        }
    }

    /// The instruction pointers sampled since the last call.
    pub fn addresses(&mut self) -> Vec<u64> {
        const SAMPLE: u32 = 9;
        let mut addresses = Vec::new();
        while let Some(record) = self.ring.next_record() {
            if record.ty() == SAMPLE {
                addresses.extend(record.to_contiguous().first_chunk().copied().map(u64::from_ne_bytes));
            }
        }
        self.taken += addresses.len();
        addresses
    }
}

/// Why perf refused, and what would mend it.
pub fn refusal(error: &std::io::Error) -> (String, &'static str) {
    let paranoia = crate::proc::read("/proc/sys/kernel/perf_event_paranoid").ok();
    let paranoia = paranoia.and_then(|level| level.trim().parse::<i32>().ok());
    match (error.raw_os_error(), paranoia) {
        (Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM), _) => {
            (format!("no perf event could be opened ({error})"), "raise the limits of open files and locked memory")
        }
        (_, None) => ("this kernel has no perf events".into(), "use a kernel with CONFIG_PERF_EVENTS"),
        (Some(libc::EACCES), Some(level @ 3..)) => (
            format!("perf events are forbidden (kernel.perf_event_paranoid is {level})"),
            "run qpwatch as root, or `sysctl kernel.perf_event_paranoid=2`",
        ),
        _ => (
            format!("perf events are forbidden ({error})"),
            "run qpwatch as root, and allow perf_event_open in its container or seccomp filter",
        ),
    }
}

/// Whether this process may sample at all: if not, the reason and the remedy.
pub fn try_perf() -> Result<(), (String, &'static str)> {
    Sampler::attach(0, Duration::from_secs(1)).map(drop).map_err(|error| refusal(&error))
}
