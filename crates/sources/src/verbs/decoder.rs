//! Turns what was read from one process's libibverbs into observations. Pure, so a recording decodes as the live read did.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use model::observation::{
    Connection, CqState, LastSend, ListedGroup, Observation, Owed, Position, QueueNames, QueueUpdate, Ruling, Seen,
    Snapshot, VerbsCoverage,
};
use model::report::{Method, Transport};
use model::units::{QpNum, Time};

use super::raw::{Counters, Device, Gap, MOST_RECEIVES_ON_DEMAND, QpError, Sends, VerbsRead};

/// A program whose other QPs still complete this long after it has polled a failure has gone on without that QP.
const GOES_ON_AFTER: Duration = Duration::from_secs(2);
const DISAGREEING: &str = "its counters, doorbell record and completion queue do not agree";

#[derive(Default)]
pub struct Decoder {
    devices: Vec<Arc<Device>>,
    queues: Vec<KnownQueue>,
    /// When any of the QPs last completed a send or a receive.
    advanced: Time,
}

#[derive(Clone, Copy)]
struct KnownQueue {
    device: usize,
    number: QpNum,
    last: Option<Counters>,
    /// When the program was first seen to have polled its failure.
    failed: Option<Time>,
}

impl QueueNames for Device {
    fn path(&self, at: usize) -> String {
        format!("ibv_context/{:#x}/ibv_qp/{:#x}", self.context, self.qps[at].address)
    }

    fn transport(&self, _: usize) -> Option<Transport> {
        Some(Transport::Verbs)
    }
}

impl Decoder {
    /// `of_ucx` has the device and the number of each QP that UCX's tree shows. Those are left to it.
    pub fn decode(&mut self, now: Time, read: &VerbsRead, of_ucx: &HashSet<(&str, QpNum)>) -> QueueUpdate {
        let listing = read.listing.as_ref().map(|listing| self.relist(listing));
        let mut update = QueueUpdate { listed: read.listed, listing, ..QueueUpdate::default() };
        update.observations.reserve(read.samples.len());
        for sample in &read.samples {
            let Some(&KnownQueue { device, number, .. }) = self.queues.get(sample.queue as usize) else { continue };
            if of_ucx.contains(&(self.devices[device].name.as_str(), number)) {
                update.observations.push(observation(sample.queue, number, Seen::Dormant));
            } else if let Some(counters) = sample.counters {
                self.take(now, sample.queue, counters, &mut update);
            } else {
                update.observations.push(observation(sample.queue, number, Seen::Unreadable(DISAGREEING.into())));
            }
        }
        for &(position, peer) in &read.targets {
            let Some(queue) = self.queues.get(position as usize) else { continue };
            update.targets.push(Connection {
                device: self.devices[queue.device].name.clone(),
                qp_num: queue.number,
                peer,
            });
        }
        update.coverage.verbs = Some(VerbsCoverage {
            has_queues: !self.queues.is_empty(),
            is_searching: read.gap == Some(Gap::Searching),
            gap: read.gap.map(Gap::reason),
        });
        update
    }

    fn take(&mut self, now: Time, position: u32, mut counters: Counters, update: &mut QueueUpdate) {
        let queue = &mut self.queues[position as usize];
        let mut observe = |seen| update.observations.push(observation(position, queue.number, seen));
        let has_failed = matches!(counters.sends, Sends::Failed { .. });
        queue.failed =
            matches!(counters.sends, Sends::Failed { polled: true, .. }).then(|| queue.failed.unwrap_or(now));
        if queue.failed.is_some_and(|time| self.advanced > time + GOES_ON_AFTER) {
            return observe(Seen::Dormant);
        }
        if let Some(last) = queue.last {
            if has_failed {
                // A send that ends in an error has not completed.
                counters.completed = last.completed;
            } else if last.completed != counters.completed || last.received != counters.received {
                self.advanced = now;
                update.has_received |= last.received != counters.received;
            }
            let is_on_demand = (1..=MOST_RECEIVES_ON_DEMAND).contains(&counters.receives);
            if is_on_demand && last.received == counters.received && !has_failed {
                update.receiving.push(position);
            }
            // What it owes now, it owed then.
            if last.sends == Sends::Moving && (last.posted, last.completed) == (counters.posted, counters.completed) {
                observe(Seen::Reassessed(snapshot(counters)));
            }
        }
        queue.last = Some(counters);
        observe(Seen::Counters(snapshot(counters)));
    }

    /// Carries what is known over to a new listing.
    fn relist(&mut self, listing: &[Device]) -> Vec<ListedGroup> {
        let (old_devices, old_queues) = (std::mem::take(&mut self.devices), std::mem::take(&mut self.queues));
        let old_names = old_devices.iter().flat_map(|device| device.qps.iter().map(|name| (device.context, *name)));
        let mut positions: HashMap<_, _> = old_names.zip(0_u32..).collect();
        let mut groups = Vec::new();
        for (device, listed) in listing.iter().enumerate() {
            let previous: Vec<_> = listed.qps.iter().map(|name| positions.remove(&(listed.context, *name))).collect();
            self.queues.extend(listed.qps.iter().zip(&previous).map(|(name, previous)| match previous {
                Some(at) => KnownQueue { device, ..old_queues[*at as usize] },
                None => KnownQueue { device, number: name.number, last: None, failed: None },
            }));
            let names = Arc::new(listed.clone());
            self.devices.push(names.clone());
            groups.push(ListedGroup {
                names,
                device: Some(listed.name.clone()),
                poller: None,
                previous: None,
                queues: previous,
            });
        }
        groups
    }
}

fn observation(queue: u32, number: QpNum, seen: Seen) -> Observation {
    Observation { queue, method: Method::Direct, confirmed: true, replaced: false, number: Some(number), seen }
}

fn snapshot(Counters { posted, completed, unsignalled, sends, .. }: Counters) -> Snapshot {
    Snapshot {
        position: Position::Indexed { posted, completed, unsignalled },
        ruling: ruling(sends),
        outstanding: Some(posted.past(completed)),
        transport: Transport::Verbs,
        acked_in_software: false,
        last_send: LastSend::Ordinary,
        cq: match sends {
            Sends::Moving | Sends::Overwritten => CqState::NotRead,
            Sends::Unpolled => CqState::HasCompletion,
            Sends::Failed { polled: false, .. } => CqState::HasError,
            Sends::Failed { polled: true, .. } => CqState::ErrorWasPolled,
            _ => CqState::LacksCompletion,
        },
    }
}

fn ruling(sends: Sends) -> &'static Ruling {
    match sends {
        Sends::Moving => &Ruling { owed: Owed::Undecidable, why: "its program has just polled its completions" },
        Sends::NothingOwed | Sends::Overwritten => {
            &Ruling { owed: Owed::No, why: "no pending send asks for a completion" }
        }
        Sends::Owed => {
            &Ruling { owed: Owed::Yes, why: "a send is pending, and its completion queue has nothing for it" }
        }
        Sends::Unpolled => &Ruling { owed: Owed::Yes, why: "its completion waits in the completion queue" },
        Sends::MayBeACopy => &Ruling {
            owed: Owed::Undecidable,
            why: "it has not been seen to move, and may be a copy from before its process was forked",
        },
        Sends::Failed { error, .. } => match error {
            QpError::Flushed => &Ruling { owed: Owed::Yes, why: "it has failed, and its sends were flushed" },
            QpError::RetriesExceeded => {
                &Ruling { owed: Owed::Yes, why: "it has failed: its peer did not answer (retry counter exceeded)" }
            }
            QpError::ReceiverNotReady => &Ruling {
                owed: Owed::Yes,
                why: "it has failed: its peer posted no receive (RNR retry counter exceeded)",
            },
            QpError::RemoteAccess => {
                &Ruling { owed: Owed::Yes, why: "it has failed: its peer refused the access (remote access error)" }
            }
            QpError::Remote => &Ruling { owed: Owed::Yes, why: "it has failed: its peer reported an error" },
            QpError::Local => &Ruling { owed: Owed::Yes, why: "it has failed: a request was faulty (local error)" },
        },
    }
}
