//! Whether a thread inside a communication call copies or reduces data, as against spinning.
//!
//! A loop that works through a large buffer has a register that points into memory and moves one way. A poll loop
//! has none. Register values are compared here, and are not kept.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use perf_event::SampleFlag;
use perf_event::data::Record;
use perf_event::events::Software;

use super::sample::{self, PERF_REGISTERS, PROGRAM_COUNTER, Registers};
use crate::perf;
use crate::proc::Task;

const SAMPLES: usize = 96;
const RING_BYTES: usize = 16 << 10;
/// Of the thread's CPU time.
const PERIOD: Duration = Duration::from_micros(151);
const LONGEST_WAIT: Duration = Duration::from_millis(200);
/// Samples within this many bytes of code are taken to be of one loop, in which a register keeps its meaning.
const LOOP_BYTES: u64 = 512;
const LEAST_SAMPLES_OF_A_LOOP: usize = 12;
/// A pointer into a queue of requests moves too, but by less from one sample to the next.
const LEAST_STEP: u64 = 4096;
/// A thread with this many ticks for each sample has the kernel copy for it.
const TICKS_IN_KERNEL: usize = 150;

pub fn is_copying(task: Task) -> bool {
    let cpu_time = || task.usage().unwrap_or_default().cpu;
    let before = cpu_time();
    let Ok(samples) = take_samples(task) else { return false };
    let ticks = cpu_time().saturating_sub(before).div_duration_f64(PERIOD) as usize;
    let is_mapped = |address| task.peek_word(address).is_some();
    ticks >= TICKS_IN_KERNEL * (samples.len() + 1) || has_moving_pointer(&samples, is_mapped)
}

fn take_samples(task: Task) -> std::io::Result<Vec<Registers>> {
    let mut builder = perf::on_thread(Software::CPU_CLOCK, task.tid);
    builder.sample(SampleFlag::REGS_USER).sample_regs_user(PERF_REGISTERS).sample_period(PERIOD.as_nanos() as u64);
    let mut ring = builder.build()?.sampled(RING_BYTES)?;
    perf::allow(&ring, SAMPLES)?;
    let (begun, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < SAMPLES && begun.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_millis(20));
        while let Some(record) = ring.next_record() {
            if let Ok(Record::Sample(sample)) = record.parse_record() {
                samples.extend(sample::registers_of(&sample));
            }
        }
    }
    Ok(samples)
}

fn has_moving_pointer(samples: &[Registers], is_mapped: impl Fn(u64) -> bool) -> bool {
    let mut loops = BTreeMap::<_, Vec<_>>::new();
    for sample in samples {
        loops.entry(sample[PROGRAM_COUNTER].unwrap_or(0) / LOOP_BYTES).or_default().push(sample);
    }
    loops.values().filter(|samples| samples.len() >= LEAST_SAMPLES_OF_A_LOOP).any(|samples| {
        (0..PROGRAM_COUNTER).any(|register| {
            let values: Vec<_> = samples.iter().filter_map(|sample| sample[register]).collect();
            moves_one_way(&values) && values.iter().all(|value| is_mapped(*value))
        })
    })
}

/// One step in twelve may go the other way, to the start of the next buffer.
fn moves_one_way(values: &[u64]) -> bool {
    let steps = || values.array_windows::<2>();
    let up = steps().filter(|[from, to]| to.saturating_sub(*from) >= LEAST_STEP).count();
    let down = steps().filter(|[from, to]| from.saturating_sub(*to) >= LEAST_STEP).count();
    up.max(down) > 0 && up.max(down) * 12 >= steps().count() * 11
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies(value: impl Fn(u64) -> u64) -> bool {
        let sample = |number| {
            let mut registers = [Some(7); 17];
            registers[4] = Some(value(number));
            registers
        };
        has_moving_pointer(&(0..48).map(sample).collect::<Vec<_>>(), |address| address >> 40 == 0x7f)
    }

    #[test]
    fn only_a_pointer_that_moves_far_and_one_way_is_a_copy() {
        const BUFFER: u64 = 0x7f << 40;
        assert!(copies(|number| BUFFER + number * 500_000));
        assert!(copies(|number| BUFFER + number % 24 * 500_000));
        assert!(!copies(|number| BUFFER + number * 64), "a queue of requests");
        assert!(!copies(|number| BUFFER + number % 3 * 500_000), "a round of three endpoints");
        assert!(!copies(|number| number * 500_000), "a clock");
    }
}
