//! Where silent nodes and down ports are, from the topology as it is now and as it was.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::live::Present;
use super::report::{Down, FailedPath, FailedQuery, Silent};
use super::scan::Row;
use super::syntax::hops;
use crate::ids::{End, Guid, Name};
use crate::topology::{Node, Topology};

/// A failure on any other attribute comes from a node that did answer this one.
const NODE_INFO: &str = "0x11";

#[derive(Default)]
pub struct Maps {
    pub present: Option<Present>,
    pub earlier: Option<Topology>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Known(Guid),
    Named(Name, Option<u16>),
    AtPath(String),
}

impl Maps {
    /// The present one first.
    pub fn each(&self) -> impl Iterator<Item = &Topology> {
        self.present.iter().map(|present| &present.topology).chain(&self.earlier)
    }

    pub fn peer(&self, end: &End) -> Option<End> {
        self.each().find_map(|topology| Some(topology.end(topology.peer(end)?)))
    }

    /// The same port, under the name that a topology gives its node.
    pub fn named(&self, end: &End) -> Option<End> {
        Some(End { node: self.node(end)?.name.clone(), ..*end })
    }

    pub fn is_adapter(&self, end: &End) -> bool {
        self.node(end).is_some_and(|node| !node.is_switch)
    }

    fn node(&self, end: &End) -> Option<&Node> {
        self.each().find_map(|topology| Some(&topology.nodes[topology.find(end.guid)?]))
    }

    /// The last port that a direct route leaves by, and the node behind it.
    fn follow(&self, path: &str) -> Option<(End, Option<(Guid, Name)>)> {
        let hops = hops(path)?;
        let (port, before) = hops.split_last()?;
        let end = self.each().find_map(|topology| Some(topology.end((topology.walk(before)?, *port))))?;
        let node = self.each().find_map(|topology| Some(&topology.nodes[topology.peer(&end)?.0]));
        Some((end, node.map(|node| (node.guid, node.name.clone()))))
    }

    /// One entry for each node, however many neighbours tried it. Also names the nodes of the failures.
    pub fn silent(&self, paths: &mut [FailedPath], queries: &mut [FailedQuery]) -> Vec<Silent> {
        let mut silent = BTreeMap::<_, Silent>::new();
        for failed in paths {
            let (end, node) = self.follow(&failed.path).unzip();
            let (guid, node) = node.flatten().unzip();
            failed.node.clone_from(&node);
            if failed.attribute == NODE_INFO {
                let identity = guid.map_or_else(|| Identity::AtPath(failed.path.clone()), Identity::Known);
                let entry = silent.entry(identity).or_insert(Silent { guid, node, ..Silent::default() });
                entry.hangs_from.extend(end.filter(|end| !entry.hangs_from.contains(end)));
                entry.paths.push(failed.path.clone());
            }
        }

        // A run from a cached topology finds a silent node by failing both to ask what it can do and to read it.
        let unasked: HashSet<_> =
            queries.iter().filter(|q| q.query == "classportinfo").map(|q| (q.node.clone(), q.lid)).collect();
        let mut by_lid = HashMap::new();
        for topology in self.each().filter(|_| !queries.is_empty()) {
            for node in &topology.nodes {
                node.cables().for_each(|(_, port)| _ = by_lid.entry(port.lid).or_insert((topology, node)));
            }
        }
        for failed in queries {
            let is_silent =
                failed.query.contains("PORT_COUNTERS") && unasked.contains(&(failed.node.clone(), failed.lid));
            let known = failed.lid.and_then(|lid| by_lid.get(&lid));
            if let Some((_, node)) = known {
                failed.node = node.name.clone();
            }
            if is_silent {
                let guid = known.map(|(_, node)| node.guid);
                let identity = guid.map_or_else(|| Identity::Named(failed.node.clone(), failed.lid), Identity::Known);
                silent.entry(identity).or_insert_with(|| {
                    let cables = known
                        .iter()
                        .flat_map(|(topology, node)| node.cables().map(|(_, port)| topology.end(port.peer)));
                    let to_switch =
                        |end: &End| self.each().any(|t| t.find(end.guid).is_some_and(|n| t.nodes[n].is_switch));
                    Silent {
                        guid,
                        node: Some(failed.node.clone()),
                        hangs_from: cables.filter(to_switch).collect(),
                        paths: Vec::new(),
                    }
                });
            }
        }
        silent.into_values().collect()
    }

    /// Nodes that no line mentions, because every way to them leads through a silent one.
    pub fn hidden(&self, silent: &[Silent]) -> Vec<Name> {
        let Some(earlier) = self.earlier.as_ref().filter(|earlier| earlier.origin.is_some()) else { return Vec::new() };
        let silent: HashSet<_> = silent.iter().filter_map(|silent| earlier.find(silent.guid?)).collect();
        let distances = earlier.distances(earlier.origin.into_iter(), |node| !silent.contains(&node));
        let cut_off = (0..distances.len()).filter(|node| distances[*node].is_none() && !silent.contains(node));
        let mut names: Vec<_> = cut_off.map(|node| earlier.nodes[node].name.clone()).collect();
        names.sort();
        names
    }

    /// Those that once had a cable come first.
    pub fn down(&self, rows: &[Row]) -> Vec<Down> {
        let mut ends: BTreeMap<_, _> =
            rows.iter().filter(|row| row.down).map(|row| (row.end.key(), row.end.clone())).collect();
        if let Some(Present { topology, unanswered, .. }) = &self.present {
            let last_port =
                |hops: &Vec<u8>| hops.split_last().and_then(|(port, before)| Some((topology.walk(before)?, *port)));
            let unanswered: HashSet<_> = unanswered.iter().filter_map(last_port).collect();
            for (index, node) in topology.nodes.iter().enumerate().filter(|(_, node)| node.is_switch) {
                let empty =
                    (1..node.ports.len()).filter(|port| node.ports[*port].is_none()).map(|port| (index, port as u8));
                let down = empty.filter(|socket| !unanswered.contains(socket)).map(|socket| topology.end(socket));
                ends.extend(down.map(|end| (end.key(), end)));
            }
        }
        let was = |end: &End| self.earlier.as_ref().and_then(|earlier| Some(earlier.end(earlier.peer(end)?)));
        let mut down: Vec<_> = ends.into_values().map(|end| Down { was: was(&end), end }).collect();
        down.sort_by_key(|down| down.was.is_none());
        down
    }
}
