//! Whose a process is: its user and its job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Pid;

/// Whose a process is. A job is its id and its uid together.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub uid: u32,
    /// The scheduler's raw id.
    pub job: Option<String>,
    /// The id in array form, such as `9912_7`.
    pub job_alias: Option<String>,
    /// Where no scheduler names a job: the process that started its ranks.
    pub launcher: Option<Pid>,
}

impl Workload {
    /// What people call the job, and what `--job` takes.
    pub fn name(&self) -> Option<String> {
        self.job.clone().or_else(|| self.launcher.map(|pid| format!("launcher-{pid}")))
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.job_alias.as_deref() == Some(name) || self.name().as_deref() == Some(name)
    }
}
