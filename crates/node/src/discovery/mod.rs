//! Finding every rank of a parallel job and every process that uses UCX or RDMA, and the tree of each.

mod container;
mod exclusions;
mod inspect;
mod labels;
mod mounts;
pub mod others;
mod parents;
mod process_table;
mod slurm_cgroup;
mod targets;
mod trees;

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::inspect::is_exiting;
pub use self::labels::{JOB_VARIABLES, surrounding_job, workload_of};
use self::mounts::Mounts;
use self::parents::Parents;
use self::process_table::ProcessTable;
use self::targets::Matcher;
use model::evidence::Facts;
use model::report::{Finding, TreeAccess};
use model::units::Pid;
use sys::pool::Pool;

/// What to look for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Search {
    /// Absolute parents of `<pid>` trees. Empty: the whole node.
    pub parents: Vec<OsString>,
    pub sysfs: OsString,
    pub exclude_users: Vec<String>,
    pub exclude_commands: Vec<String>,
    pub job_variables: Vec<String>,
    /// Whether calls are watched.
    pub stacks: bool,
    pub period: Duration,
    pub ports: super::ports::Setup,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub targets: Vec<Target>,
    pub blind_spots: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub key: Key,
    pub facts: Facts,
    pub address: Option<Address>,
}

/// What makes a target the same one: pids are reused, and one process can have several trees.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub pid: Pid,
    /// Clock ticks from boot to the process's start; 0 where there is no process.
    pub start: u64,
    pub tree: OsString,
}

/// How a reader gets to a process's queues.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub ids: Ids,
    pub source: TreeAccess,
    pub root: OsString,
    pub pid: Option<Pid>,
    pub in_memory: InMemory,
}

/// What there is to read in a process's memory, apart from UCX's endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InMemory {
    /// QPs of libibverbs.
    pub verbs: bool,
    /// Some of those may be UCX's.
    pub beside_ucx: bool,
    /// The bridge's log of peers.
    pub peers: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

pub struct Discovery {
    search: Search,
    pool: Pool,
    processes: ProcessTable,
    mounts: Mounts,
    parents: Parents,
    matcher: Matcher,
    changed: bool,
    /// A tree has no process, which may be one that was not yet listed or had not yet become its user.
    orphans: bool,
    round: u64,
}

impl Discovery {
    /// `wake` is called when an entry comes or goes in one of the search's parents.
    pub fn new(search: Search, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            pool: Pool::default(),
            processes: ProcessTable::new(),
            mounts: Mounts::default(),
            parents: Parents::new(wake),
            matcher: Matcher::new(&search),
            search,
            changed: true,
            orphans: false,
            round: 0,
        }
    }

    pub fn configure(&mut self, search: Search) {
        self.matcher.configure(&search);
        (self.search, self.changed) = (search, true);
    }

    pub fn period(&self) -> Duration {
        self.search.period
    }

    /// One round. `None` when nothing can have changed, which is cheap to tell.
    pub fn search(&mut self) -> Option<Findings> {
        self.round += 1;
        self.processes.job_variables.clone_from(&self.search.job_variables);
        let whole_node = self.search.parents.is_empty();
        let mut changed = std::mem::take(&mut self.changed);
        changed |= self.parents.update(&self.search.parents, &self.pool);
        changed |= self.processes.update(whole_node, self.parents.pids(), &self.pool, &self.search.sysfs);
        changed |= self.mounts.update(&self.processes, &self.matcher, whole_node);
        changed |= self.matcher.update_exclusions(&self.processes);
        changed |= self.processes.check_liveness(self.round);
        changed |= self.orphans && !self.processes.visited.is_empty();
        if !changed {
            return None;
        }
        let mut findings = self.matcher.findings(&self.processes, &self.mounts, &self.parents, &self.search);
        // A wrapper may have become the real program, with another environment, since it was looked at.
        if self.processes.follow(&findings.targets, &self.pool, &self.search.sysfs) {
            findings = self.matcher.findings(&self.processes, &self.mounts, &self.parents, &self.search);
        }
        self.orphans = findings.targets.iter().any(|target| !target.facts.alive && target.address.is_some());
        Some(findings)
    }
}
