//! The files in a queue's directory, by transport and by build of UCX.

use crate::{Counter, SendQueue, Transport};

/// A build of UCX 1.`minor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ucx {
    pub minor: u8,
    pub assertions: bool,
}

/// The `flags` of a UD endpoint that is connected, and of one that is closed.
pub const UD_OPEN: u16 = 0x198;
pub const UD_CLOSED: u16 = 0x199;

/// What a file shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Counter(Counter),
    QpNum,
    /// The bounds of an mlx5 queue's entries.
    RingStart,
    RingEnd,
    /// A UD endpoint's, which say whether it is closed.
    Flags,
    Fixed(&'static str),
}

/// In the order in which a post writes them. `hw_ci` is last, as most builds lack it.
const MLX5: &[(&str, Content)] = &[
    ("qp_num", Content::QpNum),
    ("qstart", Content::RingStart),
    ("qend", Content::RingEnd),
    ("bb_max", Content::Counter(Counter::BbMax)),
    ("prev_sw_pi", Content::Counter(Counter::PrevSwPi)),
    ("sw_pi", Content::Counter(Counter::SwPi)),
    ("sig_pi", Content::Counter(Counter::SigPi)),
    ("unsignaled", Content::Counter(Counter::Unsignaled)),
    ("available", Content::Counter(Counter::Available)),
    ("hw_ci", Content::Counter(Counter::HwCi)),
];

const VERBS: &[(&str, Content)] = &[
    ("qp_num", Content::QpNum),
    ("unsignaled", Content::Counter(Counter::Unsignaled)),
    ("available", Content::Counter(Counter::Available)),
];

const UD: &[(&str, Content)] = &[
    ("ep_id", Content::Fixed("0")),
    ("dest_ep_id", Content::Fixed("0")),
    ("flags", Content::Flags),
    ("tx/psn", Content::Counter(Counter::Psn)),
    ("tx/acked_psn", Content::Counter(Counter::AckedPsn)),
    ("tx/max_psn", Content::Fixed("6")),
    ("tx/pending_ops", Content::Fixed("0x0")),
    ("rx/acked_psn", Content::Fixed("2")),
    ("rx/ooo_pkts_sn", Content::Fixed("2")),
    ("ca/cwnd", Content::Fixed("3")),
    ("ca/wmax", Content::Fixed("1025")),
    ("resend/psn", Content::Fixed("3")),
    ("resend/max_psn", Content::Fixed("2")),
];

impl Ucx {
    /// The files of one queue, as paths below its directory. UD endpoints have none before 1.14.
    pub fn files(self, transport: Transport) -> &'static [(&'static str, Content)] {
        match transport {
            Transport::RcMlx5 | Transport::DcMlx5 => &MLX5[..MLX5.len() - usize::from(!self.assertions)],
            Transport::RcVerbs => VERBS,
            Transport::Ud if self.minor >= 14 => UD,
            Transport::Ud => &[],
        }
    }

    /// The text of a file, with its newline, for an open endpoint whose entries are not in memory.
    pub fn text(self, content: Content, queue: &SendQueue, qp_num: u32) -> String {
        match content {
            Content::Counter(counter) => format!("{}\n", queue.counter(counter)),
            Content::QpNum if self.minor >= 14 => format!("{qp_num:#x}\n"),
            Content::QpNum => format!("{qp_num:x}\n"),
            Content::RingStart => "0x1000\n".into(),
            Content::RingEnd => "0x9000\n".into(),
            Content::Flags => format!("{UD_OPEN:#x}\n"),
            Content::Fixed(text) => format!("{text}\n"),
        }
    }
}
