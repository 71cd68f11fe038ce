//! The last moments' input, kept so that a stall can be saved with what led up to it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use detect::Detector;
use model::evidence::{Evidence, Facts, ProcId};
use model::units::{Pid, Time};

use crate::watch::Input;

/// Kept beyond `stuck_after`: a sweep's period, and the wait for a process's activity.
const LEAD: Duration = Duration::from_secs(12);
/// A process that has left is kept for this long, as its last events come after that.
const AFTER_LEAVING: Duration = Duration::from_secs(1);
const MOST_ENTRIES: usize = 512;
const MOST_FAILED: usize = 128;
/// Samples kept for each of a process's queues. Beyond it, sweeps in the middle keep only a few suspects.
const SAMPLES_PER_QUEUE: usize = 3;
const LEAST_SAMPLES: usize = 4096;
const MOST_SUSPECTS: usize = 64;

pub type Story = Vec<(Time, Arc<Input>)>;

#[derive(Default)]
pub struct Recent {
    processes: BTreeMap<ProcId, Track>,
    ports: VecDeque<Entry>,
    /// Jobs are judged at each tick, so a replay with fewer would see pauses in their traffic.
    ticks: VecDeque<Entry>,
    entries: u64,
}

#[derive(Clone)]
struct Entry {
    /// The order in which the detector saw it.
    number: u64,
    time: Time,
    input: Arc<Input>,
}

struct Track {
    /// The last from while it lived.
    facts: Facts,
    left: Option<Time>,
    /// Its call and its activity are read seldom, and hold until they are read again: the stack, its lines, the last
    /// check of the call, and the last activity that has left `entries`.
    lasting: [Option<Entry>; 4],
    /// The listing that was in force when `entries` began.
    listing: Option<Entry>,
    entries: VecDeque<Entry>,
    queues: usize,
}

impl Entry {
    fn outline(&self) -> sources::Outline {
        if let Input::Read(_, result) = &*self.input { result.outline() } else { sources::Outline::default() }
    }

    fn keep_only(&mut self, queues: &[u32]) {
        if let Input::Read(_, result) = Arc::make_mut(&mut self.input) {
            result.keep_only(queues);
        }
    }
}

impl Recent {
    /// Takes what the detector has just seen.
    pub fn keep(&mut self, now: Time, input: Input, detector: &Detector) {
        let window = detector.rules().watch.stuck_after.0 + LEAD;
        let has_too_many = |entries: &VecDeque<Entry>| {
            entries.len() > MOST_ENTRIES || entries.front().is_some_and(|entry| now - entry.time > window)
        };
        let push = |entries: &mut VecDeque<Entry>, entry| {
            entries.push_back(entry);
            while has_too_many(entries) {
                entries.pop_front();
            }
        };
        self.entries += 1;
        let input = Arc::new(input);
        let entry = Entry { number: self.entries, time: now, input: input.clone() };
        match &*input {
            Input::Evidence(Evidence::Found(id, facts)) => {
                let (left, lasting, listing, entries, queues) = Default::default();
                let new = || Track { facts: facts.clone(), left, lasting, listing, entries, queues };
                let track = self.processes.entry(*id).or_insert_with(new);
                if facts.alive || !track.facts.alive {
                    track.facts.clone_from(facts);
                }
            }
            Input::Evidence(Evidence::Left(id)) => {
                self.processes.get_mut(id).into_iter().for_each(|it| it.left = Some(now))
            }
            Input::Evidence(Evidence::Call(id, reading)) => {
                let Some(track) = self.processes.get_mut(id) else { return };
                if reading.is_new {
                    track.lasting[..3].fill(None);
                }
                let place = if reading.is_new { 0 } else { 1 + usize::from(reading.position.is_none()) };
                track.lasting[place] = Some(entry);
            }
            Input::Read(id, _)
            | Input::Evidence(Evidence::Silent(id) | Evidence::Activity(id, _) | Evidence::KernelQp(id, ..)) => {
                let Some(track) = self.processes.get_mut(id) else { return };
                track.push(entry, detector.stalled(*id));
                while has_too_many(&track.entries) {
                    track.retire();
                }
            }
            Input::Evidence(Evidence::Ports(_)) => {
                self.processes.retain(|_, track| track.left.is_none_or(|time| now - time < AFTER_LEAVING));
                push(&mut self.ports, entry);
            }
            Input::Evidence(Evidence::Tick) => push(&mut self.ticks, entry),
            // Of a whole device's QPs, a process's recording needs only its own that have failed.
            Input::Evidence(Evidence::DeviceQps(device, qps)) => {
                for (pid, qp) in qps.iter().filter(|(_, qp)| qp.state == "ERR").take(MOST_FAILED) {
                    if let Some((&id, _)) = self.processes.iter().find(|(_, track)| track.facts.pid == *pid) {
                        let failed = Evidence::KernelQp(id, device.clone(), qp.qp_num, Some(qp.clone()));
                        self.keep(now, Input::Evidence(failed), detector);
                    }
                }
            }
            Input::Evidence(_) => {}
        }
    }

    /// All that is kept of some processes, and of the ports, in the order in which it came. Also gives the first pid.
    pub fn story(&self, is_wanted: impl Fn(&Facts) -> bool, now: Time) -> Option<(Pid, Story)> {
        let tracks: Vec<_> = self.processes.iter().filter(|(_, track)| is_wanted(&track.facts)).collect();
        let pid = tracks.first()?.1.facts.pid;
        let kept =
            tracks.iter().flat_map(|(_, it)| it.listing.iter().chain(it.lasting.iter().flatten()).chain(&it.entries));
        let mut entries: Vec<_> = kept.chain(&self.ports).chain(&self.ticks).collect();
        entries.sort_by_key(|entry| entry.number);
        let start = entries.first().map_or(now, |entry| entry.time);
        let told = |time, evidence| (time, Arc::new(Input::Evidence(evidence)));
        let mut story: Vec<_> =
            tracks.iter().map(|(id, it)| told(start, Evidence::Found(**id, it.facts.clone()))).collect();
        story.push(told(start, Evidence::Searched(Vec::new())));
        story.extend(entries.into_iter().map(|entry| (entry.time, entry.input.clone())));
        story.push(told(now, Evidence::Tick));
        Some((pid, story))
    }
}

impl Track {
    fn push(&mut self, entry: Entry, stalled: &[usize]) {
        self.queues = entry.outline().queues.unwrap_or(self.queues);
        self.entries.push_back(entry);
        let samples: usize = self.entries.iter().map(|entry| entry.outline().samples).sum();
        if samples <= LEAST_SAMPLES.max(SAMPLES_PER_QUEUE * self.queues) {
            return;
        }
        // The oldest sweep stays whole, to show each queue as it was before.
        let mut sweeps = self.entries.iter_mut().filter(|entry| entry.outline().samples > 2 * MOST_SUSPECTS);
        if let Some(sweep) = sweeps.nth(1) {
            sweep.keep_only(&stalled.iter().take(MOST_SUSPECTS).map(|&at| at as u32).collect::<Vec<_>>());
        }
    }

    fn retire(&mut self) {
        let Some(mut entry) = self.entries.pop_front() else { return };
        if entry.outline().queues.is_some() {
            entry.keep_only(&[]);
            self.listing = Some(entry);
        } else if matches!(*entry.input, Input::Evidence(Evidence::Activity(..))) {
            self.lasting[3] = Some(entry);
        }
    }
}
