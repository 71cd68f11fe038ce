//! Nodes and the cables between them.

mod formats;
mod port_list;

use std::collections::{HashMap, VecDeque};

use anyhow::{Result, ensure};

use super::ids::{End, Guid, Name, PortNum};
use super::input::Input;
use super::names::Names;
use super::rate::Rate;

/// Every node needs a unicast LID.
const MOST_NODES: usize = 49_151;

/// A node's index, and one of its ports.
pub type Socket = (usize, u8);

#[derive(Default)]
pub struct Topology {
    pub nodes: Vec<Node>,
    /// The node that made the scan, where direct routes start.
    pub origin: Option<usize>,
    /// The file has only port GUIDs, and one of them stands for each node.
    pub lacks_node_guids: bool,
    /// Node GUIDs and port GUIDs alike.
    by_guid: HashMap<Guid, usize>,
}

pub struct Node {
    pub guid: Guid,
    pub name: Name,
    pub is_switch: bool,
    /// An adapter that can run jobs: no router, gateway or aggregation node.
    pub is_host: bool,
    /// What the nodes in one box share, where the file gives it.
    system: Option<Guid>,
    /// By port number; `None` where there is no cable.
    pub ports: Vec<Option<Port>>,
}

#[derive(Clone)]
pub struct Port {
    pub guid: Guid,
    pub lid: u16,
    pub peer: Socket,
    pub rate: Option<Rate>,
    /// Whether the file has a line that starts at this end.
    listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum NodeType {
    Switch,
    Adapter,
    Router,
}

/// What a line says about one end of a cable.
#[derive(Clone, Copy)]
struct Described<'a> {
    node: Guid,
    system: Option<Guid>,
    name: &'a str,
    node_type: NodeType,
    /// 0 where the line does not say.
    port_count: u8,
    port: u8,
    port_guid: Guid,
    lid: u16,
}

impl Node {
    pub fn cables(&self) -> impl Iterator<Item = (u8, &Port)> {
        self.ports.iter().enumerate().filter_map(|(number, port)| Some((number as u8, port.as_ref()?)))
    }
}

impl Topology {
    pub fn read(input: Input) -> Result<Self> {
        formats::read(input)
    }

    pub fn find(&self, guid: Guid) -> Option<usize> {
        self.by_guid.get(&guid).copied()
    }

    pub fn port(&self, (node, port): Socket) -> Option<&Port> {
        self.nodes[node].ports.get(usize::from(port))?.as_ref()
    }

    pub fn end(&self, socket: Socket) -> End {
        let node = &self.nodes[socket.0];
        let guid = self.port(socket).map_or(node.guid, |port| port.guid);
        End { guid, node: node.name.clone(), port: PortNum(socket.1) }
    }

    /// Every cabled port, with its node and its number.
    pub fn cables(&self) -> impl Iterator<Item = (usize, u8, &Port)> {
        let nodes = self.nodes.iter().enumerate();
        nodes.flat_map(|(index, node)| node.cables().map(move |(number, port)| (index, number, port)))
    }

    /// The port of an end, which may come from another scan.
    pub fn port_at(&self, end: &End) -> Option<&Port> {
        self.port((self.find(end.guid)?, end.port.0))
    }

    /// The other end of the cable in a port, which may come from another scan.
    pub fn peer(&self, end: &End) -> Option<Socket> {
        Some(self.port_at(end)?.peer)
    }

    /// The node that a direct route leads to, given the ports to leave by.
    pub fn walk(&self, ports: &[u8]) -> Option<usize> {
        ports.iter().try_fold(self.origin?, |node, port| Some(self.port((node, *port))?.peer.0))
    }

    /// Each node's distance from the nearest of `starts`, going only through switches that are `open`.
    pub fn distances(&self, starts: impl Iterator<Item = usize>, open: impl Fn(usize) -> bool) -> Vec<Option<u32>> {
        let mut distances = vec![None; self.nodes.len()];
        let mut queue: VecDeque<_> = starts.map(|node| (node, 0)).collect();
        while let Some((node, distance)) = queue.pop_front() {
            if distances[node].is_none() {
                distances[node] = Some(distance);
                if distance == 0 || self.nodes[node].is_switch && open(node) {
                    queue.extend(self.nodes[node].cables().map(|(_, port)| (port.peer.0, distance + 1)));
                }
            }
        }
        distances
    }

    pub fn rename(&mut self, names: &Names) {
        for node in &mut self.nodes {
            let mapped = names.get(node.guid).or_else(|| node.cables().find_map(|(_, port)| names.get(port.guid)));
            node.name = mapped.unwrap_or(&node.name).clone();
        }
    }

    /// An adapter in the same box as its switch is a part of that switch, whatever it has been named.
    fn exclude_parts_of_switches(&mut self) {
        /// An aggregation node and a gateway. More adapters than that are the hosts of a chassis.
        const MOST_PARTS: usize = 2;

        for switch in 0..self.nodes.len() {
            let node = &self.nodes[switch];
            let Some(system) = node.system.filter(|system| node.is_switch && system.0 != 0) else { continue };
            let in_same_box = |far: &usize| !self.nodes[*far].is_switch && self.nodes[*far].system == Some(system);
            let parts: Vec<_> = node.cables().map(|(_, port)| port.peer.0).filter(in_same_box).collect();
            if parts.len() <= MOST_PARTS {
                for part in parts {
                    self.nodes[part].is_host = false;
                }
            }
        }
    }

    fn connect(&mut self, near: Described, far: Described, rate: Option<Rate>) -> Result<()> {
        let sockets = [(self.add(near)?, near.port), (self.add(far)?, far.port)];
        for (end, (node, _), peer, listed) in
            [(near, sockets[0], sockets[1], true), (far, sockets[1], sockets[0], false)]
        {
            let port = Port { guid: end.port_guid, lid: end.lid, peer, rate, listed };
            let known = self.nodes[node].ports[usize::from(end.port)].get_or_insert(port);
            ensure!(known.peer == peer, "a second cable in {} port {}", end.name, end.port);
            known.listed |= listed;
            self.by_guid.entry(end.port_guid).or_insert(node);
        }
        Ok(())
    }

    fn add(&mut self, end: Described) -> Result<usize> {
        ensure!((1..255).contains(&end.port), "{} has no port {}", end.name, end.port);
        let index = *self.by_guid.entry(end.node).or_insert(self.nodes.len());
        if index == self.nodes.len() {
            ensure!(index < MOST_NODES, "more than {MOST_NODES} nodes, the limit of a subnet");
            self.nodes.push(Node {
                guid: end.node,
                name: end.name.into(),
                is_switch: end.node_type == NodeType::Switch,
                is_host: end.node_type == NodeType::Adapter && !describes_appliance(end.name),
                system: None,
                ports: Vec::new(),
            });
        }
        self.nodes[index].system = self.nodes[index].system.or(end.system);
        let ports = &mut self.nodes[index].ports;
        ports.resize(ports.len().max(usize::from(end.port.max(end.port_count)) + 1), None);
        Ok(index)
    }
}

/// SHARP's aggregation nodes and gateways to Ethernet call themselves adapters.
fn describes_appliance(description: &str) -> bool {
    let description = description.trim().to_lowercase();
    // The first word of a host's description is its name, which can be anything.
    let mut later_words = description.split_whitespace().skip(1);
    description.contains("aggregation node")
        || description.ends_with("/gw")
        || later_words.any(|word| ["gateway", "skyway", "bridgex"].contains(&word))
}
