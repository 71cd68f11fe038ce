//! What every step of detection needs to know, and where its events go.

use std::time::Duration;

use jiff::Timestamp;
use model::readings::PortReading;
use model::report::{Event, EventKind};
use model::units::Time;

use crate::ports::{Change, Ports};
use crate::settings::{Rules, Settings};

pub struct Context {
    rules: Rules,
    now: Time,
    ports: Ports,
    events: Vec<Event>,
    /// The last number that a queue was given.
    serial: u64,
}

impl Context {
    pub fn new(rules: Rules) -> Self {
        Self { rules, now: Time::default(), ports: Ports::default(), events: Vec::new(), serial: 0 }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn rules_mut(&mut self) -> &mut Rules {
        &mut self.rules
    }

    pub fn settings(&self) -> &Settings {
        &self.rules.watch
    }

    pub fn is_check(&self) -> bool {
        self.rules.check.is_some()
    }

    pub fn stuck_after(&self) -> Duration {
        self.rules.stuck_after()
    }

    pub fn interval(&self) -> Duration {
        self.rules.interval()
    }

    pub fn grace(&self) -> Duration {
        self.rules.grace()
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn advance_to(&mut self, now: Time) {
        self.now = now.max(self.now);
    }

    pub fn ports(&self) -> &Ports {
        &self.ports
    }

    pub fn take_ports(&mut self, readings: &[PortReading]) -> Vec<Change> {
        self.ports.observe(self.now, readings, &self.rules.ports)
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn timestamp(&self, time: Time) -> Timestamp {
        self.rules.epoch.checked_add(time - Time::default()).unwrap_or(self.rules.epoch)
    }

    pub fn new_event(&self, kind: EventKind, message: String) -> Event {
        Event::new(kind, self.timestamp(self.now), &self.rules.host, message)
    }

    pub fn raise(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}
