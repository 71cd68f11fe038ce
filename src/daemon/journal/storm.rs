//! Thins out a storm of events to a few for each process and kind, and a count of the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::report::{Event, EventKind};
use crate::units::{Pid, Time};

/// How many events of one process and kind pass before the counting starts.
const FEW: u32 = 5;
/// A storm is over after this long without an event. While it lasts, it is counted this often.
const OVER: Duration = Duration::from_secs(60);
/// The first count comes at the first pause of this length.
const PAUSE: Duration = Duration::from_secs(2);
/// Beyond this, further processes are counted together.
const MOST_STORMS: usize = 4096;

#[derive(Default)]
pub struct Storms(BTreeMap<(Option<Pid>, EventKind), Storm>);

#[derive(Default)]
struct Storm {
    passed: u32,
    last: Time,
    counted: bool,
    held: Option<Held>,
}

struct Held {
    since: Time,
    count: u64,
    last: Box<Event>,
}

impl Storms {
    /// Whether the event gets an entry of its own. If not, `due` will count it.
    pub fn admits(&mut self, event: &Event, now: Time) -> bool {
        let mut key = (event.pid, event.event);
        if self.0.len() >= MOST_STORMS && !self.0.contains_key(&key) {
            key.0 = None;
        }
        let storm = self.0.entry(key).or_default();
        if storm.is_over(now) {
            *storm = Storm::default();
        }
        storm.last = now;
        if storm.passed < FEW {
            storm.passed += 1;
            return true;
        }
        let (since, count) = storm.held.take().map_or((now, 0), |held| (held.since, held.count));
        storm.held = Some(Held { since, count: count + 1, last: Box::new(event.clone()) });
        false
    }

    /// The counts to write now, each with the last event that it stands for.
    pub fn due(&mut self, now: Time) -> Vec<(Event, u64)> {
        let mut due = Vec::new();
        self.0.retain(|_, storm| {
            let first_pause = !storm.counted && now - storm.last >= PAUSE;
            if let Some(held) = storm.held.take_if(|held| first_pause || now - held.since >= OVER) {
                storm.counted = true;
                due.push((*held.last, held.count));
            }
            !storm.is_over(now)
        });
        due
    }

    pub fn hold_any(&self) -> bool {
        self.0.values().any(|storm| storm.held.is_some())
    }
}

impl Storm {
    fn is_over(&self, now: Time) -> bool {
        self.held.is_none() && now - self.last >= OVER
    }
}
