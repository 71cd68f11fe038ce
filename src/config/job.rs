//! The `[job]` section: how `qpwatch job` reaches a job's nodes.

use crate::batch_system::Scheduler;

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Detected when not given.
    pub scheduler: Option<Scheduler>,
    pub launcher: Option<Launcher>,
    /// Where qpwatch is on the compute nodes, if not where it is here.
    pub program: Option<String>,
    /// Whether the daemon asks a quiet job's nodes if all of it hangs.
    pub inquire: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { scheduler: None, launcher: None, program: None, inquire: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Launcher {
    Srun,
    Pdsh,
    Clush,
    Ssh,
}
