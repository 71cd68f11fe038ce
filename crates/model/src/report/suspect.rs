//! A node, port or rank that the evidence on a whole job points at.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Pid;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Suspect {
    /// `unknown` for a rank that has gone, if nothing says where it ran.
    pub host: String,
    /// Null, like `pid`, where the node itself is the suspect.
    pub rank: Option<u32>,
    pub pid: Option<Pid>,
    pub reason: String,
    /// Such as `mlx5_2:1`, where the evidence points at one port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// In the verdict on an array: whose suspect it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The place of the rank's group among the job's.
    #[serde(skip)]
    pub group: Option<usize>,
}
