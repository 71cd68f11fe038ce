//! One port over time: its state, its best speed and the growth of its counters.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use strum::EnumCount;

use super::Settings;
use super::peers::Peers;
use model::port_counters::{self, Role};
use model::readings::{PortReading, Speed};
use model::report::port::PortFault;
use model::units::Time;

/// Readings kept for evidence: two minutes of them while a QP is suspect.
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
    pub best: Speed,
    /// How the node's other ports stood at the last reading.
    pub peers: Peers,
    /// Kept apart from `last`, so that growth is not lost when a counter is unreadable for a while.
    totals: BTreeMap<String, u64>,
    /// Drops that only the state, or only the counter, has shown so far.
    unmatched: (u64, u64),
    errors: Recent,
    severe_errors: Recent,
    drops: Recent,
}

impl History {
    pub fn retries_within(&self, span: Duration, now: Time) -> u64 {
        let first = self.points.iter().find(|point| now - point.at <= span);
        first.zip(self.points.back()).map_or(0, |(first, last)| last.of(Role::Retries) - first.of(Role::Retries))
    }

    /// Takes a reading, and says how often the link has dropped since the one before.
    pub fn take(&mut self, now: Time, reading: &PortReading, settings: &Settings) -> u64 {
        if reading.absence.is_some() {
            self.missing_since.get_or_insert(now);
            self.last = reading.clone();
            return 0;
        }
        if reading.ignored {
            *self = Self { last: reading.clone(), ..Self::default() };
            return 0;
        }
        self.last.absence = None;
        // A device that returns is down until it is seen to be up.
        if self.missing_since.take().is_some() {
            self.up = Some(false);
        }
        if reading.silent {
            self.silent_since.get_or_insert(now);
            (self.last.device, self.last.port) = (reading.device.clone(), reading.port);
            self.last.logged_fault.clone_from(&reading.logged_fault);
            return 0;
        }
        self.silent_since = None;
        let before = self.points.back().copied().unwrap_or_default();
        let severe_before = self.severe_growth();
        let point = self.grow(Point { at: now, ..before }, reading);
        self.severe_errors.add(now, self.severe_growth() - severe_before, settings);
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

        // The record comes first, since an administrator can clear it.
        self.best = reading.best.unwrap_or(self.best);
        self.best.raise_to(reading);
        self.up = reading.is_up().or(self.up);
        self.was_up |= reading.was_up();
        self.last = reading.clone();
        drops
    }

    fn grow(&mut self, mut point: Point, reading: &PortReading) -> Point {
        for (name, &value) in &reading.counters {
            let Some(role) = port_counters::role(name) else { continue };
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
        let works = |(name, &value): (&String, &u64)| {
            port_counters::role(name) == Some(role) && !port_counters::is_full(name, value)
        };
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

    fn severe_growth(&self) -> u64 {
        let each = port_counters::SEVERE.iter().filter_map(|name| self.growth.get(*name));
        each.fold(0, |sum, growth| sum.saturating_add(*growth))
    }

    /// Physical errors within the window.
    pub fn recent_errors(&self, now: Time, settings: &Settings) -> u64 {
        self.errors.sum(now, settings)
    }

    pub fn has_recent_severe_errors(&self, now: Time, settings: &Settings) -> bool {
        self.severe_errors.sum(now, settings) > 0
    }

    pub fn recent_drops(&self, now: Time, settings: &Settings) -> u64 {
        self.drops.sum(now, settings)
    }

    /// "is up", "is down (polling)" and so on.
    pub fn condition(&self) -> String {
        match (self.last.state.as_deref(), self.up) {
            _ if self.missing_since.is_some() => "is down: its device is gone".into(),
            _ if self.last.ignored => "is not read, since [ports] ignore lists it".into(),
            (_, Some(true)) => "is up".into(),
            (_, None) => "is in an unknown state".into(),
            (Some(state @ ("init" | "armed")), _) => format!("is down: it waits for a subnet manager ({state})"),
            _ => self.last.phys_state.as_ref().map_or("is down".into(), |phys| format!("is down ({phys})")),
        }
    }
}
