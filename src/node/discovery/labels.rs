//! A process's job and rank. The environment is the user's own claim: good for a label, never for a permission.

use crate::node::proc::Stat;
use crate::units::Pid;

pub const JOB_VARIABLES: &[&str] = &["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"];
/// A launcher's own word comes first: under `mpirun`, `SLURM_PROCID` is that of its daemon on the node.
const RANK_VARIABLES: &[&str] =
    &["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "FLUX_TASK_RANK", "SLURM_PROCID"];
const LONGEST_ID: usize = 128;

/// Programs that start a job's ranks, as `comm` shows them.
const LAUNCHERS: &[&str] = &[
    "mpirun",
    "mpiexec",
    "mpiexec.hydra",
    "mpirun.openmpi",
    "mpiexec.openmpi",
    "orterun",
    "orted",
    "prterun",
    "prte",
    "prted",
    "hydra_pmi_proxy",
    "torchrun",
    "pt_elastic",
    "palsd",
    "mpispawn",
];
/// Wrapper scripts and container runtimes that may stand between a launcher and a rank.
const MOST_WRAPPERS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    pub job: Option<String>,
    pub job_alias: Option<String>,
    pub rank: Option<u32>,
    pub opted_out: bool,
}

impl Labels {
    pub fn of(environment: &[u8], cgroups: &str) -> Self {
        let variable = |name: &str| {
            let value = environment
                .split(|byte| *byte == 0)
                .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
            Some(String::from_utf8_lossy(value).trim().chars().take(LONGEST_ID).collect::<String>())
                .filter(|value| !value.is_empty())
        };
        // Grid Engine's name is too common to be taken without its other variables.
        let claimed = JOB_VARIABLES
            .iter()
            .find_map(|name| variable(name))
            .or_else(|| variable("SGE_ROOT").and(variable("JOB_ID")));
        let job = slurm_job(cgroups).or(claimed.clone());
        let array = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID")).filter(|_| job == claimed);
        Self {
            job,
            job_alias: array.map(|(job, task)| format!("{job}_{task}")),
            rank: RANK_VARIABLES.iter().find_map(|name| variable(name)?.parse().ok()),
            opted_out: variable("QPWATCH_DISABLE")
                .is_some_and(|value| ["1", "y", "yes", "true", "on"].contains(&value.to_lowercase().as_str())),
        }
    }
}

/// The job whose control group Slurm has put the process in.
fn slurm_job(cgroups: &str) -> Option<String> {
    let mut parts = cgroups.lines().filter(|line| line.contains("slurm")).flat_map(|line| line.split('/'));
    parts.find_map(|part| part.strip_prefix("job_")?.parse::<u64>().ok()).map(|job| job.to_string())
}

/// The nearest known launcher above the process, or else its parent. An orphan stands alone.
pub fn launcher(pid: Pid, stat: &Stat) -> Pid {
    let parent_of = |stat: &Stat| Some((Pid(stat.parent), Stat::read(Pid(stat.parent))?));
    let mut ancestors = std::iter::successors(parent_of(stat), |(_, stat)| parent_of(stat)).take(MOST_WRAPPERS + 1);
    let known = ancestors.find(|(_, stat)| LAUNCHERS.contains(&stat.command.as_str()));
    known.map_or(if stat.parent > 1 { Pid(stat.parent) } else { pid }, |(launcher, _)| launcher)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_control_group_outranks_the_environment() {
        let environment =
            b"SLURM_JOB_ID=5\0SLURM_ARRAY_JOB_ID=4\0SLURM_ARRAY_TASK_ID=1\0SLURM_PROCID=0\0OMPI_COMM_WORLD_RANK=3\0";
        let labels = |cgroups| Labels::of(environment, cgroups);
        assert_eq!(
            labels("0::/user.slice/job_9\n"),
            Labels { job: Some("5".into()), job_alias: Some("4_1".into()), rank: Some(3), opted_out: false }
        );
        for cgroups in
            ["4:freezer:/slurm/uid_7/job_77/step_0\n", "0::/system.slice/slurmstepd.scope/job_77/step_0/user\n"]
        {
            assert_eq!((labels(cgroups).job.as_deref(), labels(cgroups).job_alias), (Some("77"), None));
        }
        assert_eq!(labels("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0\n").job.as_deref(), Some("5"));
    }

    #[test]
    fn only_a_whole_name_with_a_true_value_opts_out() {
        assert!(Labels::of(b"A=\xff\0QPWATCH_DISABLE=1\0", "").opted_out);
        assert_eq!(
            Labels::of(b"QPWATCH_DISABLE=0\0XQPWATCH_DISABLE=1\0RANK=first\0JOB_ID=build\0", ""),
            Labels::default()
        );
    }
}
