//! The length of an rc_verbs send queue, which UCX does not publish and the verdict needs.

use model::observation::Ruling;

use super::rules;

const DEFAULT_LENGTH: i32 = 256;
/// `cq_available` on an unused interface: since UCX 1.14, and before.
const DEFAULT_CQ_CREDITS: [i64; 2] = [4094, 4095];

/// What one interface has shown of the length of its queues.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueLength {
    /// One value cannot be torn, so this bound holds for good.
    most_available: i32,
    /// Two values can be, so this one is taken afresh from queues that stand still.
    largest_still_sum: i32,
    last_gauge: Option<i32>,
    /// Whether `cq_available` bore out the default.
    is_default: Option<bool>,
}

/// One queue of the interface, at its latest reading.
pub struct Credits {
    pub available: i16,
    /// Free credits plus unsignalled sends, if two readings in a row gave the same.
    pub still_sum: Option<i32>,
}

impl QueueLength {
    pub fn is_default(&self) -> Option<bool> {
        self.is_default
    }

    /// A length that the queues have at least.
    pub fn at_least(&self) -> i32 {
        if self.is_default == Some(true) { DEFAULT_LENGTH } else { self.most_available.max(self.largest_still_sum) }
    }

    /// `queues` has `None` for one that was not read. `gauge` is `cq_available`, if it was.
    pub fn learn(&mut self, queues: impl Iterator<Item = Option<Credits>>, gauge: Option<i32>) {
        // A freed endpoint can show anything, and must not make its idle neighbours look short.
        let believable = |length: &i32| *length <= DEFAULT_LENGTH || length.count_ones() == 1;
        let mut taken = Some(0);
        self.largest_still_sum = 0;
        for queue in queues {
            taken = taken
                .zip(queue.as_ref().filter(|queue| queue.still_sum.is_some()))
                .map(|(taken, queue)| taken + i64::from(DEFAULT_LENGTH - i32::from(queue.available)));
            let Some(queue) = queue else { continue };
            self.most_available = self.most_available.max(i32::from(queue.available).min(DEFAULT_LENGTH));
            self.largest_still_sum = self.largest_still_sum.max(queue.still_sum.filter(believable).unwrap_or(0));
        }
        let Some(gauge) = gauge else { return };
        if let Some(taken) = taken.filter(|_| self.last_gauge == Some(gauge) && self.is_default != Some(true)) {
            self.is_default = Some(DEFAULT_CQ_CREDITS.contains(&(i64::from(gauge) + taken)));
        }
        self.last_gauge = Some(gauge);
    }

    /// `sum` is a queue's free credits plus its unsignalled sends.
    pub fn rule_on(&self, sum: i32) -> &'static Ruling {
        if sum < self.at_least() {
            &rules::MORE_THAN_UNSIGNALLED
        } else if sum == DEFAULT_LENGTH && self.is_default != Some(false) {
            &rules::ONLY_UNSIGNALLED
        } else if sum > DEFAULT_LENGTH && self.is_default == Some(true) {
            &rules::BEYOND_LENGTH
        } else {
            &rules::LENGTH_UNKNOWN
        }
    }
}
