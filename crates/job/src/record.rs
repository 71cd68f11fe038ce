//! What the batch scheduler knows of a job.

use std::collections::HashSet;

use crate::hostlist::short_name;
use model::report::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Pending,
    Running,
    Suspended,
    Ended,
}

/// What the scheduler says of an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// By a user, for its time limit, or for another job's sake.
    Cancelled,
    ByItself,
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
    pub outcome: Option<Outcome>,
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
    pub fn workload(&self, uid: u32) -> Workload {
        Workload { uid, job: Some(self.id.clone()), job_alias: self.alias.clone(), ..Workload::default() }
    }

    /// All the job's hosts in order, each once.
    pub fn hosts(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let hosts = self.allocations.iter().flat_map(|allocation| &allocation.hosts);
        hosts.filter(|host| seen.insert(*host)).cloned().collect()
    }

    /// How many of the job's hosts come before this one, which may be given by its full or its short name.
    pub fn place_of(&self, host: &str) -> Option<usize> {
        self.hosts().iter().position(|listed| short_name(listed) == short_name(host))
    }

    /// Whether it has processes, stopped or not.
    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Suspended)
    }
}
