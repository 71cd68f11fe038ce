//! The public structures of libibverbs, on 64 bits. They have not changed since rdma-core 28.

use model::units::QpNum;

use crate::memory::{Fields, Memory};

/// Three of the functions in an `ibv_context`, all of which are its provider's.
const POLL_CQ: usize = 96;
pub const POST_SEND: usize = 208;
const POST_RECV: usize = 216;
const DESCRIPTOR: usize = 264;
/// Its last field, in which all bits are set.
const ABI_MARK: usize = 280 + size_of::<nix::libc::pthread_mutex_t>();
pub const CONTEXT_SIZE: usize = ABI_MARK + 8;

/// In an `ibv_device`.
const DEVICE_NAME: usize = 24;
const DEVICE_FILE: usize = 88;

/// An `ibv_context`.
#[derive(Clone, Debug, PartialEq)]
pub struct Context {
    pub address: u64,
    pub functions: [u64; 3],
    pub descriptor: u32,
    /// Such as `mlx5_0`, and `uverbs0`.
    pub device: String,
    pub file: String,
}

impl Context {
    pub fn read(memory: &Memory, address: u64) -> Option<Self> {
        let bytes = memory.array::<CONTEXT_SIZE>(address).filter(|bytes| bytes.u64_at(ABI_MARK) == Some(u64::MAX))?;
        let device = memory.array::<{ DEVICE_FILE + 64 }>(bytes.u64_at(0)?)?;
        Some(Self {
            address,
            functions: [bytes.u64_at(POLL_CQ)?, bytes.u64_at(POST_SEND)?, bytes.u64_at(POST_RECV)?],
            descriptor: bytes.u32_at(DESCRIPTOR)?,
            device: device.text_at::<64>(DEVICE_NAME)?,
            file: device.text_at::<64>(DEVICE_FILE)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Connected,
    Datagram,
    /// On mlx5, a DC initiator or target.
    OfTheProvider,
}

/// The start of an `ibv_qp`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Qp {
    pub context: u64,
    pub domain: u64,
    pub send_cq: u64,
    pub receive_cq: u64,
    pub shares_receives: bool,
    pub number: QpNum,
    pub kind: Kind,
    /// The program has drained it or moved it to the error state, so it expects no sends to go out.
    pub is_halted: bool,
}

impl Qp {
    /// `None` for what is no QP, or one of a type that has no send queue of libibverbs'.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        const READY_TO_SEND: u32 = 3;
        const LAST_STATE: u32 = 7;

        let kind = match bytes.u32_at(60)? {
            // RC, UC and XRC's sender.
            2 | 3 | 9 => Kind::Connected,
            4 => Kind::Datagram,
            0xff => Kind::OfTheProvider,
            _ => return None,
        };
        Some(Self {
            context: bytes.u64_at(0)?,
            domain: bytes.u64_at(16)?,
            send_cq: bytes.u64_at(24)?,
            receive_cq: bytes.u64_at(32)?,
            shares_receives: bytes.u64_at(40)? != 0,
            number: QpNum(bytes.u32_at(52).filter(|number| (1..1 << 24).contains(number))?),
            kind,
            is_halted: bytes.u32_at(56).filter(|state| *state <= LAST_STATE)? > READY_TO_SEND,
        })
    }

    /// The QP at `address`, if it and its protection domain and completion queue all belong to `context`.
    pub fn read(memory: &Memory, address: u64, context: u64) -> Option<Self> {
        let qp = Self::parse(&memory.array::<64>(address)?)?;
        let belongs = |object| memory.pointer(object) == Some(context);
        (qp.context == context && belongs(qp.domain) && belongs(qp.send_cq)).then_some(qp)
    }
}
