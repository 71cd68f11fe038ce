//! One process's tree over time: carries out the core's orders.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::listing::{self, Lister};
use super::queues::Queues;
use super::tree::Tree;
use crate::sys::thread_cpu_time;
use crate::units::Pid;
use crate::watch::evidence::{Look, Name, Trouble};
use crate::watch::order::{Cost, Extent, LookOrder};
use crate::watch::sample::{Fault, Reading};

/// After this long a look starts on no more queues, so that its answer stays fresh.
const LONGEST_LOOK: Duration = Duration::from_millis(250);

pub struct Session {
    tree: Box<dyn Tree>,
    /// The process whose memory holds the endpoints.
    pid: Option<Pid>,
    lister: Lister,
    /// `None` until the core has been sent a listing.
    ifaces: Option<Vec<Queues>>,
    /// Whether the site allows memory to be read, going by the last order.
    direct: bool,
}

impl Session {
    pub fn new(tree: Box<dyn Tree>, pid: Option<Pid>) -> Self {
        Self { tree, pid, lister: Lister::default(), ifaces: None, direct: false }
    }

    pub fn queue_count(&self) -> usize {
        self.ifaces.iter().flatten().map(|iface| iface.slots.len()).sum()
    }

    pub fn look(&mut self, order: &LookOrder) -> (Look, Cost) {
        let (mut look, mut cost) = (Look::default(), Cost::default());
        if let Err(error) = self.carry_out(order, &mut look, &mut cost) {
            self.ifaces = None;
            look = Look { trouble: Some(trouble(&error)), ..Look::default() };
        }
        (look, cost)
    }

    fn carry_out(&mut self, order: &LookOrder, look: &mut Look, cost: &mut Cost) -> io::Result<()> {
        let (begun, mut clock) = (Instant::now(), thread_cpu_time());
        let mut lap = || {
            let before = std::mem::replace(&mut clock, thread_cpu_time());
            clock.saturating_sub(before)
        };
        self.direct = order.direct;
        let mut reads: Vec<_> =
            order.reads.iter().filter_map(|&(queue, extent)| Some((self.locate(queue)?, extent))).collect();
        let mut gauges = &order.gauges[..];
        if order.list || self.ifaces.is_none() {
            let names: Vec<_> =
                reads.iter().filter_map(|&(place, extent)| Some((self.name_of(place)?, extent))).collect();
            self.relist(look)?;
            if look.listing.is_some() {
                reads = names.into_iter().filter_map(|(name, extent)| Some((self.find(&name)?, extent))).collect();
                gauges = &[];
            }
            (cost.listing, cost.listing_wait) = (lap(), begun.elapsed());
        } else if reads.is_empty() && !order.memory_only {
            self.tree.ping()?;
        }

        let (tree, pid) = (self.tree.as_mut(), self.pid.filter(|_| order.direct));
        let ifaces = self.ifaces.get_or_insert_default();
        look.swept = order.sweep || pid.is_none();
        if let Some(pid) = pid.filter(|_| order.sweep) {
            ifaces.iter_mut().try_for_each(|iface| iface.sweep(tree, pid, &mut look.samples))?;
        }
        cost.sweep = lap();

        for ((iface, at), extent) in reads {
            let sample = ifaces[iface].read(tree, at, extent, pid)?;
            let last_send = ifaces[iface].last_send(tree, at, &sample, pid);
            look.last_sends.extend(last_send.map(|send| (sample.queue, send)));
            look.samples.push(sample);
            cost.reads += extent.weight();
            // What vanishes may be the start of a teardown, and reading on could crash the process.
            if begun.elapsed() > LONGEST_LOOK
                || sample.reading == Reading::Failed(Fault::Vanished) && extent != Extent::Whole
            {
                break;
            }
        }
        look.gauges = gauges.iter().filter_map(|&at| Some((at, ifaces.get(at as usize)?.gauge(tree)?))).collect();
        cost.files = lap();
        look.may_lack_a_queue = ifaces.iter().any(|iface| iface.may_lack_a_queue);
        look.fallback = self.fallback().map(str::to_owned);
        Ok(())
    }

    fn relist(&mut self, look: &mut Look) -> io::Result<()> {
        let (listed, churning) = self.lister.list(self.tree.as_mut())?;
        let is_first = self.ifaces.is_none();
        let mut changed = self.ifaces.as_ref().is_none_or(|ifaces| ifaces.len() != listed.len());
        let mut known: HashMap<_, _> =
            self.ifaces.take().into_iter().flatten().map(|iface| (iface.dir.clone(), iface)).collect();
        let ifaces = self.ifaces.insert(Vec::with_capacity(listed.len()));
        let mut first = 0;
        for listed in listed {
            let mut iface = known.remove(&listed.dir).unwrap_or_else(|| Queues::new(listed.dir.clone()));
            let change = iface.relist(listed);
            // UCX leaves out a queue that is made while it adds others to the tree, until yet another is made.
            if change.grew {
                let looks_again = self.tree.mark_dirty(Path::new(&iface.dir)).unwrap_or(false);
                iface.may_lack_a_queue = !looks_again && !is_first;
            }
            if change.differs {
                iface.device = listing::device(self.tree.as_mut(), &iface.dir).or(iface.device);
                changed = true;
            }
            iface.first = first;
            first += iface.slots.len() as u32;
            ifaces.push(iface);
        }
        (look.listed, look.churning, look.workers) = (true, churning, self.lister.worker_count());
        look.listing = changed.then(|| ifaces.iter().map(Queues::describe).collect());
        Ok(())
    }

    /// A position in the listing, as an interface and a place within it.
    fn locate(&self, queue: u32) -> Option<(usize, usize)> {
        let ifaces = self.ifaces.as_ref()?;
        let iface = ifaces.partition_point(|iface| iface.first <= queue).checked_sub(1)?;
        Some((iface, (queue - ifaces[iface].first) as usize)).filter(|place| place.1 < ifaces[iface].slots.len())
    }

    fn name_of(&self, (iface, at): (usize, usize)) -> Option<(String, Name)> {
        let iface = self.ifaces.as_ref()?.get(iface)?;
        Some((iface.dir.clone(), iface.slots.get(at)?.name.clone()))
    }

    fn find(&self, (dir, name): &(String, Name)) -> Option<(usize, usize)> {
        let ifaces = self.ifaces.as_ref()?;
        let iface = ifaces.binary_search_by(|iface| iface.dir.cmp(dir)).ok()?;
        Some((iface, ifaces[iface].slots.binary_search_by(|slot| slot.name.cmp(name)).ok()?))
    }

    fn fallback(&self) -> Option<&str> {
        match self.pid {
            _ if !self.direct => Some("direct sampling is turned off"),
            None => Some("no live process is known for this tree"),
            Some(_) => self
                .ifaces
                .iter()
                .flatten()
                .filter(|iface| iface.fallback().is_some())
                .max_by_key(|iface| iface.slots.len())?
                .fallback(),
        }
    }
}

pub fn trouble(error: &io::Error) -> Trouble {
    match error.kind() {
        io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted => Trouble::Disconnected,
        io::ErrorKind::NotFound => Trouble::Unmounted,
        _ if error.raw_os_error().is_some() => Trouble::Refused(format!("its tree cannot be read: {error}")),
        _ => Trouble::Refused(error.to_string()),
    }
}
