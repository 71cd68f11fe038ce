//! What the node's ports and processes were seen to be doing.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::port_counters::{self, Role};
use crate::report::{Activity, CallKind, Position};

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
    /// The configuration says to leave the port alone, so nothing else is filled in.
    pub ignored: bool,
    /// Set when the port has no RDMA device in sysfs.
    pub absence: Option<Absence>,
    pub adapter: Adapter,
    /// The link's width and speed, as `rate` ends: `4X HDR`.
    pub link_mode: Option<String>,
    /// The most that the adapter's PCIe interface can do.
    pub pcie_max_width: Option<u32>,
    pub pcie_max_speed_gts: Option<f64>,
    /// The bond that carries a RoCE port.
    pub bond: Option<Bond>,
    /// The best on record, for a port that has been up in this boot or an earlier one.
    pub best: Option<Speed>,
    /// A fault in the kernel log from which the adapter has not recovered.
    pub logged_fault: Option<String>,
    /// The device has no `uverbs` device, so no program can open it.
    pub lacks_verbs: bool,
    /// The node booted so recently that drivers may still be loading, and links training.
    pub booting: bool,
    pub lid: Option<u16>,
    pub lid_mask_count: u8,
    pub gids: Vec<Ipv6Addr>,
}

/// What tells one adapter from another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adapter {
    /// The PCI function: `0000:17:00.0`.
    pub address: Option<String>,
    /// `sys_image_guid`, which all functions of one card share.
    pub card: Option<String>,
    /// `board_id`, which cards of one model share.
    pub model: Option<String>,
    /// A virtual function or a subfunction. These come and go with containers and guests.
    pub is_virtual: bool,
}

/// Why an adapter has no RDMA device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Absence {
    /// It has another name, network namespace or driver now. That is no fault.
    Moved,
    /// Its PCI function is bound to this driver, which has made no device of it.
    NoDevice(String),
    /// Its PCI function is bound to no driver.
    NoDriver,
    /// Its PCI function is gone.
    LeftBus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bond {
    pub name: String,
    pub members: u32,
    /// The members that have no link.
    pub down: Vec<String>,
}

/// How fast a port and its PCIe link are. Zero stands for unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speed {
    pub rate_gbps: f64,
    pub pcie_width: u32,
    pub pcie_speed_gts: f64,
}

impl Speed {
    /// Raises each figure to that of the reading. A port that is down shows a default rate, which means nothing.
    pub fn raise_to(&mut self, reading: &PortReading) {
        if reading.is_up() == Some(true) {
            self.rate_gbps = self.rate_gbps.max(reading.rate_gbps.unwrap_or_default());
            self.pcie_width = self.pcie_width.max(reading.pcie_width.unwrap_or_default());
            self.pcie_speed_gts = self.pcie_speed_gts.max(reading.pcie_speed_gts.unwrap_or_default());
        }
    }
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

    /// Whether it has a link, but no subnet manager has activated it.
    pub fn awaits_subnet_manager(&self) -> bool {
        matches!(self.state.as_deref(), Some("init" | "armed"))
    }

    pub fn is_infiniband(&self) -> bool {
        self.link_layer.as_deref() == Some("InfiniBand")
    }

    /// Whether it is up, or shows by its counters that it has been since boot.
    pub fn was_up(&self) -> bool {
        let shows_life = |(name, total): (&String, &u64)| {
            *total > 0
                && matches!(port_counters::role(name), Some(Role::Drops | Role::Sent | Role::Received | Role::Data))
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
    /// Its only work is in system calls, as is a spin on `sched_yield`.
    #[serde(default)]
    pub works_only_in_kernel: bool,
    /// One thread both polls and runs the program's own code.
    #[serde(default)]
    pub spins: bool,
    /// One of its TCP sockets has moved data since the last reading.
    #[serde(default)]
    pub moves_tcp: bool,
    #[serde(default)]
    pub traced: bool,
}

/// What a process's libraries and its launcher say of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankFacts {
    /// For a rank of a parallel job: how many there are in all, and on this node.
    pub size: Option<u32>,
    pub local_size: Option<u32>,
    /// It has a library whose calls are worth watching, and the site allows that.
    pub has_calls: bool,
    pub has_gpu_runtime: bool,
    /// It has `QPWATCH_KEEP=1`.
    pub keep: bool,
}

/// What was learned of the call that a rank is inside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallReading {
    /// Its stacks were unwound anew, so this is about another call than the last reading was.
    pub is_new: bool,
    /// Without lines in a new reading. Otherwise with them, if they were asked for.
    pub position: Option<Position>,
    pub sign: CallSign,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallSign {
    /// No watched call has returned since the last reading.
    NoReturn,
    /// Nor has one now, but it copies or reduces data.
    Copying,
    Returned(CallKind),
    /// It was not found inside any one call.
    NoCall,
    /// With the reason and the remedy.
    Unwatched(String),
}

impl ActivityReading {
    /// With no sign of work or traffic.
    pub fn new(activity: Activity, detail: String) -> Self {
        Self {
            activity,
            works: false,
            gpu: false,
            library: None,
            detail,
            works_only_in_kernel: false,
            spins: false,
            moves_tcp: false,
            traced: false,
        }
    }

    /// Whether it is UCX that polls. A thread that polls in NCCL or libfabric collects none of UCX's completions.
    pub fn polls_ucx(&self) -> bool {
        self.activity == Activity::Polling && self.library.as_deref().is_some_and(is_ucx)
    }
}

/// Whether a library, named as in [`ActivityReading`], is UCX or one of its modules.
pub fn is_ucx(library: &str) -> bool {
    matches!(library.split('_').next(), Some("libucp" | "libuct" | "libucs"))
}
