//! One process: its queues, whether it answers, and what it was last seen doing.

use std::time::Duration;

use super::Context;
use super::evidence::{Access, Facts, ProcId, Trouble};
use super::kernel::KernelView;
use super::length::QueueLength;
use super::pace::Pace;
use super::queue::Queue;
use super::readings::ActivityReading;
use super::rules::Owed;
use super::stall::{Stall, Standing, Told};
use crate::report::event::DeviceUser;
use crate::report::{Activity, EventKind, Source};
use crate::units::Time;

/// A process that dies of a transport error takes up to this long to end.
const DYING: Duration = Duration::from_secs(3);

pub struct Process {
    pub facts: Facts,
    pub ifaces: Vec<Interface>,
    pub queues: Vec<Queue>,
    /// Positions of the queues that have a stall.
    pub stalled: Vec<u32>,
    pub trouble: Option<Trouble>,
    /// Since when it has had trouble, and whether it has lived on for too long to be exiting.
    pub troubled: Option<(Time, bool)>,
    pub silent: bool,
    /// When its tree last answered.
    pub answered: Option<Time>,
    /// It has been out of sight since then.
    pub interrupted: bool,
    pub told_unresponsive: bool,
    /// Its job is suspended, or may be about to be, which is no news.
    pub hushed_until: Time,
    pub fallback: Option<String>,
    pub activity: Option<(Time, ActivityReading)>,
    pub worked: Option<Time>,
    pub traffic: Option<Time>,
    /// Since then, all its traffic may have been requests for credits.
    pub traffic_doubted: Option<Time>,
    /// When a DC endpoint of its last asked for credits.
    pub credits_requested: Option<Time>,
    pub workers: usize,
    /// Its tree may leave a queue out.
    pub may_lack_a_queue: bool,
    /// When it was found, unless the first search found it.
    pub appeared: Option<Time>,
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
    pub fn new(id: ProcId, facts: Facts, appeared: Option<Time>) -> Self {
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
            hushed_until: Time::default(),
            fallback: None,
            activity: None,
            worked: None,
            traffic: None,
            traffic_doubted: None,
            credits_requested: None,
            workers: 0,
            may_lack_a_queue: false,
            appeared,
            progress: 0,
            kernel: KernelView::default(),
            pace: Pace::new(id),
        }
    }

    pub fn source(&self) -> Option<Source> {
        match self.facts.access {
            Access::Tree { source, .. } => Some(source),
            _ => None,
        }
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

    pub fn as_device_user(&self) -> DeviceUser {
        let Facts { pid, owner, command, rank, .. } = self.facts.clone();
        DeviceUser { pid, owner, command, rank }
    }

    pub fn stalls(&self) -> impl Iterator<Item = (&Queue, &Stall)> {
        let queues = self.stalled.iter().filter_map(|&at| self.queues.get(at as usize));
        queues.filter_map(|queue| Some((queue, queue.stall.as_deref()?)))
    }

    pub fn update(&mut self, facts: Facts, context: &mut Context) {
        if facts.access != self.facts.access {
            (self.trouble, self.troubled, self.pace) = (None, None, self.pace.restarted());
        }
        if facts.stopped && !self.facts.stopped && facts.owner.job.is_some() {
            self.hushed_until = context.now + context.interval() / 4;
        }
        self.facts = facts;
        self.review_visibility(context);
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

    /// Tells of the end of a queue that was stuck, or had been suspect for seconds.
    pub fn part_with(&self, queue: &Queue, exited: bool, context: &mut Context) {
        if let Some(stall) = queue.drained.as_deref().filter(|_| queue.told() == Told::Nothing) {
            // UCX closes a failed endpoint at once, if the process survives the error at all.
            let failed = stall.told == Told::Unconfirmed && context.now - stall.held <= 2 * DYING;
            return context.tell_of_queue(if failed { EventKind::Lost } else { EventKind::Gone }, self, queue, stall);
        }
        let Some(stall) = queue.stall.as_deref() else { return };
        let owed = queue.ruling(&self.iface_of(queue).length).is_some_and(|ruling| ruling.0 == Owed::Yes);
        // Memory that holds still may be that of an endpoint which was closed in good order.
        let seen_alive = exited || stall.confirmed.is_some_and(|time| time > stall.since);
        // Otherwise this may be a last compute phase, and an ordinary end.
        let polled = match stall.standing {
            Standing::Pending => {
                self.activity.as_ref().is_some_and(|(time, reading)| *time > stall.since && reading.polls_ucx())
            }
            standing => matches!(standing, Standing::Confirmed(_)) || stall.told == Told::Unconfirmed,
        };
        // A process that is dying of the error no longer polls.
        let dying = stall.suspected.is_some_and(|(time, _)| context.now - time <= DYING);
        if stall.told == Told::Stuck {
            context.tell_of_queue(EventKind::Gone, self, queue, stall);
        } else if owed && seen_alive && (dying || polled && stall.is_worth_a_trace()) {
            context.tell_of_queue(EventKind::Lost, self, queue, stall);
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
