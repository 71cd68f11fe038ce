//! A process whose queues come from libibverbs, with or without a tree of UCX's. UCX's queues have the first positions.

use std::io::ErrorKind;

use model::need::Suspects;
use model::observation::{Connection, QueueUpdate, Trouble};
use model::units::{Pid, Time};
use serde::{Deserialize, Serialize};

use crate::connections::ConnectionLog;
use crate::memory::Memory;
use crate::{Outline, ReadRequest, Wanted, ucx, verbs};

/// What one request has read. If either source has a listing, both have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CombinedRead {
    pub ucx: Option<ucx::TreeRead>,
    pub verbs: Option<verbs::VerbsRead>,
    /// The position of the first queue that is not UCX's.
    pub first_of_verbs: u32,
    /// All the peers that the bridge has learned, if they or the listing have changed.
    pub connections: Option<Vec<Connection>>,
}

impl CombinedRead {
    pub fn outline(&self) -> Outline {
        let of_ucx = self.ucx.as_ref().map(ucx::TreeRead::outline).unwrap_or_default();
        let Some(of_verbs) = self.verbs.as_ref().map(verbs::VerbsRead::outline) else { return of_ucx };
        Outline {
            listed: of_ucx.listed || of_verbs.listed,
            queues: of_verbs.queues.map(|count| count + self.first_of_verbs as usize),
            samples: of_ucx.samples + of_verbs.samples,
            unfinished: of_ucx.unfinished || of_verbs.unfinished,
            listing_due: of_ucx.listing_due.into_iter().chain(of_verbs.listing_due).min(),
        }
    }

    pub fn keep_only(&mut self, queues: &[u32]) {
        let of_verbs: Vec<_> = queues.iter().filter_map(|at| at.checked_sub(self.first_of_verbs)).collect();
        self.ucx.iter_mut().for_each(|read| read.keep_only(queues));
        self.verbs.iter_mut().for_each(|read| read.keep_only(&of_verbs));
    }

    /// Each decoder has seen the same process's earlier reads.
    pub fn decode(&self, now: Time, ucx: &mut ucx::Decoder, verbs: &mut verbs::Decoder) -> QueueUpdate {
        let (groups_before, queues_before) = ucx.size();
        let mut update = self.ucx.as_ref().map(|read| ucx.decode(now, read)).unwrap_or_default();
        update.connections.clone_from(&self.connections);
        let Some(read) = &self.verbs else { return update };
        let mut second = verbs.decode(now, read, &ucx.numbers());

        if let Some(mut groups) = second.listing {
            for group in &mut groups {
                group.previous = group.previous.map(|at| at + groups_before);
                group.queues.iter_mut().flatten().for_each(|at| *at += queues_before);
            }
            update.listing.get_or_insert_default().extend(groups);
        }
        second.observations.iter_mut().for_each(|observation| observation.queue += self.first_of_verbs);
        update.observations.extend(second.observations);
        update.targets.extend(second.targets);
        update.listed |= second.listed;
        update.has_received = second.has_received;
        update.receiving = second.receiving.iter().map(|at| at + self.first_of_verbs).collect();
        update.coverage.direct |= self.ucx.is_none();
        update.coverage.verbs = second.coverage.verbs;
        update
    }
}

pub struct CombinedReader {
    pid: Pid,
    ucx: Option<ucx::Session>,
    verbs: Option<verbs::Session>,
    log: Option<ConnectionLog>,
}

impl CombinedReader {
    pub fn new(pid: Pid, ucx: Option<ucx::Session>, verbs: Option<verbs::Session>, learns_peers: bool) -> Self {
        Self { pid, ucx, verbs, log: learns_peers.then(ConnectionLog::default) }
    }

    pub fn queue_count(&self) -> usize {
        self.ucx.as_ref().map_or(0, ucx::Session::queue_count)
            + self.verbs.as_ref().map_or(0, verbs::Session::queue_count)
    }

    pub fn read(&mut self, request: &ReadRequest) -> Result<CombinedRead, Trouble> {
        let mut read = CombinedRead::default();
        if let Some(session) = &mut self.ucx {
            let own_request = limited_to(session.queue_count() as u32, request);
            read.ucx = Some(session.read(&own_request)?);
            read.first_of_verbs = session.queue_count() as u32;
        }
        let memory = match request.direct.then(|| Memory::open(self.pid)) {
            Some(Ok(memory)) => Ok(memory),
            None => Err(verbs::Gap::TurnedOff),
            Some(Err(error)) if error.kind() == ErrorKind::PermissionDenied || self.ucx.is_some() => {
                Err(verbs::Gap::Closed)
            }
            Some(Err(_)) => return Err(Trouble::Unmounted),
        };
        read.verbs = self.verbs.as_mut().map(|session| match &memory {
            Ok(memory) => session.read(memory, request),
            Err(gap) => session.give_up(*gap),
        });

        let has_listing = read.ucx.as_ref().is_some_and(|it| it.listing.is_some())
            || read.verbs.as_ref().is_some_and(|it| it.listing.is_some());
        if has_listing {
            for (read, session) in read.ucx.iter_mut().zip(&self.ucx) {
                read.listing.get_or_insert_with(|| session.listing());
            }
            for (read, session) in read.verbs.iter_mut().zip(&self.verbs) {
                read.listing.get_or_insert_with(|| session.listing());
            }
        }
        if let (Some(log), Ok(memory), true) =
            (&mut self.log, &memory, has_listing || request.wanted == Wanted::Listing)
        {
            read.connections = log.read(memory, has_listing);
        }
        Ok(read)
    }
}

/// The request without the suspects from `end` on. The verbs source reads all its queues each time.
fn limited_to(end: u32, request: &ReadRequest) -> ReadRequest {
    let mut request = request.clone();
    if let Wanted::Suspects(Suspects { confirm, sample, .. }) = &mut request.wanted {
        confirm.retain(|at| *at < end);
        sample.retain(|at| *at < end);
    }
    request
}
