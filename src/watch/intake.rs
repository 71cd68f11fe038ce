//! A reader's look at a process, taken into that process's queues.

use std::collections::HashMap;
use std::time::Duration;

use super::Context;
use super::evidence::{Iface, LastSend, Look, Name, Trouble};
use super::length::Credits;
use super::process::{Interface, Process};
use super::queue::{Condition, Queue};
use super::rules::SIGNAL_NEXT;
use super::sample::{Counters, Fault, Reading};
use super::stall::Told;
use crate::report::{EventKind, Method, Source};
use crate::units::Time;

/// A blocked DC endpoint asks for credits every 5 s, so its DCI is seen to rest for at least this long in between.
const CREDIT_REQUEST_PAUSE: Duration = Duration::from_secs(3);

impl Process {
    pub fn take_look(&mut self, look: &Look, context: &mut Context) {
        (self.silent, self.trouble) = (false, look.trouble.clone());
        if look.trouble.is_none() {
            self.excuse_interruption(context.now);
            self.fallback.clone_from(&look.fallback);
            // Plain files are not refreshed by UCX.
            self.may_lack_a_queue = look.may_lack_a_queue && self.source() != Some(Source::Directory);
            if look.listed {
                self.workers = look.workers;
            }
            let mut vanished = look.listing.as_ref().is_some_and(|listing| self.relist(listing, context));
            vanished |= self.take_samples(look, context) || look.churning;
            self.learn_lengths(&look.gauges);
            self.answered = Some(context.now);
            self.take_stock(context);
            self.note_look(look, vanished, context);
            self.judge(context);
        } else if look.trouble == Some(Trouble::Unmounted) {
            self.end(context);
        }
        self.review_visibility(context);
    }

    /// A process that was stopped could not poll, and needs a moment to catch up.
    fn excuse_interruption(&mut self, now: Time) {
        if let Some(since) = self.answered.filter(|_| std::mem::take(&mut self.interrupted)) {
            for queue in &mut self.queues {
                match &mut queue.stall {
                    Some(stall) if stall.told != Told::Stuck => stall.excuse(since, now),
                    None if queue.condition == Condition::Readable => queue.condition = Condition::Slipped,
                    _ => {}
                }
            }
        }
    }

    /// Carries what is known over to a new listing, and says whether anything has gone.
    fn relist(&mut self, listing: &[Iface], context: &mut Context) -> bool {
        let places: HashMap<&str, u32> = (0..).zip(&self.ifaces).map(|(at, iface)| (iface.dir.as_str(), at)).collect();
        let mut known: HashMap<(u32, Name), Queue> =
            self.queues.drain(..).map(|queue| ((queue.iface, queue.name.clone()), queue)).collect();
        let mut ifaces = Vec::with_capacity(listing.len());
        let mut queues = Vec::with_capacity(listing.iter().map(|iface| iface.queues.len()).sum());
        let mut kept = 0;
        for (at, listed) in (0..).zip(listing) {
            let was = places
                .get(listed.dir.as_str())
                .copied()
                .filter(|&was| self.ifaces[was as usize].device == listed.device);
            let start = queues.len();
            for name in &listed.queues {
                queues.push(match was.and_then(|was| known.remove(&(was, name.clone()))) {
                    Some(mut queue) => {
                        (queue.iface, queue.notes.established) = (at, true);
                        queue
                    }
                    None => {
                        let mut queue = Queue::new(name.clone(), at, context.next_serial());
                        queue.unproven = self.answered.is_none();
                        queue
                    }
                });
            }
            let old = was.map(|was| &self.ifaces[was as usize]);
            kept += usize::from(old.is_some());
            ifaces.push(Interface {
                dir: listed.dir.clone(),
                device: listed.device.clone(),
                queues: start..queues.len(),
                length: old.map(|old| old.length.clone()).unwrap_or_default(),
                verbs: false,
                advanced: old.and_then(|old| old.advanced),
            });
        }
        let mut closed: Vec<_> = known.into_values().collect();
        closed.sort_by_key(|queue| queue.serial);
        closed.iter().for_each(|queue| self.part_with(queue, false, context));
        let vanished = !closed.is_empty() || kept < self.ifaces.len();
        (self.ifaces, self.queues) = (ifaces, queues);
        vanished
    }

    /// Says whether a queue turned out to have been closed.
    fn take_samples(&mut self, look: &Look, context: &mut Context) -> bool {
        let now = context.now;
        let active_since = now.0.checked_sub(context.grace().as_nanos().div_ceil(1_000_000) as u64).map(Time);
        let last_sends: HashMap<_, _> = look.last_sends.iter().copied().collect();
        let mut vanished = false;
        // What had vanished and is listed again is a new queue at the old address.
        for queue in self
            .queues
            .iter_mut()
            .take_while(|_| look.listed)
            .filter(|queue| queue.condition == Condition::Failed(Fault::Vanished))
        {
            queue.condition = Condition::Unexamined;
        }
        if look.swept {
            self.queues.iter_mut().for_each(|queue| queue.notes.swept = false);
        }
        for sample in &look.samples {
            let at = sample.queue as usize;
            let Some(queue) = self.queues.get(at) else { continue };
            let established = queue.notes.established;
            if queue.is_ended_by(sample) {
                self.part_with(queue, false, context);
                self.queues[at] = Queue::new(queue.name.clone(), queue.iface, context.next_serial());
            }
            // Among queues that are known to come and go, a young one's end is no news.
            vanished |=
                sample.reading == Reading::Failed(Fault::Vanished) && (established || self.pace.back_off.is_zero());
            let queue = &mut self.queues[at];
            let iface = &mut self.ifaces[queue.iface as usize];
            let was_resting = queue.still && now - queue.posted >= CREDIT_REQUEST_PAUSE;
            let outcome = queue.take(now, sample, &iface.length, active_since);
            match sample.method {
                Method::Direct => queue.notes.swept = true,
                Method::Vfs => queue.notes.files_read = now,
            }
            iface.verbs |= queue.last.is_some_and(Counters::is_verbs);
            if outcome.completed {
                self.progress += 1;
                // UCX's own thread handles UD's acknowledgements.
                if !queue.last.is_some_and(Counters::is_ud) {
                    iface.advanced = Some(now);
                }
            }
            match last_sends.get(&sample.queue) {
                Some(LastSend::CreditRequest) => self.credits_requested = Some(now),
                _ if !outcome.traffic => {}
                Some(LastSend::Unreadable) if was_resting => {
                    self.traffic = Some(now);
                    self.traffic_doubted.get_or_insert(now);
                }
                _ => (self.traffic, self.traffic_doubted) = (Some(now), None),
            }
            if let Some(stall) = outcome.recovered {
                context.tell_of_queue(EventKind::Recovered, self, &self.queues[at], &stall);
            }
        }
        vanished
    }

    fn learn_lengths(&mut self, gauges: &[(u32, i32)]) {
        for (at, iface) in (0..).zip(&mut self.ifaces).filter(|(_, iface)| iface.verbs) {
            let credits = self.queues[iface.queues.clone()].iter().map(|queue| match (queue.condition, queue.last) {
                (Condition::Readable, Some(Counters::Verbs { available, unsignalled })) => {
                    let counted = if unsignalled == SIGNAL_NEXT { 0 } else { i32::from(unsignalled) };
                    Some(Credits { available, still_sum: queue.still.then_some(i32::from(available) + counted) })
                }
                _ => None,
            });
            iface.length.learn(credits, gauges.iter().find(|gauge| gauge.0 == at).map(|gauge| gauge.1));
        }
    }
}
