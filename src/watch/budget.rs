//! The CPU budget's bookkeeping: debts, savings, running costs, and the spreading of work over a round.

use std::time::Duration;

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
    const AIM: f64 = 0.97;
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
    pub fn earn(&mut self, now: Time, rate: f64) {
        let seconds = self.updated.replace(now).map_or(SAVINGS, |then| (now - then).as_secs_f64());
        // A burst leaves a debt, which must not starve the routine for long.
        self.balance = (self.balance.max(-rate * SAVINGS) + seconds * rate).min(rate * (SAVINGS + seconds));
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
        self.2.filter(|typical| (typical / ALIKE..typical * ALIKE).contains(&self.0)).unwrap_or(self.0)
    }

    pub fn take(&mut self, seconds: f64) {
        const REMEMBERED: u8 = 12;
        self.1 = (self.1 + 1).min(REMEMBERED);
        self.0 = (self.0 + (seconds.min(4.0 * self.0) - self.0) / f64::from(self.1)).max(1e-6);
    }
}

/// Ranks start together, and would all be read in the same instant of each round. So one period is cut short.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stagger {
    /// The last period that was cut. One that is much longer has the ranks bunched again.
    spread_over: Duration,
}

impl Stagger {
    /// `phase`, from 0 to 1, is the process's own place in a round.
    pub fn apply(self, period: Duration, phase: f64) -> Duration {
        if self.is_due(period) { period.mul_f64(1.0 - phase) } else { period }
    }

    /// The period has run out.
    pub fn pass(&mut self, period: Duration) {
        self.spread_over = if self.is_due(period) { period } else { self.spread_over.min(2 * period) };
    }

    fn is_due(self, period: Duration) -> bool {
        period > 2 * self.spread_over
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
        assert_eq!([0.0, 0.21, 20.0].map(settled), [100.0, 81.0, 65.0]);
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
