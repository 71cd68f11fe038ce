//! Asks Slurm, PBS or LSF about a job, through the scheduler's own commands.

mod lsf;
mod pbs;
mod slurm;

use std::time::Duration;

use serde::Deserialize;

use job::record::Record;
use model::report::Workload;
use sys::tools::Tools;
use sys::user::uid_of;
use sys::words::JobId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    None,
}

impl Scheduler {
    /// The scheduler that is set up on this machine.
    pub fn detect(tools: &Tools) -> Self {
        if tools.slurm_is_set_up() {
            Self::Slurm
        } else if tools.find("bjobs").is_some() {
            Self::Lsf
        } else if tools.find("pbsnodes").is_some() && tools.find("squeue").is_none() {
            Self::Pbs
        } else {
            Self::None
        }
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

/// The uid of a job's owner. May wait for the site's directory service.
pub fn owner_uid(record: &Record) -> anyhow::Result<u32> {
    uid_of(&record.user)
}

/// The scheduler's record of the job that processes claim to be in. It is an error if the job is another user's.
/// `None` where there is no scheduler, or it knows no such job.
pub fn owners_record(scheduler: Scheduler, tools: &Tools, claim: &Workload) -> anyhow::Result<Option<Record>> {
    const DEADLINE: Duration = Duration::from_secs(20);

    let Some((job, id)) = claim.job.as_ref().and_then(|job| Some((job, job.parse::<JobId>().ok()?))) else {
        return Ok(None);
    };
    // An array's id is also the raw id of one of its tasks, and brings the others' records too.
    let is_meant = |record: &Record| {
        record.workload(claim.uid).is_exactly(job) || record.allocations.iter().any(|allocation| allocation.id == *job)
    };
    let Some(record) = sys::block_on(scheduler.look_up(tools, &id, DEADLINE))?.into_iter().find(is_meant) else {
        return Ok(None);
    };
    let owner = owner_uid(&record)?;
    anyhow::ensure!(owner == claim.uid, "uid {} claims a job that belongs to uid {owner}", claim.uid);
    Ok(Some(record))
}

/// A record in one line, for comparing.
#[cfg(test)]
fn gist(record: &Record) -> String {
    let Record { id, alias, user, stage, run, .. } = record;
    let alias = alias.as_ref().map_or(String::new(), |alias| format!("={alias}"));
    format!("{id}{alias} {user} {stage:?} {run} {}", record.hosts().join(","))
}
