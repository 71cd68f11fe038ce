//! The events of a port or an adapter, which name the processes that use it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use model::report::Event;
use model::report::event::DeviceUser;
use model::units::Time;

use crate::process::Process;

/// A link that drops can kill its users before the port is next read, and its event should name them.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 4096;

struct Departure {
    time: Time,
    device: String,
    user: DeviceUser,
}

/// The users of each device that have just left, oldest first.
#[derive(Default)]
pub struct DeviceUsers(VecDeque<Departure>);

impl DeviceUsers {
    pub fn note_departure(&mut self, now: Time, process: &Process) {
        let departure = |device: &str| Departure { time: now, device: device.to_owned(), user: as_user(process) };
        self.0.extend(process.devices().map(departure));
        while self.0.len() > MOST_REMEMBERED || self.0.front().is_some_and(|it| now - it.time > REMEMBERED_FOR) {
            self.0.pop_front();
        }
    }

    /// Gives the event of a device the processes that use it, or just did.
    pub fn name_in<'a>(&self, event: Event, now: Time, present: impl Iterator<Item = &'a Process>) -> Event {
        let is_it = |device: &str| Some(device) == event.device.as_deref();
        let departed = self.0.iter().filter(|it| now - it.time <= REMEMBERED_FOR && is_it(&it.device));
        let present = present.filter(|process| process.devices().any(is_it));
        let users = departed.map(|it| it.user.clone()).chain(present.map(as_user));
        let by_pid: BTreeMap<_, _> = users.map(|user| (user.pid, user)).collect();
        Event { processes: by_pid.into_values().collect(), ..event }
    }
}

fn as_user(process: &Process) -> DeviceUser {
    let facts = process.facts();
    DeviceUser { pid: facts.pid, owner: facts.owner.clone(), command: facts.command.clone(), rank: facts.rank }
}
