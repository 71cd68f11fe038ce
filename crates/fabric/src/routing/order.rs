//! The order of hosts for which ftree made its routes, and whether it still fits the tables.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use super::log::Log;
use super::routes::Routes;
use super::tables::split_lid;
use crate::input::{Input, Place};
use crate::verdict::Verdict;
use model::report::{Status, text::count};

const DUMMY: u16 = 0xffff;
const MOST_SLOTS: usize = 65_536;

pub struct Order {
    /// The host in each slot, or `None` for a dummy and for a node that is no host.
    pub slots: Vec<Option<usize>>,
    /// The switch of each slot that is not a dummy.
    leaves: Vec<usize>,
    /// Slots whose LID no node has. They count as dummies.
    strangers: u64,
    end: Place,
}

impl Order {
    pub fn read(input: Input, routes: &Routes) -> Result<Self> {
        let (mut slots, mut seen, mut strangers) = (Vec::new(), HashSet::new(), 0);
        let mut leaves = Vec::new();
        let end = input.lines(64, |line| {
            let Some((lid, name)) = split_lid(line.text) else {
                ensure!(slots.is_empty() || !line.text.starts_with('0'), "a slot's line is cut or damaged");
                return Ok(());
            };
            let host = routes.host_with(lid);
            let whole_name = host.map_or("DUMMY", |host| &routes.topology.nodes[routes.hosts[host].socket.0].name);
            let cut = whole_name.strip_prefix(name.trim()).is_some_and(|lost| !lost.is_empty());
            ensure!(line.ended || !cut, "the file is cut in the middle of a line");
            ensure!(lid == DUMMY || seen.insert(lid), "LID {lid:#06x} comes twice, so this is no ftree order file");
            ensure!(slots.len() < MOST_SLOTS, "more than the limit of {MOST_SLOTS} slots");
            let leaf = routes.leaf_of(lid);
            strangers += u64::from(leaf.is_none() && lid != DUMMY);
            leaves.extend(leaf);
            slots.push(host);
            Ok(())
        })?;
        if slots.iter().all(Option::is_none) {
            bail!("{end}: no host of this fabric found; expected lines such as 0x0007 node002");
        }
        Ok(Self { slots, leaves, strangers, end })
    }

    /// Says whether the order is stale. One that is cut is refused, as it would show congestion where there is none.
    ///
    /// Only the content tells. Tables are often saved long after the order was, and a copy changes every file's time.
    pub fn judge(&self, routes: &Routes, log: Option<&Log>, verdict: &mut Verdict) -> Result<bool> {
        let mut per_leaf = HashMap::new();
        for leaf in &self.leaves {
            *per_leaf.entry(*leaf).or_insert(0) += 1;
        }
        // ftree lists the hosts leaf by leaf.
        let leaves_are_split = self.leaves.chunk_by(|a, b| a == b).count() > per_leaf.len();
        let stale = if log.is_some_and(Log::fell_back) {
            Some("an earlier run of ftree left it".into())
        } else if self.strangers > 0 {
            Some(format!("it lists {} that the fabric lacks", count(self.strangers, "host")))
        } else if leaves_are_split {
            Some("its hosts are no longer on the same leaves".into())
        } else {
            None
        };
        if let Some(reason) = &stale {
            let text = format!("{} is older than the tables ({reason}), so the histograms may mislead", self.end.file);
            verdict.add(Status::Unknown, text, "have ftree route again, which writes a new order file");
            return Ok(true);
        }

        // Unless it is told which are compute nodes, ftree counts and lists aggregation nodes too.
        let (listed, expected) = match log.and_then(|log| log.compute_nodes) {
            Some(compute_nodes) => (self.leaves.len(), compute_nodes),
            None => (self.slots.iter().flatten().count(), routes.hosts.len()),
        };
        // ftree pads every leaf to the size of the fullest.
        let padded = self.slots.len().is_multiple_of(per_leaf.into_values().max().unwrap_or(1));
        if listed < expected || !padded {
            let slots = count(self.slots.len() as u64, "slot");
            bail!("{}: the file is cut or old, with {listed} of {expected} hosts in {slots}", self.end);
        }
        Ok(false)
    }
}
