//! Whose a process is: its user and its job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Pid;

/// A job that claims to be larger has no known size.
pub const MOST_RANKS: u32 = 1 << 24;

/// Whose a process is. A job is its id and its uid together.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub uid: u32,
    /// The scheduler's raw id. All components of a heterogeneous job have that of the first.
    pub job: Option<String>,
    /// The id of an array's task, such as `9912_7`, or of a heterogeneous job's component, such as `9912+1`.
    pub job_alias: Option<String>,
    /// Where no scheduler names a job: the process that started its ranks.
    pub launcher: Option<Pid>,
}

impl Workload {
    /// The job's id, or a stand-in for it. `--job` takes this.
    pub fn name(&self) -> Option<String> {
        self.job.clone().or_else(|| self.launcher.map(|pid| format!("launcher-{pid}")))
    }

    /// Whether `name` means this job, or the array that it is a task of.
    pub fn is_called(&self, name: &str) -> bool {
        self.is_exactly(name) || self.array().is_some_and(|array| array == whole_array(name))
    }

    /// Whether `name` means this job and no other task of its array.
    pub fn is_exactly(&self, name: &str) -> bool {
        let Some(job) = &self.job else { return self.name().as_deref() == Some(name) };
        // PBS adds its server's name to the number that people use.
        let without_server = job.split_once('.').map(|(number, _)| number);
        job == name
            || self.job_alias.as_deref() == Some(name)
            || without_server == Some(name)
            || first_component(name) == Some(job)
            || self.component_id().is_some_and(|id| name.parse() == Ok(id))
    }

    /// The array that the job is a task of: 9912 for Slurm's `9912_7`, LSF's `9912[7]` and PBS's `9912[7].server`.
    pub fn array(&self) -> Option<&str> {
        let of_slurm = || self.job_alias.as_deref()?.split_once('_');
        let (array, _task) = of_slurm().or_else(|| self.job.as_deref()?.split_once('['))?;
        Some(array)
    }

    /// The raw id of the component `9912+1` is 9913.
    fn component_id(&self) -> Option<u64> {
        let (first, offset) = self.job_alias.as_deref()?.split_once('+')?;
        first.parse::<u64>().ok()?.checked_add(offset.parse().ok()?)
    }
}

/// `9912` for PBS's `9912[]` and `9912[].server`. Other schedulers call an array by its plain number.
pub fn whole_array(name: &str) -> &str {
    name.split_once("[]").map_or(name, |(array, _server)| array)
}

/// `9912` for `9912+1`, a component of a heterogeneous Slurm job.
pub fn first_component(name: &str) -> Option<&str> {
    name.split_once('+').map(|(first, _offset)| first)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_of(job: &str, alias: Option<&str>, names: &[&'static str]) -> Vec<&'static str> {
        let workload = Workload { job: Some(job.into()), job_alias: alias.map(Into::into), ..Workload::default() };
        names.iter().copied().filter(|name| workload.is_called(name)).collect()
    }

    #[test]
    fn a_task_answers_to_its_own_names_and_to_its_arrays() {
        assert_eq!(names_of("8", Some("7_1"), &["7", "8", "9", "7_1", "7_2", "71"]), ["7", "8", "7_1"]);
        assert_eq!(names_of("7[2]", None, &["7", "7[2]", "7[1]", "72"]), ["7", "7[2]"]);
        let pbs = ["7[]", "7[].head", "7[2]", "7[2].head"];
        assert_eq!(names_of("7[2].head", None, &[&pbs[..], &["7[1]", "head"]].concat()), pbs);
    }

    #[test]
    fn a_heterogeneous_job_answers_to_its_components_names() {
        assert_eq!(names_of("5", Some("5+1"), &["4", "5", "6", "7", "5+0", "5+1", "4+1"]), ["5", "6", "5+0", "5+1"]);
    }
}
