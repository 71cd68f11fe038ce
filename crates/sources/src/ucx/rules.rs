//! Whether a queue's counters owe a completion. `docs/development/counters.md` derives these rules.

use model::observation::{Owed, Position, Ruling};
use model::units::Index;

use super::length::QueueLength;
use super::raw::Counters;

/// In `unsignaled`, this is no count: it marks that the next send must be signalled.
pub const SIGNAL_NEXT: u16 = u16::MAX;
/// A send takes up to this many blocks of an mlx5 queue.
const LARGEST_SEND: u32 = 4;

const fn ruling(owed: Owed, why: &'static str) -> Ruling {
    Ruling { owed, why }
}

const NOTHING_OUTSTANDING: Ruling = ruling(Owed::No, "nothing is outstanding");
const ALL_ACKNOWLEDGED: Ruling = ruling(Owed::No, "every packet is acknowledged");
const NEVER_SIGNALLED: Ruling = ruling(Owed::No, "no send was ever signalled, and unsignalled ones get no completion");
pub const ONLY_UNSIGNALLED: Ruling =
    ruling(Owed::No, "only unsignalled sends are outstanding, and they get no completion");

const LAST_SIGNALLED: Ruling = ruling(Owed::Yes, "the last send is signalled and has not completed");
const EARLIER_SIGNALLED: Ruling = ruling(Owed::Yes, "a signalled send is outstanding, with unsignalled ones behind it");
const SEEN_TO_SIGNAL: Ruling = ruling(Owed::Yes, "it was seen to signal a send, and has completed none");
const UNACKNOWLEDGED: Ruling = ruling(Owed::Yes, "a packet is not acknowledged");
pub const MORE_THAN_UNSIGNALLED: Ruling = ruling(Owed::Yes, "more sends are outstanding than are unsignalled");

const POSTING: Ruling = ruling(Owed::Undecidable, "sends are posted faster than the counters can be read");
const COUNT_HIDDEN: Ruling =
    ruling(Owed::Undecidable, "completion credits ran low, which hides the count of unsignalled sends");
const MAY_BE_NEW: Ruling =
    ruling(Owed::Undecidable, "a new queue that never signalled a send shows the same counters as one that waits");
pub const BEYOND_LENGTH: Ruling = ruling(Owed::Undecidable, "its counters add up to more than its queue holds");
pub const LENGTH_UNKNOWN: Ruling =
    ruling(Owed::Undecidable, "rc_verbs does not publish its queue length, and no other queue shows a longer one");

/// `has_signalled`: the queue has been seen to signal a send, so its `sig_pi` is no leftover.
#[inline(always)]
pub fn owed(counters: Counters, has_signalled: bool, length: &QueueLength) -> &'static Ruling {
    match counters {
        Counters::Mlx5 { outstanding: 0, .. } => &NOTHING_OUTSTANDING,
        Counters::Mlx5 { pi, outstanding, unsignalled: Some(unsignalled), signalled: Some(signalled) } => {
            let ruling = behind_unsignalled(pi, outstanding, unsignalled, signalled);
            if has_signalled && ruling.owed == Owed::Undecidable { &SEEN_TO_SIGNAL } else { ruling }
        }
        Counters::Mlx5 { .. } => &LAST_SIGNALLED,
        Counters::Posting { .. } => &POSTING,
        Counters::RcVerbs { unsignalled: SIGNAL_NEXT, .. } => &COUNT_HIDDEN,
        Counters::RcVerbs { available, unsignalled } => length.rule_on(i32::from(available) + i32::from(unsignalled)),
        Counters::Ud { psn, acked } if psn.back(1) == acked => &ALL_ACKNOWLEDGED,
        Counters::Ud { .. } => &UNACKNOWLEDGED,
    }
}

/// An RC queue on mlx5 whose last sends asked for no completion.
fn behind_unsignalled(pi: Index, outstanding: u16, unsignalled: u16, signalled: Index) -> &'static Ruling {
    let gap = pi.past(signalled);
    let never_completed = pi.back(outstanding) == Index::BEFORE_FIRST;
    if gap >= outstanding {
        &ONLY_UNSIGNALLED
    } else if gap < unsignalled && unsignalled != SIGNAL_NEXT {
        &NEVER_SIGNALLED
    } else if never_completed && u32::from(pi.0) + LARGEST_SEND <= LARGEST_SEND * u32::from(unsignalled) {
        &MAY_BE_NEW
    } else {
        &EARLIER_SIGNALLED
    }
}

/// Whether a send was signalled between two readings of an RC queue on mlx5. Nothing else changes `sig_pi`.
#[inline(always)]
pub fn has_signalled(before: Counters, after: Counters) -> bool {
    match (before, after) {
        (Counters::Mlx5 { outstanding: 1.., unsignalled: Some(0), .. }, _) => true,
        (Counters::Mlx5 { signalled: Some(was), .. }, Counters::Mlx5 { signalled: Some(is), .. }) => was != is,
        _ => false,
    }
}

/// Whether a DCI has been reset between two readings. UCX does that to one that has failed, which keeps its number.
pub fn was_reset(before: Counters, after: Counters) -> bool {
    let looks_new = matches!(
        after,
        Counters::Mlx5 { pi: Index::BEFORE_FIRST, outstanding: 0, .. }
            | Counters::Posting { pi: Index::BEFORE_FIRST, .. }
    );
    looks_new && before.pi() != after.pi()
}

#[inline(always)]
pub fn position(counters: Counters) -> Position {
    match counters {
        Counters::Mlx5 { pi, outstanding, unsignalled, .. } => {
            Position::Indexed { posted: pi, completed: pi.back(outstanding), unsignalled: unsignalled.unwrap_or(0) }
        }
        Counters::Posting { pi, capacity } => Position::Racing { posted: pi, capacity },
        Counters::RcVerbs { available, unsignalled } => {
            Position::Unindexed { free: available, unsignalled: (unsignalled != SIGNAL_NEXT).then_some(unsignalled) }
        }
        Counters::Ud { psn, acked } => Position::Indexed { posted: psn.back(1), completed: acked, unsignalled: 0 },
    }
}
