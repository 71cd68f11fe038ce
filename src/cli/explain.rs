//! `qpwatch explain`: the evidence behind one verdict.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::json;

use crate::client;
use crate::config::Config;
use crate::summary_store::Store;
use crate::{gather, past};
use job::evidence::Evidence;
use model::report::{self, Explanation, Report};

const PATIENCE: Duration = Duration::from_secs(10);

/// Show the evidence behind the verdict on one QP or job, also after it has gone
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qpwatch explain 4242-17
  qpwatch explain --job 9912
  qpwatch explain 0x1a2b --from ~/watch    from saved files, on any machine")]
pub struct Args {
    /// A QP's id from `dump` or an event, or its number; failing that, a job's id
    #[arg(required_unless_present = "job")]
    qp: Option<String>,
    /// Explain this job: as this node sees it, or from its summaries once it has ended
    #[arg(long, value_name = "ID", conflicts_with = "qp")]
    job: Option<String>,
    /// Read summaries and recordings, or directories of them, and ask no daemon
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// The daemon's socket
    #[arg(long, value_name = "PATH", conflicts_with = "from")]
    socket: Option<PathBuf>,
    /// The configuration file, which says where summaries and recordings are
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let name = args.qp.as_deref().or(args.job.as_deref()).context("name a QP or a job")?.trim();
    if !args.from.is_empty() {
        if !explain_past(&args, name, &Config::load(args.config.as_deref())?)? {
            bail!("no summary or recording in what --from names has a job or a stalled QP called {name:?}");
        }
    } else if let Err(error) = explain_present(&args, name)
        && !explain_past(&args, name, &Config::load(args.config.as_deref())?)?
    {
        return Err(error);
    }
    Ok(ExitCode::SUCCESS)
}

fn explain_present(args: &Args, name: &str) -> anyhow::Result<()> {
    let socket = args.socket.as_deref();
    let report_on_job = || client::ask::<Report>(socket, &json!({"op": "dump", "job": name}), PATIENCE);
    if args.job.is_some() {
        return print_job(&report_on_job()?, args.json);
    }
    match client::ask::<Explanation>(socket, &json!({"op": "explain", "qp": name}), PATIENCE) {
        Ok(explanation) => print_qp(&explanation, args.json),
        Err(error) => {
            print_job(&report_on_job().ok().filter(|report| !report.jobs.is_empty()).ok_or(error)?, args.json)
        }
    }
}

/// Says whether anything has that name.
fn explain_past(args: &Args, name: &str, config: &Config) -> anyhow::Result<bool> {
    let is_this_node = args.from.is_empty();
    let recordings =
        past::recordings(&if is_this_node { vec![config.state_dir().join("stalls")] } else { args.from.clone() });
    let mut summaries = match is_this_node {
        true => gather::past_of(name, config, args.socket.as_deref())?,
        false => gather::saved_reports(&args.from)?,
    };
    let mut job = name.to_owned();
    if args.job.is_none() {
        if is_this_node && summaries.reports.is_empty() {
            let places =
                [Store::working(config).0, Store::of_node(config).0].into_iter().filter(|dir| dir.read_dir().is_ok());
            summaries = Evidence { gaps: Vec::new(), ..gather::saved_reports(&places.collect::<Vec<_>>())? };
        }
        let found = past::stalls_named(&summaries, name);
        let by_name_alone = found.is_empty().then_some(None);
        for stall in found.iter().map(|(stall, _)| Some(*stall)).chain(by_name_alone) {
            if let Some(explanation) = past::explain_qp(&recordings, name, stall)? {
                return print_qp(&explanation, args.json).map(|()| true);
            }
        }
        // Without a recording, its job's verdict lists what is known of it.
        job = found.into_iter().find_map(|(_, job)| job).unwrap_or(job);
    }
    if summaries.reports.iter().any(|report| report.workloads().any(|owner| owner.is_called(&job))) {
        let verdict = job::merge(Evidence { id: Some(job), ..summaries }, &config.verdict_settings())?;
        let printed =
            if args.json { super::print_json(&verdict) } else { super::print(&job::print::verdict(&verdict, true)) };
        return printed.map(|()| true);
    }
    let report = if is_this_node { None } else { past::report_on_job(&recordings, &job)? };
    report.map_or(Ok(false), |report| print_job(&report, args.json).map(|()| true))
}

fn print_qp(explanation: &Explanation, json: bool) -> anyhow::Result<()> {
    if json { super::print_json(explanation) } else { super::print(&report::print::explanation(explanation)) }
}

fn print_job(report: &Report, json: bool) -> anyhow::Result<()> {
    if json {
        super::print_json(&job::one_node::only_verdict(report)?)
    } else {
        super::print(&job::one_node::explanation(report)?)
    }
}
