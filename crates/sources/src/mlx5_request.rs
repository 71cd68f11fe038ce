//! The first block of a work request in an mlx5 send queue. The hardware fixes its layout, which is big-endian.

use model::report::Peer;

/// A send queue is a ring of blocks of this size. A request takes one or more.
pub const BLOCK: usize = 64;

const ASKS_FOR_COMPLETION: u8 = 0x08;
/// UD and DC requests have their peer's address here. Its long form fills the rest of the block.
const ADDRESS: usize = 16;
const HAS_LONG_FORM: u8 = 0x80;
const HAS_GLOBAL_ROUTE: u8 = 0x40;

pub struct Request(pub [u8; BLOCK]);

impl Request {
    /// How many blocks had been posted before it, modulo 65,536.
    pub fn index(&self) -> u16 {
        u16::from_be_bytes([self.0[1], self.0[2]])
    }

    pub fn opcode(&self) -> u8 {
        self.0[3]
    }

    pub fn qp_num(&self) -> u32 {
        self.number_at(4)
    }

    pub fn is_signalled(&self) -> bool {
        self.0[11] & ASKS_FOR_COMPLETION != 0
    }

    pub fn has_long_address(&self) -> bool {
        self.0[ADDRESS + 8] & HAS_LONG_FORM != 0
    }

    /// Only for a request of UD or DC.
    pub fn destination(&self) -> Peer {
        let lid = u16::from_be_bytes([self.0[ADDRESS + 14], self.0[ADDRESS + 15]]);
        let by_lid = Peer::new(self.number_at(ADDRESS + 9), lid, [0; 16]);
        let is_routed = by_lid.peer_lid.is_none() || self.0[ADDRESS + 28] & HAS_GLOBAL_ROUTE != 0;
        match self.0.last_chunk() {
            Some(gid) if self.has_long_address() && is_routed => Peer::new(self.number_at(ADDRESS + 9), lid, *gid),
            _ => by_lid,
        }
    }

    fn number_at(&self, offset: usize) -> u32 {
        u32::from_be_bytes([0, self.0[offset], self.0[offset + 1], self.0[offset + 2]])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_has_a_gid_only_where_the_address_uses_one() {
        let destination = |bytes: &[(usize, u8)]| {
            let mut block = [0; BLOCK];
            [(27, 9), (48, 0xfe), (63, 1)].iter().chain(bytes).for_each(|&(at, value)| block[at] = value);
            let peer = Request(block).destination();
            assert_eq!(peer.peer_qp_num.unwrap().0, 9);
            (peer.peer_lid, peer.peer_gid.map(|gid| gid.to_string()))
        };
        assert_eq!(destination(&[(31, 17)]), (Some(17), None), "the short form is followed by data");
        assert_eq!(destination(&[(24, 0x80), (31, 17)]), (Some(17), None));
        assert_eq!(destination(&[(24, 0x80), (31, 17), (44, 0x40)]), (Some(17), Some("fe00::1".into())));
        assert_eq!(destination(&[(24, 0x80), (30, 0xc1)]), (None, Some("fe00::1".into())), "RoCE has a UDP port");
    }
}
