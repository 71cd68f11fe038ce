//! The moments at which the batch scheduler calls qpwatch. Hooks do the work, and probes name where they run.

use serde::Deserialize;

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
