//! A job's RDMA traffic on this node, and the pauses in it.

use std::time::Duration;

use model::units::Time;

use crate::context::Context;
use crate::port_traffic::PortVerdict;
use crate::process::Process;

/// A rank that has not been read for this long no longer keeps its job from counting as silent.
const LONGEST_UNREAD: Duration = Duration::from_secs(120);
/// Pauses make the wait for `quiet` at most so many times `quiet_after`.
const MOST_PATIENCE: u32 = 4;
/// A pause is forgotten after so many times `quiet_after`.
const PAUSE_LASTS: u32 = 12;

#[derive(Default)]
pub struct JobTraffic {
    last: Option<Time>,
    /// Its queues show sends, perhaps from before the watching began.
    has_sent: bool,
    /// It has no traffic, by reads that are recent enough to tell.
    is_silent: bool,
    /// The longest wait that it has come back from, and when it did.
    longest_pause: Option<(Duration, Time)>,
}

impl JobTraffic {
    /// `waiting_since` is the last time that the job was anything but waiting.
    pub fn review(
        &mut self,
        ranks: &[&Process],
        ports: PortVerdict,
        born: Time,
        waiting_since: Time,
        context: &Context,
    ) {
        let now = context.now();
        // A file system's burst must not make a job that only shares memory pass for one that has communicated.
        let by_port = match ports {
            PortVerdict::Traffic { read, alone } if alone || self.last.is_some() => Some(read),
            _ => None,
        };
        self.longest_pause.take_if(|(_, ended)| now - *ended > PAUSE_LASTS * context.settings().quiet_after.0);
        let latest = ranks.iter().filter_map(|rank| rank.traffic().last()).max().max(by_port);
        if let Some(time) = latest.filter(|_| latest > self.last) {
            self.longest_pause = self.longest_pause.max(self.last.map(|_| (time - waiting_since, now)));
            self.last = latest;
        }
        self.has_sent |= self.last.is_some() || ranks.iter().any(|rank| rank.traffic().has_sent());
        // Silence shows only in a later reading of whatever showed the traffic.
        let since = self.last.map_or(born, |time| time + context.grace());
        let shows_silence =
            |rank: &&Process| traffic_read(rank).is_none_or(|read| read >= since || now - read > LONGEST_UNREAD);
        self.is_silent = by_port.is_none() && now >= since + context.interval() && ranks.iter().all(shows_silence);
    }

    pub fn last(&self) -> Option<Time> {
        self.last
    }

    pub fn has_communicated(&self) -> bool {
        self.has_sent
    }

    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    pub fn is_flowing(&self) -> bool {
        !self.is_silent && self.last.is_some()
    }

    /// How long a silence must last, if it is the only evidence of a hang.
    pub fn patience(&self, limit: Duration, context: &Context) -> Duration {
        let pause = self.longest_pause.map_or(Duration::ZERO, |(pause, _)| pause);
        (2 * pause).min(MOST_PATIENCE * context.settings().quiet_after.0).max(limit)
    }
}

/// When whatever shows the process's traffic was last read.
fn traffic_read(process: &Process) -> Option<Time> {
    match process.is_observed() && !process.table().queues().is_empty() {
        true => process.reach().answered(),
        false => process.kernel().compared().filter(|_| !process.facts().stopped),
    }
}
