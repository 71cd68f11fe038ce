//! Which node has the one turn of a `once_per_job` action, as this node has been told.

use std::collections::{BTreeMap, VecDeque};

/// Beyond this, a user's oldest is forgotten.
const MOST_FOR_A_USER: usize = 256;

/// By uid: each turn's name, and its holder.
#[derive(Default)]
pub struct Turns(BTreeMap<u32, VecDeque<(String, String)>>);

impl Turns {
    /// Gives the holder, which is `host` unless another was first.
    pub fn take(&mut self, uid: u32, turn: String, host: String) -> String {
        if let Some(holder) = self.holder(uid, &turn) {
            return holder;
        }
        let turns = self.0.entry(uid).or_default();
        turns.truncate(MOST_FOR_A_USER - 1);
        turns.push_front((turn, host.clone()));
        host
    }

    pub fn holder(&self, uid: u32, turn: &str) -> Option<String> {
        self.0.get(&uid)?.iter().find(|(name, _)| name == turn).map(|(_, holder)| holder.clone())
    }

    pub fn release(&mut self, uid: u32, turn: &str) {
        if let Some(turns) = self.0.get_mut(&uid) {
            turns.retain(|(name, _)| name != turn);
        }
    }
}
