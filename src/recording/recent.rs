//! The last moments' input, kept so that a stall can be saved with what led up to it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use detect::Detector;
use model::evidence::{Evidence, ProcId};
use model::units::{Pid, Time};

use crate::watch::Input;

/// Kept beyond `stuck_after`: a sweep's period, and the wait for a process's activity.
const LEAD: Duration = Duration::from_secs(12);
const MOST_ENTRIES: usize = 512;
const MOST_FAILED: usize = 128;
/// Samples kept for each of a process's queues. Beyond it, sweeps in the middle keep only a few suspects.
const SAMPLES_PER_QUEUE: usize = 3;
const LEAST_SAMPLES: usize = 4096;
const MOST_SUSPECTS: usize = 64;

#[derive(Default)]
pub struct Recent {
    processes: BTreeMap<ProcId, Track>,
    node: VecDeque<Entry>,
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
    pid: Pid,
    facts: Arc<Input>,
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
        self.entries += 1;
        let input = Arc::new(input);
        let entry = Entry { number: self.entries, time: now, input: input.clone() };
        match &*input {
            Input::Evidence(Evidence::Found(id, facts)) => {
                let new = || Track {
                    pid: facts.pid,
                    facts: input.clone(),
                    listing: None,
                    entries: VecDeque::new(),
                    queues: 0,
                };
                self.processes.entry(*id).or_insert_with(new).facts = input.clone();
            }
            Input::Evidence(Evidence::Left(id)) => _ = self.processes.remove(id),
            Input::Read(id, _)
            | Input::Evidence(Evidence::Silent(id) | Evidence::Activity(id, _) | Evidence::KernelQp(id, ..)) => {
                let Some(track) = self.processes.get_mut(id) else { return };
                track.push(entry, detector.stalled(*id));
                while has_too_many(&track.entries) {
                    track.retire();
                }
            }
            Input::Evidence(Evidence::Ports(_)) => {
                self.node.push_back(entry);
                while has_too_many(&self.node) {
                    self.node.pop_front();
                }
            }
            // Of a whole device's QPs, a process's recording needs only its own that have failed.
            Input::Evidence(Evidence::DeviceQps(device, qps)) => {
                for (pid, qp) in qps.iter().filter(|(_, qp)| qp.state == "ERR").take(MOST_FAILED) {
                    if let Some((&id, _)) = self.processes.iter().find(|(_, track)| track.pid == *pid) {
                        let failed = Evidence::KernelQp(id, device.clone(), qp.qp_num, Some(qp.clone()));
                        self.keep(now, Input::Evidence(failed), detector);
                    }
                }
            }
            Input::Evidence(_) => {}
        }
    }

    /// All that is kept of one process, and of the ports, in the order in which it came.
    pub fn story(&self, pid: Pid, now: Time) -> Vec<(Time, Arc<Input>)> {
        let tracks = || self.processes.values().filter(|track| track.pid == pid);
        let of_process = tracks().flat_map(|track| track.listing.iter().chain(&track.entries));
        let mut entries: Vec<_> = of_process.chain(&self.node).collect();
        entries.sort_by_key(|entry| entry.number);
        let start = entries.first().map_or(now, |entry| entry.time);
        let mut story: Vec<_> = tracks().map(|track| (start, track.facts.clone())).collect();
        story.push((start, Arc::new(Input::Evidence(Evidence::Searched(Vec::new())))));
        story.extend(entries.into_iter().map(|entry| (entry.time, entry.input.clone())));
        story.push((now, Arc::new(Input::Evidence(Evidence::Tick))));
        story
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
        if let Some(mut entry) = self.entries.pop_front().filter(|entry| entry.outline().queues.is_some()) {
            entry.keep_only(&[]);
            self.listing = Some(entry);
        }
    }
}
