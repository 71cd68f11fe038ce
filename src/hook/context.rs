//! Which scheduler called, and for whose job. These variables are trusted: the LSF snippets keep the owner's out.

use anyhow::Context;
use nix::unistd::{self, Gid, Group, Uid};

use crate::batch_system::Scheduler;
use model::report::Workload;
use sys::user::own_uid;
use sys::words::JobId;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The scheduler, and the id of the job if there is one. PBS gives its facts as `arguments`.
pub fn caller(arguments: &[String]) -> (Scheduler, Option<String>) {
    if let Some(id) = arguments.first() {
        (Scheduler::Pbs, Some(id.clone()))
    } else if let Some(id) = variable("SLURM_JOB_ID") {
        (Scheduler::Slurm, Some(id))
    } else if let Some(id) = variable("LSB_JOBID") {
        // The tasks of an array share one id. Outside an array the index is 0.
        let index = variable("LSB_JOBINDEX").filter(|index| index != "0");
        (Scheduler::Lsf, Some(index.map_or(id.clone(), |index| format!("{id}[{index}]"))))
    } else if variable("SLURMD_NODENAME").is_some() {
        (Scheduler::Slurm, None)
    } else {
        (Scheduler::None, None)
    }
}

#[derive(Clone, Debug)]
pub struct User {
    pub name: String,
    pub uid: u32,
    /// The job's group, which need not be the user's primary one.
    pub gid: u32,
}

impl User {
    /// Does `work` in a thread that has this user's ids and nothing of root's, as do the programs that it starts.
    /// Every path that the user controls is followed this way.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
        use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
        let as_user = || {
            if own_uid() != self.uid {
                let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
                set_thread_groups(&[])
                    .and_then(|()| set_thread_res_gid(gid, gid, gid))
                    .and_then(|()| set_thread_res_uid(uid, uid, uid))
                    .with_context(|| format!("cannot act as uid {}", self.uid))?;
            }
            work()
        };
        std::thread::scope(|scope| scope.spawn(as_user).join()).ok().context("a thread failed")?
    }
}

pub struct Job {
    pub id: JobId,
    pub user: User,
    pub alias: Option<String>,
    /// Where `id` is a component of a heterogeneous job: the id of the whole, which its processes carry.
    pub whole: Option<String>,
    pub nodes: Option<String>,
}

impl Job {
    /// May wait for the site's directory service, except under Slurm.
    pub fn of(arguments: &[String]) -> anyhow::Result<Self> {
        let (scheduler, id) = caller(arguments);
        let id =
            id.context("no scheduler names a job: neither SLURM_JOB_ID, LSB_JOBID nor PBS's arguments are given")?;
        let number = |name| variable(name).and_then(|value| value.parse::<u32>().ok().filter(|id| *id != u32::MAX));
        let (name, uid, gid) = match scheduler {
            Scheduler::Slurm => (variable("SLURM_JOB_USER"), number("SLURM_JOB_UID"), number("SLURM_JOB_GID")),
            Scheduler::Pbs => {
                let group = arguments.get(2).and_then(|name| Group::from_name(name).ok()?);
                (arguments.get(1).cloned(), None, group.map(|group| group.gid.as_raw()))
            }
            _ => (variable("LSFUSER").or(variable("USER")), None, None),
        };
        let user = match (name, uid, gid) {
            (Some(name), Some(uid), Some(gid)) => User { name, uid, gid },
            (name, uid, gid) => {
                let known = match (uid, &name) {
                    (Some(uid), _) => unistd::User::from_uid(Uid::from_raw(uid))?,
                    (None, Some(name)) => unistd::User::from_name(name)?,
                    (None, None) => None,
                };
                let uid = uid.or(known.as_ref().map(|user| user.uid.as_raw()));
                let uid = uid.with_context(|| format!("cannot tell whose job {id} is"))?;
                let gid = gid.unwrap_or(known.as_ref().map_or(Gid::from_raw(uid), |user| user.gid).as_raw());
                User { name: name.or(known.map(|user| user.name)).unwrap_or(uid.to_string()), uid, gid }
            }
        };
        let array = number("SLURM_ARRAY_JOB_ID").zip(number("SLURM_ARRAY_TASK_ID"));
        Ok(Self {
            id: id.parse().map_err(anyhow::Error::msg)?,
            user,
            alias: array.map(|(array, task)| format!("{array}_{task}")),
            whole: number("SLURM_HET_JOB_ID").map(|id| id.to_string()),
            nodes: variable("SLURM_JOB_NODELIST").or(variable("SLURM_NODELIST")),
        })
    }

    pub fn owner(&self) -> Workload {
        let job = self.whole.clone().unwrap_or(self.id.to_string());
        Workload { uid: self.user.uid, job: Some(job), job_alias: self.alias.clone(), ..Workload::default() }
    }

    /// The ids under which the daemon may know the job, the most particular first.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.id.as_str()).chain(self.whole.as_deref().filter(|whole| *whole != self.id.as_str()))
    }
}
