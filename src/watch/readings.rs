//! What the node's ports and processes were seen to be doing.

use serde::{Deserialize, Serialize};

use crate::report::Activity;

/// One port, as sysfs showed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortReading {
    pub device: String,
    pub port: u32,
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
    /// Bytes read from and written to files since the process began.
    pub io_bytes: Option<u64>,
    /// The evidence in a few words; for `Unknown`, the reason and the remedy.
    pub detail: String,
}
