//! The other ends of a process's QPs, and which of them it waits for.

use std::collections::BTreeMap;

use model::observation::{Connection, QueueUpdate};
use model::report::Peer;
use model::units::QpNum;

/// By device, then by number.
type ByQp = BTreeMap<String, BTreeMap<QpNum, Peer>>;

#[derive(Default)]
pub struct Peers {
    connected: ByQp,
    /// Of the QPs that have no fixed peer.
    targets: ByQp,
    /// The positions of the queues that wait for a message.
    receiving: Vec<u32>,
}

impl Peers {
    pub fn take(&mut self, update: &mut QueueUpdate) {
        if let Some(connections) = update.connections.take() {
            self.connected.clear();
            add(&mut self.connected, connections);
        }
        if update.listing.is_some() {
            self.targets.clear();
        }
        add(&mut self.targets, std::mem::take(&mut update.targets));
        self.receiving = std::mem::take(&mut update.receiving);
    }

    /// A target holds only while the request that named it waits.
    pub fn of(&self, device: &str, number: QpNum, is_stalled: bool) -> Option<Peer> {
        let find = |peers: &ByQp| peers.get(device)?.get(&number).copied();
        find(&self.targets).filter(|_| is_stalled).or_else(|| find(&self.connected))
    }

    pub fn receiving(&self) -> impl Iterator<Item = usize> {
        self.receiving.iter().map(|&at| at as usize)
    }
}

fn add(peers: &mut ByQp, connections: Vec<Connection>) {
    for Connection { device, qp_num, peer } in connections {
        peers.entry(device).or_default().insert(qp_num, peer);
    }
}
