//! What the batch scheduler knows of a job, asked through its own commands.

pub mod hostlist;
mod lsf;
mod pbs;
mod slurm;

use std::collections::HashSet;
use std::time::Duration;

use serde::Deserialize;

use crate::config::Config;
use crate::report::Workload;
use crate::sys::tools::Tools;
use crate::sys::user::uid_of;
use crate::sys::words::JobId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Pending,
    Running,
    Suspended,
    Ended,
}

/// The scheduler's record of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The raw id, also when the job was asked for in array form.
    pub id: String,
    /// The array form of a Slurm task.
    pub alias: Option<String>,
    /// A name or a uid.
    pub user: String,
    pub gid: Option<u32>,
    pub stage: Stage,
    /// How often it has been requeued.
    pub run: u32,
    /// One for each component of a heterogeneous job, and otherwise one.
    pub allocations: Vec<Allocation>,
}

/// Nodes that the scheduler holds under one raw id.
#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub id: String,
    /// Which component of a heterogeneous job it is, from 0.
    pub offset: Option<u32>,
    pub hosts: Vec<String>,
}

impl Record {
    /// May wait for the site's directory service.
    pub fn uid(&self) -> anyhow::Result<u32> {
        uid_of(&self.user)
    }

    pub fn workload(&self, uid: u32) -> Workload {
        Workload { uid, job: Some(self.id.clone()), job_alias: self.alias.clone(), ..Workload::default() }
    }

    /// All the job's hosts in order, each once.
    pub fn hosts(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let hosts = self.allocations.iter().flat_map(|allocation| &allocation.hosts);
        hosts.filter(|host| seen.insert(*host)).cloned().collect()
    }

    /// Whether it has processes, stopped or not.
    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Suspended)
    }

    #[cfg(test)]
    fn gist(&self) -> String {
        let Self { id, alias, user, stage, run, .. } = self;
        let alias = alias.as_ref().map_or(String::new(), |alias| format!("={alias}"));
        format!("{id}{alias} {user} {stage:?} {run} {}", self.hosts().join(","))
    }
}

impl Scheduler {
    /// The configured scheduler, or else the one that is set up on this machine.
    pub fn of(config: &Config) -> Self {
        config.job.scheduler.unwrap_or_else(|| {
            let tools = config.tools();
            if tools.slurm_is_set_up() {
                Self::Slurm
            } else if tools.find("bjobs").is_some() {
                Self::Lsf
            } else if tools.find("pbsnodes").is_some() && tools.find("squeue").is_none() {
                Self::Pbs
            } else {
                Self::None
            }
        })
    }

    /// The job's record, or one for each task of an array. Empty when the scheduler does not know the job, or has
    /// forgotten it.
    pub async fn look_up(self, tools: &Tools, id: &JobId, deadline: Duration) -> anyhow::Result<Vec<Record>> {
        const FORGOTTEN: [&str; 4] = ["Invalid job id", "Unknown Job Id", "Job has finished", "is not found"];

        let records = match self {
            Self::Slurm => slurm::look_up(tools, id.as_str(), deadline).await,
            Self::Pbs => pbs::look_up(tools, id.as_str(), deadline).await,
            Self::Lsf => lsf::look_up(tools, id.as_str(), deadline).await,
            Self::None => Ok(Vec::new()),
        };
        match records {
            Err(error) if FORGOTTEN.iter().any(|words| format!("{error:#}").contains(words)) => Ok(Vec::new()),
            Err(error) => Err(error.context(format!("cannot ask the scheduler about job {id}"))),
            Ok(records) => Ok(records),
        }
    }
}
