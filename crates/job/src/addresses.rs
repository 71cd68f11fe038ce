//! Which of a job's nodes, ports and ranks a QP's peer is.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use super::part::Part;
use model::report::{Peer, Port, Process};

const LARGEST_LID_MASK: u8 = 7;

#[derive(Default)]
pub struct Addresses<'a> {
    by_lid: HashMap<u16, Vec<(&'a Part<'a>, &'a Port)>>,
    by_gid: HashMap<Ipv6Addr, Vec<(&'a Part<'a>, &'a Port)>>,
}

pub struct FarEnd<'a> {
    pub part: &'a Part<'a>,
    /// `None` where several of the node's ports have the address, each in its own subnet.
    pub port: Option<&'a Port>,
}

impl<'a> Addresses<'a> {
    pub fn of(parts: &'a [Part<'a>]) -> Self {
        let mut this = Self::default();
        for (part, port) in parts.iter().flat_map(|part| part.report.ports.iter().map(move |port| (part, port))) {
            let low_bits = 0..1 << port.lid_mask_count.min(LARGEST_LID_MASK);
            for lid in low_bits.filter_map(|bits| Some(port.lid? | bits)) {
                this.by_lid.entry(lid).or_default().push((part, port));
            }
            port.gids.iter().for_each(|gid| this.by_gid.entry(*gid).or_default().push((part, port)));
        }
        this
    }

    /// `None` unless exactly one node has the address. A LID is unique only in its subnet, so a GID counts first.
    pub fn find(&self, peer: Peer) -> Option<FarEnd<'a>> {
        let owners = match peer.peer_gid {
            Some(gid) => self.by_gid.get(&gid),
            None => self.by_lid.get(&peer.peer_lid?),
        };
        let (&(part, port), others) = owners?.split_first()?;
        let is_one_node = others.iter().all(|(other, _)| other.host() == part.host());
        let is_one_port = others.iter().all(|(_, other)| std::ptr::eq(*other, port));
        is_one_node.then_some(FarEnd { part, port: is_one_port.then_some(port) })
    }
}

impl<'a> FarEnd<'a> {
    /// Such as `mlx5_2:1`.
    pub fn port_name(&self) -> Option<String> {
        self.port.map(|port| format!("{}:{}", port.device, port.port))
    }

    /// The rank whose QP has the peer's number, or else the only one that can use the port.
    pub fn rank(&self, peer: Peer) -> Option<&'a Process> {
        let is_the_device = |device: Option<&String>| self.port.is_some_and(|port| Some(&port.device) == device);
        let mut qps = self.part.report.qps.iter().filter(|qp| is_the_device(qp.device.as_ref()));
        let pid = qps.find(|qp| qp.qp_num.is_some() && qp.qp_num == peer.peer_qp_num).map(|qp| qp.pid);
        let may_be_it = |rank: &&&Process| match pid {
            Some(pid) => rank.pid == pid,
            None => self.port.is_none_or(|port| port.may_be_used_by(rank)),
        };
        let has_lost_a_rank = self.part.job.is_some_and(|job| !job.exited.is_empty());
        match self.part.ranks.iter().filter(may_be_it).collect::<Vec<_>>()[..] {
            [only] if pid.is_some() || !has_lost_a_rank => Some(only),
            _ => None,
        }
    }
}
