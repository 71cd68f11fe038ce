//! What the batch scheduler knows of a job, asked through its own commands.

pub mod hostlist;

use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;

use crate::config::Config;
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
    /// A name or a uid.
    user: String,
    pub gid: Option<u32>,
    pub stage: Stage,
    /// How often it has been requeued.
    pub run: u32,
    pub hosts: Vec<String>,
}

impl Record {
    /// May wait for the site's directory service.
    pub fn uid(&self) -> anyhow::Result<u32> {
        uid_of(&self.user)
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

    /// `None` when the scheduler does not know the job, or has forgotten it.
    pub async fn look_up(self, tools: &Tools, id: &JobId, deadline: Duration) -> anyhow::Result<Option<Record>> {
        // None of these fields holds text that the job's owner chose.
        const SLURM_FIELDS: &str = "--Format=JobID:|,UserID:|,GroupID:|,State:|,RestartCnt:|,NodeList:|";
        const LSF_FIELDS: &str = "user:64 stat:16 exec_host delimiter='|'";

        let id = id.as_str();
        let answer = match self {
            Self::Slurm => tools.ask("squeue", &["-h", "-a", "--states=all", SLURM_FIELDS, "-j", id], deadline).await,
            Self::Pbs => tools.ask("qstat", &["-f", id], deadline).await,
            Self::Lsf => tools.ask("bjobs", &["-noheader", "-o", LSF_FIELDS, id], deadline).await,
            Self::None => return Ok(None),
        };
        const FORGOTTEN: [&str; 4] = ["Invalid job id", "Unknown Job Id", "Job has finished", "is not found"];
        match answer {
            Err(error) if FORGOTTEN.iter().any(|words| format!("{error:#}").contains(words)) => Ok(None),
            Err(error) => Err(error.context(format!("cannot ask the scheduler about job {id}"))),
            Ok(text) if text.trim().is_empty() => Ok(None),
            Ok(text) => match self {
                Self::Slurm => slurm_record(id, &text),
                Self::Pbs => pbs_record(&text),
                _ => lsf_record(id, &text),
            }
            .map(Some),
        }
    }
}

fn slurm_record(id: &str, text: &str) -> anyhow::Result<Record> {
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split('|').map(str::trim).collect()).collect();
    // The id of an array brings all its tasks, one of which has that raw id.
    let row = rows.iter().find(|row| row[0] == id).or(rows.first()).map(Vec::as_slice);
    let Some(&[id, user, gid, state, run, hosts, ..]) = row else { bail!("cannot read squeue's answer {text:.100}") };
    let stage = match state {
        "RUNNING" | "STOPPED" | "RESIZING" | "SIGNALING" => Stage::Running,
        "PENDING" | "CONFIGURING" => Stage::Pending,
        "SUSPENDED" => Stage::Suspended,
        _ => Stage::Ended,
    };
    let hosts = hostlist::expand(hosts)?;
    Ok(Record { id: id.into(), user: user.into(), gid: gid.parse().ok(), stage, run: run.parse().unwrap_or(0), hosts })
}

fn pbs_record(text: &str) -> anyhow::Result<Record> {
    let text = text.replace("\n\t", "");
    let field = |name: &str| text.lines().find_map(|line| line.trim().strip_prefix(name)).map(str::trim);
    let needed = |name: &str| field(name).with_context(|| format!("qstat's answer has no {name:?}"));
    let stage = match needed("job_state =")? {
        "R" => Stage::Running,
        "S" | "U" => Stage::Suspended,
        "E" | "F" | "C" | "X" => Stage::Ended,
        _ => Stage::Pending,
    };
    let slots = field("exec_host =").unwrap_or_default().split('+');
    let hosts: Vec<_> = slots.filter_map(|slot| slot.split('/').next()).collect();
    Ok(Record {
        id: needed("Job Id:")?.into(),
        user: needed("Job_Owner =")?.split('@').next().unwrap_or_default().into(),
        gid: None,
        stage,
        run: field("run_count =").and_then(|count| count.parse::<u32>().ok()).unwrap_or(0).saturating_sub(1),
        hosts: hostlist::expand(&hosts.join(","))?,
    })
}

fn lsf_record(id: &str, text: &str) -> anyhow::Result<Record> {
    let row: Vec<_> = text.lines().next().unwrap_or_default().split('|').map(str::trim).collect();
    let [user, state, slots] = row[..] else { bail!("cannot read bjobs' answer {text:.100}") };
    let stage = match state {
        "RUN" | "UNKWN" => Stage::Running,
        "USUSP" | "SSUSP" => Stage::Suspended,
        "DONE" | "EXIT" | "ZOMBI" => Stage::Ended,
        _ => Stage::Pending,
    };
    let hosts: Vec<_> =
        slots.split(':').filter_map(|slot| slot.rsplit('*').next()).filter(|host| *host != "-").collect();
    Ok(Record {
        id: id.into(),
        user: user.into(),
        gid: None,
        stage,
        run: 0,
        hosts: hostlist::expand(&hosts.join(","))?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gist(record: anyhow::Result<Record>) -> String {
        let Record { id, user, stage, run, hosts, .. } = record.unwrap();
        format!("{id} {user} {stage:?} {run} {}", hosts.join(","))
    }

    #[test]
    fn an_array_id_picks_the_task_with_that_raw_id() {
        let answer = "13|1001|100|RUNNING|0|n1|\n12|1001|100|SUSPENDED|2|n[2-3]|\n";
        assert_eq!(gist(slurm_record("12", answer)), "12 1001 Suspended 2 n2,n3");
    }

    #[test]
    fn pbs_hosts_are_read_across_folded_lines() {
        let answer =
            "Job Id: 7.head\n    Job_Owner = ada@login\n    job_state = R\n    exec_host = n1/0*4+n1/1+no\n\tde2/0\n";
        assert_eq!(gist(pbs_record(answer)), "7.head ada Running 0 n1,node2");
    }

    #[test]
    fn lsf_slot_counts_are_not_part_of_host_names() {
        assert_eq!(gist(lsf_record("7", "ada  |RUN |4*n1:n2\n")), "7 ada Running 0 n1,n2");
        assert_eq!(gist(lsf_record("7", "ada|PEND|-\n")), "7 ada Pending 0 ");
    }
}
