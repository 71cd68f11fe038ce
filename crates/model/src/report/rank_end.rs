//! How one rank ended. Summaries store it under these names.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Pid;

/// With neither `exit_code` nor `signal`, only its time is known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankEnd {
    pub pid: Pid,
    pub rank: Option<u32>,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub at: Timestamp,
    /// It may have ended this much earlier.
    pub precision_s: f64,
    pub exit_code: Option<u8>,
    /// Such as `SIGSEGV`.
    pub signal: Option<String>,
    /// The kernel killed it for want of memory.
    #[serde(default)]
    pub out_of_memory: bool,
    /// How many QPs on its adapters ran out of retries in its last seconds.
    #[serde(default)]
    pub failed_qps: u64,
}

impl RankEnd {
    pub fn is_known(&self) -> bool {
        self.exit_code.is_some() || self.signal.is_some()
    }

    pub fn is_normal(&self) -> bool {
        self.exit_code == Some(0)
    }

    pub fn has_signal(&self, names: &[&str]) -> bool {
        self.signal.as_deref().is_some_and(|signal| names.contains(&signal))
    }

    /// Whether it ended as a program does that meets an error of the network.
    pub fn may_follow_an_error(&self) -> bool {
        !self.is_normal() && (self.signal.is_none() || self.has_signal(&["SIGABRT"]))
    }

    /// "SIGSEGV", "exit status 3".
    pub fn how(&self) -> String {
        match (&self.signal, self.exit_code) {
            _ if self.out_of_memory => "killed for want of memory".into(),
            (Some(signal), _) => signal.clone(),
            (None, Some(code)) => format!("exit status {code}"),
            (None, None) => "how is unknown".into(),
        }
    }
}
