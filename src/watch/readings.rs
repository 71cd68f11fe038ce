//! What the node's ports and processes were seen to be doing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ports::counters::{self, Role};
use crate::report::Activity;

/// One port, as sysfs showed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortReading {
    pub device: String,
    pub port: u32,
    /// In lower case, without the kernel's number: `active`.
    pub state: Option<String>,
    pub phys_state: Option<String>,
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
    pub pcie_width: Option<u32>,
    pub pcie_speed_gts: Option<f64>,
    /// Totals since boot or the last reset, by file name.
    pub counters: BTreeMap<String, u64>,
    /// What could not be read, and why.
    pub unreadable: Vec<String>,
    /// The device did not answer in time, so nothing else is filled in.
    pub silent: bool,
}

impl PortReading {
    /// As UCX and the configuration write it: `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    /// Whether it can carry traffic. A port that waits for a subnet manager cannot.
    pub fn is_up(&self) -> Option<bool> {
        self.state.as_deref().map(|state| state.starts_with("active"))
    }

    /// Whether it is up, or shows by its counters that it has been since boot.
    pub fn was_up(&self) -> bool {
        let shows_life = |(name, total): (&String, &u64)| {
            *total > 0 && matches!(counters::role(name), Some(Role::Drops | Role::Sent | Role::Received | Role::Data))
        };
        self.is_up() == Some(true) || self.counters.iter().any(shows_life)
    }
}

/// A line of the kernel log that reports a fault of an adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterFault {
    pub device: Option<String>,
    pub text: String,
}

/// What one process was doing over a fraction of a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActivityReading {
    /// `Polling` if any thread collects completions, whatever the others do.
    pub activity: Activity,
    /// Whether any thread computes or moves file data, even beside a progress thread.
    pub works: bool,
    /// Whether any thread is inside a GPU runtime.
    pub gpu: bool,
    /// The library that decided it, without version or hash: `libucp`.
    pub library: Option<String>,
    /// The evidence in a few words; for `Unknown`, the reason and the remedy.
    pub detail: String,
}

impl ActivityReading {
    /// Whether it is UCX that polls. A thread that polls in NCCL or libfabric collects none of UCX's completions.
    pub fn polls_ucx(&self) -> bool {
        self.activity == Activity::Polling && self.library.as_deref().is_some_and(is_ucx)
    }
}

/// Whether a library, named as in [`ActivityReading`], is UCX or one of its modules.
pub fn is_ucx(library: &str) -> bool {
    matches!(library.split('_').next(), Some("libucp" | "libuct" | "libucs"))
}
