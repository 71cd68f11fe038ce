//! One process's tree over time: carries out the requests for it.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use model::need::Suspects;
use model::observation::Trouble;
use model::report::Method;
use model::units::{Pid, Time};

use super::counters::ReadDepth;
use super::listing::Lister;
use super::listing_pace::ListingPace;
use super::queues::Queues;
use super::raw::{Fault, Iface, Name, Reading, Sample, TreeRead};
use super::slot::Slot;
use super::tree::Tree;
use crate::{ReadRequest, Wanted};

/// One request reads the files of this many queues at most, and starts on none after this long. So its answer is fresh.
const MOST_READS: usize = 256;
const LONGEST_REQUEST: Duration = Duration::from_millis(250);
/// Once the files have confirmed this many stalls, memory vouches for the process's other live endpoints.
const FILES_THAT_VOUCH: usize = 4;

pub struct Session {
    tree: Box<dyn Tree>,
    /// The process whose memory holds the endpoints.
    pid: Option<Pid>,
    clock: Box<dyn Fn() -> Instant + Send>,
    lister: Lister,
    pace: ListingPace,
    has_listed: bool,
    ifaces: Vec<Queues>,
    /// Some queues have not had their turn yet in this round of the files.
    is_in_a_round: bool,
    memory_swept: Time,
    /// The last time that the tree's server had to answer.
    asked: Time,
}

/// An interface, and a queue's place within it.
#[derive(Clone, Copy)]
struct Place {
    iface: usize,
    at: usize,
}

/// A request as it is carried out.
struct Work<'a> {
    request: &'a ReadRequest,
    /// The process whose memory may be read.
    pid: Option<Pid>,
    read: TreeRead,
}

impl Session {
    /// `clock` times the listings and the reads.
    pub fn new(tree: Box<dyn Tree>, pid: Option<Pid>, clock: impl Fn() -> Instant + Send + 'static) -> Self {
        Self {
            tree,
            pid,
            clock: Box::new(clock),
            lister: Lister::default(),
            pace: ListingPace::default(),
            has_listed: false,
            ifaces: Vec::new(),
            is_in_a_round: false,
            memory_swept: Time::default(),
            asked: Time::default(),
        }
    }

    pub fn read(&mut self, request: &ReadRequest) -> Result<TreeRead, Trouble> {
        let mut work = Work { request, pid: self.pid.filter(|_| request.direct), read: TreeRead::default() };
        self.carry_out(&mut work).map_err(|error| trouble(&error))?;
        Ok(work.read)
    }

    pub fn queue_count(&self) -> usize {
        self.ifaces.iter().map(|iface| iface.slots().len()).sum()
    }

    pub fn listing(&self) -> Vec<Iface> {
        self.ifaces.iter().map(Queues::describe).collect()
    }

    fn carry_out(&mut self, work: &mut Work) -> io::Result<()> {
        let ReadRequest { wanted, now, stuck_after, .. } = work.request;
        match wanted {
            // The suspects' positions are those of an earlier session's listing.
            _ if !self.has_listed => {
                self.list(work)?;
                self.sweep(work)?;
            }
            Wanted::Suspects(suspects) => self.read_suspects(suspects, work)?,
            Wanted::Listing if self.pace.admit(*now) => self.list(work)?,
            Wanted::Listing => {}
            Wanted::Sweep => self.sweep(work)?,
        }
        // Memory can be read when the tree no longer answers.
        if *now - self.asked >= *stuck_after {
            self.tree.ping()?;
            self.asked = *now;
        }
        let retry = work.read.listed || matches!(wanted, Wanted::Suspects(_));
        for (at, iface) in (0..).zip(&mut self.ifaces).filter(|_| !self.pace.is_paused()) {
            work.read.gauges.extend(iface.gauge(self.tree.as_mut(), retry).map(|gauge| (at, gauge)));
        }
        work.read.listing_due = self.pace.due();
        work.read.may_lack_a_queue = self.ifaces.iter().any(Queues::may_lack_a_queue);
        work.read.fallback = self.fallback(work.request.direct).map(str::to_owned);
        Ok(())
    }

    fn list(&mut self, work: &mut Work) -> io::Result<()> {
        let begun = (self.clock)();
        let (listed, worker_vanished) = self.lister.list(self.tree.as_mut())?;
        let is_first = !std::mem::replace(&mut self.has_listed, true);
        let mut known: HashMap<_, _> = self.ifaces.drain(..).map(|iface| (iface.dir().to_owned(), iface)).collect();
        let (mut grew, mut shrank, mut first) = (false, false, 0);
        for listed in listed {
            let mut iface = known.remove(&listed.dir).unwrap_or_else(|| Queues::new(listed.dir.clone()));
            let change = iface.relist(self.tree.as_mut(), listed, first, is_first);
            (grew, shrank, first) = (grew || change.grew, shrank || change.shrank, iface.positions().end);
            self.ifaces.push(iface);
        }
        shrank |= !known.is_empty();
        self.asked = work.request.now;
        self.pace.note_listing(self.asked, (self.clock)() - begun, shrank || worker_vanished, work.request.interval);
        (work.read.listed, work.read.workers) = (true, self.lister.worker_count());
        work.read.listing = (is_first || grew || shrank).then(|| self.listing());
        Ok(())
    }

    /// Reads from memory what can be, and the rest through their files, in as many requests as that takes.
    fn sweep(&mut self, work: &mut Work) -> io::Result<()> {
        if !self.is_in_a_round {
            self.slots_mut().for_each(|slot| slot.turn.begin_round());
        }
        let has_new_queues = self.slots().any(|(_, slot)| slot.turn.is_first() && !slot.turn.is_swept());
        let memory_is_old = work.request.now - self.memory_swept >= work.request.stuck_after / 2;
        if !self.is_in_a_round || self.pace.is_paused() || has_new_queues || memory_is_old {
            self.sweep_memory(work)?;
        }
        if self.pace.is_paused() {
            return Ok(());
        }
        let wary = self.pace.is_wary();
        let due = self.slots().filter(|(_, slot)| slot.is_due(wary));
        let mut due: Vec<_> = due.map(|(place, slot)| (!slot.turn.is_first(), place)).collect();
        due.sort_by_key(|(was_read, _)| *was_read);
        let (begun, mut left) = ((self.clock)(), due.len());
        for (_, place) in due.into_iter().take(MOST_READS) {
            let position = self.ifaces[place.iface].positions().start + place.at as u32;
            let depth = self.ifaces[place.iface].slots_mut()[place.at].next_depth(position);
            self.read_files(place, depth, work)?;
            left -= 1;
            if self.pace.is_paused() || (self.clock)() - begun > LONGEST_REQUEST {
                break;
            }
        }
        self.is_in_a_round = left > 0;
        work.read.unfinished = self.is_in_a_round && !self.pace.is_paused();
        Ok(())
    }

    fn sweep_memory(&mut self, work: &mut Work) -> io::Result<()> {
        let ReadRequest { now, interval, .. } = *work.request;
        (self.memory_swept, work.read.swept) = (now, true);
        self.slots_mut().for_each(|slot| slot.turn.begin_memory_sweep());
        let Some(pid) = work.pid else { return Ok(()) };
        for iface in &mut self.ifaces {
            let (begun, first) = (work.read.samples.len(), iface.positions().start);
            iface.sweep(self.tree.as_mut(), pid, &mut work.read.samples)?;
            for sample in &work.read.samples[begun..] {
                let slot = &mut iface.slots_mut()[(sample.queue - first) as usize];
                slot.take(now, sample);
                if sample.reading == Reading::Failed(Fault::Vanished) {
                    self.pace.note_vanished_under_a_read(now, slot.turn.is_established(), interval);
                }
            }
        }
        Ok(())
    }

    fn read_suspects(&mut self, suspects: &Suspects, work: &mut Work) -> io::Result<()> {
        let ReadRequest { now, interval, .. } = *work.request;
        let mut places: Vec<_> = suspects.confirm.iter().chain(&suspects.sample).map(|&at| self.locate(at)).collect();
        // Memory can vouch only for endpoints that are still in the tree. And one that has left it is not read.
        let can_vouch = self.ifaces.iter().all(Queues::can_vouch) && self.slots().any(|(_, slot)| slot.turn.is_swept());
        let wants_to_vouch = can_vouch && suspects.confirm.len() > FILES_THAT_VOUCH;
        let needs_a_listing = suspects.may_be_closing || wants_to_vouch && !self.pace.is_fresh(now, interval);
        if needs_a_listing && self.pace.admits_for_suspects(now) {
            let names: Vec<_> = places.iter().map(|place| place.map(|place| self.name_of(place))).collect();
            self.list(work)?;
            places = names.iter().map(|name| self.find(name.as_ref()?)).collect();
        }
        self.sweep_memory(work)?;
        let may_vouch = self.pace.is_fresh(now, interval) && self.ifaces.iter().all(Queues::can_vouch);

        let (begun, mut reads, mut agreeing) = ((self.clock)(), 0, 0);
        let mut closed = Vec::new();
        for (turn, place) in places.into_iter().enumerate() {
            let Some(place) = place else { continue };
            let memory_will_do = turn >= suspects.confirm.len() || work.read.vouched;
            if memory_will_do && self.slot(place).turn.is_swept() {
                continue;
            }
            let (sample, agrees) = self.read_files(place, ReadDepth::Whole, work)?;
            (reads, agreeing) = (reads + 1, agreeing + usize::from(agrees));
            closed.extend(sample.reading.is_closed().then_some(sample.queue));
            work.read.vouched = may_vouch && agreeing >= FILES_THAT_VOUCH && closed.is_empty();
            if reads == MOST_READS || (self.clock)() - begun > LONGEST_REQUEST {
                break;
            }
        }
        // The memory of a closed endpoint can show anything, even a recovery.
        if !closed.is_empty() {
            work.read.samples.retain(|sample| sample.method == Method::Vfs || !closed.contains(&sample.queue));
        }
        Ok(())
    }

    /// Also says whether the files show what memory did.
    fn read_files(&mut self, place: Place, depth: ReadDepth, work: &mut Work) -> io::Result<(Sample, bool)> {
        let (iface, tree, now) = (&mut self.ifaces[place.iface], self.tree.as_mut(), work.request.now);
        let was_barred = iface.slots()[place.at].barred.is_some();
        let sample = iface.read(tree, place.at, depth, work.pid)?;
        let last_send = iface.last_send(tree, place.at, &sample, work.pid);
        work.read.last_sends.extend(last_send.map(|send| (sample.queue, send)));
        let target =
            work.pid.filter(|_| depth == ReadDepth::Whole).and_then(|pid| iface.target(tree, place.at, &sample, pid));
        work.read.targets.extend(target.map(|peer| (sample.queue, peer)));
        work.read.samples.push(sample);
        self.asked = now;

        let slot = &mut iface.slots_mut()[place.at];
        let agrees = slot.is_confirmed_by(&sample);
        slot.take(now, &sample);
        if sample.reading == Reading::Failed(Fault::Vanished) && !was_barred {
            self.pace.note_vanished_under_a_read(now, slot.turn.is_established(), work.request.interval);
        }
        Ok((sample, agrees))
    }

    fn slots(&self) -> impl Iterator<Item = (Place, &Slot)> {
        self.ifaces.iter().enumerate().flat_map(|(iface, queues)| {
            queues.slots().iter().enumerate().map(move |(at, slot)| (Place { iface, at }, slot))
        })
    }

    fn slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.ifaces.iter_mut().flat_map(Queues::slots_mut)
    }

    fn slot(&self, place: Place) -> &Slot {
        &self.ifaces[place.iface].slots()[place.at]
    }

    fn locate(&self, position: u32) -> Option<Place> {
        let iface = self.ifaces.partition_point(|iface| iface.positions().end <= position);
        Some(Place { iface, at: (position - self.ifaces.get(iface)?.positions().start) as usize })
    }

    fn name_of(&self, place: Place) -> (String, Name) {
        (self.ifaces[place.iface].dir().to_owned(), self.slot(place).name.clone())
    }

    fn find(&self, (dir, name): &(String, Name)) -> Option<Place> {
        let iface = self.ifaces.binary_search_by(|iface| iface.dir().cmp(dir)).ok()?;
        Some(Place { iface, at: self.ifaces[iface].slots().binary_search_by(|slot| slot.name.cmp(name)).ok()? })
    }

    /// Why memory is not read, for the largest interface of which it is not.
    fn fallback(&self, direct: bool) -> Option<&str> {
        if !direct {
            return Some("direct sampling is turned off");
        }
        if self.pid.is_none() {
            return Some("no live process is known for this VFS directory");
        }
        let through_files = self.ifaces.iter().filter(|iface| iface.fallback().is_some());
        through_files.max_by_key(|iface| iface.slots().len())?.fallback()
    }
}

pub fn trouble(error: &io::Error) -> Trouble {
    match error.kind() {
        io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted => Trouble::Disconnected,
        io::ErrorKind::NotFound => Trouble::Unmounted,
        _ if error.raw_os_error().is_some() => Trouble::Refused(format!("its UCX VFS cannot be read: {error}")),
        _ => Trouble::Refused(error.to_string()),
    }
}
