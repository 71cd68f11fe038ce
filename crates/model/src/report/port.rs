//! One of the node's own ports, as reported.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Process;
use super::words::words;

words! {
    /// What is wrong with a port.
    PortFault, "kebab-case" {
        /// Down, and no spare: it has been up, is required, has a link, or the node has no other.
        Down,
        Flapping,
        /// Physical errors grew past the limit, or their counter is at its maximum.
        Errors,
        /// Slower than it was or should be.
        Slow,
        /// Its adapter has failed, or cannot be opened.
        Adapter,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Port {
    pub device: String,
    pub port: u32,
    /// `active`, `init`, `armed` or `down`.
    pub state: Option<String>,
    pub phys_state: Option<String>,
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
    pub pcie_width: Option<u32>,
    pub pcie_speed_gts: Option<f64>,
    /// Its address on InfiniBand. It also answers to those that differ in the last `lid_mask_count` bits.
    pub lid: Option<u16>,
    pub lid_mask_count: u8,
    pub gids: Vec<Ipv6Addr>,
    /// How many sends it has repeated in the last minute, for want of an answer.
    pub recent_retries: u64,
    pub required: bool,
    pub faults: Vec<PortFault>,
    /// How much each error, retransmission and congestion counter has grown while watched.
    pub growth: BTreeMap<String, u64>,
    /// What could not be read, and why.
    pub unreadable: Vec<String>,
}

impl Port {
    /// False only where the process is known not to use it.
    pub fn may_be_used_by(&self, process: &Process) -> bool {
        let name = format!("{}:{}", self.device, self.port);
        let holds = |device: &str| process.devices.iter().any(|held| held == device);
        // A list that names none of the devices that the process holds is not what chose them.
        let is_pinned = process.ports.iter().any(|port| port.split_once(':').is_some_and(|(device, _)| holds(device)));
        let is_allowed = !is_pinned || process.ports.contains(&name);
        process.devices.is_empty() || (holds(&self.device) && is_allowed)
    }
}
