//! What the batch scheduler calls. Each hook does its work in a child, so that nothing in it can outlast the deadline.

mod batch;
mod clear;
mod context;
mod drain;
mod evidence;
pub mod guard;
mod health;
mod hold;
mod ledger;
mod phases;
mod ports;
pub mod private_tmp;
mod stale;
mod summary;
mod vfs;

use std::path::PathBuf;

use serde::Deserialize;

pub use self::clear::clear;
pub use self::hold::HoldFile;
pub use self::phases::{Call, work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    /// Before a job: start ucx_vfs for its user, check the ports and note their counters
    Prolog,
    /// After a job: write its summary and clear its stale mounts
    Epilog,
    /// Check the node; drain it or resume it
    Health,
    /// Save the evidence of a step that cannot be killed
    Unkillable,
    /// For an administrator, after a repair: forget the faults that are held against this node
    #[serde(skip)]
    Clear,
}

/// The `[hook]` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether a fault of this node takes it out of service.
    pub drain: bool,
    /// Where the epilog leaves summaries, and `job` finds them.
    pub summary_dir: Option<PathBuf>,
    /// Whether the prolog starts `ucx_vfs`.
    pub start_vfs: bool,
    /// Directories to search first for `ucx_vfs` and the scheduler's commands.
    pub path: Vec<PathBuf>,
    /// For Slurm's commands, where the environment does not name it and it is not in their usual place.
    pub slurm_conf: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { drain: false, summary_dir: None, start_vfs: true, path: Vec::new(), slurm_conf: None }
    }
}
