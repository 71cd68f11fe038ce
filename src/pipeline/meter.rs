//! The CPU time that the agent takes beyond what is counted for each read.

use std::time::Duration;

use model::units::{Pid, Time};
use sys::process_cpu_time;

const READ_EVERY: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Meter {
    read_at: Time,
    /// Of this process and its readers together, at that time.
    total: Duration,
    /// What reads have been charged with since.
    counted: Duration,
}

impl Meter {
    pub fn count(&mut self, cost: Duration) {
        self.counted += cost;
    }

    /// Every few seconds: the CPU time that was not counted, and the time in which it was taken.
    pub fn overhead(&mut self, now: Time, readers: impl Iterator<Item = Pid>) -> Option<(Duration, Duration)> {
        let during = now - self.read_at;
        if during < READ_EVERY {
            return None;
        }
        let total = readers.chain([Pid(std::process::id())]).filter_map(process_cpu_time).sum();
        let before = std::mem::replace(self, Self { read_at: now, total, counted: Duration::ZERO });
        Some((total.saturating_sub(before.total + before.counted), during))
    }
}
