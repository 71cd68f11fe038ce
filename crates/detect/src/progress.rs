//! What has happened to a queue between two of its positions.

use model::observation::Position::{self, Indexed, Racing, Unindexed};
use model::units::Index;

/// This many unsignalled sends can come between two samples of a stalled queue, as keepalives.
const KEEPALIVES_BETWEEN_SAMPLES: i32 = 2;
/// A library signals a send by itself after at least this many that were not.
const LONGEST_UNSIGNALLED_RUN: u16 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing completed. A keepalive may have been posted.
    Still,
    /// Sends were posted, and the positions do not show whether any completed.
    Posted,
    Completed,
}

#[inline(always)]
pub fn step(before: Position, after: Position) -> Step {
    match (before, after) {
        (Unindexed { free: had, unsignalled: was }, Unindexed { free: has, unsignalled: is }) => {
            let taken = i32::from(had) - i32::from(has);
            let all_unsignalled = match (was, is) {
                (Some(was), Some(is)) => i32::from(is) - i32::from(was) == taken,
                (_, is) => is.is_none(),
            };
            match taken {
                0..=KEEPALIVES_BETWEEN_SAMPLES if all_unsignalled => Step::Still,
                1.. => Step::Posted,
                _ => Step::Completed,
            }
        }
        // A queue cannot hold more than its capacity, so posting beyond that proves completions.
        (_, Racing { posted, capacity }) => match before.completed().or(before.posted()) {
            Some(mark) if posted.past(mark) <= capacity => Step::Posted,
            _ => Step::Completed,
        },
        (Racing { .. }, _) => Step::Posted,
        _ if before.completed() == after.completed() => Step::Still,
        _ => Step::Completed,
    }
}

/// Whether a reliable queue has ever had a send.
#[inline(always)]
pub fn was_used(position: Position) -> bool {
    match position {
        Indexed { posted, .. } | Racing { posted, .. } => posted != Index::BEFORE_FIRST,
        Unindexed { unsignalled, .. } => unsignalled != Some(0),
    }
}

/// How much was posted, at the least.
#[inline(always)]
pub fn posts(before: Position, after: Position) -> u16 {
    match (before, after) {
        (Unindexed { free: had, unsignalled: was }, Unindexed { free: has, unsignalled: is }) => {
            let (was, is) = (was.unwrap_or(u16::MAX), is.unwrap_or(u16::MAX));
            // The keepalive that is signalled in its turn gives all the room back at once.
            if is == 0 && was >= LONGEST_UNSIGNALLED_RUN { 1 } else { had.abs_diff(has).max(was.abs_diff(is)) }
        }
        _ => before.posted().zip(after.posted()).map_or(0, |(before, after)| after.past(before)),
    }
}

/// Whether a queue has got beyond the sends that it was `stalled` on. Completing those shows nothing, as a
/// queue that fails completes them too, with errors.
pub fn has_done_new_work(stalled: Position, now: Position) -> bool {
    match (stalled, now) {
        // Closing a failed queue posts one signalled send, which leaves the count at 0.
        (Unindexed { unsignalled: was, .. }, Unindexed { unsignalled: is, .. }) => is != was && is > Some(0),
        (_, Racing { .. }) => step(stalled, now) == Step::Completed,
        (Indexed { posted, completed, .. }, Indexed { completed: now, .. }) => {
            now.past(completed) > posted.past(completed)
        }
        _ => false,
    }
}
