//! The CPU time that may be spent, in seconds: one token bucket for the node, and a share of it for each user.
//!
//! Every read is charged to both. It may start if either has tokens, so a user can spend what the others leave,
//! and nobody can take another's share.

use std::collections::BTreeMap;

use model::evidence::ProcId;
use model::units::Time;

/// A bucket holds this many seconds of its income.
const BURST: f64 = 300.0;
/// Routine reads leave this part of a bucket for the urgent ones.
const KEPT_FOR_URGENT: f64 = 1.0 / 3.0;
/// Listings may take this part of a user's share even when all else has to wait.
const KEPT_FOR_LISTINGS: f64 = 1.0 / 5.0;
/// Overhead takes this part of the income at most, so that clients who keep the daemon busy cannot stop the sweeps.
const MOST_FOR_OVERHEAD: f64 = 1.0 / 2.0;

/// Most pressing first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Urgent,
    /// A listing within the part that is kept for them. It shows a teardown before a sweep can run into it.
    KeptListing,
    Routine,
    Listing,
}

pub struct Budget {
    /// In cores. `None` is no limit.
    rate: Option<f64>,
    refilled: Time,
    node: TokenBucket,
    shares: BTreeMap<u32, Share>,
    users: BTreeMap<ProcId, u32>,
}

#[derive(Default)]
struct Share {
    all: TokenBucket,
    listings: TokenBucket,
}

/// Counts what has been taken out, so a new one is full at any size.
#[derive(Clone, Copy, Default)]
struct TokenBucket {
    spent: f64,
}

impl TokenBucket {
    fn refill(&mut self, rate: f64, seconds: f64) {
        self.spent = (self.spent - rate * seconds).max(0.0);
    }

    /// Whether more than the part `kept` of it is left.
    fn has_tokens(self, rate: f64, kept: f64) -> bool {
        self.spent < rate * BURST * (1.0 - kept)
    }
}

impl Budget {
    pub fn new(percent: Option<f64>) -> Self {
        let (refilled, node, shares, users) = Default::default();
        Self { rate: percent.map(|percent| percent / 100.0), refilled, node, shares, users }
    }

    pub fn set_percent(&mut self, percent: Option<f64>) {
        let rate = percent.map(|percent| percent / 100.0);
        if std::mem::replace(&mut self.rate, rate) != rate {
            // What was spent under a larger budget is no debt under this one.
            self.node = TokenBucket::default();
            self.shares.values_mut().for_each(|share| *share = Share::default());
        }
    }

    pub fn add_process(&mut self, id: ProcId, user: u32) {
        self.users.insert(id, user);
        self.shares.entry(user).or_default();
    }

    pub fn remove_process(&mut self, id: ProcId) {
        self.users.remove(&id);
        self.shares.retain(|user, _| self.users.values().any(|other| other == user));
    }

    fn share_rate(&self, rate: f64) -> f64 {
        rate / self.shares.len().max(1) as f64
    }

    pub fn refill(&mut self, now: Time) {
        let seconds = (now - std::mem::replace(&mut self.refilled, now)).as_secs_f64();
        let rate = self.rate.unwrap_or_default();
        let share_rate = self.share_rate(rate);
        self.node.refill(rate, seconds);
        for share in self.shares.values_mut() {
            // What a user took of the others' unspent shares is forgiven, beyond one bucket's worth.
            share.all.spent = share.all.spent.min(2.0 * share_rate * BURST);
            share.all.refill(share_rate, seconds);
            share.listings.refill(share_rate * KEPT_FOR_LISTINGS, seconds);
        }
    }

    pub fn allows(&self, user: Option<u32>, priority: Priority) -> bool {
        let (Some(rate), Some(share)) = (self.rate, user.and_then(|user| self.shares.get(&user))) else { return true };
        let share_rate = self.share_rate(rate);
        let kept = if priority == Priority::Urgent { 0.0 } else { KEPT_FOR_URGENT };
        priority == Priority::KeptListing || self.node.has_tokens(rate, kept) || share.all.has_tokens(share_rate, kept)
    }

    pub fn priority_of_listing(&self, user: Option<u32>) -> Priority {
        let is_spent =
            |(rate, share): (f64, &Share)| !share.listings.has_tokens(self.share_rate(rate) * KEPT_FOR_LISTINGS, 0.0);
        let share = user.and_then(|user| self.shares.get(&user));
        if self.rate.zip(share).is_some_and(is_spent) { Priority::Listing } else { Priority::KeptListing }
    }

    pub fn charge_overhead(&mut self, cost: f64, seconds: f64) {
        self.charge(None, Priority::Routine, cost.min(self.rate.unwrap_or_default() * seconds * MOST_FOR_OVERHEAD));
    }

    /// A negative `cost` gives back what was prepaid and not used. What nobody pays for is split among the users.
    pub fn charge(&mut self, user: Option<u32>, priority: Priority, cost: f64) {
        self.node.spent += cost;
        let each = cost / self.shares.len().max(1) as f64;
        match user.and_then(|user| self.shares.get_mut(&user)) {
            None => self.shares.values_mut().for_each(|share| share.all.spent += each),
            Some(share) => {
                share.all.spent += cost;
                if matches!(priority, Priority::KeptListing | Priority::Listing) {
                    share.listings.spent += cost;
                }
            }
        }
    }
}
