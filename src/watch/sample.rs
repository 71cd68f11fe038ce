//! One reading of one send queue.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::report::Method;
use crate::units::{Index, QpNum};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The queue's position in the listing.
    pub queue: u32,
    pub method: Method,
    /// Only where it was read along with the counters.
    pub number: Option<QpNum>,
    pub reading: Reading,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Counters(Counters),
    /// Nothing was owed, and nothing has been posted since.
    Unmoved,
    /// Not a live queue: a closed UD endpoint, or a DCI that is not made yet.
    Dormant,
    Failed(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Counters {
    /// RC or DC on mlx5. `outstanding` counts blocks. What the verdict did not need was not read.
    Mlx5 {
        pi: Index,
        outstanding: u16,
        unsignalled: Option<u16>,
        signalled: Option<Index>,
    },
    /// An mlx5 queue whose producer index moved too fast to read the rest. It holds at most `capacity` blocks.
    Posting {
        pi: Index,
        capacity: u16,
    },
    Verbs {
        available: i16,
        unsignalled: u16,
    },
    Ud {
        psn: Index,
        acked: Index,
    },
}

impl Counters {
    /// The last send that was posted.
    pub fn pi(self) -> Option<Index> {
        match self {
            Self::Mlx5 { pi, .. } | Self::Posting { pi, .. } => Some(pi),
            Self::Ud { psn, .. } => Some(psn.back(1)),
            Self::Verbs { .. } => None,
        }
    }

    /// The last send that completed.
    pub fn ci(self) -> Option<Index> {
        match self {
            Self::Mlx5 { pi, outstanding, .. } => Some(pi.back(outstanding)),
            Self::Ud { acked, .. } => Some(acked),
            Self::Posting { .. } | Self::Verbs { .. } => None,
        }
    }

    pub fn is_verbs(self) -> bool {
        matches!(self, Self::Verbs { .. })
    }

    pub fn is_ud(self) -> bool {
        matches!(self, Self::Ud { .. })
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Mlx5 { pi, outstanding, unsignalled, signalled } => {
                write!(f, "pi={} ci={}", pi.0, pi.back(outstanding).0)?;
                unsignalled.map_or(Ok(()), |count| write!(f, " unsignaled={count}"))?;
                signalled.map_or(Ok(()), |index| write!(f, " sig_pi={}", index.0))
            }
            Self::Posting { pi, .. } => write!(f, "pi={} and moving", pi.0),
            Self::Verbs { available, unsignalled } => write!(f, "available={available} unsignaled={unsignalled}"),
            Self::Ud { psn, acked } => write!(f, "psn={} acked_psn={}", psn.0, acked.0),
        }
    }
}

/// The files that qpwatch reads in a queue's directory. It opens no others.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumCount, strum::IntoStaticStr, strum::Display,
)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    QpNum,
    PrevSwPi,
    HwCi,
    BbMax,
    Available,
    Unsignaled,
    SigPi,
    #[strum(serialize = "tx/psn")]
    Psn,
    #[strum(serialize = "tx/acked_psn")]
    AckedPsn,
    Flags,
}

/// Why a queue gave no counters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Vanished,
    Missing(Field),
    Cut(Field),
    Junk(Field),
    Impossible,
    NotAQueue,
    BadName,
    /// An error number of the operating system.
    Os(u16),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Vanished => f.write_str("it was closed while it was read"),
            Self::Missing(field) => write!(f, "its file {field} is missing"),
            Self::Cut(field) => write!(f, "its file {field} is empty or cut short"),
            Self::Junk(field) => write!(f, "its file {field} does not hold one number in range"),
            Self::Impossible => f.write_str("its counters are impossible, as those of a freed endpoint are"),
            Self::NotAQueue => f.write_str("its directory has none of a send queue's files"),
            Self::BadName => f.write_str("its directory's name is not UTF-8"),
            Self::Os(code) => write!(f, "it cannot be read: {}", std::io::Error::from_raw_os_error(code.into())),
        }
    }
}
