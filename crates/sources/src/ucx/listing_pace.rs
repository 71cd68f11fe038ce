//! The limits that protect a job from its tree being listed and read.
//!
//! A listing runs on one of the job's cores. And a read that overlaps an endpoint's teardown can crash the process,
//! so a tree whose directories vanish is left alone for longer and longer.

use std::time::Duration;

use model::units::Time;

/// Pausing this many times as long as a listing took keeps it to 1% of one of the job's cores.
const PAUSE_PER_LISTING: u32 = 100;
/// A listing that seems to need more than this has waited for a busy or stopped process.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const FIRST_BACK_OFF_IN_INTERVALS: u32 = 4;
const LONGEST_BACK_OFF: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct ListingPace {
    listed: Time,
    /// No listing comes before this.
    next: Time,
    /// The pause between listings of a process whose directories are vanishing.
    back_off: Duration,
    /// A queue has vanished under a read since the last listing.
    paused: bool,
    /// A listing was asked for too early.
    put_off: bool,
    /// The last listing was made for suspects, within the pause after the one before.
    was_early: bool,
}

impl ListingPace {
    /// `took` is by the clock, which includes all that the listing took of the job's time.
    pub fn note_listing(&mut self, now: Time, took: Duration, any_vanished: bool, interval: Duration) {
        self.back_off = match self.back_off / 2 {
            _ if any_vanished => (2 * self.back_off).max(FIRST_BACK_OFF_IN_INTERVALS * interval).min(LONGEST_BACK_OFF),
            half if half >= interval => half,
            _ => Duration::ZERO,
        };
        self.was_early = now < self.next;
        self.next = self.next.max(now) + (PAUSE_PER_LISTING * took).min(LONGEST_PAUSE).max(self.back_off);
        (self.listed, self.paused, self.put_off) = (now, false, false);
    }

    /// Among queues that are known to come and go, the end of one that is not `established` is no news.
    pub fn note_vanished_under_a_read(&mut self, now: Time, established: bool, interval: Duration) {
        if established || !self.is_wary() {
            self.next = self.next.max(now + self.back_off.max(2 * interval));
            (self.paused, self.put_off) = (true, true);
        }
    }

    /// Whether a routine listing may be made now. If not, it is put off.
    pub fn admit(&mut self, now: Time) -> bool {
        self.put_off = now < self.next;
        !self.put_off
    }

    /// Suspects may have one listing in each pause, unless directories are vanishing.
    pub fn admits_for_suspects(&self, now: Time) -> bool {
        !self.is_wary() && !self.paused && (now >= self.next || !self.was_early)
    }

    /// When a listing that was put off may be made.
    pub fn due(&self) -> Option<Time> {
        self.put_off.then_some(self.next)
    }

    /// Whether the last listing is no older than `interval`.
    pub fn is_fresh(&self, now: Time, interval: Duration) -> bool {
        now - self.listed <= interval && !self.paused
    }

    pub fn is_wary(&self) -> bool {
        !self.back_off.is_zero()
    }

    /// Until the next listing, only suspects have their files read.
    pub fn is_paused(&self) -> bool {
        self.paused
    }
}
