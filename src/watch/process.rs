//! One process: its queues, whether it answers, and what it was last seen doing.

use std::collections::HashMap;

use super::Context;
use super::evidence::{Access, Facts, Iface, Look, Name, Trouble};
use super::kernel::KernelView;
use super::length::{Credits, QueueLength};
use super::pace::Pace;
use super::queue::{Condition, Queue};
use super::readings::ActivityReading;
use super::rules::{Owed, SIGNAL_NEXT};
use super::sample::{Counters, Fault, Reading};
use super::stall::{Stall, Standing, Told};
use crate::report::{Activity, EventKind, Source, Visibility};
use crate::units::Time;

/// A process takes its tree down as it exits, and may be seen for this long after.
const LONGEST_EXIT: std::time::Duration = std::time::Duration::from_secs(3);

pub struct Process {
    pub facts: Facts,
    pub ifaces: Vec<Interface>,
    pub queues: Vec<Queue>,
    /// Positions of the queues that have a stall.
    pub stalled: Vec<u32>,
    pub trouble: Option<Trouble>,
    /// Since when it has had trouble, and whether it has lived on for too long to be exiting.
    troubled: Option<(Time, bool)>,
    pub silent: bool,
    /// When its tree last answered.
    pub answered: Option<Time>,
    /// It has been out of sight since then.
    interrupted: bool,
    told_unresponsive: bool,
    pub fallback: Option<String>,
    pub activity: Option<(Time, ActivityReading)>,
    pub worked: Option<Time>,
    pub traffic: Option<Time>,
    pub progress: u64,
    pub kernel: KernelView,
    pub pace: Pace,
}

#[derive(Debug, Default)]
pub struct Interface {
    pub dir: String,
    pub device: Option<String>,
    /// Positions of its queues.
    pub queues: std::ops::Range<usize>,
    pub length: QueueLength,
    pub verbs: bool,
    /// Its last completion that only a progress call can have collected.
    pub advanced: Option<Time>,
}

impl Interface {
    pub fn worker(&self) -> &str {
        self.dir.split("/iface/").next().unwrap_or_default()
    }
}

impl Process {
    pub fn new(facts: Facts) -> Self {
        Self {
            facts,
            ifaces: Vec::new(),
            queues: Vec::new(),
            stalled: Vec::new(),
            trouble: None,
            troubled: None,
            silent: false,
            answered: None,
            interrupted: false,
            told_unresponsive: false,
            fallback: None,
            activity: None,
            worked: None,
            traffic: None,
            progress: 0,
            kernel: KernelView::default(),
            pace: Pace::default(),
        }
    }

    pub fn source(&self) -> Option<Source> {
        match self.facts.access {
            Access::Tree { source, .. } => Some(source),
            _ => None,
        }
    }

    /// Its tree is served by the process itself, which is not running.
    pub fn cannot_answer(&self) -> bool {
        self.facts.stopped && self.source().is_some_and(|source| source != Source::Directory)
    }

    /// With the reason, unless it is observed.
    pub fn visibility(&self) -> (Visibility, Option<&str>) {
        let dead = (Visibility::Stale, Some("the process has exited and left its tree behind"));
        let no_vfs = (Visibility::NoVfs, Some("it runs UCX and publishes no VFS"));
        let unresponsive = |reason| (Visibility::Unresponsive, Some(reason));
        let outlived = self.facts.alive && self.troubled.is_some_and(|troubled| troubled.1);
        match (&self.facts.access, &self.trouble) {
            (_, Some(Trouble::Disconnected)) if outlived && self.facts.ucx => {
                (Visibility::NoVfs, Some("it runs on, and its VFS has been disconnected"))
            }
            (_, Some(Trouble::Unmounted)) if outlived && self.source() != Some(Source::Directory) => (
                Visibility::Denied,
                Some("its tree is not where its mount is listed, or /proc hides it from its own user"),
            ),
            (Access::Stale, _) | (_, Some(Trouble::Disconnected)) => dead,
            (Access::OptedOut(why), _) => (Visibility::OptedOut, Some(why)),
            (Access::Hidden, _) => unresponsive("its files in /proc do not answer"),
            (_, Some(Trouble::Unmounted)) if self.source() != Some(Source::Directory) => dead,
            (Access::Nothing, _) | (_, Some(Trouble::Unmounted)) if self.facts.ucx => no_vfs,
            (Access::Nothing, _) => (Visibility::NoUcx, Some("it uses RDMA through another library")),
            (_, Some(Trouble::Unmounted)) if !self.facts.alive => dead,
            (_, Some(Trouble::Refused(why))) => (Visibility::Denied, Some(why)),
            (_, Some(Trouble::NoReader)) => {
                (Visibility::Denied, Some("its reader was killed or stopped, and will be replaced"))
            }
            _ if self.cannot_answer() => unresponsive("it is stopped"),
            _ if self.silent
                && !self.facts.alive
                && self.answered.is_none()
                && self.source() == Some(Source::Mount) =>
            {
                dead
            }
            _ if self.silent => unresponsive("its VFS does not answer"),
            _ => (Visibility::Observed, None),
        }
    }

    pub fn is_observed(&self) -> bool {
        self.visibility().0 == Visibility::Observed
    }

    pub fn iface_of(&self, queue: &Queue) -> &Interface {
        &self.ifaces[queue.iface as usize]
    }

    /// The devices that it holds or has queues on. One can come twice.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        let in_use =
            self.ifaces.iter().filter(|iface| !iface.queues.is_empty()).filter_map(|iface| iface.device.as_deref());
        self.facts.devices.iter().map(String::as_str).chain(in_use)
    }

    pub fn stalls(&self) -> impl Iterator<Item = (&Queue, &Stall)> {
        let queues = self.stalled.iter().filter_map(|&at| self.queues.get(at as usize));
        queues.filter_map(|queue| Some((queue, queue.stall.as_deref()?)))
    }

    pub fn update(&mut self, facts: Facts, context: &mut Context) {
        if facts.access != self.facts.access {
            (self.trouble, self.troubled, self.pace) = (None, None, self.pace.restarted());
        }
        self.facts = facts;
        self.review_visibility(context);
    }

    /// Tells of a change in whether it answers, and lets go of queues that can never be read again.
    pub fn review_visibility(&mut self, context: &mut Context) {
        self.troubled = self
            .trouble
            .as_ref()
            .map(|_| self.troubled.map_or(context.now, |troubled| troubled.0))
            .map(|since| (since, context.now - since >= LONGEST_EXIT));
        let visibility = self.visibility().0;
        self.interrupted |= visibility != Visibility::Observed;
        match visibility {
            Visibility::Unresponsive if !self.told_unresponsive => {
                self.told_unresponsive = true;
                context.tell_of_process(EventKind::Unresponsive, self);
            }
            Visibility::Observed if self.told_unresponsive && self.answered == Some(context.now) => {
                self.told_unresponsive = false;
                context.tell_of_process(EventKind::Responsive, self);
            }
            Visibility::Stale | Visibility::OptedOut | Visibility::NoVfs => self.end(context),
            _ => {}
        }
    }

    /// The process has exited, or its tree has gone for good.
    pub fn end(&mut self, context: &mut Context) {
        for queue in std::mem::take(&mut self.queues) {
            self.part_with(&queue, true, context);
        }
        self.ifaces.clear();
        self.stalled.clear();
        (self.pace.stale, self.pace.through_files, self.pace.unexamined) = (true, 0, 0);
    }

    fn part_with(&self, queue: &Queue, exited: bool, context: &mut Context) {
        let Some(stall) = queue.stall.as_deref() else { return };
        let owed = queue.ruling(&self.iface_of(queue).length).is_some_and(|ruling| ruling.0 == Owed::Yes);
        // Memory that holds still may be that of an endpoint which was closed in good order.
        let seen_alive = exited || stall.confirmed.is_some_and(|time| time > stall.since);
        if stall.told == Told::Stuck {
            context.tell_of_queue(EventKind::Gone, self, queue, stall);
        } else if owed && seen_alive && stall.is_worth_a_trace() {
            context.tell_of_queue(EventKind::Lost, self, queue, stall);
        }
    }

    pub fn take_look(&mut self, look: &Look, context: &mut Context) {
        (self.silent, self.trouble) = (false, look.trouble.clone());
        if look.trouble.is_none() {
            self.excuse_interruption(context.now);
            self.fallback.clone_from(&look.fallback);
            let mut vanished = look.listing.as_ref().is_some_and(|listing| self.relist(listing, context));
            vanished |= self.take_samples(look, context) || look.churning;
            self.learn_lengths(&look.gauges);
            self.stalled =
                (0..).zip(&self.queues).filter(|(_, queue)| queue.stall.is_some()).map(|(at, _)| at).collect();
            self.answered = Some(context.now);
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
        let (now, grace) = (context.now, context.grace());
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
            let outcome = queue.take(now, sample, &iface.length, grace);
            iface.verbs |= queue.last.is_some_and(Counters::is_verbs);
            if outcome.completed {
                self.progress += 1;
                // UCX's own thread handles UD's acknowledgements.
                if !queue.last.is_some_and(Counters::is_ud) {
                    iface.advanced = Some(now);
                }
            }
            if outcome.traffic {
                self.traffic = Some(now);
            }
            if let Some(stall) = outcome.recovered.filter(|stall| stall.told == Told::Stuck) {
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

    pub fn take_activity(&mut self, reading: &ActivityReading, context: &mut Context) {
        let now = context.now;
        let before = self.activity.replace((now, reading.clone()));
        if reading.works {
            self.worked = Some(now);
        }
        let was_unpolled: Vec<bool> = self.stalls().map(|(_, stall)| stall.standing == Standing::Unpolled).collect();
        self.judge(context);
        let stalls = self.queues.iter_mut().filter_map(|queue| queue.stall.as_deref_mut());
        for (stall, was_unpolled) in stalls.zip(was_unpolled) {
            // The change came at some time between the two readings: give the process all of it.
            if stall.told != Told::Stuck && (was_unpolled || stall.standing == Standing::Unpolled) {
                stall.excuse(before.as_ref().map_or(Time::default(), |before| before.0), now);
            }
        }
    }

    /// Its activity, unless that is from before its last traffic.
    pub fn present_activity(&self) -> Option<Activity> {
        if self.facts.stopped {
            return Some(Activity::Stopped);
        }
        self.present_reading().map(|reading| reading.activity)
    }

    pub fn present_reading(&self) -> Option<&ActivityReading> {
        let (time, reading) = self.activity.as_ref()?;
        let current = Some(*time) >= self.traffic || self.stalls().any(|(_, stall)| stall.since <= *time);
        (current && reading.activity != Activity::Stopped).then_some(reading)
    }
}
