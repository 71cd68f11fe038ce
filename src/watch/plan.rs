//! Which queues of a process to read next: suspects, then those last active, then all in turn.

use std::cmp::Reverse;
use std::time::Duration;

use super::Context;
use super::evidence::Trouble;
use super::order::{Extent, LookOrder};
use super::pace::StallNotes;
use super::process::Process;
use super::queue::{Condition, Queue};
use super::rules::Owed;
use super::sample::{Counters, Fault};
use super::stall::{Stall, Standing, Told};
use crate::report::Source;
use crate::units::Time;

/// Queues in one order, which keeps an answer quick.
const LARGEST_ORDER: usize = 256;
/// Stalls of a process that are followed whatever the budget says.
const ALWAYS_FOLLOWED: usize = 8;
/// A producer index that goes exactly round, or a reused address, hides behind at most this many short reads.
const SHORTCUTS: u8 = 24;
/// How often the files are asked to confirm a stuck QP anew, at most.
const RECONFIRM: Duration = Duration::from_secs(5);
/// Where sweeps are far apart for want of budget, only so often is the tree asked whether it still answers.
const LONGEST_UNASKED: Duration = Duration::from_secs(25);
const RETRY_REFUSED: Duration = Duration::from_secs(10);

impl Process {
    pub fn is_readable(&self) -> bool {
        // A mount that is disconnected stays so, but a process that calls `exec` gets a new bridge.
        let dead = self.trouble == Some(Trouble::Disconnected) && self.source() != Some(Source::Bridge);
        self.source().is_some() && !self.cannot_answer() && !dead
    }

    /// The order that is due now, or else when one will be. `share` is its part of the budget.
    pub fn next_look(&mut self, share: f64, context: &Context) -> Result<LookOrder, Option<Time>> {
        if self.pace.busy || !self.is_readable() {
            return Err(None);
        }
        let mostly_direct = context.rules.watch.direct && 2 * self.pace.through_files <= self.queues.len();
        self.pace.period = match self.trouble {
            Some(Trouble::Refused(_)) => RETRY_REFUSED,
            _ => self.pace.look_period(share, context.interval(), mostly_direct),
        };
        let turn = self.pace.routine.map_or(context.now, |last| {
            let due = self.pace.looks.due(last, context.now, self.pace.period, 2 * context.interval());
            context.on_beat(last, (due - last).max(context.interval().min(self.pace.period)))
        });
        // A second look is what starts a stall's clock running, so it must not wait for a long round.
        let second = self.pace.routine.filter(|_| self.pace.new_wait);
        let routine = second.map_or(turn, |last| context.on_beat(last, context.stuck_after() / 2).min(turn));
        let affordable = context.is_check() || self.pace.files.balance >= self.pace.whole_read_cost();
        let catch_up =
            (self.pace.unexamined > 0 && affordable && self.pace.vanished <= self.pace.listed).then_some(context.now);
        let rested = self.pace.ordered.map(|time| time + context.shortest_gap());
        let pressing = catch_up
            .or(self.pace.stalls.urgent.and_then(|urgent| Some(urgent).max(rested)))
            .filter(|_| self.trouble.is_none());
        let due = pressing.map_or(routine, |pressing| pressing.min(routine));
        if due > context.now {
            return Err(Some(due));
        }
        let order = self.compose(routine <= context.now, share, context);
        if routine <= context.now {
            self.pace.routine = Some(context.now);
        }
        if turn <= context.now {
            self.pace.looks.pass();
        }
        (self.pace.busy, self.pace.ordered) = (true, Some(context.now));
        Ok(order)
    }

    pub fn note_stalls(&mut self, context: &Context) {
        if !std::mem::take(&mut self.pace.stale) {
            return;
        }
        let earlier = |a: Option<Time>, b: Option<Time>| a.into_iter().chain(b).min();
        let last_followed = self.last_followed();
        let bursts = self.pace.stalls.stuck || self.pace.stalls.unconfirmed || context.is_check();
        self.pace.stalls = self.stalls().fold(StallNotes::default(), |notes, (queue, stall)| {
            let mut due = self.needs_sample_at(queue, stall, context);
            // Only a burst reads those that wait behind the followed ones, and only once they are ripe.
            if self.waits_on_files(queue, stall) && last_followed.is_some_and(|last| (stall.since, queue.serial) > last)
            {
                due =
                    due.filter(|_| bursts).map(|_| queue.seen + context.stuck_after().saturating_sub(stall.counted()));
            }
            let open = stall.told != Told::Stuck && self.owes(queue) == Some(Owed::Yes);
            StallNotes {
                urgent: earlier(notes.urgent, due),
                open_since: earlier(notes.open_since, open.then_some(stall.since)),
                undecided: notes.undecided || self.is_undecided(queue, stall),
                unconfirmed: notes.unconfirmed || stall.told == Told::Unconfirmed,
                stuck: notes.stuck || stall.told == Told::Stuck,
            }
        });
    }

    fn waits_on_files(&self, queue: &Queue, stall: &Stall) -> bool {
        !queue.notes.swept && stall.doubted == 0 && self.is_undecided(queue, stall)
    }

    /// The youngest stall that is followed through its files, if others have to wait.
    fn last_followed(&self) -> Option<(Time, u64)> {
        let waiting = self.stalls().filter(|(queue, stall)| self.waits_on_files(queue, stall));
        let mut ages: Vec<_> = waiting.map(|(queue, stall)| (stall.since, queue.serial)).collect();
        (ages.len() > ALWAYS_FOLLOWED).then(|| *ages.select_nth_unstable(ALWAYS_FOLLOWED - 1).1)
    }

    /// When a stall must be read again, ahead of its turn, to be decided on time.
    fn needs_sample_at(&self, queue: &Queue, stall: &Stall, context: &Context) -> Option<Time> {
        if matches!(queue.condition, Condition::Failed(_)) {
            return None;
        }
        if stall.doubted > 0 {
            return (stall.told == Told::Stuck || stall.is_worth_a_trace())
                .then_some(queue.seen)
                .filter(|_| stall.held < queue.seen);
        }
        if !self.is_undecided(queue, stall) {
            return None;
        }
        let left = context.stuck_after().saturating_sub(stall.counted());
        let usual = queue.seen + left / stall.samples_missing().max(1);
        match (stall.standing, stall.run_continues_at(context.stuck_after()).filter(|_| !self.pace.stalls.stuck)) {
            (Standing::Pending, _) if !context.is_check() => None,
            (_, Some(next)) if left.is_zero() && stall.samples_missing() == 0 => Some(next),
            (_, next) => Some(next.map_or(usual, |next| next.min(usual))),
        }
    }

    /// Whether more samples can change what is said of it.
    pub fn is_undecided(&self, queue: &Queue, stall: &Stall) -> bool {
        let decided = matches!(
            (stall.told, stall.standing),
            (Told::Stuck, _)
                | (_, Standing::Unpolled)
                | (Told::Unconfirmed, Standing::Pending | Standing::Unconfirmed(_))
        );
        !decided && self.owes(queue) == Some(Owed::Yes)
    }

    pub fn owes(&self, queue: &Queue) -> Option<Owed> {
        queue.ruling(&self.iface_of(queue).length).map(|ruling| ruling.0)
    }

    fn compose(&mut self, routine: bool, share: f64, context: &Context) -> LookOrder {
        let (now, pace) = (context.now, &self.pace);
        // A stall that ends may have been closed, which only the tree shows.
        let ending = self
            .stalls()
            .any(|(queue, stall)| stall.doubted > 0 && self.needs_sample_at(queue, stall, context).is_some());
        // After a queue has vanished under a read, nothing is read in its turn until a new listing.
        let paused = pace.vanished > pace.listed;
        let between_listings = pace.listing_period(share, context.interval());
        let least = pace.back_off.max(2 * context.interval());
        let pace = &mut self.pace;
        let listing_due = match pace.vanished.filter(|_| paused) {
            Some(vanished) => Some(vanished + least),
            None => pace.listed.map(|time| {
                let wait = pace.listings.due(time, now, between_listings, least) - time;
                // Listings ride on routine looks, so the nearest one takes it.
                context.on_beat(time, wait.saturating_sub(pace.period / 2).max(least))
            }),
        };
        let its_turn = routine && Some(now) >= listing_due;
        let list = its_turn || ending && pace.back_off.is_zero();
        if its_turn && !paused {
            pace.listings.pass();
        }

        let mut reads = self.pressing_reads(routine, context);
        // Its first queues may all need their files, and the savings must be there for them.
        let part = if self.queues.is_empty() { 1.0 } else { self.pace.through_files as f64 / self.queues.len() as f64 };
        self.pace.files.earn(now, self.pace.files_rate(share, part), self.pace.whole_read_cost());
        if (routine || self.pace.unexamined > 0) && (list || !paused) {
            // A process that looks hung has no work to disturb.
            let hung = self.pace.stalls.stuck && self.traffic.is_none_or(|time| now - time >= context.stuck_after());
            let afforded = if context.is_check() { f64::MAX } else { self.pace.files.balance / self.pace.queue_cost.0 };
            let turns = self.reads_in_turn(routine, list, hung, afforded as usize, context);
            let (pressing, mut spent) = (reads.len(), 0.0);
            for at in turns {
                if (hung || spent < afforded) && !reads[..pressing].iter().any(|read| read.0 == at) {
                    let extent = self.extent(at);
                    spent += f64::from(extent.weight());
                    reads.push((at, extent));
                }
            }
        }
        let ping = self.pace.period <= context.stuck_after() / 2 || now - self.pace.asked >= LONGEST_UNASKED;
        let memory_only = !ping && !list && reads.is_empty() && self.pace.through_files < self.queues.len();
        if !memory_only {
            self.pace.asked = now;
        }
        LookOrder {
            memory_only,
            list,
            direct: context.rules.watch.direct,
            sweep: routine || !self.stalled.is_empty(),
            gauges: self.gauges(list),
            reads,
        }
    }

    /// The stalls that need their files read, whatever the budget says.
    fn pressing_reads(&self, routine: bool, context: &Context) -> Vec<(u32, Extent)> {
        let any_stuck = self.pace.stalls.stuck || self.pace.stalls.unconfirmed;
        let mut pressing: Vec<_> = self
            .stalled
            .iter()
            .filter_map(|&at| {
                let queue = &self.queues[at as usize];
                let stall = queue.stall.as_deref()?;
                let ripe = stall.counted() + (context.now - stall.held) >= context.stuck_after();
                let heard = stall.standing != Standing::Pending;
                let urgency = match self.is_undecided(queue, stall) {
                    _ if stall.doubted > 0 && (!queue.notes.swept || stall.is_worth_a_trace()) => 0,
                    true if !queue.notes.swept => u8::from(!ripe),
                    true if heard && ripe => 0,
                    // Once early on, for its number and to know that it is no freed endpoint.
                    true if heard && stall.confirmed.is_none() && stall.is_worth_a_trace() => 1,
                    false
                        if routine
                            && stall.told == Told::Stuck
                            && (!queue.notes.swept || context.now - queue.notes.files_read >= RECONFIRM) =>
                    {
                        2
                    }
                    _ => return None,
                };
                Some((urgency, if urgency == 2 { queue.notes.files_read } else { stall.since }, queue.serial, at))
            })
            .collect();
        pressing.sort_unstable();
        let burst = if any_stuck || context.is_check() {
            pressing.partition_point(|read| read.0 == 0).min(LARGEST_ORDER)
        } else {
            0
        };
        let followed = if pressing.first().is_some_and(|read| read.0 == 2) { 1 } else { ALWAYS_FOLLOWED };
        pressing.into_iter().take(burst.max(followed)).map(|read| (read.3, Extent::Whole)).collect()
    }

    /// The queues whose files have gone unread for longest, weighted by how likely they are to matter.
    fn reads_in_turn(&self, routine: bool, listing: bool, hung: bool, afforded: usize, context: &Context) -> Vec<u32> {
        if afforded == 0 && !hung {
            return Vec::new();
        }
        let wary = !self.pace.back_off.is_zero() && !listing;
        let mut turns = Vec::new();
        for (at, queue) in (0..).zip(&self.queues) {
            let age = context.now - queue.notes.files_read;
            let waits = || {
                self.owes(queue) == Some(Owed::Yes)
                    && queue.stall.as_ref().is_none_or(|stall| self.is_undecided(queue, stall))
            };
            let weight = match queue.condition {
                Condition::Unexamined => 1 << 30,
                Condition::Failed(Fault::Vanished | Fault::BadName) => continue,
                _ if queue.notes.swept && wary && !queue.notes.established => continue,
                _ if queue.notes.swept && queue.number.is_none() && queue.last.is_some_and(|last| !last.is_ud()) => {
                    1 << 10
                }
                // Any read can overlap the endpoint's teardown, so none is made of what memory shows.
                _ if !routine || queue.notes.swept => continue,
                Condition::Slipped => 1 << 10,
                _ if !queue.moving && waits() => 1 << 10,
                _ if wary && !queue.notes.established => continue,
                _ if queue.moving => 3,
                _ if context.is_check() && age < context.stuck_after() / 4 => continue,
                _ => 1,
            };
            turns.push((Reverse(weight * (1 + age.as_millis() as u64).min(1 << 30)), at, weight > 1));
        }
        let wanted =
            if hung { afforded.max(turns.iter().filter(|turn| turn.2).count()) } else { afforded }.min(LARGEST_ORDER);
        if wanted < turns.len() {
            turns.select_nth_unstable(wanted);
            turns.truncate(wanted);
        }
        turns.sort_unstable();
        turns.into_iter().map(|turn| turn.1).collect()
    }

    /// The fewest files that can decide a queue.
    fn extent(&mut self, at: u32) -> Extent {
        let settled = self.owes(&self.queues[at as usize]) == Some(Owed::No);
        let queue = &mut self.queues[at as usize];
        // Staggered, so that the whole reads of a process do not all fall in one round.
        let whole = queue.notes.shortcuts >= SHORTCUTS + (at % u32::from(SHORTCUTS)) as u8;
        let whole = whole || queue.notes.swept || queue.stall.is_some() || queue.condition != Condition::Readable;
        queue.notes.shortcuts = if whole { 0 } else { queue.notes.shortcuts + 1 };
        match queue.last.and_then(Counters::pi) {
            _ if whole => Extent::Whole,
            Some(pi) => Extent::Since { pi, settled },
            None => Extent::Counters,
        }
    }

    /// The verbs interfaces whose queue length `cq_available` might settle now.
    fn gauges(&self, listing: bool) -> Vec<u32> {
        let wanted = (0..).zip(&self.ifaces).filter(|(_, iface)| {
            let queues = &self.queues[iface.queues.clone()];
            let suspect = |queue: &Queue| {
                queue
                    .stall
                    .as_ref()
                    .is_some_and(|stall| stall.standing != Standing::Pending && self.is_undecided(queue, stall))
            };
            let open = iface.length.is_default().is_none_or(|default| !default && listing);
            iface.verbs
                && queues.iter().all(|queue| !queue.moving && queue.last.is_some())
                && (open || queues.iter().any(suspect))
        });
        wanted.map(|(at, _)| at).collect()
    }
}
