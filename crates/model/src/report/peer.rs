//! The other end of a QP.

use std::fmt;
use std::net::Ipv6Addr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::QpNum;

/// Each part is null where it is not known. Like nodes give out the same QP numbers, so a number alone names no peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Peer {
    pub peer_qp_num: Option<QpNum>,
    /// Its port's address on InfiniBand.
    pub peer_lid: Option<u16>,
    /// Its port's address on RoCE, or between subnets.
    pub peer_gid: Option<Ipv6Addr>,
}

impl Peer {
    /// Above these are the multicast addresses, and the UDP ports that RoCE keeps in a LID's place.
    const UNICAST_LIDS: std::ops::Range<u16> = 1..0xc000;

    /// From the fields of an address, of which those that are not in use hold zero.
    pub fn new(qp_num: u32, lid: u16, gid: [u8; 16]) -> Self {
        Self {
            peer_qp_num: (qp_num != 0).then_some(QpNum(qp_num & 0xff_ffff)),
            peer_lid: Self::UNICAST_LIDS.contains(&lid).then_some(lid),
            peer_gid: Some(Ipv6Addr::from(gid)).filter(|gid| !gid.is_unspecified()),
        }
    }

    pub fn has_address(self) -> bool {
        self.peer_lid.is_some() || self.peer_gid.is_some()
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.peer_lid, self.peer_gid) {
            (Some(lid), _) => write!(f, "LID {lid}"),
            (None, Some(gid)) => write!(f, "GID {gid}"),
            (None, None) => f.write_str("an unknown address"),
        }
    }
}
