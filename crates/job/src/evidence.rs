//! What was gathered of a job, and what could not be.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::hostlist::short_name;
use super::node_report::NodeReport;
use super::record::Record;

#[derive(Debug, Default)]
pub struct Evidence {
    /// The id as the user gave it.
    pub id: Option<String>,
    pub uid: Option<u32>,
    /// The scheduler's record of the job, or of each task of the array that has started.
    pub scheduled: Vec<Record>,
    pub has_pending_tasks: bool,
    pub reports: Vec<NodeReport>,
    /// The reports come from files, and need not be of one moment.
    pub is_saved: bool,
    /// The hosts that the user named, in place of the scheduler's.
    pub hosts: Vec<String>,
    /// Why hosts gave no report.
    pub no_answers: BTreeMap<String, NoAnswer>,
    /// Why the others gave none, where there is more to say than that they did not.
    pub usual_no_answer: Option<String>,
    /// Whatever else could not be read.
    pub gaps: Vec<String>,
    /// Why nothing of the job may be found, as the end of a sentence that begins with the job.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug)]
pub struct NoAnswer {
    pub reason: String,
    /// False where the asking failed, which says nothing of the node's health.
    pub blames_node: bool,
}

impl NoAnswer {
    /// The node is blamed, unless the reason is a refusal.
    pub fn new(reason: impl Into<String>) -> Self {
        /// What srun, ssh and shells say when they refuse the user, or lack the program.
        const REFUSALS: [&str; 8] = [
            "ermission denied",
            "Access denied",
            "Host key verification failed",
            "command not found",
            "qpwatch: not found",
            "No such file or directory",
            "no daemon answers",
            "Usage: qpwatch",
        ];
        let reason = reason.into();
        Self { blames_node: !REFUSALS.iter().any(|words| reason.contains(words)), reason }
    }

    pub fn of_asking(reason: &str) -> Self {
        Self { reason: reason.into(), blames_node: false }
    }
}

impl Evidence {
    /// Nodes call themselves by their short names, and pdsh drops domains too, while the user may give full names.
    pub fn use_given_host_names(&mut self) {
        let given: HashSet<_> = self.hosts.iter().map(String::as_str).collect();
        let mut by_short_name = HashMap::<_, Vec<_>>::new();
        given.iter().for_each(|host| by_short_name.entry(short_name(host)).or_default().push(*host));
        let given_name = |host: &str| match by_short_name.get(short_name(host)).map(Vec::as_slice) {
            Some(&[name]) if name == short_name(host) || host == short_name(name) => name.to_owned(),
            _ => host.to_owned(),
        };
        for report in &mut self.reports {
            report.host = given_name(&report.host);
        }
        let no_answers = std::mem::take(&mut self.no_answers).into_iter();
        self.no_answers = no_answers.map(|(host, no_answer)| (given_name(&host), no_answer)).collect();
    }
}
