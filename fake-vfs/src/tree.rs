//! One rank's interfaces and endpoints, and the tree of paths that shows them.

use std::collections::BTreeMap;
use std::ops::Bound;

use fake_vfs::{Content, Transport, Ucx};
use fastrand::Rng;

use crate::endpoint::Endpoint;
use crate::scenario::Scenario;

/// What is at a path.
pub enum Entry {
    Directory,
    File(String),
    Link(String),
}

/// Directories are implied by the paths of these.
pub enum Leaf {
    File(String),
    Link(String),
    /// The `cq_available` of this interface.
    Credits(usize),
    /// The whole directory of this QP.
    Queue(usize),
}

struct Iface {
    path: String,
    /// What it is named after, and what each of its endpoints begins with.
    address: usize,
    transport: Transport,
    /// How many QPs it has had.
    made: u32,
    first_qp_num: u32,
    /// QPs that the next refresh will show.
    hidden: Vec<usize>,
    /// QPs that were made during a refresh, and so wait for the making of another.
    missed: Vec<usize>,
}

pub struct Qp {
    pub endpoint: Endpoint,
    pub path: String,
    /// How often its files have been opened.
    pub opens: u64,
    iface: usize,
}

pub struct Tree {
    pub ucx: Ucx,
    pub leaves: BTreeMap<String, Leaf>,
    /// By the numbers that commands use, which are never given out twice.
    pub qps: BTreeMap<usize, Qp>,
    ifaces: Vec<Iface>,
    next_qp: usize,
    rank: usize,
    opaque_names: bool,
    burst: u16,
    rng: Rng,
}

impl Tree {
    pub fn new(scenario: &Scenario, rank: usize) -> Self {
        let mut tree = Self {
            ucx: scenario.ucx(),
            leaves: BTreeMap::new(),
            qps: BTreeMap::new(),
            ifaces: Vec::new(),
            next_qp: 0,
            rank,
            opaque_names: scenario.opaque_names,
            // An interface's QPs share about 4,096 CQ credits.
            burst: (2000 / scenario.qps.max(1)).clamp(3, 100) as u16,
            rng: Rng::with_seed(scenario.seed ^ ((rank as u64) << 32)),
        };
        for device in &scenario.devices {
            tree.put(format!("uct/component/ib/memory_domain/{device}/rkey_packed_size"), 8);
            for (index, &transport) in scenario.transports.iter().enumerate() {
                let iface = tree.add_iface(device, transport, 0x100 + rank * 0x4000 + index * 0x1000);
                for _ in 0..scenario.qps {
                    let (_, endpoint) = tree.add(iface);
                    endpoint.age();
                    endpoint.set_traffic(scenario.traffic);
                }
            }
        }
        for worker in 1..scenario.workers {
            let iface = format!("uct/worker/{:#x}/iface/0x55d0c8c00000", 0x55d0c8a52410 + worker * 0x1000);
            let domain = "../../../../component/posix/memory_domain/posix";
            tree.leaves.insert(format!("{iface}/memory_domain"), Leaf::Link(domain.into()));
            tree.put(format!("{iface}/capability/am/max_short"), 100);
        }
        tree.put("ucs/global_opts/log_level".into(), "WARN");
        tree.put("ucp/context/0x55d0c8a41000/memory_address".into(), "0x55d0c8a41000");
        tree
    }

    fn put(&mut self, path: String, value: impl std::fmt::Display) {
        self.leaves.insert(path, Leaf::File(format!("{value}\n")));
    }

    fn add_iface(&mut self, device: &str, transport: Transport, first_qp_num: usize) -> usize {
        let index = self.ifaces.len();
        let address = match self.opaque_names && self.rank % 2 == 1 {
            true => 0x10 + index,
            false => Box::leak(Box::new([0_usize; 8])).as_ptr().addr(),
        };
        let path = format!("uct/worker/0x55d0c8a52410/iface/{address:#x}");
        let domain = format!("../../../../component/ib/memory_domain/{device}");
        self.leaves.insert(format!("{path}/memory_domain"), Leaf::Link(domain));
        self.put(format!("{path}/capability/am/max_short"), 2046);
        if transport == Transport::Ud {
            self.put(format!("{path}/tx_available"), 254);
        } else {
            self.leaves.insert(format!("{path}/cq_available"), Leaf::Credits(index));
            self.put(format!("{path}/reads_available"), i64::MAX);
            self.put(format!("{path}/reads_completed"), 0);
        }
        if transport == Transport::DcMlx5 {
            self.put(format!("{path}/dct/qp_num"), if self.ucx.minor >= 14 { "0xfe" } else { "fe" });
            if self.ucx.minor >= 19 {
                self.put(format!("{path}/dci_pool/0/stack_top"), 0);
                self.put(format!("{path}/dci_pool/0/config/path_index"), 0);
            }
        }
        self.ifaces.push(Iface {
            path,
            address,
            transport,
            made: 0,
            first_qp_num: first_qp_num as u32,
            hidden: Vec::new(),
            missed: Vec::new(),
        });
        index
    }

    /// Creates an endpoint, which stays out of the tree until its interface is refreshed.
    pub fn add(&mut self, iface: usize) -> (usize, &mut Endpoint) {
        let Iface { path, address, transport, made, first_qp_num, hidden, missed } = &mut self.ifaces[iface];
        let qp_num = (*first_qp_num + *made) % 0xff_ffff;
        let endpoint = Endpoint::new(*transport, self.ucx, *address, qp_num, self.burst, self.rng.fork());
        let path = match *transport {
            Transport::DcMlx5 if self.ucx.minor >= 19 => format!("{path}/dci/{made}"),
            Transport::DcMlx5 => format!("{path}/dci_pool/0/{made}"),
            _ if self.opaque_names && self.rank % 2 == 1 => format!("{path}/ep/{:#x}", 0x100 + *made),
            // Mapped, and nothing to do with the counters: the harder case for a reader of memory.
            _ if self.opaque_names => format!("{path}/ep/{:#x}", Box::leak(Box::new([*address; 128])).as_ptr().addr()),
            _ => format!("{path}/ep/{:#x}", endpoint.address()),
        };
        *made += 1;
        let id = self.next_qp;
        hidden.append(missed);
        hidden.push(id);
        self.next_qp += 1;
        (id, &mut self.qps.entry(id).or_insert(Qp { endpoint, path, opens: 0, iface }).endpoint)
    }

    /// Creates two endpoints. The second comes while UCX adds the first to the tree, and is left out.
    pub fn add_during_refresh(&mut self, iface: usize) -> (usize, &mut Endpoint) {
        self.add(iface);
        let id = self.add(iface).0;
        let iface = &mut self.ifaces[iface];
        iface.missed.extend(iface.hidden.pop());
        (id, &mut self.qps.get_mut(&id).expect("it has just been added").endpoint)
    }

    /// Frees an endpoint. Its bytes stay behind on the heap.
    pub fn close(&mut self, id: usize) {
        if let Some(qp) = self.qps.remove(&id) {
            self.leaves.remove(&qp.path);
        }
    }

    /// Shows the new endpoints of the interfaces whose directories are `wanted`.
    pub fn refresh(&mut self, wanted: impl Fn(&str) -> bool) {
        for index in 0..self.ifaces.len() {
            let iface = &mut self.ifaces[index];
            if iface.hidden.is_empty() || !wanted(&iface.path) {
                continue;
            }
            let files = self.ucx.files(iface.transport);
            for id in iface.hidden.drain(..).filter(|_| !files.is_empty()) {
                self.leaves.extend(self.qps.get(&id).map(|qp| (qp.path.clone(), Leaf::Queue(id))));
            }
            if iface.transport == Transport::DcMlx5 {
                self.show_dci_pool(index);
            }
        }
    }

    /// From 1.19 the pool links to DCIs. In 1.18 it also holds those that are not made yet.
    fn show_dci_pool(&mut self, iface: usize) {
        let (pool, made) = (format!("{}/dci_pool/0", self.ifaces[iface].path), self.ifaces[iface].made);
        if self.ucx.minor >= 19 {
            self.leaves.insert(format!("{pool}/0"), Leaf::Link("../../dci/0".into()));
        } else if self.ucx.minor == 18 {
            self.leaves.retain(|path, leaf| !(path.starts_with(&pool) && matches!(leaf, Leaf::File(_))));
            for &(name, content) in self.ucx.files(Transport::DcMlx5) {
                self.put(format!("{pool}/{made}/{name}"), if content == Content::QpNum { "0xffffff" } else { "0" });
            }
        }
    }

    /// The QP in whose directory a path lies, and the rest of the path.
    pub fn qp_at<'a>(&self, path: &'a str) -> Option<(usize, &'a str)> {
        let ends = std::iter::once(path.len()).chain(path.rmatch_indices('/').take(2).map(|(end, _)| end));
        ends.into_iter().find_map(|end| match self.leaves.get(&path[..end]) {
            Some(&Leaf::Queue(id)) => Some((id, path[end..].trim_start_matches('/'))),
            _ => None,
        })
    }

    pub fn get(&self, path: &str) -> Option<Entry> {
        if let Some((id, rest)) = self.qp_at(path) {
            let endpoint = &self.qps.get(&id)?.endpoint;
            let files = self.ucx.files(endpoint.queue.transport());
            return match files.iter().find(|(name, _)| *name == rest) {
                Some(&(_, content)) => Some(Entry::File(endpoint.text(content))),
                None => files.iter().any(|(name, _)| below(rest, name).is_some()).then_some(Entry::Directory),
            };
        }
        match self.leaves.get(path) {
            Some(Leaf::File(text)) => Some(Entry::File(text.clone())),
            Some(Leaf::Link(target)) => Some(Entry::Link(target.clone())),
            Some(&Leaf::Credits(iface)) => Some(Entry::File(format!("{}\n", self.credits(iface)))),
            _ => self.leaves_below(path).next().map(|_| Entry::Directory),
        }
    }

    pub fn list(&self, path: &str) -> Vec<String> {
        let paths: Vec<&str> = match self.qp_at(path) {
            Some((id, rest)) => {
                let files = self.ucx.files(self.qps[&id].endpoint.queue.transport());
                files.iter().filter_map(|(name, _)| below(rest, name)).collect()
            }
            None => self.leaves_below(path).collect(),
        };
        let mut names: Vec<_> = paths.iter().filter_map(|path| path.split('/').next()).collect();
        names.dedup();
        names.into_iter().map(String::from).collect()
    }

    fn leaves_below<'a>(&'a self, directory: &'a str) -> impl Iterator<Item = &'a str> {
        let from = self.leaves.range::<str, _>((Bound::Excluded(directory), Bound::Unbounded));
        from.map(|(path, _)| path)
            .take_while(move |path| path.starts_with(directory))
            .filter_map(move |path| below(directory, path))
    }

    fn credits(&self, iface: usize) -> i64 {
        let queues = self.qps.values().filter(|qp| qp.iface == iface).map(|qp| &qp.endpoint.queue);
        let charged = queues.filter(|queue| queue.transport().is_rc()).map(|queue| i64::from(queue.outstanding()));
        (if self.ucx.minor >= 14 { 4094 } else { 4095 }) - charged.sum::<i64>()
    }
}

fn below<'a>(directory: &str, path: &'a str) -> Option<&'a str> {
    if directory.is_empty() { Some(path) } else { path.strip_prefix(directory)?.strip_prefix('/') }
}
