//! One interface's queues, read through their files or from memory.

use std::io;
use std::path::Path;

use nix::errno::Errno;

use super::counters::{self, Constants, Kind, Values};
use super::layout::{Decoder, Layout, Lesson};
use super::listing::{Listed, fault_of};
use super::memory;
use super::tree::Tree;
use crate::report::Method;
use crate::units::{Pid, QpNum};
use crate::watch::evidence::{Iface, Name};
use crate::watch::order::Extent;
use crate::watch::sample::{Fault, Field, Reading, Sample};

/// Queues that one sweep may read through their files to learn from.
const MOST_LESSONS: usize = 12;
/// A busy counter can change and change back while its file is read, so one mismatch proves nothing.
const COMPARISONS: usize = 3;
/// Sweeps to sit out before memory is tried again. The pause doubles with each failure in a row.
const PAUSES: std::ops::RangeInclusive<u32> = 2..=256;

pub struct Queues {
    pub dir: String,
    pub device: Option<String>,
    /// The position of its first queue in the listing.
    pub first: u32,
    pub slots: Vec<Slot>,
    direct: Direct,
}

pub struct Slot {
    pub name: Name,
    kind: Option<Kind>,
    known: Constants,
    /// What keeps it from being read until the next listing.
    barred: Option<Fault>,
    /// Its files were read to learn from, and its memory is still not understood.
    studied: bool,
}

#[derive(Default)]
struct Direct {
    /// All the endpoints of an interface are of one kind.
    kind: Option<Kind>,
    layout: Layout,
    narrowed: bool,
    failure: Option<String>,
    pause: u32,
    next_pause: u32,
}

impl Direct {
    fn give_up(&mut self, why: String) {
        let pause = (2 * self.next_pause).clamp(*PAUSES.start(), *PAUSES.end());
        *self = Self { failure: Some(why), pause, next_pause: pause, ..Self::default() };
    }

    fn refused(&mut self, error: Errno) {
        self.give_up(match error {
            Errno::EFAULT => "its endpoints' names are not addresses in its memory".into(),
            error => format!("its memory is closed to the reader ({})", error.desc()),
        });
    }
}

enum Failure {
    Queue(Fault),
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

/// Memory that the candidates disagree on, or that holds impossible values.
struct NotUnderstood;

impl From<Fault> for NotUnderstood {
    fn from(_: Fault) -> Self {
        Self
    }
}

/// An endpoint's bytes.
struct Copied<'a> {
    decoder: &'a Decoder<'a>,
    bytes: &'a [u8],
}

impl Values for Copied<'_> {
    type Error = NotUnderstood;

    #[inline(always)]
    fn get(&mut self, field: Field) -> Result<u32, NotUnderstood> {
        self.decoder.value(field, self.bytes).ok_or(NotUnderstood)
    }
}

impl Queues {
    pub fn new(dir: String) -> Self {
        Self { dir, device: None, first: 0, slots: Vec::new(), direct: Direct::default() }
    }

    /// Takes a new listing, keeps what is known of the queues that stay, and says whether it differs.
    pub fn relist(&mut self, listed: Listed) -> bool {
        let changed = !self.slots.iter().map(|slot| &slot.name).eq(listed.queues.iter().map(|queue| &queue.0));
        if !changed && self.slots.iter().zip(&listed.queues).all(|(slot, queue)| slot.barred.or(queue.1).is_none()) {
            return false;
        }
        let mut old = std::mem::take(&mut self.slots).into_iter().peekable();
        self.slots.reserve_exact(listed.queues.len());
        for (name, barred) in listed.queues {
            while old.next_if(|slot| slot.name < name).is_some() {}
            let slot = old.next_if(|slot| slot.name == name).filter(|slot| slot.barred.is_none());
            let (kind, known, studied) = slot.map(|slot| (slot.kind, slot.known, slot.studied)).unwrap_or_default();
            self.slots.push(Slot { name, kind, known, barred, studied });
        }
        changed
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
            Some(Name::Endpoint(_)) => self.direct.failure.as_deref(),
            Some(name) if name.is_dci() => Some("DCIs have no address, and are read through the VFS"),
            _ => Some("its endpoints' names are not addresses"),
        }
    }

    /// Reads one queue's files. With a `pid`, each is compared with memory.
    pub fn read(&mut self, tree: &mut dyn Tree, at: usize, extent: Extent, pid: Option<Pid>) -> io::Result<Sample> {
        let mut outcome =
            self.slots[at].barred.map_or_else(|| self.read_files(tree, at, extent, pid), |fault| Err(fault.into()));
        if matches!(outcome, Err(Failure::Queue(Fault::Missing(_)))) {
            // The directory has gone, or holds another kind of queue now, or really lacks the file.
            self.slots[at].kind = None;
            outcome = self.read_files(tree, at, Extent::Whole, pid);
        }
        let (reading, number) = match outcome {
            Ok(read) => read,
            Err(Failure::Queue(fault)) => (Reading::Failed(fault), None),
            Err(Failure::Tree(error)) => return Err(error),
        };
        if reading == Reading::Failed(Fault::Vanished) {
            self.slots[at].barred = Some(Fault::Vanished);
        }
        Ok(Sample { queue: self.first + at as u32, method: Method::Vfs, number, reading })
    }

    fn read_files(
        &mut self,
        tree: &mut dyn Tree,
        at: usize,
        extent: Extent,
        pid: Option<Pid>,
    ) -> Result<(Reading, Option<QpNum>), Failure> {
        let (slot, direct) = (&mut self.slots[at], &mut self.direct);
        let dir = slot.name.below(&self.dir);
        let kind = match slot.kind {
            Some(kind) => kind,
            None => {
                *slot.kind.insert(Kind::of(&tree.list(Path::new(&dir))?, slot.name.is_dci()).ok_or(Fault::NotAQueue)?)
            }
        };
        let endpoint = match (&slot.name, pid) {
            (Name::Endpoint(address), Some(pid)) if direct.pause == 0 => Some((pid, *address)),
            _ => None,
        };
        if endpoint.is_some() && *direct.kind.get_or_insert(kind) != kind {
            direct.give_up("one interface has endpoints of several kinds".into());
        }
        counters::read(kind, extent, &mut slot.known, &mut |field| {
            let mut comparisons = 0;
            loop {
                let endpoint = endpoint.filter(|_| direct.pause == 0);
                let before = endpoint.map(|(pid, address)| memory::window(pid, address));
                let value = read_value(tree, &dir, field)?;
                let copies =
                    before.zip(endpoint).map(|(before, (pid, address))| Ok((before?, memory::window(pid, address)?)));
                comparisons += 1;
                match copies
                    .map(|copies| copies.map(|(before, after)| direct.layout.learn(field, value, &before, &after)))
                {
                    Some(Ok(Lesson::Contradicted)) if comparisons < COMPARISONS => continue,
                    Some(Ok(Lesson::Contradicted)) => {
                        direct.give_up(format!("its memory disagrees with its file {field}"))
                    }
                    Some(Ok(lesson)) => direct.narrowed |= lesson == Lesson::Narrowed,
                    Some(Err(error)) => direct.refused(error),
                    None => {}
                }
                return Ok(value);
            }
        })
    }

    /// Samples every endpoint whose memory is understood, reading a few through their files to get there.
    pub fn sweep(&mut self, tree: &mut dyn Tree, pid: Pid, samples: &mut Vec<Sample>) -> io::Result<()> {
        self.direct.pause = self.direct.pause.saturating_sub(1);
        let slots = if self.direct.pause == 0 { &self.slots[..] } else { &[] };
        let mut left = Vec::with_capacity(slots.len());
        for (at, slot) in slots.iter().enumerate() {
            if let (Name::Endpoint(address), None) = (&slot.name, slot.barred) {
                left.push((at, *address));
            }
        }
        for _ in 0..MOST_LESSONS {
            self.sweep_some(pid, &mut left, samples);
            let Some(&(at, _)) =
                left.iter().find(|(at, _)| !self.slots[*at].studied).filter(|_| self.direct.pause == 0)
            else {
                break;
            };
            (self.slots[at].studied, self.direct.narrowed) = (true, false);
            samples.push(self.read(tree, at, Extent::Whole, Some(pid))?);
            left.retain(|(at, _)| self.slots[*at].barred.is_none());
            if !self.direct.narrowed {
                break;
            }
        }
        if self.direct.pause > 0 {
            self.slots.iter_mut().for_each(|slot| slot.studied = false);
        }
        Ok(())
    }

    /// Samples those of `left` that can be, and takes them off it.
    fn sweep_some(&mut self, pid: Pid, left: &mut Vec<(usize, u64)>, samples: &mut Vec<Sample>) {
        let Some((kind, span)) = self.direct.kind.zip(self.direct.layout.span()) else { return };
        let (decoder, begun) = (&self.direct.layout.decoder(span.start), samples.len());
        samples.reserve(left.len());
        let swept = memory::sweep(pid, left, span, |at, bytes| {
            let mut copied = Copied { decoder, bytes };
            let number = copied.get(Field::QpNum).ok().map(QpNum).filter(|_| kind != Kind::Verbs);
            let Ok((reading, _)) = counters::read(kind, Extent::Counters, &mut Constants::default(), &mut copied)
            else {
                return;
            };
            let slot = &mut self.slots[at];
            // Another number is another endpoint or a freed one, and only the files can tell which.
            if number.is_none_or(|number| number.0 < 1 << 24 && *slot.known.number.get_or_insert(number) == number) {
                slot.studied = false;
                samples.push(Sample { queue: self.first + at as u32, method: Method::Direct, number, reading });
            }
        });
        match swept {
            Err(error) => self.direct.refused(error),
            Ok(()) if samples.len() > begun => self.direct.failure = None,
            Ok(()) => {}
        }
        let mut sampled = samples[begun..].iter().map(|sample| (sample.queue - self.first) as usize).peekable();
        if sampled.len() == left.len() { left.clear() } else { left.retain(|(at, _)| sampled.next_if_eq(at).is_none()) }
    }

    /// The interface's `cq_available`, if it has a sound one.
    pub fn gauge(&self, tree: &mut dyn Tree) -> Option<i32> {
        let mut content = [0; 24];
        let length = tree.read(&Path::new(&self.dir).join("cq_available"), &mut content).ok()?;
        str::from_utf8(&content[..length]).ok()?.strip_suffix('\n')?.trim_end().parse().ok()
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
