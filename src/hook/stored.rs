//! Version 1 of what the hooks' files hold of ports and faults, with the conversions to what the hooks work with.
//!
//! The files outlive an upgrade, so a field here keeps its name and meaning, and a new one needs a default.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{drain, ledger};
use model::readings;

#[derive(Serialize, Deserialize)]
pub struct PortHistory {
    pub baseline: Snapshot,
    pub been_up: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    time: Timestamp,
    ports: Vec<PortReading>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct PortReading {
    device: String,
    port: u32,
    state: Option<String>,
    phys_state: Option<String>,
    link_layer: Option<String>,
    rate_gbps: Option<f64>,
    pcie_width: Option<u32>,
    pcie_speed_gts: Option<f64>,
    counters: BTreeMap<String, u64>,
    unreadable: Vec<String>,
    silent: bool,
    ignored: bool,
    absence: Option<Absence>,
    adapter: Adapter,
    link_mode: Option<String>,
    pcie_max_width: Option<u32>,
    pcie_max_speed_gts: Option<f64>,
    bond: Option<Bond>,
    best: Option<Speed>,
    logged_fault: Option<String>,
    lacks_verbs: bool,
    booting: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Adapter {
    address: Option<String>,
    card: Option<String>,
    model: Option<String>,
    is_virtual: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Bond {
    name: String,
    members: u32,
    down: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Speed {
    rate_gbps: f64,
    pcie_width: u32,
    pcie_speed_gts: f64,
}

#[derive(Serialize, Deserialize)]
enum Absence {
    Moved,
    NoDevice(String),
    NoDriver,
    LeftBus,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Down(String),
    Errors(String, Vec<String>),
    Probe(String),
}

impl From<ledger::Snapshot> for Snapshot {
    fn from(model: ledger::Snapshot) -> Self {
        Self { time: model.time, ports: model.ports.into_iter().map(Into::into).collect() }
    }
}

impl From<Snapshot> for ledger::Snapshot {
    fn from(stored: Snapshot) -> Self {
        Self { time: stored.time, ports: stored.ports.into_iter().map(Into::into).collect() }
    }
}

impl From<readings::PortReading> for PortReading {
    fn from(model: readings::PortReading) -> Self {
        Self {
            device: model.device,
            port: model.port,
            state: model.state,
            phys_state: model.phys_state,
            link_layer: model.link_layer,
            rate_gbps: model.rate_gbps,
            pcie_width: model.pcie_width,
            pcie_speed_gts: model.pcie_speed_gts,
            counters: model.counters,
            unreadable: model.unreadable,
            silent: model.silent,
            ignored: model.ignored,
            absence: model.absence.map(Into::into),
            adapter: model.adapter.into(),
            link_mode: model.link_mode,
            pcie_max_width: model.pcie_max_width,
            pcie_max_speed_gts: model.pcie_max_speed_gts,
            bond: model.bond.map(Into::into),
            best: model.best.map(Into::into),
            logged_fault: model.logged_fault,
            lacks_verbs: model.lacks_verbs,
            booting: model.booting,
        }
    }
}

impl From<PortReading> for readings::PortReading {
    fn from(stored: PortReading) -> Self {
        Self {
            device: stored.device,
            port: stored.port,
            state: stored.state,
            phys_state: stored.phys_state,
            link_layer: stored.link_layer,
            rate_gbps: stored.rate_gbps,
            pcie_width: stored.pcie_width,
            pcie_speed_gts: stored.pcie_speed_gts,
            counters: stored.counters,
            unreadable: stored.unreadable,
            silent: stored.silent,
            ignored: stored.ignored,
            absence: stored.absence.map(Into::into),
            adapter: stored.adapter.into(),
            link_mode: stored.link_mode,
            pcie_max_width: stored.pcie_max_width,
            pcie_max_speed_gts: stored.pcie_max_speed_gts,
            bond: stored.bond.map(Into::into),
            best: stored.best.map(Into::into),
            logged_fault: stored.logged_fault,
            lacks_verbs: stored.lacks_verbs,
            booting: stored.booting,
            // A port's addresses are always read afresh.
            ..Self::default()
        }
    }
}

impl From<readings::Adapter> for Adapter {
    fn from(model: readings::Adapter) -> Self {
        Self { address: model.address, card: model.card, model: model.model, is_virtual: model.is_virtual }
    }
}

impl From<Adapter> for readings::Adapter {
    fn from(stored: Adapter) -> Self {
        Self { address: stored.address, card: stored.card, model: stored.model, is_virtual: stored.is_virtual }
    }
}

impl From<readings::Bond> for Bond {
    fn from(model: readings::Bond) -> Self {
        Self { name: model.name, members: model.members, down: model.down }
    }
}

impl From<Bond> for readings::Bond {
    fn from(stored: Bond) -> Self {
        Self { name: stored.name, members: stored.members, down: stored.down }
    }
}

impl From<readings::Speed> for Speed {
    fn from(model: readings::Speed) -> Self {
        Self { rate_gbps: model.rate_gbps, pcie_width: model.pcie_width, pcie_speed_gts: model.pcie_speed_gts }
    }
}

impl From<Speed> for readings::Speed {
    fn from(stored: Speed) -> Self {
        Self { rate_gbps: stored.rate_gbps, pcie_width: stored.pcie_width, pcie_speed_gts: stored.pcie_speed_gts }
    }
}

impl From<readings::Absence> for Absence {
    fn from(model: readings::Absence) -> Self {
        match model {
            readings::Absence::Moved => Self::Moved,
            readings::Absence::NoDevice(driver) => Self::NoDevice(driver),
            readings::Absence::NoDriver => Self::NoDriver,
            readings::Absence::LeftBus => Self::LeftBus,
        }
    }
}

impl From<Absence> for readings::Absence {
    fn from(stored: Absence) -> Self {
        match stored {
            Absence::Moved => Self::Moved,
            Absence::NoDevice(driver) => Self::NoDevice(driver),
            Absence::NoDriver => Self::NoDriver,
            Absence::LeftBus => Self::LeftBus,
        }
    }
}

impl From<drain::Fault> for Fault {
    fn from(model: drain::Fault) -> Self {
        match model {
            drain::Fault::Down(port) => Self::Down(port),
            drain::Fault::Errors(port, counters) => Self::Errors(port, counters),
            drain::Fault::Probe(name) => Self::Probe(name),
        }
    }
}

impl From<Fault> for drain::Fault {
    fn from(stored: Fault) -> Self {
        match stored {
            Fault::Down(port) => Self::Down(port),
            Fault::Errors(port, counters) => Self::Errors(port, counters),
            Fault::Probe(name) => Self::Probe(name),
        }
    }
}
