//! What hangs have cost, from the summaries of many jobs. `docs/stats.md` says how each figure is counted.

mod outline;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;

use self::outline::Outline;
use crate::gather::saved_reports;
use job::Settings;
use job::end::EndKind;
use job::evidence::Evidence;
use model::report::text::{self, count};
use model::report::{JobState, SCHEMA, Suspect};

const MOST_SKIPPED_NAMED: usize = 100;
const ROWS: usize = 10;

#[derive(Default, Serialize)]
pub struct Stats {
    schema: u32,
    jobs: u64,
    hung_jobs: u64,
    lost_node_hours: f64,
    /// Jobs that died of a network fault.
    transport_ends: u64,
    suspects: Vec<Suspected>,
    ports: Vec<Suspected>,
    skipped_files: usize,
    /// The first of them, each with what is wrong with it.
    skipped: Vec<String>,
}

impl Stats {
    pub fn has_used_no_file(&self) -> bool {
        self.jobs == 0 && self.skipped_files > 0
    }
}

#[derive(Serialize)]
struct Suspected {
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<String>,
    jobs: u64,
}

/// What went wrong in one run of a job.
#[derive(Default)]
struct Trouble {
    /// If it was hung at its end.
    lost_node_hours: Option<f64>,
    is_transport_end: bool,
    suspects: Vec<Suspect>,
}

/// A requeued job has several runs, and a scheduler's ids come round again. The summaries of one run overlap in time.
fn runs(mut outlines: Vec<Outline>) -> Vec<(Timestamp, Vec<Outline>)> {
    outlines.sort_by(|one, other| (one.uid, &one.job, one.started).cmp(&(other.uid, &other.job, other.started)));
    let mut runs = Vec::<(Timestamp, Vec<Outline>)>::new();
    for outline in outlines {
        match runs.last_mut() {
            Some((ended, run))
                if (run[0].uid, &run[0].job) == (outline.uid, &outline.job) && outline.started <= *ended =>
            {
                *ended = outline.ended.max(*ended);
                run.push(outline);
            }
            _ => runs.push((outline.ended, vec![outline])),
        }
    }
    runs
}

fn trouble(
    run: &[Outline],
    ended: Timestamp,
    settings: &Settings,
    skipped: &mut Vec<String>,
) -> anyhow::Result<Trouble> {
    let mut evidence = saved_reports(&run.iter().map(|outline| outline.file.clone()).collect::<Vec<_>>())?;
    skipped.append(&mut evidence.gaps);
    let raised = evidence.reports.iter().find_map(|report| report.summary.as_ref()?.hang.clone());
    let verdict = job::merge(Evidence { uid: Some(run[0].uid), ..evidence }, settings)?;
    let is_transport_end = verdict.end.as_ref().is_some_and(|end| end.kind == EndKind::Transport);
    let was_stuck = verdict.stuck > 0 && !verdict.state.is_moving() && verdict.state != JobState::Suspended;
    let was_hung = verdict.hung || was_stuck && !is_transport_end;
    let since = raised.as_ref().map(|hang| hang.since).or(verdict.since.filter(|_| was_hung));
    let nodes = verdict.nodes + verdict.silent.len() as u64;
    let hours = |since| ended.duration_since(since).as_secs_f64().max(0.0) / 3600.0;
    // A summary that is missing now says nothing against its node.
    let with_summary = verdict.suspects.into_iter().filter(|suspect| !verdict.silent.contains(&suspect.host));
    let mut suspects = match raised {
        Some(hang) => hang.suspects,
        None => with_summary.filter(|_| was_hung || is_transport_end).collect(),
    };
    // Beside a faulty node or port, the ranks are its victims.
    let is_node = |suspect: &Suspect| suspect.rank.is_none() && suspect.pid.is_none();
    if suspects.first().is_some_and(is_node) {
        suspects.retain(is_node);
    }
    suspects.retain(|suspect| suspect.host != "unknown");
    Ok(Trouble { lost_node_hours: since.map(|since| hours(since) * nodes as f64), is_transport_end, suspects })
}

pub fn of(dirs: &[PathBuf], since: Option<Timestamp>, settings: &Settings) -> anyhow::Result<Stats> {
    let (mut stats, mut outlines) = (Stats { schema: SCHEMA, ..Stats::default() }, Vec::new());
    for read in outline::read_all(dirs)? {
        read.map_or_else(|fault| stats.skipped.push(fault), |outline| outlines.push(outline));
    }
    let mut suspected = BTreeMap::<(String, Option<String>), u64>::new();
    for (ended, run) in runs(outlines).into_iter().filter(|(ended, _)| Some(*ended) >= since) {
        stats.jobs += 1;
        if !run.iter().any(|outline| outline.has_trouble) {
            continue;
        }
        let trouble = trouble(&run, ended, settings, &mut stats.skipped).unwrap_or_else(|error| {
            stats.skipped.push(format!("{}: {error:#}", run[0].file.display()));
            Trouble::default()
        });
        stats.hung_jobs += u64::from(trouble.lost_node_hours.is_some());
        stats.lost_node_hours += trouble.lost_node_hours.unwrap_or_default();
        stats.transport_ends += u64::from(trouble.is_transport_end);
        let places = trouble.suspects.into_iter().flat_map(|it| [(it.host.clone(), None), (it.host, it.port)]);
        places.collect::<BTreeSet<_>>().into_iter().for_each(|place| *suspected.entry(place).or_default() += 1);
    }
    let mut suspected: Vec<_> =
        suspected.into_iter().map(|((host, port), jobs)| Suspected { host, port, jobs }).collect();
    suspected.sort_by_key(|it| std::cmp::Reverse(it.jobs));
    (stats.ports, stats.suspects) = suspected.into_iter().partition(|it| it.port.is_some());
    stats.lost_node_hours = (stats.lost_node_hours * 1e6).round() / 1e6;
    stats.skipped.sort();
    stats.skipped_files = stats.skipped.len();
    stats.skipped.truncate(MOST_SKIPPED_NAMED);
    Ok(stats)
}

pub fn print(stats: &Stats) -> String {
    let (jobs, hung, hours) = (count(stats.jobs, "job"), stats.hung_jobs, stats.lost_node_hours);
    let died = stats.transport_ends;
    let skipped = match stats.skipped_files as u64 {
        0 => String::new(),
        files => format!("; {} could not be used", count(files, "file")),
    };
    let mut out =
        format!("{jobs}: {hung} hung and lost {hours:.2} node-hours, {died} died of a network fault{skipped}\n");
    for (header, list) in [("SUSPECTED NODE", &stats.suspects), ("SUSPECTED PORT", &stats.ports)] {
        let name = |it: &Suspected| it.port.as_ref().map_or(it.host.clone(), |port| format!("{} {port}", it.host));
        if !list.is_empty() {
            let rows = list.iter().take(ROWS).map(|it| vec![name(it), it.jobs.to_string()]);
            let _ = write!(out, "\n{}", text::table(&[header, "JOBS"], rows));
        }
        if list.len() > ROWS {
            let _ = writeln!(out, "and {} more (see --json)", list.len() - ROWS);
        }
    }
    if stats.skipped_files > 0 {
        out.push('\n');
        stats.skipped.iter().take(ROWS).for_each(|fault| _ = writeln!(out, "{}", text::plain(fault)));
    }
    out
}
