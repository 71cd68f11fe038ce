//! The `[hook]` section: what the scheduler's hooks do.

use std::path::PathBuf;

use serde::Deserialize;

use model::units::Span;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether a fault of this node takes it out of service.
    pub drain: bool,
    /// Where the epilog leaves summaries, and `job` finds them.
    pub summary_dir: Option<PathBuf>,
    /// Summaries older than this are removed.
    pub summary_retention: Option<Span>,
    /// A group that may read every summary, by name or number.
    pub summary_group: Option<String>,
    /// Whether the prolog starts `ucx_vfs`.
    pub start_vfs: bool,
    /// Directories to search first for `ucx_vfs` and the scheduler's commands.
    pub path: Vec<PathBuf>,
    /// For Slurm's commands, where the environment does not name it and it is not in their usual place.
    pub slurm_conf: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            drain: false,
            summary_dir: None,
            summary_retention: None,
            summary_group: None,
            start_vfs: true,
            path: Vec::new(),
            slurm_conf: None,
        }
    }
}
