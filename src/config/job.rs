//! The `[job]` section: how `qpwatch job` reaches a job's nodes.

use crate::batch_system::Scheduler;

#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Detected when not given.
    pub scheduler: Option<Scheduler>,
    pub launcher: Option<Launcher>,
    /// Where qpwatch is on the compute nodes, if not where it is here.
    pub program: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Launcher {
    Srun,
    Pdsh,
    Clush,
    Ssh,
}
