//! Switches with fewer links than their like, which is where a cable is missing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::routes::Routes;
use crate::ids::{Guid, Name};

#[derive(Serialize)]
pub struct Uneven {
    pub guid: Guid,
    pub node: Name,
    /// `up` or `down`.
    pub direction: &'static str,
    pub links: usize,
    /// What most switches of its level have.
    pub usual: usize,
    /// Its ports without a cable that most switches of its level use for this.
    pub empty_ports: Vec<u8>,
}

pub fn uneven(routes: &Routes) -> Vec<Uneven> {
    let topology = routes.topology;
    let mut groups = BTreeMap::<_, BTreeMap<usize, Vec<u8>>>::new();
    for &(node, port) in &routes.links {
        let (level, far) = (routes.levels[node], topology.port((node, port)).map_or(node, |port| port.peer.0));
        if level != routes.levels[far] {
            let direction = if level < routes.levels[far] { "up" } else { "down" };
            groups.entry((level, direction)).or_default().entry(node).or_default().push(port);
        }
    }
    let mut uneven = Vec::new();
    for ((_, direction), switches) in groups {
        let mut sizes: Vec<_> = switches.values().map(Vec::len).collect();
        sizes.sort_unstable();
        let usual = sizes[sizes.len() / 2];
        let mut uses = [0; 256];
        switches.values().flatten().for_each(|port| uses[usize::from(*port)] += 1);
        for (index, ports) in switches.iter().filter(|(_, ports)| ports.len() < usual) {
            let empty =
                |port: &u8| 2 * uses[usize::from(*port)] >= sizes.len() && topology.port((*index, *port)).is_none();
            let (node, empty_ports) = (&topology.nodes[*index], (1..255).filter(empty).collect());
            uneven.push(Uneven {
                guid: node.guid,
                node: node.name.clone(),
                direction,
                links: ports.len(),
                usual,
                empty_ports,
            });
        }
    }
    uneven
}
