//! Counters gathered by cable, and ranked.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::counters::Kind;
use super::locate::Maps;
use super::report::{Counter, Link};
use super::scan::Row;
use super::syntax::Heading;
use crate::ids::PortNum;

/// Damage first, then drops, then congestion. `maps` is asked where the run itself does not name the other end.
pub fn rank(rows: &[Row], counters: &[Counter], maps: &Maps) -> Vec<Link> {
    let mut links = Vec::<Link>::with_capacity(rows.len());
    let mut by_end = HashMap::with_capacity(rows.len());
    for node in rows.chunk_by(|a, b| a.end.guid == b.end.guid && b.end.port != PortNum::ALL) {
        for row in node {
            // A switch's sum counts only for what none of its ports shows, as when a run is cut off between them.
            let on_a_port = |index: &usize| {
                let ports = node.iter().filter(|row| row.end.port != PortNum::ALL);
                ports
                    .flat_map(|row| &counters[row.counters.clone()])
                    .any(|other| other.counter == counters[*index].counter)
            };
            let errors = row.counters.clone().filter(|index| counters[*index].kind != Kind::Traffic);
            let own: Vec<_> = errors.filter(|index| row.end.port != PortNum::ALL || !on_a_port(index)).collect();
            if own.is_empty() {
                continue;
            }
            let to = row.peer.clone().or_else(|| maps.peer(&row.end));
            let cable = to.as_ref().map_or(row.end.key(), |to| to.key().min(row.end.key()));
            let at = *by_end.entry(cable).or_insert(links.len());
            let leads_to_host = row.heading == Heading::Adapter || to.as_ref().is_some_and(|to| maps.is_adapter(to));
            if at == links.len() {
                links.push(Link {
                    from: row.end.clone(),
                    to,
                    damage: 0,
                    drops: 0,
                    congestion: 0,
                    saturated: false,
                    routine: false,
                    leads_to_host: false,
                    counters: Vec::new(),
                });
            }
            links[at].leads_to_host |= leads_to_host;
            links[at].counters.extend(own);
        }
    }
    for link in &mut links {
        for counter in link.counters.iter().map(|index| &counters[*index]) {
            let sum = match counter.kind {
                Kind::Damage => &mut link.damage,
                Kind::Drops => &mut link.drops,
                Kind::Congestion | Kind::Traffic => &mut link.congestion,
            };
            *sum = sum.saturating_add(counter.counted());
            link.saturated |= counter.saturated && counter.kind != Kind::Congestion;
        }
    }
    links.sort_by_cached_key(|link| Reverse((link.damage, link.drops, link.saturated, link.congestion)));
    links
}
