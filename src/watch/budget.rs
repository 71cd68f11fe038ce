//! The CPU budget's bookkeeping: debts, savings, running costs, and the spreading of work over a round.

use std::time::Duration;

use super::evidence::ProcId;
use crate::units::Time;

/// Unspent budget is kept for this long, so that a new process is examined at once.
const SAVINGS: f64 = 30.0;
/// Costs within this factor of the node's mean count as the mean.
const ALIKE: f64 = 1.5;

/// What the daemon and its readers have used beyond the budget, in seconds of that budget. The plan's parts of it
/// are estimates, and this corrects them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overdraft(f64);

impl Overdraft {
    const AIM: f64 = 0.95;
    const LARGEST: f64 = 10.0;
    /// Clients and bursts cost CPU too, and must not be able to stop the watching.
    const DEEPEST_CUT: f64 = 0.35;

    /// `budget` is in cores.
    pub fn take(&mut self, used: Duration, during: Duration, budget: f64) {
        self.0 = (self.0 + used.as_secs_f64() / budget - Self::AIM * during.as_secs_f64()).clamp(0.0, Self::LARGEST);
    }

    /// The part of the budget that is shared out.
    pub fn leaves(self) -> f64 {
        1.0 - Self::DEEPEST_CUT * self.0 / Self::LARGEST
    }
}

/// Seconds of CPU, earned at a steady rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub balance: f64,
    updated: Option<Time>,
}

impl Account {
    /// `dearest` is the most that one piece of work costs. However low the rate, that can be saved for and is paid in full.
    pub fn earn(&mut self, now: Time, rate: f64, dearest: f64) {
        let seconds = self.updated.replace(now).map_or(SAVINGS, |then| (now - then).as_secs_f64());
        // A burst leaves a debt, which must not starve the routine for long.
        let owed = self.balance.max(-dearest.max(rate * SAVINGS));
        self.balance = (owed + seconds * rate).min(dearest.max(rate * (SAVINGS + seconds)));
    }
}

/// A running mean of seconds that one dear reading cannot throw far. The first reading replaces the guess.
#[derive(Clone, Copy, Debug)]
pub struct Mean(pub f64, u8, Option<f64>);

impl Mean {
    pub fn guess(seconds: f64) -> Self {
        Self(seconds, 0, None)
    }

    /// Like processes cost the same but for noise, and the one that seems dearest would be read last.
    pub fn even_out(&mut self, typical: f64) {
        self.2 = Some(typical);
    }

    pub fn evened(self) -> f64 {
        self.2.filter(|&typical| self.is_like(typical)).unwrap_or(self.0)
    }

    pub fn is_like(self, seconds: f64) -> bool {
        (seconds / ALIKE..seconds * ALIKE).contains(&self.0)
    }

    pub fn take(&mut self, seconds: f64) {
        const REMEMBERED: u8 = 12;
        self.1 = (self.1 + 1).min(REMEMBERED);
        self.0 = (self.0 + (seconds.min(4.0 * self.0) - self.0) / f64::from(self.1)).max(1e-6);
    }
}

/// How much of a period is left. Ranks start together, and would all be read in the same instant of each round. So
/// each starts at a place of its own in the round, and keeps that place however the period changes.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// From 0 to 1.
    place: f64,
    left: Option<(Time, f64)>,
}

impl Round {
    pub fn of(id: ProcId) -> Self {
        // Multiples of the golden ratio fill a circle evenly, however many there are.
        Self { place: (id.0 as f64 * std::f64::consts::GOLDEN_RATIO).fract(), left: None }
    }

    pub fn restarted(self) -> Self {
        Self { left: None, ..self }
    }

    /// When the `period` since `last` is over. One of `brief` or less is not worth spreading.
    pub fn due(&mut self, last: Time, now: Time, period: Duration, brief: Duration) -> Time {
        if period <= brief {
            self.left = None;
            return last + period;
        }
        let rounds_before = (last - Time::default()).div_duration_f64(period);
        let (then, left) = self.left.unwrap_or((last, 1.0 - (rounds_before + self.place).fract()));
        let left = (left - (now - then).div_duration_f64(period)).clamp(-0.5, 1.5);
        self.left = Some((now, left));
        now + period.mul_f64(left.max(0.0))
    }

    /// What was due has been ordered. Being early or late is made up for in the next period.
    pub fn pass(&mut self) {
        self.left.iter_mut().for_each(|(_, left)| *left += 1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_that_were_not_foreseen_are_cut_from_the_sampling_but_never_stop_it() {
        let settled = |unforeseen: f64| {
            let (mut overdraft, during) = (Overdraft::default(), Duration::from_secs(5));
            for _ in 0..100 {
                overdraft.take(during.mul_f64(0.01 * (0.94 * overdraft.leaves() + unforeseen)), during, 0.01);
            }
            (100.0 * overdraft.leaves()).round()
        };
        assert_eq!([0.0, 0.21, 20.0].map(settled), [100.0, 79.0, 65.0]);
    }

    #[test]
    fn a_cost_near_the_typical_one_counts_as_that_and_a_far_one_as_itself() {
        let evened = |own: f64| {
            let mut mean = Mean::guess(own);
            mean.even_out(100.0);
            mean.evened()
        };
        assert_eq!([50.0, 80.0, 140.0, 200.0].map(evened), [50.0, 100.0, 100.0, 200.0]);
    }
}
