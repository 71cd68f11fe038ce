//! The core's clock, which counts only the time in which qpwatch was watching.
//!
//! When qpwatch is stopped or frozen, the job usually is too, as in a paused container. Counting that time would
//! make every waiting QP stuck and every job quiet at the moment when both go on.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use model::units::Time;

/// The sampling loop may wake this late before the clock stands still.
const LATENESS_ALLOWED: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Clock(Rc<Cell<State>>);

#[derive(Clone, Copy)]
struct State {
    /// The instant of `Time(0)`. It moves on by each stretch in which the clock stood still.
    origin: Instant,
    /// The clock stands still here until the sampling loop turns again.
    limit: Instant,
}

impl Clock {
    pub fn start() -> Self {
        let origin = Instant::now();
        Self(Rc::new(Cell::new(State { origin, limit: origin + LATENESS_ALLOWED })))
    }

    pub fn now(&self) -> Time {
        self.0.get().time_at(Instant::now())
    }

    /// The sampling loop means to wake at `time`. Gives the instant of that.
    pub fn sleep_until(&self, time: Time) -> Instant {
        let state = self.0.get().renewed(Instant::now(), time);
        self.0.set(state);
        state.instant_of(time)
    }
}

impl State {
    fn time_at(self, instant: Instant) -> Time {
        Time::default() + (instant.min(self.limit) - self.origin)
    }

    fn instant_of(self, time: Time) -> Instant {
        self.origin + (time - Time::default())
    }

    fn renewed(mut self, now: Instant, wake: Time) -> Self {
        self.origin += now.saturating_duration_since(self.limit);
        self.limit = self.instant_of(wake).max(now) + LATENESS_ALLOWED;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_planned_sleep_counts_whole_and_a_stop_for_a_second() {
        let origin = Instant::now();
        let after = |seconds| origin + Duration::from_secs(seconds);
        let sleeping = State { origin, limit: after(1) }.renewed(origin, Time(5000));
        assert_eq!([5, 65].map(|seconds| sleeping.time_at(after(seconds))), [Time(5000), Time(6000)]);
        let resumed = sleeping.renewed(after(65), Time(7000));
        assert_eq!([65, 66].map(|seconds| resumed.time_at(after(seconds))), [Time(6000), Time(7000)]);
        assert_eq!(resumed.instant_of(Time(7000)), after(66));
    }
}
