//! The node reader's table of the ranks whose calls it watches.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::unwinders::Unwinders;
use model::evidence::ProcId;
use model::need::CallQuestion;
use model::readings::{CallReading, CallSign};
use model::units::Pid;
use node::calls::{self, WatchedRank};
use sys::pool::lock;

/// A rank that could not be located has the reason.
type Entry = (Pid, Result<WatchedRank, String>);

#[derive(Clone, Default)]
pub struct Calls {
    ranks: Arc<Mutex<HashMap<ProcId, Entry>>>,
    unwinders: Unwinders,
}

impl Calls {
    /// Also gives the CPU time that the unwinder took.
    pub fn answer(&self, id: ProcId, pid: Pid, question: CallQuestion) -> (CallReading, Duration) {
        let mut unwinder = self.unwinders.of(pid);
        let is_new = question == CallQuestion::Locate;
        let unwatched = |why: &str| CallReading { is_new, position: None, sign: CallSign::Unwatched(why.into()) };
        // The old breakpoints go before new ones are set.
        let known = lock(&self.ranks).remove(&id).filter(|_| !is_new);
        let (rank, reading) = match (question, known) {
            (CallQuestion::Locate, _) => match calls::locate(pid, &mut unwinder) {
                Ok((rank, reading)) => (Ok(rank), reading),
                Err(why) => (Err(why.clone()), unwatched(&why)),
            },
            (CallQuestion::Check { with_lines }, Some((_, Ok(mut rank)))) => {
                let reading = rank.check(with_lines, &mut unwinder);
                (Ok(rank), reading)
            }
            (_, Some((_, Err(why)))) => (Err(why.clone()), unwatched(&why)),
            (_, None) => return (unwatched("its reader has been replaced"), Duration::ZERO),
        };
        lock(&self.ranks).insert(id, (pid, rank));
        (reading, unwinder.cpu)
    }

    pub fn keep_only(&self, pids: &BTreeSet<Pid>) {
        lock(&self.ranks).retain(|_, (pid, _)| pids.contains(pid));
    }
}
