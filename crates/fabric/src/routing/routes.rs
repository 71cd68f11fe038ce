//! The topology and its forwarding tables, packed for following millions of paths.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::ids::{End, Guid, Name};
use crate::topology::{Socket, Topology};

pub const NO_ENTRY: u8 = 255;
const MOST_SWITCHES: usize = 8192;
/// As far as a subnet manager's direct routes reach.
const MOST_HOPS: usize = 64;

pub struct Routes<'a> {
    pub topology: &'a Topology,
    /// Every cabled port of a host's adapter, with those of one leaf together.
    pub hosts: Vec<Host>,
    /// Each switch's node.
    pub switches: Vec<usize>,
    /// The ports that lead from a switch to a switch: upward ones from the bottom, then the others from the top.
    pub links: Vec<Socket>,
    /// Each node's distance from the nearest host.
    pub levels: Vec<u32>,
    /// Where each port of each switch leads.
    exits: Vec<Vec<Exit>>,
    /// A row for each host with every switch's out-port, so that one path's entries lie close together.
    table: Vec<u8>,
    host_by_lid: Vec<Option<u32>>,
    /// The switch of each router, gateway and aggregation node, by LID.
    appliances: HashMap<u16, usize>,
}

pub struct Host {
    pub socket: Socket,
    pub leaf: usize,
}

#[derive(Clone, Copy)]
enum Exit {
    Nowhere,
    Host(u32),
    Switch { switch: u16, link: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    NoEntry,
    DeadEnd,
    WrongHost,
    Loop,
    TooLong,
}

/// A switch, and the port by which paths go wrong there.
type Fault = (usize, u8, Reason);

/// The host pairs whose paths fail at one place.
#[derive(Serialize)]
pub struct Broken {
    pub reason: Reason,
    pub guid: Guid,
    pub node: Name,
    pub port: Option<u8>,
    pub pairs: u64,
    /// One of the hosts that those paths should reach.
    pub destination: End,
}

impl<'a> Routes<'a> {
    /// With empty tables.
    pub fn new(topology: &'a Topology) -> Result<Self> {
        let nodes = &topology.nodes;
        let switches: Vec<_> = (0..nodes.len()).filter(|node| nodes[*node].is_switch).collect();
        let host_nodes = (0..nodes.len()).filter(|node| nodes[*node].is_host);
        ensure!(switches.len() <= MOST_SWITCHES, "the topology has more than the limit of {MOST_SWITCHES} switches");
        let levels: Vec<_> = topology.distances(host_nodes, |_| true).iter().map(|l| l.unwrap_or(0)).collect();
        let mut exits: Vec<_> = switches.iter().map(|node| vec![Exit::Nowhere; nodes[*node].ports.len()]).collect();
        let (mut hosts, mut host_by_lid, mut links) = (Vec::new(), vec![None; 1 << 16], Vec::new());
        let mut appliances = HashMap::new();
        for (leaf, node) in switches.iter().enumerate() {
            for (number, port) in nodes[*node].cables() {
                if let Ok(far) = switches.binary_search(&port.peer.0) {
                    let (level, upward) = (i64::from(levels[*node]), levels[port.peer.0] > levels[*node]);
                    links.push((!upward, if upward { level } else { -level }, leaf, number, far));
                } else if !nodes[port.peer.0].is_host {
                    appliances.extend(topology.port(port.peer).map(|appliance| (appliance.lid, leaf)));
                } else if let Some(host) = topology.port(port.peer) {
                    exits[leaf][usize::from(number)] = Exit::Host(hosts.len() as u32);
                    host_by_lid[usize::from(host.lid)] = Some(hosts.len() as u32);
                    hosts.push(Host { socket: port.peer, leaf });
                }
            }
        }
        ensure!((1..1 << 16).contains(&hosts.len()), "the topology has {} hosts on switches", hosts.len());
        links.sort_unstable();
        for (link, (_, _, near, number, far)) in links.iter().enumerate() {
            exits[*near][usize::from(*number)] = Exit::Switch { switch: *far as u16, link: link as u32 };
        }
        let links = links.iter().map(|(_, _, near, number, _)| (switches[*near], *number)).collect();
        let table = vec![NO_ENTRY; switches.len() * hosts.len()];
        Ok(Self { topology, hosts, switches, links, levels, exits, table, host_by_lid, appliances })
    }

    pub fn switch_at(&self, node: usize) -> Option<usize> {
        self.switches.binary_search(&node).ok()
    }

    pub fn host_with(&self, lid: u16) -> Option<usize> {
        self.host_by_lid[usize::from(lid)].map(|host| host as usize)
    }

    /// The switch of whatever has this LID, be it a host or not.
    pub fn leaf_of(&self, lid: u16) -> Option<usize> {
        self.host_with(lid).map(|host| self.hosts[host].leaf).or_else(|| self.appliances.get(&lid).copied())
    }

    /// Both ends of every cable that can carry traffic between hosts.
    pub fn port_count(&self) -> u64 {
        let nodes = &self.topology.nodes;
        let carries = |node: usize| nodes[node].is_switch || nodes[node].is_host;
        self.topology.cables().filter(|(node, _, port)| carries(*node) && carries(port.peer.0)).count() as u64
    }

    pub fn set(&mut self, switch: usize, lid: u16, port: u8) {
        if let Some(host) = self.host_with(lid) {
            self.table[host * self.switches.len() + switch] = port;
        }
    }

    /// Fills `path` with the links from a switch to a host.
    pub fn follow(&self, mut switch: usize, host: usize, path: &mut Vec<u32>) -> Result<(), Fault> {
        path.clear();
        loop {
            let port = self.table[host * self.switches.len() + switch];
            let reason = match self.exits[switch].get(usize::from(port)) {
                Some(&Exit::Host(found)) if found as usize == host => return Ok(()),
                Some(&Exit::Switch { link, .. }) if path.contains(&link) => Reason::Loop,
                Some(&Exit::Switch { .. }) if path.len() == MOST_HOPS => Reason::TooLong,
                Some(&Exit::Switch { switch: next, link }) => {
                    path.push(link);
                    switch = next.into();
                    continue;
                }
                Some(Exit::Host(_)) => Reason::WrongHost,
                _ if port == NO_ENTRY => Reason::NoEntry,
                _ => Reason::DeadEnd,
            };
            return Err((switch, port, reason));
        }
    }

    /// Where paths between hosts fail, worst first. The hosts of a leaf share their paths, so one walk serves them all.
    pub fn broken(&self) -> Vec<Broken> {
        let (mut faults, mut path) = (BTreeMap::new(), Vec::new());
        let leaves: Vec<_> =
            self.hosts.chunk_by(|a, b| a.leaf == b.leaf).map(|on| (on[0].leaf, on.len() as u64)).collect();
        for (index, host) in self.hosts.iter().enumerate() {
            for &(leaf, senders) in &leaves {
                let pairs = senders - u64::from(host.leaf == leaf);
                if let (Err(fault), 1..) = (self.follow(leaf, index, &mut path), pairs) {
                    faults.entry(self.one_place(fault, &path)).or_insert((0, host.socket)).0 += pairs;
                }
            }
        }
        let describe = |((switch, port, reason), (pairs, host)): (Fault, _)| {
            let node = &self.topology.nodes[self.switches[switch]];
            let port = (port != NO_ENTRY).then_some(port);
            Broken {
                reason,
                guid: node.guid,
                node: node.name.clone(),
                port,
                pairs,
                destination: self.topology.end(host),
            }
        };
        let mut broken: Vec<_> = faults.into_iter().map(describe).collect();
        broken.sort_by_key(|broken| Reverse(broken.pairs));
        broken
    }

    /// Paths enter one loop at different switches: names it by its last link, which leads down or sideways.
    fn one_place(&self, fault: Fault, path: &[u32]) -> Fault {
        let entry = (self.switches[fault.0], fault.1);
        let circle = path.iter().skip_while(|link| self.links[**link as usize] != entry);
        match circle.max().map(|link| self.links[*link as usize]) {
            Some((node, port)) => (self.switch_at(node).unwrap_or(fault.0), port, fault.2),
            None => fault,
        }
    }
}
