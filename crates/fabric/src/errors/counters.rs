//! The port counters: their kinds, their widths and what they usually mean.

use std::collections::BTreeMap;

use serde::Serialize;

use self::Kind::{Congestion, Damage, Drops, Traffic};
use super::report::Counter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// The link itself is faulty.
    Damage,
    /// Packets were thrown away, on a link that may be sound.
    Drops,
    Congestion,
    Traffic,
}

pub struct Known {
    pub name: &'static str,
    pub kind: Kind,
    /// Where it stops, unless the hardware has 64-bit counters.
    pub most: u64,
    pub meaning: &'static str,
}

const fn known(name: &'static str, kind: Kind, bits: u32, meaning: &'static str) -> Known {
    Known { name, kind, most: u64::MAX >> (64 - bits), meaning }
}

#[rustfmt::skip]
static KNOWN: &[Known] = &[
    known("SymbolErrorCounter", Damage, 16, "bit errors on the wire: a bad or dirty cable, connector or transceiver"),
    known("LinkErrorRecoveryCounter", Damage, 8, "the link had to retrain: a marginal cable or port"),
    known("LinkDownedCounter", Damage, 8, "the link went down: a reboot, a pulled cable or a failing one"),
    known("PortRcvErrors", Damage, 16, "packets arrived damaged or malformed: suspect this link's cable"),
    known("PortRcvRemotePhysicalErrors", Damage, 16, "packets arrived marked as bad: the damage is on an earlier link"),
    known("LocalLinkIntegrityErrors", Damage, 4, "physical errors came faster than the port allows: replace the cable"),
    known("ExcessiveBufferOverrunErrors", Damage, 4, "the receive buffer overran repeatedly: a bad link or mismatched settings"),
    known("PortXmitDiscards", Drops, 16, "packets were dropped unsent: the port was down, or blocked for too long"),
    known("PortRcvSwitchRelayErrors", Drops, 16, "packets had no route: common with multicast, and after a node leaves"),
    known("PortXmitConstraintErrors", Drops, 8, "packets were not sent for their partition key: check the partitions"),
    known("PortRcvConstraintErrors", Drops, 8, "packets were refused for their partition key: check the partitions"),
    known("VL15Dropped", Drops, 16, "management packets were dropped: too many scans or sweeps at once"),
    known("PortXmitWait", Congestion, 32, "ticks spent waiting to send: congestion further on, or this link is too slow for its traffic"),
    known("PortXmitData", Traffic, 64, "data sent, in units of 4 bytes"),
    known("PortRcvData", Traffic, 64, "data received, in units of 4 bytes"),
    known("PortXmitPkts", Traffic, 64, "packets sent"),
    known("PortRcvPkts", Traffic, 64, "packets received"),
    known("PortUnicastXmitPkts", Traffic, 64, "unicast packets sent"),
    known("PortUnicastRcvPkts", Traffic, 64, "unicast packets received"),
    known("PortMulticastXmitPkts", Traffic, 64, "multicast packets sent"),
    known("PortMulticastRcvPkts", Traffic, 64, "multicast packets received"),
];

const RECEIVE_DETAILS: &[&str] = &[
    "PortLocalPhysicalErrors",
    "PortMalformedPktErrors",
    "PortBufferOverrunErrors",
    "PortDLIDMappingErrors",
    "PortVLMappingErrors",
    "PortLoopingErrors",
];
const DISCARD_DETAILS: &[&str] = &[
    "PortInactiveDiscards",
    "PortNeighborMTUDiscards",
    "PortSwLifetimeLimitDiscards",
    "PortSwHOQLifetimeLimitDiscards",
];

pub fn find(name: &str) -> Option<&'static Known> {
    KNOWN.iter().find(|known| known.name == name)
}

/// The true name of a breakdown printed after `parent`. ibqueryerrors takes it from the other list, at the same position.
pub fn detail(parent: &str, printed: &str) -> Option<&'static str> {
    let position = |names: &[&str]| names.iter().position(|name| *name == printed);
    let at = position(RECEIVE_DETAILS).or_else(|| position(DISCARD_DETAILS))?;
    match parent {
        "PortRcvErrors" => Some(RECEIVE_DETAILS[at]),
        "PortXmitDiscards" => Some(DISCARD_DETAILS.get(at).unwrap_or(&"Reserved")),
        _ => None,
    }
}

/// What each of these error counters usually means.
pub fn meanings(counters: &[Counter]) -> BTreeMap<&'static str, &'static str> {
    let mut meanings = BTreeMap::new();
    let errors = counters.iter().filter(|counter| counter.kind != Traffic);
    meanings.extend(errors.filter_map(|counter| find(&counter.counter)).map(|known| (known.name, known.meaning)));
    meanings
}
