//! Whether a port's counter keeps rising.

use std::time::Duration;

use model::units::Time;

use crate::ports::{Interval, Ports};

/// Readings come a little early or late.
const SLACK: Duration = Duration::from_secs(2);

/// Whether answers that the receiver is not ready have kept coming on a device from `since` on.
pub fn is_receiver_busy(ports: &Ports, device: &str, since: Time) -> bool {
    let not_ready = |interval: &Interval| interval.not_ready;
    let intervals = intervals(ports, device);
    let rises = intervals.iter().filter(|interval| interval.until > since && not_ready(interval) > 0);
    rises.count() >= 2 && keeps_rising(&intervals, since, not_ready)
}

pub fn retries(interval: &Interval) -> u64 {
    interval.retries
}

/// Of all the device's ports, oldest first.
pub fn intervals(ports: &Ports, device: &str) -> Vec<Interval> {
    let mut intervals: Vec<_> = ports.intervals(device).collect();
    intervals.sort_by_key(|interval| interval.until);
    intervals
}

/// Whether a counter has risen from `since` on, and has not now paused for much longer than it did before.
pub fn keeps_rising(intervals: &[Interval], since: Time, growth: impl Fn(&Interval) -> u64) -> bool {
    let later: Vec<_> = intervals.iter().filter(|interval| interval.until > since).collect();
    let (Some(first), Some(last)) = (later.first(), later.last()) else { return false };
    let (mut last_rise, mut longest_pause) = (None, Duration::ZERO);
    for interval in later.iter().filter(|interval| growth(interval) > 0) {
        longest_pause = longest_pause.max(interval.until - last_rise.unwrap_or(first.from.max(since)));
        last_rise = Some(interval.until);
    }
    last_rise.is_some_and(|time| last.until - time <= 2 * longest_pause + SLACK)
}
