//! What the node's other ports say about one port. They stand in for a list of the ports that are expected.

use std::collections::BTreeSet;

use super::Settings;
use super::history::History;
use model::readings::PortReading;

/// With fewer like adapters than this, one that differs is as likely to be meant so.
const LEAST_ALIKE: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Peers {
    /// The node has no usable port, and no other port's fault explains why.
    pub none_is_usable: bool,
    /// Another port of the same device is an InfiniBand port that is up.
    pub infiniband_sibling_is_up: bool,
    /// How many like adapters there are, if there are enough and this port is up on each of them.
    pub alike_and_up: Option<usize>,
    /// The lowest rate among those.
    pub alike_rate_gbps: Option<f64>,
    /// How many further PCIe links the card has. A Socket Direct card shares its traffic between two.
    pub other_pcie_links: usize,
}

impl Peers {
    pub fn of_each(ports: &[&History], settings: &Settings) -> Vec<Self> {
        let judged = || ports.iter().filter(|port| !settings.ignores(&port.last.device, port.last.port));
        let looks_spare = |port: &&History| {
            let required = settings.requires(&port.last.device, port.last.port);
            let has_been_up = port.was_up || port.last.best.is_some();
            port.up == Some(false) && !required && !has_been_up && !port.last.awaits_subnet_manager()
        };
        // A host's virtual functions follow their physical function, which is the one to name.
        let physical: Vec<_> = judged().filter(|port| !port.last.adapter.is_virtual).copied().collect();
        let none_is_usable = physical.iter().all(looks_spare) && judged().all(|port| port.up != Some(true));

        let of_port = |port: &&History| {
            let own = &port.last;
            if own.adapter.is_virtual {
                return Self { none_is_usable: none_is_usable && physical.is_empty(), ..Self::default() };
            }
            let others = || physical.iter().filter(|other| !std::ptr::eq(**other, *port));
            let is_up = |other: &&History| other.up == Some(true) && !other.is_down();
            let mut siblings = others().filter(|other| other.last.device == own.device);
            let alike: Vec<_> = others().filter(|other| is_alike(own, &other.last)).copied().collect();
            let all_up = alike.len() >= LEAST_ALIKE && alike.iter().all(is_up);
            let lowest_rate = alike.iter().map(|other| other.last.rate_gbps.unwrap_or_default()).reduce(f64::min);
            let on_the_card =
                others().filter(|other| own.adapter.card.is_some() && other.last.adapter.card == own.adapter.card);
            let slots: BTreeSet<_> = on_the_card.filter_map(|other| slot(&other.last)).chain(slot(own)).collect();
            Self {
                none_is_usable,
                infiniband_sibling_is_up: siblings.any(|other| is_up(other) && other.last.is_infiniband()),
                alike_and_up: all_up.then_some(alike.len()),
                alike_rate_gbps: lowest_rate.filter(|_| all_up),
                other_pcie_links: slots.len().saturating_sub(1),
            }
        };
        ports.iter().map(of_port).collect()
    }
}

/// Whether they are the same port of two cards of one model.
fn is_alike(one: &PortReading, other: &PortReading) -> bool {
    let same_model = one.adapter.model.is_some() && one.adapter.model == other.adapter.model;
    same_model && one.link_layer == other.link_layer && one.port == other.port && function(one) == function(other)
}

/// `0000:17:00` of `0000:17:00.1`.
fn slot(port: &PortReading) -> Option<&str> {
    Some(port.adapter.address.as_ref()?.rsplit_once('.')?.0)
}

/// `1` of `0000:17:00.1`. Most cards have a PCI function for each port.
fn function(port: &PortReading) -> Option<&str> {
    Some(port.adapter.address.as_ref()?.rsplit_once('.')?.1)
}
