//! When this node asks a quiet job's nodes. Pure: it is told the time.
//!
//! The nodes of a job agree on one that asks without a leader election. Each waits one slot for every node before it.
//! An inquiry reaches all of them and says when the next will come, so the others go on waiting. If two ask at once,
//! the one whose name sorts first goes on.

use std::time::Duration;

use model::units::Time;

/// The pause between inquiries doubles from one slot up to so many.
const LONGEST_PAUSE_IN_SLOTS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// No node is known to have asked.
    Candidate,
    /// Another node asks, and has promised its next inquiry by then.
    Follower {
        promised: Time,
    },
    Leader {
        next: Time,
    },
}

#[derive(Debug)]
pub struct Schedule {
    slot: Duration,
    /// How many of the job's nodes come before this one, once the scheduler has said so.
    place: Option<usize>,
    role: Role,
    pause: Duration,
    is_asking: bool,
}

impl Schedule {
    pub fn new(slot: Duration) -> Self {
        Self { slot, place: None, role: Role::Candidate, pause: slot, is_asking: false }
    }

    /// Starts an inquiry if one is due, and gives the place for which this node has waited.
    /// `overdue` is for how long the job has been quiet here. `guessed_place` is by the numbers of its ranks.
    pub fn start(&mut self, now: Time, overdue: Duration, guessed_place: usize) -> Option<usize> {
        let place = self.place.unwrap_or(guessed_place);
        let wait = self.slot * place as u32;
        let is_due = match self.role {
            Role::Candidate => overdue >= wait,
            // After a suspension every promise has lapsed, and the leader needs a slot to ask again.
            Role::Follower { promised } => now >= promised + wait && overdue >= wait + self.slot,
            Role::Leader { next } => now >= next,
        };
        if self.is_asking || !is_due {
            return None;
        }
        self.is_asking = true;
        self.role = Role::Leader { next: now + self.pause };
        Some(place)
    }

    /// The time from the end of this inquiry to the next.
    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn longest_pause(&self) -> Duration {
        self.slot * LONGEST_PAUSE_IN_SLOTS
    }

    /// The scheduler has this node further back than was guessed, so nobody was asked.
    pub fn finish_too_early(&mut self, place: usize) {
        (self.is_asking, self.place) = (false, Some(place));
        if self.leads() {
            self.role = Role::Candidate;
        }
    }

    /// Says whether the answer is this node's to act on.
    pub fn finish(&mut self, now: Time) -> bool {
        self.is_asking = false;
        if let Role::Leader { next } = &mut self.role {
            *next = now + self.pause;
            self.pause = (self.pause * 2).min(self.longest_pause());
        }
        self.leads()
    }

    /// Takes another node's inquiry. A leader gives way only if that node `has_precedence`.
    pub fn follow(&mut self, promised: Time, has_precedence: bool) {
        if has_precedence || !self.leads() {
            self.role = Role::Follower { promised };
        }
    }

    /// For an action that is due.
    pub fn ask_at_once(&mut self, now: Time) {
        if let Role::Leader { next } = &mut self.role {
            *next = now;
        }
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking
    }

    fn leads(&self) -> bool {
        matches!(self.role, Role::Leader { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: Duration = Duration::from_secs(30);

    /// Plays a job that is quiet on all nodes for `seconds`. An inquiry reaches the others after 2 s and ends after 4.
    /// Gives each inquiry's second and node, and whether that node could act on it.
    fn play(guessed_places: &[usize], is_up: impl Fn(u64, usize) -> bool, seconds: u64) -> Vec<(u64, usize, bool)> {
        let mut nodes: Vec<_> = guessed_places.iter().map(|_| Schedule::new(SLOT)).collect();
        let (mut running, mut inquiries) = (Vec::<(u64, usize)>::new(), Vec::new());
        for second in (0..seconds).step_by(2) {
            let now = Time(second * 1000);
            for &(began, asker) in &running {
                let promised = now + nodes[asker].pause() + SLOT;
                if second == began + 2 {
                    let others = nodes.iter_mut().enumerate().filter(|(node, _)| *node != asker);
                    others.for_each(|(number, node)| node.follow(promised, asker < number));
                } else if second == began + 4 {
                    inquiries.push((began, asker, nodes[asker].finish(now)));
                }
            }
            for (number, node) in nodes.iter_mut().enumerate().filter(|(number, _)| is_up(second, *number)) {
                match node.start(now, Duration::from_secs(second), guessed_places[number]) {
                    Some(place) if place < number => node.finish_too_early(number),
                    Some(_) => running.push((second, number)),
                    None => {}
                }
            }
        }
        inquiries
    }

    #[test]
    fn of_ten_thousand_nodes_one_asks_with_growing_pauses() {
        let inquiries = play(&Vec::from_iter(0..10_000), |_, _| true, 2400);
        assert_eq!(inquiries, [0, 34, 98, 222, 466, 950, 1554, 2158].map(|second| (second, 0, true)));
    }

    #[test]
    fn nodes_whose_ranks_have_no_numbers_go_by_the_schedulers_order() {
        assert!(play(&[0; 100], |_, _| true, 600).iter().all(|(_, node, _)| *node == 0));
    }

    #[test]
    fn the_next_node_takes_over_from_one_that_is_down() {
        let askers = |is_up: &dyn Fn(u64, usize) -> bool| {
            let mut askers: Vec<_> = play(&[0, 1, 2, 3], is_up, 600).iter().map(|(_, node, _)| *node).collect();
            askers.dedup();
            askers
        };
        assert_eq!(askers(&|_, node| node > 1), [2]);
        assert_eq!(askers(&|second, node| node > 0 || second < 100), [0, 1]);
    }

    #[test]
    fn of_two_that_ask_at_once_only_one_acts_and_asks_again() {
        let inquiries = play(&[0, 1], |second, _| second >= 30, 120);
        assert_eq!(inquiries, [(30, 0, true), (30, 1, false), (64, 0, true)]);
    }
}
