//! Whether a queue owes a completion, and whether it has moved. `docs/verdicts.md` derives these.

use super::length::QueueLength;
use super::sample::Counters;
use crate::units::Index;

/// In `unsignaled`, this is no count: it marks that the next send must be signalled.
pub const SIGNAL_NEXT: u16 = u16::MAX;
/// A send takes up to this many blocks of an mlx5 queue.
const LARGEST_SEND: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owed {
    No,
    Yes,
    Undecidable,
}

/// The rule that decides, in the words that `explain` and `reason` use.
pub type Ruling = (Owed, &'static str);

#[inline(always)]
pub fn owed(counters: Counters, length: &QueueLength) -> Ruling {
    match counters {
        Counters::Mlx5 { outstanding: 0, .. } => (Owed::No, "nothing is outstanding"),
        Counters::Mlx5 { pi, outstanding, unsignalled: Some(unsignalled), signalled: Some(signalled) } => {
            behind_unsignalled(pi, outstanding, unsignalled, signalled)
        }
        Counters::Mlx5 { .. } => (Owed::Yes, "the last send is signalled and has not completed"),
        Counters::Posting { .. } => (Owed::Undecidable, "sends are posted faster than the counters can be read"),
        Counters::Verbs { unsignalled: SIGNAL_NEXT, .. } => {
            (Owed::Undecidable, "completion credits ran low, which hides the count of unsignalled sends")
        }
        Counters::Verbs { available, unsignalled } => length.rule_on(i32::from(available) + i32::from(unsignalled)),
        Counters::Ud { psn, acked } if psn.back(1) == acked => (Owed::No, "every packet is acknowledged"),
        Counters::Ud { .. } => (Owed::Yes, "a packet is not acknowledged"),
    }
}

/// An RC queue on mlx5 whose last sends asked for no completion.
fn behind_unsignalled(pi: Index, outstanding: u16, unsignalled: u16, signalled: Index) -> Ruling {
    let gap = pi.past(signalled);
    let never_completed = pi.back(outstanding) == Index::BEFORE_FIRST;
    if gap >= outstanding {
        (Owed::No, "only unsignalled sends are outstanding, and they get no completion")
    } else if gap < unsignalled && unsignalled != SIGNAL_NEXT {
        (Owed::No, "no send was ever signalled, and unsignalled ones get no completion")
    } else if never_completed && u32::from(pi.0) + LARGEST_SEND <= LARGEST_SEND * u32::from(unsignalled) {
        (Owed::Undecidable, "a new queue that never signalled a send shows the same counters as one that waits")
    } else {
        (Owed::Yes, "a signalled send is outstanding, with unsignalled ones behind it")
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

/// Whether the last sends asked for no completion, so that nothing in the queue would show their loss.
pub fn ends_unsignalled(counters: Counters) -> bool {
    matches!(counters, Counters::Mlx5 { unsignalled: Some(1..), .. } | Counters::Verbs { unsignalled: 1.., .. })
}

/// Whether a queue has got beyond the sends that it was `stalled` on. Completing those shows nothing, as a
/// queue that fails completes them too, with errors.
pub fn has_done_new_work(stalled: Counters, now: Counters) -> bool {
    match (stalled, now) {
        // Closing a failed endpoint posts one signalled send.
        (Counters::Verbs { unsignalled: was, .. }, Counters::Verbs { unsignalled: is, .. }) => {
            ![was, 0, SIGNAL_NEXT].contains(&is)
        }
        (_, Counters::Posting { .. }) => step(stalled, now) == Step::Completed,
        _ => match (stalled.ci(), stalled.pi(), now.ci()) {
            (Some(ci), Some(pi), Some(now)) => now.past(ci) > pi.past(ci),
            _ => false,
        },
    }
}

/// What happened between two readings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing completed. A keepalive may have been posted.
    Still,
    /// Sends were posted, and the readings do not show whether any completed.
    Posted,
    Completed,
}

#[inline(always)]
pub fn step(before: Counters, after: Counters) -> Step {
    use Counters::{Posting, Verbs};
    let still_if = |still| if still { Step::Still } else { Step::Completed };
    match (before, after) {
        (Verbs { available: had, unsignalled: was }, Verbs { available: has, unsignalled: is }) => {
            let taken = i32::from(had) - i32::from(has);
            let all_unsignalled = is == SIGNAL_NEXT || i32::from(is) - i32::from(was) == taken;
            match taken {
                0..=2 if all_unsignalled => Step::Still,
                1.. => Step::Posted,
                _ => Step::Completed,
            }
        }
        // A queue cannot hold more than its capacity, so posting beyond that proves completions.
        (_, Posting { pi, capacity }) => match before.ci().or(before.pi()) {
            Some(mark) if pi.past(mark) <= capacity => Step::Posted,
            _ => Step::Completed,
        },
        (Posting { .. }, _) => Step::Posted,
        _ => still_if(before.ci() == after.ci()),
    }
}

/// How many sends or blocks were posted between two readings, at the least.
#[inline(always)]
pub fn posts(before: Counters, after: Counters) -> u16 {
    match (before, after) {
        (Counters::Verbs { available: had, unsignalled: was }, Counters::Verbs { available: has, unsignalled: is }) => {
            // The keepalive that is signalled in its turn gives all credits back at once.
            if is == 0 && was >= 64 { 1 } else { had.abs_diff(has).max(was.abs_diff(is)) }
        }
        _ => before.pi().zip(after.pi()).map_or(0, |(before, after)| after.past(before)),
    }
}
