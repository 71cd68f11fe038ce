//! `qpwatch explain`: the evidence behind one verdict.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::json;

use crate::daemon::client;
use model::report::{self, Explanation, Report};

const PATIENCE: Duration = Duration::from_secs(10);

/// Show the evidence behind the verdict on one QP or job, and what to try next
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  qpwatch explain 4242-17\n  qpwatch explain 0x1a2b\n  qpwatch explain --job 9912")]
pub struct Args {
    /// A QP's id from `dump`, or a number that only one QP has; failing that, a job's id
    #[arg(required_unless_present = "job")]
    qp: Option<String>,
    /// Explain this job, as far as this node sees it
    #[arg(long, value_name = "ID", conflicts_with = "qp")]
    job: Option<String>,
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let socket = args.socket.as_deref();
    let report_on = |job| client::ask::<Report>(socket, &json!({"op": "dump", "job": job}), PATIENCE);
    let Some(name) = &args.qp else { return explain_job(&report_on(args.job.as_ref())?, args.json) };
    match client::ask::<Explanation>(socket, &json!({"op": "explain", "qp": name}), PATIENCE) {
        Ok(explanation) if args.json => super::print_json(&explanation)?,
        Ok(explanation) => super::print(&report::print::explanation(&explanation))?,
        Err(error) => {
            let of_job = report_on(Some(name)).ok().filter(|report| !report.jobs.is_empty());
            return explain_job(&of_job.ok_or(error)?, args.json);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn explain_job(report: &Report, json: bool) -> anyhow::Result<ExitCode> {
    if json {
        super::print_json(&job::one_node::only_verdict(report)?)?
    } else {
        super::print(&job::one_node::explanation(report)?)?
    }
    Ok(ExitCode::SUCCESS)
}
