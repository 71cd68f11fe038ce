//! What one queue's earlier samples add to the meaning of its next.

use model::observation::{CqState, LastSend, Owed, Position, Snapshot};
use model::report::Transport;
use model::units::Time;

use super::length::{Credits, QueueLength};
use super::raw::{Counters, Reading};
use super::rules::{self, SIGNAL_NEXT};

#[derive(Clone, Copy, Default)]
pub struct History {
    last: Option<Counters>,
    /// The low bits of the time of its last sample. They only tell a later sample from one of the same moment.
    seen: u16,
    /// Its last sample was good.
    readable: bool,
    /// Its last two were the same.
    still: bool,
    has_signalled: bool,
}

impl History {
    /// Gives the counters that the reading stands for, if any.
    #[inline(always)]
    pub fn take(&mut self, now: Time, reading: Reading) -> Option<Counters> {
        let counters = match reading {
            Reading::Counters(counters) => counters,
            Reading::Unmoved => self.last?,
            Reading::Dormant | Reading::Failed(_) => {
                *self =
                    if reading.is_closed() { Self::default() } else { Self { readable: false, still: false, ..*self } };
                return None;
            }
        };
        let seen = now.0 as u16;
        if let Some(last) = self.last {
            self.still = last == counters && (self.still || seen != self.seen);
            self.has_signalled |= rules::has_signalled(last, counters);
        }
        (self.last, self.seen, self.readable) = (Some(counters), seen, true);
        Some(counters)
    }

    pub fn last(&self) -> Option<Counters> {
        self.last
    }

    pub fn is_readable(&self) -> bool {
        self.readable
    }

    pub fn is_still(&self) -> bool {
        self.still
    }

    pub fn has_signalled(&self) -> bool {
        self.has_signalled
    }

    /// Whether its last counters owe nothing, whatever the queue's length.
    pub fn is_settled(&self) -> bool {
        self.last.is_some_and(|last| rules::owed(last, self.has_signalled, &QueueLength::default()).owed == Owed::No)
    }

    /// For an rc_verbs queue whose last sample was good.
    pub fn credits(&self) -> Option<Credits> {
        let Some(Counters::RcVerbs { available, unsignalled }) = self.last.filter(|_| self.readable) else {
            return None;
        };
        let counted = if unsignalled == SIGNAL_NEXT { 0 } else { i32::from(unsignalled) };
        Some(Credits { available, still_sum: self.still.then_some(i32::from(available) + counted) })
    }

    /// What `counters` mean for this queue.
    #[inline(always)]
    pub fn assess(&self, counters: Counters, is_dci: bool, length: &QueueLength) -> Snapshot {
        let position = rules::position(counters);
        let transport = match counters {
            _ if is_dci => Transport::DcMlx5,
            Counters::Mlx5 { .. } | Counters::Posting { .. } => Transport::RcMlx5,
            Counters::RcVerbs { .. } => Transport::RcVerbs,
            Counters::Ud { .. } => Transport::Ud,
        };
        let outstanding = match position {
            Position::Indexed { posted, completed, .. } => Some(posted.past(completed)),
            Position::Racing { .. } => None,
            Position::Unindexed { free, .. } => u16::try_from(length.at_least() - i32::from(free)).ok(),
        };
        Snapshot {
            cq: CqState::NotRead,
            position,
            ruling: rules::owed(counters, self.has_signalled, length),
            outstanding,
            transport,
            acked_in_software: matches!(counters, Counters::Ud { .. }),
            last_send: LastSend::Ordinary,
        }
    }
}
