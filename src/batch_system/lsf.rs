//! LSF's record of a job, from `bjobs`.

use std::time::Duration;

use anyhow::bail;

use job::hostlist;
use job::record::{Allocation, Record, Stage};
use sys::tools::Tools;

const FIELDS: &str = "user:64 stat:16 exec_host jobindex delimiter='|'";

pub async fn look_up(tools: &Tools, id: &str, deadline: Duration) -> anyhow::Result<Vec<Record>> {
    records(id, &tools.ask("bjobs", &["-noheader", "-o", FIELDS, id], deadline).await?)
}

/// An array has a line for each task.
fn records(id: &str, text: &str) -> anyhow::Result<Vec<Record>> {
    text.lines().filter(|line| !line.trim().is_empty()).map(|line| record(id, line)).collect()
}

fn record(asked: &str, line: &str) -> anyhow::Result<Record> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [user, state, slots, ref rest @ ..] = fields[..] else { bail!("cannot read bjobs' answer {line:.100}") };
    let id = match rest.first().and_then(|index| index.parse::<u32>().ok()) {
        Some(index @ 1..) => format!("{}[{index}]", asked.split('[').next().unwrap_or(asked)),
        _ => asked.to_owned(),
    };
    let stage = match state {
        "RUN" | "UNKWN" => Stage::Running,
        "USUSP" | "SSUSP" => Stage::Suspended,
        "DONE" | "EXIT" | "ZOMBI" => Stage::Ended,
        _ => Stage::Pending,
    };
    let hosts: Vec<_> =
        slots.split(':').filter_map(|slot| slot.rsplit('*').next()).filter(|host| *host != "-").collect();
    let allocations = vec![Allocation { id: id.clone(), offset: None, hosts: hostlist::expand(&hosts.join(","))? }];
    Ok(Record { id, alias: None, user: user.into(), gid: None, stage, outcome: None, run: 0, allocations })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch_system::gist;

    fn gists(id: &str, text: &str) -> Vec<String> {
        records(id, text).unwrap().iter().map(gist).collect()
    }

    #[test]
    fn slot_counts_are_not_part_of_host_names() {
        assert_eq!(gists("7", "ada  |RUN |4*n1:n2|0\n"), ["7 ada Running 0 n1,n2"]);
    }

    #[test]
    fn an_array_is_a_record_for_each_task() {
        assert_eq!(gists("7", "ada|RUN|n1|1\nada|PEND|-|2\n"), ["7[1] ada Running 0 n1", "7[2] ada Pending 0 "]);
        assert_eq!(gists("7[2]", "ada|RUN|n2|2\n"), ["7[2] ada Running 0 n2"]);
    }
}
