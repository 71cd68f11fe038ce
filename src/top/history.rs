//! How fast each process progressed between the last few reports.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use model::report::{Process, Visibility};
use model::units::Pid;

/// How many refreshes are remembered, one column each.
pub const LENGTH: usize = 12;
const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];

#[derive(Default)]
pub struct History(HashMap<Pid, Trail>);

struct Trail {
    seen: Instant,
    progress: u64,
    /// Newest first. None where the process could not be seen.
    rates: VecDeque<Option<f64>>,
}

impl History {
    /// Takes in one report's processes, and forgets all others.
    pub fn record<'a>(&mut self, processes: impl Iterator<Item = &'a Process>, now: Instant) {
        let mut before = std::mem::take(&mut self.0);
        for process in processes {
            let rates = before.remove(&process.pid).map_or_else(VecDeque::new, |mut trail| {
                // A count that fell belongs to a new daemon or a new process.
                let made = process.progress.checked_sub(trail.progress);
                let made = made.filter(|_| process.visibility == Visibility::Observed);
                trail.rates.push_front(made.map(|made| made as f64 / (now - trail.seen).as_secs_f64().max(1e-3)));
                trail.rates.truncate(LENGTH);
                trail.rates
            });
            self.0.insert(process.pid, Trail { seen: now, progress: process.progress, rates });
        }
    }

    /// The joint progress of `processes`, newest on the right and scaled to its own peak.
    pub fn sparkline(&self, processes: &[Process]) -> String {
        let trails: Vec<_> = processes.iter().filter_map(|process| self.0.get(&process.pid)).collect();
        let rate = |age: usize| trails.iter().filter_map(|trail| *trail.rates.get(age)?).reduce(|a, b| a + b);
        let peak = (0..LENGTH).filter_map(rate).fold(0.0, f64::max);
        let bar = |rate: Option<f64>| match rate {
            None => ' ',
            Some(0.0) => '·',
            Some(rate) => BARS[(rate / peak * (BARS.len() - 1) as f64).round() as usize],
        };
        (0..LENGTH).rev().map(rate).map(bar).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_standstill_a_trickle_and_a_gap_look_different() {
        let (mut history, start) = (History::default(), Instant::now());
        let mut process = crate::example::report().processes.remove(0);
        for (second, progress) in [(0, 0), (1, 600), (3, 1200), (4, 1201), (5, 1201), (6, 7), (7, 607)] {
            process.progress = progress;
            history.record([&process].into_iter(), start + Duration::from_secs(second));
        }
        assert_eq!(history.sparkline(&[process]), "      ▇▄▁· ▇");
    }
}
