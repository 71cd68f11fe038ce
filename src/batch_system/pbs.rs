//! PBS's record of a job, from `qstat`.

use std::time::Duration;

use anyhow::Context;

use job::hostlist;
use job::record::{Allocation, Record, Stage};
use sys::tools::Tools;

pub async fn look_up(tools: &Tools, id: &str, deadline: Duration) -> anyhow::Result<Vec<Record>> {
    let arguments: &[&str] = if id.contains("[]") { &["-f", "-t", id] } else { &["-f", id] };
    records(&tools.ask("qstat", arguments, deadline).await?)
}

fn records(text: &str) -> anyhow::Result<Vec<Record>> {
    let text = format!("\n{}", text.replace("\n\t", ""));
    let mut records = text.split("\nJob Id:").skip(1).map(record).collect::<anyhow::Result<Vec<_>>>()?;
    anyhow::ensure!(!records.is_empty() || text.trim().is_empty(), "cannot read qstat's answer {:.100}", text.trim());
    // An array has a record of its own before those of its tasks.
    records.retain(|record| !record.id.contains("[]"));
    Ok(records)
}

/// `text` begins with the job's id.
fn record(text: &str) -> anyhow::Result<Record> {
    let id = text.lines().next().unwrap_or_default().trim();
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
        outcome: None,
        id: id.into(),
        alias: None,
        user: needed("Job_Owner =")?.split('@').next().unwrap_or_default().into(),
        gid: None,
        stage,
        run: field("run_count =").and_then(|count| count.parse::<u32>().ok()).unwrap_or(0).saturating_sub(1),
        allocations: vec![Allocation { id: id.into(), offset: None, hosts: hostlist::expand(&hosts.join(","))? }],
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch_system::gist;

    #[test]
    fn an_array_is_a_record_for_each_task_and_hosts_are_read_across_folded_lines() {
        let job = |id, rest| format!("Job Id: {id}\n    Job_Owner = ada@login\n    job_state = {rest}\n\n");
        let running = job("7[1].head", "R\n    exec_host = n1/0*4+n1/1+no\n\tde2/0");
        let answer = [job("7[].head", "B"), running, job("7[2].head", "Q")].concat();
        let gists: Vec<_> = records(&answer).unwrap().iter().map(gist).collect();
        assert_eq!(gists, ["7[1].head ada Running 0 n1,node2", "7[2].head ada Pending 0 "]);
    }
}
