//! The two congestion histograms of a shift exchange, where in stage s each slot sends to the one s places on.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;

use super::Histogram;
use super::routes::Routes;
use super::shares::Shares;
use crate::ids::End;

/// A link whose congestion passes the limit.
#[derive(Serialize)]
pub struct Crowded {
    pub from: End,
    pub to: End,
    pub congestion: u32,
    /// In how many stages it passes the limit.
    pub stages: u64,
}

/// Counts by congestion value, and for each link its peak and its stages above the limit.
pub struct CongestionCounts {
    total: Vec<u64>,
    stage: Vec<u64>,
    links: Vec<(u32, u64)>,
}

pub fn measure(routes: &Routes, slots: &[Option<usize>], limit: u32) -> CongestionCounts {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let each = slots.len().div_ceil(threads).max(1024);
    let mut sum = CongestionCounts::new(routes, slots);
    std::thread::scope(|scope| {
        let start = |first: usize| scope.spawn(move || run(routes, slots, limit, first..slots.len().min(first + each)));
        for thread in (1..slots.len()).step_by(each).map(start).collect::<Vec<_>>() {
            sum.merge(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    });
    sum
}

fn run(routes: &Routes, slots: &[Option<usize>], limit: u32, stages: Range<usize>) -> CongestionCounts {
    let ports = routes.port_count();
    let leaves: Vec<_> = slots.iter().map(|slot| slot.map(|host| routes.hosts[host].leaf as u16)).collect();
    let (mut counts, mut flows, mut shares) =
        (CongestionCounts::new(routes, slots), Flows::new(routes, slots), Shares::default());
    // A receiver's sender moves back by one slot in each stage. Its path stands until that takes it to another leaf.
    let every_sender: Vec<_> = (0..slots.len()).collect();
    let is_last_of_leaf = |sender: &usize| leaves[*sender] != leaves[(sender + 1) % slots.len()];
    let last_of_each_leaf: Vec<_> = every_sender.iter().copied().filter(is_last_of_leaf).collect();
    for stage in stages.clone() {
        let senders = if stage == stages.start { &every_sender } else { &last_of_each_leaf };
        for &sender in senders {
            let receiver = (sender + stage) % slots.len();
            flows.reroute(routes, receiver, leaves[sender].zip(slots[receiver]));
        }

        // Each sender's own port has a load of 1, and so has every link of a path that meets no other.
        let (mut ones, mut above_one, mut peak) = (flows.senders + flows.busy, 0, u32::from(flows.senders > 0));
        let contested = if flows.shared > 0 { shares.values(&flows.paths, &flows.counts) } else { &[] };
        for &(link, value) in contested {
            ones -= u64::from(value != 1);
            if value > 1 {
                (above_one, peak) = (above_one + 1, peak.max(value));
                counts.total[value as usize] += 1;
                let (highest, stages) = &mut counts.links[link as usize];
                (*highest, *stages) = (value.max(*highest), *stages + u64::from(value > limit));
            }
        }
        counts.total[0] += ports - ones - above_one;
        counts.total[1] += ones;
        counts.stage[peak as usize] += 1;
    }
    counts
}

/// The paths of one stage, by receiving slot.
struct Flows {
    paths: Vec<Vec<u32>>,
    arrives: Vec<bool>,
    /// How many paths use each link.
    counts: Vec<u32>,
    senders: u64,
    /// Links with at least one path, and with at least two.
    busy: u64,
    shared: u64,
}

impl Flows {
    fn new(routes: &Routes, slots: &[Option<usize>]) -> Self {
        let (paths, arrives) = (vec![Vec::new(); slots.len()], vec![false; slots.len()]);
        Self { paths, arrives, counts: vec![0; routes.links.len()], senders: 0, busy: 0, shared: 0 }
    }

    fn reroute(&mut self, routes: &Routes, slot: usize, pair: Option<(u16, usize)>) {
        let path = &mut self.paths[slot];
        for link in path.iter() {
            let count = &mut self.counts[*link as usize];
            *count -= 1;
            self.busy -= u64::from(*count == 0);
            self.shared -= u64::from(*count == 1);
        }
        let arrives = pair.is_some_and(|(leaf, host)| routes.follow(leaf.into(), host, path).is_ok());
        self.senders += u64::from(arrives);
        self.senders -= u64::from(std::mem::replace(&mut self.arrives[slot], arrives));
        if !arrives {
            path.clear();
        }
        for link in path.iter() {
            let count = &mut self.counts[*link as usize];
            self.busy += u64::from(*count == 0);
            self.shared += u64::from(*count == 1);
            *count += 1;
        }
    }
}

impl CongestionCounts {
    fn new(routes: &Routes, slots: &[Option<usize>]) -> Self {
        Self {
            total: vec![0; slots.len() + 1],
            stage: vec![0; slots.len() + 1],
            links: vec![(0, 0); routes.links.len()],
        }
    }

    fn merge(&mut self, other: Self) {
        let sums = self.total.iter_mut().chain(&mut self.stage);
        sums.zip(other.total.iter().chain(&other.stage)).for_each(|(sum, count)| *sum += count);
        for (own, (highest, stages)) in self.links.iter_mut().zip(other.links) {
            *own = (own.0.max(highest), own.1 + stages);
        }
    }

    pub fn total(&self) -> Histogram {
        histogram(&self.total)
    }

    pub fn stage(&self) -> Histogram {
        histogram(&self.stage)
    }

    pub fn worst(&self, routes: &Routes) -> Vec<Crowded> {
        let topology = routes.topology;
        let crowded = |(socket, &(congestion, stages)): (&_, _)| {
            let far = topology.port(*socket).filter(|_| stages > 0)?.peer;
            Some(Crowded { from: topology.end(*socket), to: topology.end(far), congestion, stages })
        };
        let mut worst: Vec<_> = routes.links.iter().zip(&self.links).filter_map(crowded).collect();
        worst.sort_by_key(|link| Reverse((link.congestion, link.stages)));
        worst
    }
}

fn histogram(counts: &[u64]) -> Histogram {
    (0..).zip(counts.iter().copied()).filter(|(_, count)| *count > 0).collect()
}
