//! Links that run below what their ends can do, or below what they once did.

use std::collections::{BTreeMap, HashMap};

use super::locate::Maps;
use super::report::SlowLink;
use super::scan::Row;
use crate::ids::End;
use crate::rate::Rate;

/// So many links with equal ends are needed to tell what is usual for them.
const ENOUGH_TO_COMPARE: usize = 8;

/// A link's rate as it is now.
#[derive(Clone)]
pub struct Measured {
    pub from: End,
    pub to: End,
    pub rate: Rate,
    /// What both ends can do, where the tool says so.
    pub supported: Option<Rate>,
}

#[derive(Default)]
pub struct Slow {
    pub links: Vec<SlowLink>,
    /// Links that are below what their ends can do, as the fabric was built.
    pub by_design: u64,
}

pub fn find(rows: &[Row], maps: &Maps) -> Slow {
    // A large saved run has tens of thousands of rows, and mostly nothing to compare.
    if maps.each().next().is_none() && rows.iter().all(|row| row.rate == row.supported) {
        return Slow::default();
    }
    let links = each_cable(rows, maps);
    let usual = Usual::among(&links);
    let mut slow = Slow::default();
    for link in links {
        let earlier = maps.earlier.as_ref().and_then(|earlier| earlier.port_at(&link.from)?.rate);
        let was = earlier.filter(|earlier| link.rate.is_below(*earlier));
        let supported = link.supported.filter(|supported| link.rate.is_below(*supported));
        let could_be = supported.filter(|supported| !usual.is_by_design(link.rate, *supported));
        if was.is_some() || could_be.is_some() {
            slow.links.push(SlowLink { from: link.from, to: link.to, rate: link.rate, could_be, was });
        } else if supported.is_some() {
            slow.by_design += 1;
        }
    }
    slow
}

/// Each cable once, from the source that says most about it.
fn each_cable(rows: &[Row], maps: &Maps) -> Vec<Measured> {
    let listed = rows.iter().filter_map(|row| {
        Some(Measured { from: row.end.clone(), to: row.peer.clone()?, rate: row.rate?, supported: row.supported })
    });
    let mut all: Vec<_> = listed.collect();
    if let Some(present) = &maps.present {
        let topology = &present.topology;
        let named = |end: &End| maps.named(end).unwrap_or_else(|| end.clone());
        all.extend(present.links.iter().map(|link| Measured { from: named(&link.from), to: named(&link.to), ..*link }));
        for (node, number, port) in topology.cables() {
            let (from, to) = (topology.end((node, number)), topology.end(port.peer));
            all.extend(port.rate.map(|rate| Measured { from, to, rate, supported: None }));
        }
    }
    let mut cables = BTreeMap::new();
    for link in all {
        cables.entry(link.from.key().min(link.to.key())).or_insert(link);
    }
    cables.into_values().collect()
}

/// For each rate that ends support, how many of their links run at each rate.
struct Usual(HashMap<Rate, HashMap<Rate, usize>>);

impl Usual {
    fn among(links: &[Measured]) -> Self {
        let mut counts: HashMap<_, HashMap<_, _>> = HashMap::new();
        for link in links {
            if let Some(supported) = link.supported {
                *counts.entry(supported).or_default().entry(link.rate).or_default() += 1;
            }
        }
        Self(counts)
    }

    /// The tools do not know the cable. Where most links with such ends run at one rate, it is the cables' rate.
    fn is_by_design(&self, rate: Rate, supported: Rate) -> bool {
        let by_rate = &self.0[&supported];
        let all: usize = by_rate.values().sum();
        if all >= ENOUGH_TO_COMPARE {
            2 * by_rate[&rate] > all
        } else {
            // Ports that offer 12 lanes are commonly cabled with 4.
            supported.lanes == 12 && rate.lanes == 4
        }
    }
}
