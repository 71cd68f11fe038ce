//! When a process was last seen to communicate.

use model::observation::LastSend;
use model::units::Time;

#[derive(Default)]
pub struct Traffic {
    last: Option<Time>,
    /// Since then, all its traffic may have been requests for credits.
    doubted_since: Option<Time>,
    credits_requested: Option<Time>,
    /// A reliable queue shows sends, perhaps from before the watching began.
    has_sent: bool,
    /// Grows with its completions, in no exact unit.
    progress: u64,
}

impl Traffic {
    /// Takes sends that were more than keepalives. `after_a_pause`: the queue had rested before, as it does between
    /// two requests for credits.
    pub fn note_sends(&mut self, now: Time, last_send: LastSend, after_a_pause: bool) {
        match last_send {
            LastSend::CreditRequest => return,
            LastSend::Unreadable if after_a_pause => _ = self.doubted_since.get_or_insert(now),
            LastSend::Unreadable | LastSend::Ordinary => self.doubted_since = None,
        }
        self.last = Some(now);
    }

    pub fn note_credit_request(&mut self, now: Time) {
        self.credits_requested = Some(now);
    }

    /// The kernel or a receive queue shows that packets have passed.
    pub fn note_packets(&mut self, now: Time) {
        self.last = Some(now);
        self.progress += 1;
    }

    pub fn note_completion(&mut self) {
        self.progress += 1;
    }

    pub fn note_used_queue(&mut self) {
        self.has_sent = true;
    }

    pub fn has_sent(&self) -> bool {
        self.has_sent
    }

    pub fn last(&self) -> Option<Time> {
        self.last
    }

    pub fn doubted_since(&self) -> Option<Time> {
        self.doubted_since
    }

    pub fn credits_requested(&self) -> Option<Time> {
        self.credits_requested
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }
}
