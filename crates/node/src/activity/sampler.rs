//! Where one thread runs, from a `cpu-clock` perf event that samples user space only.

use std::time::Duration;

use perf_event::SampleFlag;
use perf_event::events::Software;

use crate::perf;

/// The kernel pauses the sampling when this many wait to be read, so a stopped reader costs the job nothing. They
/// fill one page.
const MAX_SAMPLES: usize = 250;

pub struct Sampler {
    ring: perf_event::Sampler,
    /// Of the thread's own CPU time.
    pub period: Duration,
    taken: usize,
}

impl Sampler {
    pub fn attach(tid: u32, period: Duration) -> std::io::Result<Self> {
        let mut builder = perf::on_thread(Software::CPU_CLOCK, tid);
        let ring = builder.sample(SampleFlag::IP).sample_period(period.as_nanos() as u64).build()?.sampled(1)?;
        perf::allow(&ring, MAX_SAMPLES)?;
        Ok(Self { ring, period, taken: 0 })
    }

    /// Lets the kernel replace the samples that were taken out.
    pub fn resume(&mut self) -> std::io::Result<()> {
        match std::mem::take(&mut self.taken) {
            0 => Ok(()),
            taken => perf::allow(&self.ring, taken),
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

/// Whether this process may sample at all: if not, the reason and the remedy.
pub fn try_perf() -> Result<(), (String, &'static str)> {
    Sampler::attach(0, Duration::from_secs(1)).map(drop).map_err(|error| perf::refusal(&error))
}
