//! One port over time: the growth of its counters, and its faults.

use std::collections::{BTreeMap, VecDeque};

use strum::EnumCount;

use super::Settings;
use super::counters::{self, Role};
use crate::report::port::PortFault;
use crate::report::text::count;
use crate::units::Time;
use crate::watch::readings::PortReading;

/// Readings kept for testimony: two minutes of them while a QP is suspect.
const POINTS: usize = 128;

/// Growth since the watch began, by role, at one reading.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub at: Time,
    grown: [u64; Role::COUNT],
}

impl Point {
    pub fn of(&self, role: Role) -> u64 {
        self.grown[role as usize]
    }
}

/// Amounts that count only until they are a window old.
#[derive(Debug, Default)]
struct Recent(VecDeque<(Time, u64)>);

impl Recent {
    fn add(&mut self, now: Time, amount: u64, settings: &Settings) {
        self.0.retain(|(at, _)| now - *at < settings.window.0);
        match self.0.back_mut() {
            // Sharing entries bounds the list, however long the window.
            Some((at, sum)) if now - *at < settings.window.0 / 256 => *sum = sum.saturating_add(amount),
            _ if amount > 0 => self.0.push_back((now, amount)),
            _ => {}
        }
    }

    fn sum(&self, now: Time, settings: &Settings) -> u64 {
        let young = self.0.iter().filter(|(at, _)| now - *at < settings.window.0);
        young.fold(0, |sum, (_, amount)| sum.saturating_add(*amount))
    }
}

#[derive(Debug, Default)]
pub struct History {
    /// The last reading that the device answered.
    pub last: PortReading,
    /// Whether it was up when that could last be read.
    pub up: Option<bool>,
    pub was_up: bool,
    pub missing_since: Option<Time>,
    pub silent_since: Option<Time>,
    pub growth: BTreeMap<String, u64>,
    pub points: VecDeque<Point>,
    /// The faults that events have told of.
    pub announced: Vec<PortFault>,
    /// Kept apart from `last`, so that growth is not lost when a counter is unreadable for a while.
    totals: BTreeMap<String, u64>,
    best: Speed,
    /// Drops that only the state, or only the counter, has shown so far.
    unmatched: (u64, u64),
    errors: Recent,
    drops: Recent,
}

#[derive(Debug, Default)]
struct Speed {
    rate: f64,
    width: u32,
    pcie: f64,
}

impl History {
    /// Takes a reading, and says how often the link has dropped since the one before.
    pub fn take(&mut self, now: Time, reading: &PortReading, settings: &Settings) -> u64 {
        // A device that returns is down until it is seen to be up.
        if self.missing_since.take().is_some() {
            self.up = Some(false);
        }
        if reading.silent {
            self.silent_since.get_or_insert(now);
            (self.last.device, self.last.port) = (reading.device.clone(), reading.port);
            return 0;
        }
        self.silent_since = None;
        let before = self.points.back().copied().unwrap_or_default();
        let point = self.grow(Point { at: now, ..before }, reading);
        if self.points.len() == POINTS {
            self.points.pop_front();
        }
        self.points.push_back(point);
        self.errors.add(now, point.of(Role::Physical) - before.of(Role::Physical), settings);

        // The state and the counter can tell of one drop in different readings, so they are not added up.
        let (down, was_down) = (reading.is_up() == Some(false), self.up == Some(false));
        let counted = point.of(Role::Drops) - before.of(Role::Drops);
        let falls = self.unmatched.0 + u64::from(down && self.up == Some(true));
        let counts = self.unmatched.1.saturating_add(counted);
        let drops = falls.max(counts) - self.unmatched.0.max(self.unmatched.1);
        let matched = falls.min(counts);
        // What the other has not matched by the next reading, or by the link's return, it never will.
        self.unmatched = (if down || was_down { (falls - matched).min(1) } else { 0 }, (counts - matched).min(counted));
        self.drops.add(now, drops, settings);

        if reading.is_up() == Some(true) {
            self.best.rate = self.best.rate.max(reading.rate_gbps.unwrap_or_default());
            self.best.width = self.best.width.max(reading.pcie_width.unwrap_or_default());
            self.best.pcie = self.best.pcie.max(reading.pcie_speed_gts.unwrap_or_default());
        }
        self.up = reading.is_up().or(self.up);
        self.was_up |= reading.was_up();
        self.last = reading.clone();
        drops
    }

    fn grow(&mut self, mut point: Point, reading: &PortReading) -> Point {
        for (name, &value) in &reading.counters {
            let Some(role) = counters::role(name) else { continue };
            // A first total is old news, and a lower one is a reset.
            let grown = self.totals.insert(name.clone(), value).map_or(0, |old| value.saturating_sub(old));
            point.grown[role as usize] = point.of(role).saturating_add(grown);
            if !matches!(role, Role::Sent | Role::Received | Role::Data) {
                let sum = self.growth.entry(name.clone()).or_default();
                *sum = sum.saturating_add(grown);
            }
        }
        point
    }

    /// Whether the port has a working counter of this role.
    pub fn counts(&self, role: Role) -> bool {
        let works =
            |(name, &value): (&String, &u64)| counters::role(name) == Some(role) && !counters::is_full(name, value);
        self.last.counters.iter().any(works)
    }

    /// Sent and received while watched. Data stands in for as many packets as it takes at the least.
    pub fn packets(&self) -> Option<u64> {
        const WORDS_IN_LARGEST_PACKET: u64 = 1024;
        let counted = self.counts(Role::Data) || (self.counts(Role::Sent) && self.counts(Role::Received));
        let point = self.points.back().filter(|_| counted && self.silent_since.is_none())?;
        let packets = point.of(Role::Sent).saturating_add(point.of(Role::Received));
        Some(packets.max(point.of(Role::Data) / WORDS_IN_LARGEST_PACKET))
    }

    pub fn is_down(&self) -> bool {
        self.missing_since.is_some() || self.up == Some(false)
    }

    /// Each fault, with the words that follow the port's name.
    pub fn faults(&self, now: Time, settings: &Settings) -> Vec<(PortFault, String)> {
        let (device, port) = (&self.last.device, self.last.port);
        let matters = self.was_up || settings.requires(device, port);
        if !matters || settings.ignores(device, port) {
            return Vec::new();
        }
        let (drops, errors) = (self.drops.sum(now, settings), self.errors.sum(now, settings));
        let within = settings.window;
        [
            (PortFault::Down, self.is_down().then(|| self.condition())),
            (
                PortFault::Flapping,
                (drops > settings.max_drops).then(|| format!("flaps: {} within {within}", count(drops, "drop"))),
            ),
            (
                PortFault::Errors,
                (errors > settings.max_errors).then(|| {
                    format!("gathered {} within {within} ({})", count(errors, "physical error"), self.error_names())
                }),
            ),
            (PortFault::Slow, self.slowness(settings)),
        ]
        .into_iter()
        .filter_map(|(fault, words)| Some((fault, words?)))
        .collect()
    }

    /// "is up", "is down (polling)" and so on.
    pub fn condition(&self) -> String {
        match (self.last.state.as_deref(), self.up) {
            _ if self.missing_since.is_some() => "is down: its device is gone".into(),
            (_, Some(true)) => "is up".into(),
            (_, None) => "is in an unknown state".into(),
            (Some(state @ ("init" | "armed")), _) => format!("is down: it waits for a subnet manager ({state})"),
            _ => self.last.phys_state.as_ref().map_or("is down".into(), |phys| format!("is down ({phys})")),
        }
    }

    fn error_names(&self) -> String {
        let grown = self.growth.iter().filter(|(name, sum)| **sum > 0 && counters::role(name) == Some(Role::Physical));
        grown.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// A port that is down shows a default rate, which means nothing.
    fn slowness(&self, settings: &Settings) -> Option<String> {
        let (last, best) = (&self.last, &self.best);
        let wanted = best.rate.max(settings.min_rate_gbps.unwrap_or_default());
        let losses = [
            last.rate_gbps.filter(|rate| *rate < wanted).map(|rate| format!("{rate} Gb/s instead of {wanted}")),
            (last.pcie_width.filter(|width| *width < best.width))
                .map(|width| format!("PCIe x{width} instead of x{}", best.width)),
            (last.pcie_speed_gts.filter(|speed| *speed < best.pcie))
                .map(|speed| format!("PCIe {speed} GT/s instead of {}", best.pcie)),
        ];
        let losses: Vec<_> = losses.into_iter().flatten().collect();
        (self.up == Some(true) && !self.is_down() && !losses.is_empty())
            .then(|| format!("is slow: {}", losses.join(", ")))
    }
}
