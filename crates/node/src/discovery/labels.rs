//! A process's job and rank. The environment is the user's own claim: good for a label, never for a permission.

use super::slurm_cgroup::CgroupJob;
use crate::proc::Stat;
use model::report::Workload;
use model::report::workload::MOST_RANKS;
use model::units::Pid;

pub const JOB_VARIABLES: &[&str] = &["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"];
/// A launcher's own word comes first: under `mpirun`, `SLURM_PROCID` is that of its daemon on the node.
const RANK_VARIABLES: &[&str] =
    &["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "FLUX_TASK_RANK", "SLURM_PROCID"];
/// Each launcher's words for the job's size in all, and on this node. The innermost launcher comes first.
const SIZE_VARIABLES: &[(&str, Option<&str>)] = &[
    ("OMPI_COMM_WORLD_SIZE", Some("OMPI_COMM_WORLD_LOCAL_SIZE")),
    ("PMI_SIZE", Some("MPI_LOCALNRANKS")),
    ("FLUX_JOB_SIZE", None),
    ("SLURM_STEP_NUM_TASKS", None),
];
const LONGEST_ID: usize = 128;
/// Slurm's own limit on the components of a heterogeneous job.
const MOST_COMPONENTS: usize = 128;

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
    /// Its uid and launcher are not the environment's to say, and are left for the caller to fill in.
    pub workload: Workload,
    pub rank: Option<u32>,
    /// As an MPI launcher gives it, and as torchrun does.
    pub mpi_size: Option<JobSize>,
    pub torch_size: Option<JobSize>,
    pub opted_out: bool,
    /// No action may take its job's hang for certain.
    pub keep: bool,
    /// Its bridge, if it has one, logs the peer of each QP.
    pub learns_peers: bool,
    /// The only ports that UCX may use; empty if it may use any.
    pub ports: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobSize {
    pub all: u32,
    pub on_node: Option<u32>,
}

/// Variables as `/proc/PID/environ` has them.
pub struct Environment<'a>(pub &'a [u8]);

impl Labels {
    /// `site_variables` name a job where no scheduler does.
    pub fn of(environment: &Environment, cgroup: Option<CgroupJob>, site_variables: &[String]) -> Self {
        let is_true = |value: String| ["1", "y", "yes", "true", "on"].contains(&value.to_lowercase().as_str());
        let mut workload = environment.scheduled_job(cgroup);
        workload.job = workload.job.or_else(|| site_variables.iter().find_map(|name| environment.get(name)));
        let opted_out = environment.get("QPWATCH_DISABLE").is_some_and(is_true);
        Self {
            workload,
            rank: environment.rank(),
            mpi_size: SIZE_VARIABLES.iter().find_map(|(all, on_node)| environment.size(all, *on_node)),
            torch_size: environment.get("RANK").and(environment.size("WORLD_SIZE", Some("LOCAL_WORLD_SIZE"))),
            opted_out,
            keep: environment.get("QPWATCH_KEEP").is_some_and(is_true),
            learns_peers: environment.get("QPWATCH_PEERS").is_some_and(is_true),
            ports: environment.ucx_ports(),
        }
    }
}

impl Environment<'_> {
    fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|byte| *byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        let value: String = String::from_utf8_lossy(value).trim().chars().take(LONGEST_ID).collect();
        (!value.is_empty()).then_some(value)
    }

    fn rank(&self) -> Option<u32> {
        let number = |name: &str| self.get(name)?.parse().ok();
        // The workers of torchrun inherit the variables that srun or mpirun gave to torchrun itself.
        let of_worker = number("LOCAL_RANK").and(number("RANK"));
        of_worker.or_else(|| RANK_VARIABLES.iter().find_map(|name| number(name)))
    }

    fn size(&self, all: &str, on_node: Option<&str>) -> Option<JobSize> {
        let number = |name: &str| self.get(name)?.parse().ok().filter(|number| *number <= MOST_RANKS);
        Some(JobSize { all: number(all)?, on_node: on_node.and_then(number) })
    }

    /// `all`, a list of exceptions after `^`, and a list that was cut leave any port possible.
    fn ucx_ports(&self) -> Vec<String> {
        let is_whole_list = |list: &String| list != "all" && !list.starts_with('^') && list.len() < LONGEST_ID;
        let list = self.get("UCX_NET_DEVICES").filter(is_whole_list).unwrap_or_default();
        list.split(',').map(str::trim).filter(|port| !port.is_empty()).map(str::to_owned).collect()
    }

    /// The id that a scheduler's variables give.
    fn claimed_job(&self) -> Option<String> {
        let Some((name, id)) = JOB_VARIABLES.iter().find_map(|name| Some((*name, self.get(name)?))) else {
            // Grid Engine's name is too common to be taken without its other variables.
            return self.get("SGE_ROOT").and(self.get("JOB_ID"));
        };
        // The tasks of an LSF array share one id. Outside an array the index is 0.
        match self.get("LSB_JOBINDEX") {
            Some(index) if name == "LSB_JOBID" && index != "0" => Some(format!("{id}[{index}]")),
            _ => Some(id),
        }
    }

    fn scheduled_job(&self, cgroup: Option<CgroupJob>) -> Workload {
        let claimed = self.claimed_job();
        let is_confirmed = matches!(cgroup, Some(CgroupJob::Id(_)));
        let job = match cgroup {
            Some(CgroupJob::Id(id)) => Some(id),
            Some(CgroupJob::Sluid(sluid)) => claimed.clone().or(Some(sluid)),
            None => claimed.clone(),
        };
        // The components of a heterogeneous job run one program, so they are one job.
        let components = self.components();
        if let Some(offset) = components.iter().position(|id| Some(id) == job.as_ref()) {
            // A step that spans components has the first one's id in its environment on all of them.
            let job_alias = (is_confirmed || offset > 0).then(|| format!("{}+{offset}", components[0]));
            return Workload { job: Some(components[0].clone()), job_alias, ..Workload::default() };
        }
        let task = self.get("SLURM_ARRAY_JOB_ID").zip(self.get("SLURM_ARRAY_TASK_ID"));
        let job_alias = task.filter(|_| job == claimed).map(|(array, task)| format!("{array}_{task}"));
        Workload { job, job_alias, ..Workload::default() }
    }

    /// The raw ids of a heterogeneous job's components, in order.
    fn components(&self) -> Vec<String> {
        (0..MOST_COMPONENTS).map_while(|offset| self.get(&format!("SLURM_JOB_ID_HET_GROUP_{offset}"))).collect()
    }
}

/// The job that this process runs in, by the name that means no other task of its array.
pub fn surrounding_job(site_variables: &[String]) -> Option<String> {
    let environment = std::fs::read("/proc/self/environ").ok()?;
    let workload = Labels::of(&Environment(&environment), None, site_variables).workload;
    if workload.array().is_some() { workload.job_alias.or(workload.job) } else { workload.job }
}

/// The job of one of the caller's own processes, before it has loaded anything that a search would know it by.
pub fn workload_of(pid: Pid, site_variables: &[String]) -> Option<Workload> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let workload = Labels::of(&Environment(&environment), None, site_variables).workload;
    let launcher = Some(launcher(pid, &Stat::read(pid)?)).filter(|_| workload.job.is_none());
    Some(Workload { uid: sys::user::own_uid(), launcher, ..workload })
}

pub fn is_launcher(stat: &Stat) -> bool {
    LAUNCHERS.contains(&stat.command.as_str())
}

/// The nearest known launcher above the process, or else its parent. An orphan stands alone.
pub fn launcher(pid: Pid, stat: &Stat) -> Pid {
    let parent_of = |stat: &Stat| Some((Pid(stat.parent), Stat::read(Pid(stat.parent))?));
    let mut ancestors = std::iter::successors(parent_of(stat), |(_, stat)| parent_of(stat)).take(MOST_WRAPPERS + 1);
    let known = ancestors.find(|(_, stat)| is_launcher(stat));
    known.map_or(if stat.parent > 1 { Pid(stat.parent) } else { pid }, |(launcher, _)| launcher)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(variables: &str, cgroup: Option<CgroupJob>) -> Labels {
        Labels::of(&Environment(variables.replace(' ', "\0").as_bytes()), cgroup, &["JOB_NAME".into()])
    }

    /// The id and the alias.
    fn job(variables: &str, cgroup: Option<CgroupJob>) -> String {
        let Workload { job, job_alias, .. } = labels(variables, cgroup).workload;
        job.into_iter().chain(job_alias).collect::<Vec<_>>().join(" ")
    }

    fn in_group(id: &str) -> Option<CgroupJob> {
        Some(CgroupJob::Id(id.into()))
    }

    #[test]
    fn the_control_group_outranks_the_environment() {
        let task = "SLURM_JOB_ID=5 SLURM_ARRAY_JOB_ID=4 SLURM_ARRAY_TASK_ID=1";
        assert_eq!(job(task, None), "5 4_1");
        assert_eq!(job(task, in_group("77")), "77");
        let unmapped = || Some(CgroupJob::Sluid("s5K1KKYAYG5D00".into()));
        assert_eq!((job(task, unmapped()), job("", unmapped())), ("5 4_1".into(), "s5K1KKYAYG5D00".into()));
    }

    #[test]
    fn every_component_of_a_heterogeneous_job_has_the_first_ones_id() {
        let in_step = |id| format!("SLURM_JOB_ID={id} SLURM_JOB_ID_HET_GROUP_0=5 SLURM_JOB_ID_HET_GROUP_1=6");
        assert_eq!(job(&in_step(5), None), "5");
        assert_eq!(job(&in_step(5), in_group("6")), "5 5+1");
        assert_eq!(job(&in_step(6), None), "5 5+1");
        // A job that was submitted from within inherits the variables.
        assert_eq!(job(&in_step(9), in_group("9")), "9");
    }

    #[test]
    fn each_task_of_an_lsf_array_is_a_job() {
        assert_eq!(job("LSB_JOBID=7 LSB_JOBINDEX=2", None), "7[2]");
        assert_eq!(job("LSB_JOBID=7 LSB_JOBINDEX=0", None), "7");
    }

    #[test]
    fn a_sites_variable_names_a_job_that_no_scheduler_does() {
        assert_eq!(job("JOB_NAME=train", None), "train");
        assert_eq!(job("JOB_NAME=train SLURM_JOB_ID=5", None), "5");
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        assert_eq!(labels("SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=3 RANK=7", None).rank, Some(3));
        assert_eq!(labels("SLURM_PROCID=1 PMIX_RANK=1 PMI_RANK=1 RANK=11 LOCAL_RANK=3", None).rank, Some(11));
    }

    #[test]
    fn the_innermost_launcher_gives_the_size() {
        let nested = labels("SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", None);
        assert_eq!((nested.mpi_size, nested.torch_size), (Some(JobSize { all: 8, on_node: Some(4) }), None));
        assert_eq!(labels("WORLD_SIZE=16 RANK=3", None).torch_size, Some(JobSize { all: 16, on_node: None }));
        assert_eq!(labels("WORLD_SIZE=16 PMI_SIZE=99999999999", None), Labels::default());
    }

    #[test]
    fn only_a_whole_name_with_a_true_value_opts_out() {
        assert!(Labels::of(&Environment(b"A=\xff\0QPWATCH_DISABLE=1\0"), None, &[]).opted_out);
        assert_eq!(labels("QPWATCH_DISABLE=0 XQPWATCH_DISABLE=1 RANK=first JOB_ID=build", None), Labels::default());
    }
}
