//! One interface's queues, read through their files or from memory.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::counters::{self, Constants, Kind, ReadDepth, Values};
use super::direct::{Copied, Direct};
use super::freed::{EndpointCheck, FIRST_WORD};
use super::layout::Lesson;
use super::length::QueueLength;
use super::listing::{self, Listed, fault_of};
use super::raw::{Counters, Fault, Field, Iface, Name, Reading, Sample};
use super::slot::Slot;
use super::tree::Tree;
use super::{dci_requests, memory};
use model::observation::LastSend;
use model::report::{Method, Peer};
use model::units::{Index, Pid, QpNum};

/// Queues that one sweep may read through their files to learn from.
const MOST_LESSONS: usize = 12;
/// A busy counter can change and change back while its file is read, so one mismatch proves nothing.
const COMPARISONS: usize = 3;

pub struct Queues {
    dir: String,
    device: Option<String>,
    /// The position of its first queue in the listing.
    first: u32,
    slots: Vec<Slot>,
    /// UCX may have left a queue out of its listing, and could not be asked to look again.
    may_lack_a_queue: bool,
    direct: Direct,
    /// The last sweep could tell its live endpoints from freed ones.
    checks_liveness: bool,
    /// Only to know whether `cq_available` is still worth reading.
    length: QueueLength,
    /// By the DCI's name.
    sends: HashMap<Name, Sends>,
}

/// What is remembered of a DCI in order to examine its sends.
#[derive(Default)]
struct Sends {
    /// Its producer index at the last reading.
    pi: Option<Index>,
    ring: Option<Range<u64>>,
}

/// How a new listing differs from the one before.
#[derive(Clone, Copy, Default)]
pub struct Change {
    pub grew: bool,
    pub shrank: bool,
}

enum Failure {
    Queue(Fault),
    Freed,
    Tree(io::Error),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Queue(fault)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        fault_of(error).map_or_else(Self::Tree, Self::Queue)
    }
}

/// The endpoints that a sweep has still to sample: the place and the address of each.
type Unsampled = Vec<(usize, u64)>;

impl Queues {
    pub fn new(dir: String) -> Self {
        Self {
            dir,
            device: None,
            first: 0,
            slots: Vec::new(),
            may_lack_a_queue: false,
            direct: Direct::default(),
            checks_liveness: false,
            length: QueueLength::default(),
            sends: HashMap::new(),
        }
    }

    pub fn dir(&self) -> &str {
        &self.dir
    }

    /// The positions of its queues in the listing.
    pub fn positions(&self) -> Range<u32> {
        self.first..self.first + self.slots.len() as u32
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub fn slots_mut(&mut self) -> &mut [Slot] {
        &mut self.slots
    }

    pub fn may_lack_a_queue(&self) -> bool {
        self.may_lack_a_queue
    }

    /// Whether a sample from its memory is known not to be of a freed endpoint.
    pub fn can_vouch(&self) -> bool {
        self.checks_liveness || !self.slots.iter().any(|slot| slot.turn.is_swept())
    }

    /// Takes a new listing, in which its queues begin at `first`, and keeps what is known of those that stay.
    pub fn relist(&mut self, tree: &mut dyn Tree, listed: Listed, first: u32, is_first_listing: bool) -> Change {
        self.first = first;
        self.slots.iter_mut().for_each(|slot| slot.turn.note_listed_again());
        let is_same = |(slot, (name, barred)): (&Slot, &(Name, Option<Fault>))| {
            slot.name == *name && slot.barred.is_none() && barred.is_none()
        };
        if self.slots.len() == listed.queues.len() && self.slots.iter().zip(&listed.queues).all(is_same) {
            return Change::default();
        }
        self.sends.retain(|name, _| listed.queues.binary_search_by(|queue| queue.0.cmp(name)).is_ok());
        let (had, mut kept) = (self.slots.len(), 0);
        let mut old = std::mem::take(&mut self.slots).into_iter().peekable();
        self.slots.reserve_exact(listed.queues.len());
        for (name, barred) in listed.queues {
            while old.next_if(|slot| slot.name < name).is_some() {}
            let slot = old.next_if(|slot| slot.name == name);
            kept += usize::from(slot.is_some());
            let slot = slot.filter(|slot| slot.barred.is_none()).unwrap_or_else(|| Slot::new(name));
            self.slots.push(Slot { barred, ..slot });
        }
        let change = Change { grew: kept < self.slots.len(), shrank: kept < had };
        // UCX leaves out a queue that is made while it adds others to the tree, until yet another is made.
        if change.grew {
            let lists_again = tree.mark_dirty(Path::new(&self.dir)).unwrap_or(false);
            self.may_lack_a_queue = !lists_again && !is_first_listing;
        }
        if change.grew || change.shrank {
            self.device = listing::device(tree, &self.dir).or(self.device.take());
        }
        change
    }

    pub fn describe(&self) -> Iface {
        Iface {
            dir: self.dir.clone(),
            device: self.device.clone(),
            queues: self.slots.iter().map(|slot| slot.name.clone()).collect(),
        }
    }

    /// Why its endpoints are not read from memory.
    pub fn fallback(&self) -> Option<&str> {
        match self.slots.first().map(|slot| &slot.name) {
            Some(Name::Endpoint(_)) => self.direct.failure(),
            Some(name) if name.is_dci() => Some("DCIs have no address, and are read through the VFS"),
            _ => Some("its endpoints' names are not addresses"),
        }
    }

    fn endpoint_check(&self, pid: Pid) -> Option<EndpointCheck> {
        let name = self.dir.rsplit('/').next()?;
        EndpointCheck::new(pid, listing::address(name.as_bytes())?)
    }

    /// Reads one queue's files, unless it is closed or freed. With a `pid`, each is compared with memory.
    pub fn read(&mut self, tree: &mut dyn Tree, at: usize, depth: ReadDepth, pid: Option<Pid>) -> io::Result<Sample> {
        let mut outcome = match self.slots[at].barred {
            Some(fault) => Err(fault.into()),
            None if self.slots[at].known.closed => Ok((Reading::Dormant, None)),
            None => self.read_files(tree, at, depth, pid),
        };
        if matches!(outcome, Err(Failure::Queue(Fault::Missing(_)))) {
            // The directory has gone, or holds another kind of queue now, or really lacks the file.
            self.slots[at].known.kind = None;
            outcome = self.read_files(tree, at, ReadDepth::Whole, pid);
        }
        let slot = &mut self.slots[at];
        if matches!(outcome, Ok((Reading::Dormant, _))) {
            slot.known.closed |= slot.known.kind == Some(Kind::Ud);
        }
        let (reading, number) = match outcome {
            Ok(read) => read,
            Err(Failure::Freed) => (Reading::Dormant, None),
            Err(Failure::Queue(fault)) => (Reading::Failed(fault), None),
            Err(Failure::Tree(error)) => return Err(error),
        };
        if reading == Reading::Failed(Fault::Vanished) {
            slot.barred = Some(Fault::Vanished);
        }
        Ok(Sample { queue: self.first + at as u32, method: Method::Vfs, number, reading })
    }

    fn read_files(
        &mut self,
        tree: &mut dyn Tree,
        at: usize,
        depth: ReadDepth,
        pid: Option<Pid>,
    ) -> Result<(Reading, Option<QpNum>), Failure> {
        let check = pid.and_then(|pid| self.endpoint_check(pid));
        let (slot, direct) = (&mut self.slots[at], &mut self.direct);
        let address = if let Name::Endpoint(address) = slot.name { Some(address) } else { None };
        let is_freed = || check.zip(address).is_some_and(|(check, address)| check.is_freed(address));
        if is_freed() {
            return Err(Failure::Freed);
        }
        let dir = slot.name.below(&self.dir);
        let kind = match slot.known.kind {
            Some(kind) => kind,
            None => Kind::of(&tree.list(Path::new(&dir))?, slot.name.is_dci()).ok_or(Fault::NotAQueue)?,
        };
        slot.known.kind = Some(kind);
        let endpoint = pid.zip(address).filter(|_| !direct.is_paused());
        if endpoint.is_some() {
            direct.note_kind(kind);
        }
        let (reading, number) = counters::read(kind, depth, &mut slot.known.constants, &mut |field| {
            if is_freed() {
                return Err(Failure::Freed);
            }
            match endpoint.filter(|_| !direct.is_paused()) {
                Some((pid, address)) => read_and_compare(tree, &dir, field, direct, pid, address),
                None => read_value(tree, &dir, field),
            }
        })?;
        if let (Kind::RcVerbs, Some((pid, address)), Some(number)) = (kind, endpoint, number) {
            direct.qp_pointer.learn(pid, address, number);
        }
        Ok((reading, number))
    }

    /// Samples every endpoint whose memory is understood, reading a few through their files to get there.
    pub fn sweep(&mut self, tree: &mut dyn Tree, pid: Pid, samples: &mut Vec<Sample>) -> io::Result<()> {
        self.direct.begin_sweep();
        let slots = if self.direct.is_paused() { &[] } else { &self.slots[..] };
        let mut left = Unsampled::with_capacity(slots.len());
        for (at, slot) in slots.iter().enumerate() {
            if let (Name::Endpoint(address), None) = (&slot.name, slot.barred) {
                left.push((at, *address));
            }
        }
        let check = if left.is_empty() { None } else { self.endpoint_check(pid) };
        self.checks_liveness = check.is_some();
        for _ in 0..MOST_LESSONS {
            self.sample_understood(pid, check, &mut left, samples);
            self.sample_dormant(pid, check, &mut left, samples);
            let unstudied = left.iter().find(|(at, _)| !self.slots[*at].known.studied);
            let Some(&(at, _)) = unstudied.filter(|_| !self.direct.is_paused()) else { break };
            self.slots[at].known.studied = true;
            self.direct.take_narrowed();
            samples.push(self.read(tree, at, ReadDepth::Whole, Some(pid))?);
            left.retain(|(at, _)| self.slots[*at].barred.is_none());
            if !self.direct.take_narrowed() {
                break;
            }
        }
        if self.direct.is_paused() {
            self.slots.iter_mut().for_each(|slot| slot.known.studied = false);
        }
        Ok(())
    }

    /// Samples the live endpoints in `left` whose memory is understood, and takes them off it.
    fn sample_understood(
        &mut self,
        pid: Pid,
        check: Option<EndpointCheck>,
        left: &mut Unsampled,
        samples: &mut Vec<Sample>,
    ) {
        let Some((kind, span)) = self.direct.shape() else { return };
        let (decoder, begun) = (&self.direct.decoder(), samples.len());
        samples.reserve(left.len());
        let swept = memory::sweep(pid, left, span, |at, bytes| {
            if check.is_some_and(|check| !check.is_live(bytes)) {
                return;
            }
            let (slot, mut copied) = (&mut self.slots[at], Copied { decoder, bytes });
            // A new endpoint at a closed one's address brings the same directory back to life.
            if kind == Kind::Ud {
                slot.known.closed = counters::is_closed(&mut copied).unwrap_or(slot.known.closed);
            }
            let Ok((reading, _)) = counters::read(kind, ReadDepth::Counters, &mut Constants::default(), &mut copied)
            else {
                return;
            };
            let number = match (kind, &slot.name) {
                (Kind::RcVerbs, Name::Endpoint(address)) => {
                    slot.known.constants.number.or_else(|| self.direct.qp_pointer.number(pid, *address))
                }
                _ => copied.get(Field::QpNum).ok().map(QpNum),
            };
            if number.is_none_or(|number| number.0 < 1 << 24) {
                slot.known.constants.number = number.or(slot.known.constants.number);
                slot.known.studied = false;
                samples.push(Sample { queue: self.first + at as u32, method: Method::Direct, number, reading });
            }
        });
        match swept {
            Err(error) => self.direct.note_refusal(error),
            Ok(()) if samples.len() > begun => self.direct.note_success(),
            Ok(()) => {}
        }
        let mut sampled = samples[begun..].iter().map(|sample| (sample.queue - self.first) as usize).peekable();
        if sampled.len() == left.len() { left.clear() } else { left.retain(|(at, _)| sampled.next_if_eq(at).is_none()) }
    }

    /// Samples the closed and the freed endpoints in `left` as dormant, and takes them off it.
    fn sample_dormant(&self, pid: Pid, check: Option<EndpointCheck>, left: &mut Unsampled, samples: &mut Vec<Sample>) {
        let Some(check) = check else { return };
        let mut live = Vec::new();
        let swept = memory::sweep(pid, left, 0..FIRST_WORD, |at, start| {
            if check.is_live(start) && !self.slots[at].known.closed {
                live.push(at);
            }
        });
        if swept.is_err() {
            return;
        }
        for (at, _) in left.extract_if(.., |(at, _)| live.binary_search(at).is_err()) {
            let queue = self.first + at as u32;
            samples.push(Sample { queue, method: Method::Direct, number: None, reading: Reading::Dormant });
        }
    }

    /// What a DCI has sent last, if it has sent anything since this was last asked and that may not be traffic.
    pub fn last_send(&mut self, tree: &mut dyn Tree, at: usize, sample: &Sample, pid: Option<Pid>) -> Option<LastSend> {
        let name = &self.slots[at].name;
        let Reading::Counters(counters) = sample.reading else { return None };
        let pi = counters.pi().filter(|_| name.is_dci())?;
        let sends = self.sends.entry(name.clone()).or_default();
        if sends.pi.replace(pi).is_none_or(|before| before == pi) {
            return None;
        }
        if pid.is_some() && sends.ring.is_none() {
            sends.ring = read_ring(tree, &name.below(&self.dir));
        }
        match pid.zip(sends.ring.as_ref()).and_then(|(pid, ring)| dci_requests::asks_for_credits(pid, ring, pi)) {
            Some(true) => Some(LastSend::CreditRequest),
            Some(false) => None,
            None => Some(LastSend::Unreadable),
        }
    }

    /// Where the newest request of a DCI that has sends outstanding is to go.
    pub fn target(&mut self, tree: &mut dyn Tree, at: usize, sample: &Sample, pid: Pid) -> Option<Peer> {
        let name = &self.slots[at].name;
        let Reading::Counters(Counters::Mlx5 { pi, outstanding: 1.., .. }) = sample.reading else { return None };
        let sends = self.sends.get_mut(name)?;
        if sends.ring.is_none() {
            sends.ring = read_ring(tree, &name.below(&self.dir));
        }
        dci_requests::destination(pid, sends.ring.as_ref()?, pi)
    }

    /// Reads `cq_available`, if that may settle the length of rc_verbs queues. `retry`: although it did not before.
    pub fn gauge(&mut self, tree: &mut dyn Tree, retry: bool) -> Option<i32> {
        let is_open = self.length.is_default().is_none_or(|is_default| retry && !is_default);
        let credits = || self.slots.iter().map(|slot| slot.history.credits());
        if !is_open || !credits().all(|credits| credits.is_some_and(|credits| credits.still_sum.is_some())) {
            return None;
        }
        let gauge = read_line(tree, &self.dir, "cq_available")?.parse().ok()?;
        self.length.learn(credits(), Some(gauge));
        Some(gauge)
    }
}

/// Reads a file, and learns from the endpoint's memory before and after.
fn read_and_compare(
    tree: &mut dyn Tree,
    dir: &str,
    field: Field,
    direct: &mut Direct,
    pid: Pid,
    address: u64,
) -> Result<u32, Failure> {
    let mut comparisons = 0;
    loop {
        let before = memory::window(pid, address);
        let value = read_value(tree, dir, field)?;
        let after = memory::window(pid, address);
        comparisons += 1;
        match before.and_then(|before| Ok(direct.compare(field, value, &before, &after?))) {
            Ok(Lesson::Contradicted) if comparisons < COMPARISONS => continue,
            Ok(Lesson::Contradicted) => direct.give_up(format!("its memory disagrees with its file {field}")),
            Ok(Lesson::Narrowed | Lesson::Agreed) => {}
            Err(error) => direct.note_refusal(error),
        }
        return Ok(value);
    }
}

fn read_value(tree: &mut dyn Tree, dir: &str, field: Field) -> Result<u32, Failure> {
    let mut content = [0; 24];
    match tree.read(&Path::new(dir).join(<&str>::from(field)), &mut content).map_err(Failure::from) {
        Ok(length) if length == content.len() => Err(Fault::Junk(field).into()),
        Ok(length) => Ok(counters::parse(field, &content[..length])?),
        Err(Failure::Queue(Fault::Vanished)) => Err(Fault::Missing(field).into()),
        Err(failure) => Err(failure),
    }
}

/// The addresses of an mlx5 queue's entries.
fn read_ring(tree: &mut dyn Tree, dir: &str) -> Option<Range<u64>> {
    let mut pointer = |file| listing::address(read_line(tree, dir, file)?.as_bytes());
    Some(pointer("qstart")?..pointer("qend")?)
}

/// A file's one line, unless it is cut short.
fn read_line(tree: &mut dyn Tree, dir: &str, file: &str) -> Option<String> {
    let mut content = [0; 24];
    let length = tree.read(&Path::new(dir).join(file), &mut content).ok()?;
    Some(str::from_utf8(&content[..length]).ok()?.strip_suffix('\n')?.trim_end().to_owned())
}
