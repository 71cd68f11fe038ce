//! The bound on firmware commands. Jobs need the same firmware to make QPs and to register memory.
//!
//! Each port has a bucket for its files, and each device has one for its QPs, so that a long list of QPs never
//! delays the news that a link is down.

use std::path::Path;
use std::time::{Duration, Instant};

pub const COMMANDS_PER_SECOND: u32 = 50;
/// What a bucket holds when it is full.
pub const BURST: u32 = 100;

/// The driver answers for `state`, `phys_state` and `rate` by querying the whole port: five commands on InfiniBand,
/// and up to seven on old kernels.
const PORT_QUERY: u32 = 7;
/// The driver fetches three groups of counters for any one of them. The kernel's 10 ms cache (`lifespan`) is not
/// counted on, since a read of these files does not fill it on adapters that have optional counters.
const DRIVER_COUNTERS: u32 = 3;

/// The most commands that mlx5 issues for one read of a port's file. Other drivers are charged the same.
pub fn commands_to_read(file: &Path) -> u32 {
    let is_in = |name| file.parent().is_some_and(|directory| directory.ends_with(name));
    if is_in("counters") {
        1
    } else if is_in("hw_counters") || is_in("statistics") {
        DRIVER_COUNTERS
    } else if file.ends_with("link_layer") || is_in("gids") && !file.ends_with("0") {
        // The kernel keeps RoCE's GIDs itself. Of InfiniBand's, only the first is read.
        0
    } else {
        PORT_QUERY
    }
}

/// A token bucket that may go into debt, because the kernel decides how many commands a request takes.
pub struct TokenBucket {
    /// When it will be full again if nothing more is charged.
    full_at: Instant,
}

impl TokenBucket {
    pub fn full(now: Instant) -> Self {
        Self { full_at: now }
    }

    pub fn charge(&mut self, now: Instant, commands: u32) {
        self.full_at = self.full_at.max(now) + time_to_earn(commands);
    }

    /// How long it takes until the debt is paid. No request may be made before then.
    pub fn wait(&self, now: Instant) -> Duration {
        self.full_at.saturating_duration_since(now + time_to_earn(BURST))
    }
}

fn time_to_earn(commands: u32) -> Duration {
    Duration::from_secs(1) * commands / COMMANDS_PER_SECOND
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_burst_passes_at_once_and_a_long_rest_saves_no_more_than_one() {
        let start = Instant::now();
        let mut bucket = TokenBucket::full(start);
        for now in [start, start + Duration::from_secs(3600)] {
            bucket.charge(now, 100);
            assert_eq!(bucket.wait(now), Duration::ZERO);
            bucket.charge(now, 25);
            assert_eq!(bucket.wait(now), Duration::from_millis(500));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_span_of_time_holds_more_than_the_rate_a_burst_and_one_request(
            requests in prop::collection::vec((0..1500_u64, 1..100_u32), 1..60),
        ) {
            let mut now = Instant::now();
            let mut bucket = TokenBucket::full(now);
            let mut issued = Vec::new();
            for (pause_ms, commands) in requests {
                now += Duration::from_millis(pause_ms);
                now += bucket.wait(now);
                bucket.charge(now, commands);
                let mut before_this_one = 0;
                for &(then, earlier) in issued.iter().rev() {
                    before_this_one += earlier;
                    let span: Duration = now - then;
                    prop_assert!(before_this_one <= 100 + span.as_millis() as u32 / 20);
                }
                issued.push((now, commands));
            }
        }
    }
}
