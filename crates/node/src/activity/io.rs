//! Whether a process and its children move file data, as against wake-ups and log lines, and whether those compute.

use std::time::{Duration, Instant};

use super::children;
use crate::proc::{self, Task};
use model::units::Pid;

/// Bytes a second through `read` and `write`. A hundred log lines a second are a sixth of it.
const STREAM_RATE: f64 = 64e3;
/// Bytes a second by the storage layer's count, which also sees mapped files but rounds each log line up to a page.
const STORAGE_RATE: f64 = 4e6;
/// What each read or write of an event descriptor moves.
const WAKE_UP_BYTES: u64 = 8;
/// The share of a core, and the least CPU time, at which children work. The kernel counts it in steps of 10 ms.
const CHILDREN_SHARE: f64 = 0.02;
const CHILDREN_LEAST: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct Totals {
    at: Instant,
    streamed: u64,
    calls: u64,
    stored: u64,
    children_cpu: Duration,
}

impl Totals {
    /// Leaves out the helpers, whose answers to our own questions would count as the job's I/O.
    pub fn read(pid: Pid, helpers: &[Task]) -> Option<Self> {
        let mut totals = Self::parse(&proc::read(format!("/proc/{}/io", sys::live_thread(pid))).ok()?)?;
        for helper in helpers.iter().filter_map(|task| Self::parse(&task.read("io").ok()?)) {
            totals.streamed = totals.streamed.saturating_sub(helper.streamed);
            totals.calls = totals.calls.saturating_sub(helper.calls);
        }
        let descendants = children::descendants(pid);
        for child in descendants.iter().filter_map(|pid| Self::parse(&proc::read(format!("/proc/{pid}/io")).ok()?)) {
            totals.streamed = totals.streamed.saturating_add(child.streamed);
            totals.calls = totals.calls.saturating_add(child.calls);
            totals.stored = totals.stored.saturating_add(child.stored);
        }
        Some(Self { children_cpu: children::cpu_time(pid, &descendants), ..totals })
    }

    fn parse(text: &str) -> Option<Self> {
        let sum = |first, second| Some(proc::number(text, first)?.saturating_add(proc::number(text, second)?));
        Some(Self {
            at: Instant::now(),
            streamed: sum("rchar:", "wchar:")?,
            calls: sum("syscr:", "syscw:")?,
            stored: sum("read_bytes:", "write_bytes:")?,
            children_cpu: Duration::ZERO,
        })
    }

    /// Whether it can stand for the start of a new look, which then catches a checkpoint that is written in bursts.
    pub fn is_recent(&self) -> bool {
        self.at.elapsed() < Duration::from_secs(15)
    }

    pub fn have_children_worked_since(&self, earlier: &Self) -> bool {
        let least = (self.at - earlier.at).mul_f64(CHILDREN_SHARE).max(CHILDREN_LEAST);
        self.children_cpu.saturating_sub(earlier.children_cpu) >= least
    }

    /// Bytes a second, if enough to be work.
    pub fn rate_since(&self, earlier: &Self) -> Option<f64> {
        // A single flush of a log's buffer must not pass for a stream because the look was short.
        let seconds = (self.at - earlier.at).as_secs_f64();
        let passes =
            |bytes: u64, rate: f64| (bytes as f64 >= rate * seconds.max(0.5)).then_some(bytes as f64 / seconds);
        let wake_ups = self.calls.saturating_sub(earlier.calls).saturating_mul(WAKE_UP_BYTES);
        let streamed = self.streamed.saturating_sub(earlier.streamed).saturating_sub(wake_ups);
        passes(streamed, STREAM_RATE).or(passes(self.stored.saturating_sub(earlier.stored), STORAGE_RATE))
    }
}
