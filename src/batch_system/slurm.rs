//! Slurm's record of a job, from `squeue`.

use std::time::Duration;

use anyhow::bail;

use job::hostlist;
use job::record::{Allocation, Outcome, Record, Stage};
use model::report::workload::first_component;
use sys::tools::Tools;

/// None of these fields holds text that the job's owner chose.
const FIELDS: &str = "--Format=JobID:|,UserID:|,GroupID:|,State:|,RestartCnt:|,NodeList:|,\
    ArrayJobID:|,ArrayTaskID:|,HetJobID:|,HetJobOffset:|";

pub async fn look_up(tools: &Tools, id: &str, deadline: Duration) -> anyhow::Result<Vec<Record>> {
    let ask = async |id: &str| {
        records(&tools.ask("squeue", &["-h", "-a", "--states=all", FIELDS, "-j", id], deadline).await?)
    };
    let records = ask(first_component(id).unwrap_or(id)).await?;
    match &records[..] {
        // Only the first component's id brings the others.
        [job] if job.allocations.iter().all(|component| component.id != job.id) => ask(&job.id).await,
        _ => Ok(records),
    }
}

/// One record for each task of an array, and one for all the components of a heterogeneous job.
fn records(text: &str) -> anyhow::Result<Vec<Record>> {
    let mut records: Vec<Record> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let record = record(line)?;
        match records.last_mut().filter(|last| last.id == record.id && record.alias.is_none()) {
            Some(whole) => {
                // One component can be cancelled while the others run.
                if record.is_live() {
                    whole.stage = record.stage;
                }
                whole.allocations.extend(record.allocations);
            }
            None => records.push(record),
        }
    }
    Ok(records)
}

fn record(line: &str) -> anyhow::Result<Record> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [id, user, gid, state, run, hosts, ref relatives @ ..] = fields[..] else {
        bail!("cannot read squeue's answer {line:.100}")
    };
    // A field that does not apply is `N/A`.
    let relative = |place: usize| relatives.get(place).filter(|field| field.starts_with(|c: char| c.is_ascii_digit()));
    let (array, task, whole) = (relative(0), relative(1), relative(2));
    let offset = relative(3).and_then(|offset| offset.parse().ok());
    let stage = match state {
        "RUNNING" | "STOPPED" | "RESIZING" | "SIGNALING" => Stage::Running,
        "PENDING" | "CONFIGURING" => Stage::Pending,
        "SUSPENDED" => Stage::Suspended,
        _ => Stage::Ended,
    };
    Ok(Record {
        id: whole.unwrap_or(&id).to_string(),
        alias: array.zip(task).map(|(array, task)| format!("{array}_{task}")),
        user: user.into(),
        gid: gid.parse().ok(),
        stage,
        outcome: match state {
            "CANCELLED" | "TIMEOUT" | "PREEMPTED" | "DEADLINE" => Some(Outcome::Cancelled),
            "COMPLETED" | "FAILED" | "OUT_OF_MEMORY" => Some(Outcome::ByItself),
            _ => None,
        },
        run: run.parse().unwrap_or(0),
        allocations: vec![Allocation { id: id.into(), offset, hosts: hostlist::expand(hosts)? }],
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch_system::gist;

    fn gists(text: &str) -> Vec<String> {
        records(text).unwrap().iter().map(gist).collect()
    }

    #[test]
    fn an_array_is_a_record_for_each_task() {
        let answer = "12|1001|100|PENDING|0||12|3-9|N/A|\n13|1001|100|SUSPENDED|2|n[2-3]|12|1|N/A|\n";
        assert_eq!(gists(answer), ["12=12_3-9 1001 Pending 0 ", "13=12_1 1001 Suspended 2 n2,n3"]);
    }

    #[test]
    fn a_heterogeneous_job_is_one_record_that_runs_while_any_component_does() {
        let answer = "5|1001|100|CANCELLED|0|n1|5|N/A|5|0|\n6|1001|100|RUNNING|0|n[1-2]|6|N/A|5|1|\n";
        assert_eq!(gists(answer), ["5 1001 Running 0 n1,n2"]);
    }
}
