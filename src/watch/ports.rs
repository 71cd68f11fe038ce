//! The node's ports over time: what grew, what changed, and what that says about a stall.

use serde::{Deserialize, Serialize};

use super::readings::PortReading;
use crate::report::{EventKind, Finding, Port};
use crate::units::Time;

/// The `[ports]` section of the configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Ports that must be up, as `mlx5_0:1`.
    pub required: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Ports;

/// A change that is worth an event.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub kind: EventKind,
    pub device: String,
    pub port: u32,
    pub message: String,
}

/// What a device's ports did during a stall.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Testimony {
    /// Every port that the QP can be on is down.
    pub down: bool,
    /// One port that it may be on is down, and another is up.
    pub partly_down: bool,
    /// Physical errors grew.
    pub errors: bool,
    /// Retransmissions or timeouts kept growing.
    pub retransmitting: bool,
    /// "Receiver not ready" answers kept coming.
    pub receiver_not_ready: bool,
    /// Whether anything was sent, where the port counts that.
    pub sending: Option<bool>,
    /// The same in words, for `explain`.
    pub detail: String,
}

impl Ports {
    /// Takes a reading of all the node's ports.
    pub fn observe(&mut self, _now: Time, _readings: &[PortReading], _settings: &Settings) -> Vec<Change> {
        Vec::new()
    }

    pub fn report(&self, _now: Time, _settings: &Settings) -> (Vec<Port>, Vec<Finding>) {
        (Vec::new(), Vec::new())
    }

    /// `port` is known only where the kernel shows the QP.
    pub fn testimony(&self, _device: &str, _port: Option<u32>, _since: Time) -> Testimony {
        Testimony::default()
    }

    /// Packets sent and received by the device while watched, where it counts them.
    pub fn packets(&self, _device: &str) -> Option<u64> {
        None
    }
}
