//! RDMA netlink's requests and answers, with the numbers of `rdma/rdma_netlink.h`.

use std::io::{Error, ErrorKind, Result};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator, parse_i32, parse_string, parse_u32};

use model::report::KernelQp;
use model::units::QpNum;

/// The `nldev` client's commands.
const GET_DEVICE: u16 = 5 << 10 | 1;
const GET_QP: u16 = 5 << 10 | 10;

const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const PORT: u16 = 3;
const QP_TABLE: u16 = 19;
const QP_ENTRY: u16 = 20;
const NUMBER: u16 = 21;
const PEER_NUMBER: u16 = 22;
const RQ_PSN: u16 = 23;
const SQ_PSN: u16 = 24;
const KIND: u16 = 26;
const STATE: u16 = 27;
const THREAD: u16 = 28;

const HEADER: usize = 16;

/// The thread that made a QP, and the QP. The kernel's own have no thread.
pub type Owned = (Option<u32>, KernelQp);

#[derive(Debug, PartialEq)]
pub struct Device {
    pub name: String,
    pub index: u32,
    pub ports: u32,
}

pub enum Request<'a> {
    Devices,
    AllQps(&'a Device),
    /// On this port.
    OneQp(&'a Device, u32, QpNum),
}

impl Request<'_> {
    fn is_dump(&self) -> bool {
        !matches!(self, Self::OneQp(..))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (command, numbers) = match *self {
            Self::Devices => (GET_DEVICE, vec![]),
            Self::AllQps(device) => (GET_QP, vec![(DEVICE_INDEX, device.index)]),
            Self::OneQp(device, port, qp) => (GET_QP, vec![(DEVICE_INDEX, device.index), (PORT, port), (NUMBER, qp.0)]),
        };
        let body: Vec<_> = numbers.iter().flat_map(|(kind, number)| attribute(*kind, &number.to_ne_bytes())).collect();
        frame(command, NLM_F_REQUEST | if self.is_dump() { NLM_F_DUMP } else { 0 }, &body)
    }
}

pub fn frame(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let length = (HEADER + body.len()) as u32;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Passes on the attributes of each message in a datagram, and says whether the answer has ended.
pub fn unpack(mut datagram: &[u8], mut each: impl FnMut(&[u8])) -> Result<bool> {
    loop {
        let message = NetlinkBuffer::new(datagram).map_err(|error| Error::new(ErrorKind::InvalidData, error))?;
        if [libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&message.message_type().into()) {
            return match message.payload().get(..4).and_then(|code| parse_i32(code).ok()) {
                Some(code @ ..0) => Err(Error::from_raw_os_error(code.saturating_neg())),
                _ => Ok(true),
            };
        }
        each(message.payload());
        match datagram.get((message.length() as usize).next_multiple_of(4)..) {
            Some(rest @ [_, ..]) => datagram = rest,
            _ => return Ok(false),
        }
    }
}

pub fn values(attributes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let all = NlasIterator::new(attributes).into_iter().flatten();
    all.filter(move |attribute| attribute.kind_bare() == kind).map(|attribute| attribute.value())
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    parse_u32(values(attributes, kind).next()?).ok()
}

pub fn device(attributes: &[u8]) -> Option<Device> {
    Some(Device {
        name: parse_string(values(attributes, DEVICE_NAME).next()?).ok()?,
        index: number(attributes, DEVICE_INDEX)?,
        ports: number(attributes, PORT).unwrap_or(1),
    })
}

pub fn listed_qps<'a>(device: &'a Device, attributes: &'a [u8]) -> impl Iterator<Item = Owned> {
    values(attributes, QP_TABLE).flat_map(|table| values(table, QP_ENTRY)).filter_map(|entry| qp(device, entry))
}

pub fn qp(device: &Device, attributes: &[u8]) -> Option<Owned> {
    const KINDS: &[&str] =
        &["SMI", "GSI", "RC", "UC", "UD", "RAW_IPV6", "RAW_ETHERTYPE", "UNKNOWN", "RAW_PACKET", "XRC_INI", "XRC_TGT"];
    const STATES: &[&str] = &["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];

    let word = |kind, words: &[&str], other: &str| {
        let code = *values(attributes, kind).next()?.first()?;
        Some(words.get(usize::from(code)).copied().unwrap_or(other).to_owned())
    };
    let qp_number = |kind| number(attributes, kind).filter(|number| *number < 1 << 24).map(QpNum);
    let qp = KernelQp {
        device: device.name.clone(),
        port: number(attributes, PORT),
        qp_num: qp_number(NUMBER)?,
        // Zero until the QP is connected.
        peer_qp_num: qp_number(PEER_NUMBER).filter(|peer| peer.0 != 0),
        kind: word(KIND, KINDS, "DRIVER")?,
        state: word(STATE, STATES, "UNKNOWN")?,
        sq_psn: number(attributes, SQ_PSN),
        rq_psn: number(attributes, RQ_PSN),
    };
    Some((number(attributes, THREAD), qp))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rxe() -> Device {
        Device { name: "rxe1".into(), index: 4, ports: 1 }
    }

    fn entry(numbers: &[(u16, u32)], kind: u8, state: u8) -> Vec<u8> {
        let numbers = numbers.iter().flat_map(|(kind, number)| attribute(*kind, &number.to_ne_bytes()));
        let body: Vec<_> = numbers.chain(attribute(KIND, &[kind])).chain(attribute(STATE, &[state])).collect();
        attribute(QP_ENTRY, &body)
    }

    fn dump() -> Vec<u8> {
        let connected = [(PORT, 1), (NUMBER, 45), (PEER_NUMBER, 46), (RQ_PSN, 15977), (SQ_PSN, 12), (THREAD, 442)];
        let table =
            [entry(&connected, 2, 6), entry(&[(NUMBER, 1)], 1, 3), entry(&[(NUMBER, 9), (PEER_NUMBER, 0)], 255, 1)];
        [frame(GET_QP, 2, &attribute(QP_TABLE | 0x8000, &table.concat())), frame(3, 2, &[0; 4])].concat()
    }

    /// A batch of a list, with QPs that belong to no thread.
    pub fn kernel_qps(count: usize, is_last: bool) -> Vec<u8> {
        let batch = frame(GET_QP, 2, &attribute(QP_TABLE, &entry(&[(NUMBER, 1)], 1, 3).repeat(count)));
        if is_last { [batch, frame(3, 2, &[0; 4])].concat() } else { batch }
    }

    fn parse(datagram: &[u8]) -> Result<(bool, Vec<Owned>)> {
        let mut qps = Vec::new();
        Ok((unpack(datagram, |attributes| qps.extend(listed_qps(&rxe(), attributes)))?, qps))
    }

    #[test]
    fn a_dump_gives_each_qp_with_its_state_peer_and_thread() {
        let (ended, qps) = parse(&dump()).unwrap();
        let connected = KernelQp {
            device: "rxe1".into(),
            port: Some(1),
            qp_num: QpNum(45),
            peer_qp_num: Some(QpNum(46)),
            kind: "RC".into(),
            state: "ERR".into(),
            sq_psn: Some(12),
            rq_psn: Some(15977),
        };
        assert!(ended);
        assert_eq!(qps[0], (Some(442), connected));
        assert_eq!((qps[1].0, qps[1].1.kind.as_str(), qps[1].1.state.as_str()), (None, "GSI", "RTS"));
        assert_eq!((qps[2].1.peer_qp_num, qps[2].1.kind.as_str()), (None, "DRIVER"));
    }

    #[test]
    fn a_refusal_and_a_dump_that_broke_off_are_errors() {
        for kind in [2, 3] {
            let error = parse(&frame(kind, 0, &(-libc::ENOENT).to_ne_bytes())).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotFound);
        }
    }

    #[test]
    fn a_device_is_known_by_name_index_and_ports() {
        let attributes = [attribute(DEVICE_INDEX, &4u32.to_ne_bytes()), attribute(DEVICE_NAME, b"rxe1\0")].concat();
        assert_eq!(device(&attributes), Some(rxe()));
    }

    #[test]
    fn one_qp_is_asked_for_by_number_and_not_by_a_dump() {
        let request = NetlinkBuffer::new(Request::OneQp(&rxe(), 1, QpNum(45)).bytes()).unwrap();
        assert_eq!(request.flags(), NLM_F_REQUEST);
        assert_eq!([DEVICE_INDEX, PORT, NUMBER].map(|kind| number(request.payload(), kind)), [4, 1, 45].map(Some));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_dump_gives_an_error_or_no_more_qps_than_it_held(place in 0..dump().len(), byte: u8, cut in 0..40usize) {
            let mut damaged = dump();
            damaged[place] = byte;
            damaged.truncate(damaged.len() - cut);
            prop_assert!(parse(&damaged).map_or(true, |(_, qps)| qps.len() <= 3));
        }
    }
}
