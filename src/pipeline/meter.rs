//! What the watching costs in CPU time, beyond what the readers count for each look.

use std::time::Duration;

use crate::sys::{process_cpu_time, thread_cpu_time};
use crate::units::{Pid, Time};
use crate::watch::Watch;
use crate::watch::order::Cost;

const READ_EVERY: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Meter {
    /// The last reading: its time, this thread's CPU time, and that of all the processes.
    read: (Time, Duration, Duration),
    /// The looks taken in since then, and what each cost this thread before.
    looks: u32,
    each: Duration,
}

impl Meter {
    pub fn add_own_part(&mut self, look: &mut Cost) {
        self.looks += 1;
        // The thread also serves clients, which must not slow the sweeps by much.
        look.sweep += self.each.min(look.sweep / 2);
    }

    pub fn tick(&mut self, now: Time, readers: impl Iterator<Item = Pid>, watch: &mut Watch) {
        let (then, own, all) = self.read;
        if now - then < READ_EVERY {
            return;
        }
        let processes = readers.chain([Pid(std::process::id())]);
        self.read = (now, thread_cpu_time(), processes.filter_map(process_cpu_time).sum());
        self.each = self.read.1.saturating_sub(own) / std::mem::take(&mut self.looks).max(1);
        watch.charge_in_all(self.read.2.saturating_sub(all), now - then);
    }
}
