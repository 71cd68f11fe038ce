//! One process's libibverbs over time: carries out the requests for it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::time::{Duration, Instant};

use model::units::{Pid, Time};

use super::completions::CompletionQueues;
use super::contexts::{Contexts, MOST_CONTEXTS, Provider};
use super::fork::Origin;
use super::known_qp::KnownQp;
use super::mlx5_table;
use super::raw::{Device, Gap, Sample, VerbsRead};
use super::rxe::{self, Mapped};
use super::search::Search;
use crate::memory::Memory;
use crate::{ReadRequest, Wanted};

/// One request searches for this long, so that the budget can pace the search.
const SLICE: Duration = Duration::from_millis(100);
const MOST_QPS: usize = 65536;

pub struct Session {
    pid: Pid,
    /// The process also has UCX, which may drive some of the QPs.
    beside_ucx: bool,
    contexts: Contexts,
    /// By the address of the context.
    devices: BTreeMap<u64, OpenDevice>,
    /// rxe has no table of its QPs. They are searched for whenever the process has mapped a new ring.
    rings: BTreeSet<Mapped>,
    has_new_rings: bool,
    rxe_search: Option<Search>,
    /// As last sent.
    listing: Option<Vec<Device>>,
}

struct OpenDevice {
    name: String,
    provider: Provider,
    /// On mlx5.
    tables: Vec<u64>,
    /// By address.
    qps: BTreeMap<u64, KnownQp>,
}

impl Session {
    pub fn new(pid: Pid, beside_ucx: bool) -> Self {
        let (contexts, devices, rings, has_new_rings, rxe_search, listing) = Default::default();
        Self { pid, beside_ucx, contexts, devices, rings, has_new_rings, rxe_search, listing }
    }

    pub fn queue_count(&self) -> usize {
        self.devices.values().map(|device| device.qps.len()).sum()
    }

    pub fn listing(&self) -> Vec<Device> {
        self.listing.clone().unwrap_or_default()
    }

    /// Every request reads all the QPs: most take one system call.
    pub fn read(&mut self, memory: &Memory, request: &ReadRequest) -> VerbsRead {
        let mut read = VerbsRead::default();
        if request.wanted == Wanted::Listing || self.listing.is_none() {
            if self.look_for_qps(memory, request.now).is_err() {
                return self.give_up(Gap::Closed);
            }
            read.listed = !self.is_searching();
            read.unfinished = self.is_searching() && request.wanted == Wanted::Listing;
            read.listing_due = self.is_searching().then_some(request.now);
        }
        self.sample(memory);

        let reported = |device| reported(device, self.beside_ucx);
        for (queue, qp) in (0..).zip(self.devices.values().flat_map(reported)) {
            read.samples.push(Sample { queue, counters: qp.counters() });
            read.targets.extend(qp.target().map(|peer| (queue, peer)));
        }
        let listed = self.devices.iter().map(|(&context, device)| Device {
            name: device.name.clone(),
            context,
            qps: reported(device).map(KnownQp::name).collect(),
        });
        let listing = Some(listed.filter(|device| !device.qps.is_empty()).collect());
        if listing != self.listing {
            self.listing.clone_from(&listing);
            read.listing = listing;
        }
        VerbsRead { gap: self.gap(), ..read }
    }

    /// Forgets all that was found.
    pub fn give_up(&mut self, gap: Gap) -> VerbsRead {
        let had_qps = self.listing.as_ref().is_some_and(|listing| !listing.is_empty());
        *self = Self::new(self.pid, self.beside_ucx);
        VerbsRead { listed: true, listing: had_qps.then(Vec::new), gap: Some(gap), ..VerbsRead::default() }
    }

    fn is_searching(&self) -> bool {
        self.contexts.is_searching() || self.rxe_search.is_some()
    }

    fn gap(&self) -> Option<Gap> {
        let of_qps = self.devices.values().flat_map(|device| device.qps.values()).filter_map(KnownQp::gap);
        let mut of_qps = of_qps.filter(|gap| *gap != Gap::Bypassed || !self.beside_ucx);
        if self.is_searching() {
            Some(Gap::Searching)
        } else if self.queue_count() >= MOST_QPS || self.devices.len() > MOST_CONTEXTS {
            Some(Gap::TooMany)
        } else if self.contexts.lacks_one() {
            Some(Gap::NoContext)
        } else {
            of_qps.next()
        }
    }

    fn look_for_qps(&mut self, memory: &Memory, now: Time) -> io::Result<()> {
        let deadline = Instant::now() + SLICE;
        let in_use = self.devices.values().filter(|device| !device.qps.is_empty()).count();
        self.contexts.review(memory, now, in_use)?;
        self.contexts.search_until(memory, now, deadline)?;

        let mut known = std::mem::take(&mut self.devices);
        for (context, provider) in self.contexts.all() {
            let new = || {
                self.has_new_rings = true;
                OpenDevice {
                    name: context.device.clone(),
                    provider: *provider,
                    tables: Vec::new(),
                    qps: BTreeMap::new(),
                }
            };
            let mut device = known.remove(&context.address).filter(|it| it.name == context.device).unwrap_or_else(new);
            if device.provider == Provider::Mlx5 {
                device.tables = mlx5_table::find(memory, context.address)?;
            }
            self.devices.insert(context.address, device);
        }
        self.look_for_rxe_qps(memory, deadline)
    }

    /// An `ibv_qp` begins with the address of its context.
    fn look_for_rxe_qps(&mut self, memory: &Memory, deadline: Instant) -> io::Result<()> {
        let on_rxe = self.devices.iter().filter(|(_, device)| device.provider == Provider::Rxe);
        let contexts: Vec<_> = on_rxe.map(|(&context, _)| context..context + 1).collect();
        if contexts.is_empty() {
            self.rxe_search = None;
            return Ok(());
        }
        let mappings = memory.mappings()?;
        let rings = rxe::mapped_rings(&mappings);
        self.has_new_rings |= !rings.is_subset(&self.rings);
        self.rings = rings;
        for device in self.devices.values_mut() {
            device.qps.retain(|_, qp| qp.send_ring().is_none_or(|ring| self.rings.contains(&ring)));
        }
        if self.rxe_search.is_none() && std::mem::take(&mut self.has_new_rings) {
            self.rxe_search = Some(Search::new(&mappings, contexts));
        }

        let Some(search) = &mut self.rxe_search else { return Ok(()) };
        let origin = Origin::of(self.pid);
        let known = self.devices.values().flat_map(|device| device.qps.values());
        let mut taken: HashSet<_> = known.filter_map(KnownQp::send_ring).collect();
        search.advance(memory, deadline, |address, context| {
            let found = KnownQp::learn(memory, address, (context, Provider::Rxe), &self.rings, &origin);
            let found = found.filter(|qp| taken.len() < MOST_QPS && qp.send_ring().is_some_and(|it| taken.insert(it)));
            if let Some((qp, device)) = found.zip(self.devices.get_mut(&context)) {
                device.qps.insert(address, qp);
            }
        })?;
        self.rxe_search.take_if(|search| search.is_finished());
        Ok(())
    }

    fn sample(&mut self, memory: &Memory) {
        let mut completion_queues = CompletionQueues::default();
        let origin = LazyCell::new(|| Origin::of(self.pid));
        let mut room = MOST_QPS.saturating_sub(self.devices.values().map(|device| device.qps.len()).sum());
        for (&context, device) in &mut self.devices {
            device.qps.retain(|_, qp| qp.sample(memory, &mut completion_queues));
            if device.provider != Provider::Mlx5 {
                continue;
            }
            // After the samples, so that none of them can be of a QP that had been freed.
            let live: BTreeSet<_> =
                device.tables.iter().flat_map(|&table| mlx5_table::entries(memory, table)).collect();
            device.qps.retain(|address, _| live.contains(address));
            for address in live {
                if room == 0 || device.qps.contains_key(&address) {
                    continue;
                }
                let Some(mut qp) = KnownQp::learn(memory, address, (context, Provider::Mlx5), &self.rings, &origin)
                else {
                    continue;
                };
                if qp.sample(memory, &mut completion_queues) {
                    device.qps.insert(address, qp);
                    room -= 1;
                }
            }
        }
    }
}

fn reported(device: &OpenDevice, beside_ucx: bool) -> impl Iterator<Item = &KnownQp> {
    device.qps.values().filter(move |qp| qp.is_reported(beside_ucx))
}
