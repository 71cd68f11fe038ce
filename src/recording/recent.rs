//! The last moments' evidence, kept so that a stall can be saved with what led up to it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::units::{Pid, Time};
use crate::watch::Rules;
use crate::watch::evidence::{Evidence, Look, ProcId};

/// Kept beyond `stuck_after`: a sweep's period, and the wait for a process's activity.
const LEAD: Duration = Duration::from_secs(12);
const MOST_ENTRIES: usize = 512;
const MOST_FAILED: usize = 128;
/// Samples kept for each of a process's queues. Beyond it, sweeps in the middle are thinned out.
const SAMPLES_A_QUEUE: usize = 4;
const LEAST_SAMPLES: usize = 4096;

/// Numbered in the order in which the core saw it.
type Entry = (u64, Time, Arc<Evidence>);

#[derive(Default)]
pub struct Recent {
    processes: BTreeMap<ProcId, Track>,
    node: VecDeque<Entry>,
    entries: u64,
}

#[derive(Default)]
struct Track {
    facts: Option<Entry>,
    /// The listing that was in force when `entries` began.
    listing: Option<Entry>,
    entries: VecDeque<Entry>,
    queues: usize,
}

fn samples(entry: &Entry) -> usize {
    if let Evidence::Look(_, look) = &*entry.2 { look.samples.len() } else { 0 }
}

impl Recent {
    pub fn keep(&mut self, now: Time, evidence: Evidence, rules: &Rules) {
        let window = rules.watch.stuck_after.0 + LEAD;
        let too_old = |entries: &VecDeque<Entry>| {
            entries.len() > MOST_ENTRIES || entries.front().is_some_and(|entry| now - entry.1 > window)
        };
        self.entries += 1;
        let entry = (self.entries, now, Arc::new(evidence));
        match &*entry.2 {
            Evidence::Found(id, _) => self.processes.entry(*id).or_default().facts = Some(entry.clone()),
            Evidence::Left(id) => _ = self.processes.remove(id),
            Evidence::Look(id, _) | Evidence::Silent(id) | Evidence::Activity(id, _) | Evidence::KernelQp(id, ..) => {
                let Some(track) = self.processes.get_mut(id) else { return };
                track.push(entry);
                while too_old(&track.entries) {
                    track.retire();
                }
            }
            Evidence::Ports(_) => {
                self.node.push_back(entry);
                while too_old(&self.node) {
                    self.node.pop_front();
                }
            }
            // Of a whole device's QPs, a process's story needs only its own that have failed.
            Evidence::DeviceQps(device, qps) => {
                for (pid, qp) in qps.iter().filter(|(_, qp)| qp.state == "ERR").take(MOST_FAILED) {
                    if let Some((&id, _)) = self.processes.iter().find(|(_, track)| track.is_of(*pid)) {
                        self.keep(now, Evidence::KernelQp(id, device.clone(), qp.qp_num, Some(qp.clone())), rules);
                    }
                }
            }
            Evidence::KernelSilent(_) | Evidence::Searched(_) | Evidence::AdapterFault(_) | Evidence::Tick => {}
        }
    }

    /// All that is kept of one process, and of the ports, in the order in which it came.
    pub fn story(&self, pid: Pid, now: Time) -> Vec<(Time, Arc<Evidence>)> {
        let tracks = || self.processes.values().filter(|track| track.is_of(pid));
        let mut entries: Vec<_> =
            tracks().flat_map(|track| track.listing.iter().chain(&track.entries)).chain(&self.node).collect();
        entries.sort_by_key(|entry| entry.0);
        let start = entries.first().map_or(now, |entry| entry.1);
        let cast = tracks()
            .flat_map(|track| &track.facts)
            .map(|facts| facts.2.clone())
            .chain([Arc::new(Evidence::Searched(Vec::new()))]);
        let story = entries.into_iter().map(|entry| (entry.1, entry.2.clone()));
        cast.map(|evidence| (start, evidence)).chain(story).chain([(now, Arc::new(Evidence::Tick))]).collect()
    }
}

impl Track {
    fn is_of(&self, pid: Pid) -> bool {
        matches!(self.facts.as_ref().map(|facts| &*facts.2), Some(Evidence::Found(_, facts)) if facts.pid == pid)
    }

    fn push(&mut self, entry: Entry) {
        if let Evidence::Look(_, Look { listing: Some(listing), .. }) = &*entry.2 {
            self.queues = listing.iter().map(|iface| iface.queues.len()).sum();
        }
        self.entries.push_back(entry);
        if self.entries.iter().map(samples).sum::<usize>() > LEAST_SAMPLES.max(SAMPLES_A_QUEUE * self.queues) {
            self.thin();
        }
    }

    /// Drops from the older sweeps, all but the oldest, the queues whose files were not read since.
    fn thin(&mut self) {
        let bulky = |entry: &&mut Entry| samples(entry) > LEAST_SAMPLES / 64;
        let suspects: Vec<u32> = self
            .entries
            .iter()
            .rev()
            .take(8)
            .flat_map(|entry| match &*entry.2 {
                Evidence::Look(_, look) => look.samples.iter().rev().take(8).map(|sample| sample.queue).collect(),
                _ => Vec::new(),
            })
            .collect();
        let Some(entry) = self.entries.iter_mut().filter(bulky).nth(1) else { return };
        if let Evidence::Look(_, look) = Arc::make_mut(&mut entry.2) {
            look.samples.retain(|sample| suspects.contains(&sample.queue));
            look.samples.shrink_to_fit();
        }
    }

    fn retire(&mut self) {
        let Some((number, time, evidence)) = self.entries.pop_front() else { return };
        if let Evidence::Look(id, Look { listing: Some(listing), workers, may_lack_a_queue, .. }) = &*evidence {
            let look = Look {
                listed: true,
                listing: Some(listing.clone()),
                workers: *workers,
                may_lack_a_queue: *may_lack_a_queue,
                ..Look::default()
            };
            self.listing = Some((number, time, Arc::new(Evidence::Look(*id, look))));
        }
    }
}
