//! `qpwatch dump`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::client;
use model::report::Report;

const PATIENCE: Duration = Duration::from_secs(30);

/// Print what the daemon sees on this node now
///
/// Exits 0 (ok), 1 (warning), 2 (critical) or 3 (unknown, as when no daemon runs).
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch dump --job 9912 --json")]
pub struct Args {
    /// The daemon's socket [default: your own daemon's, then the node's]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// List idle and active QPs too
    #[arg(short, long)]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Report on this job alone
    #[arg(long, value_name = "ID")]
    job: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let request = serde_json::json!({"op": "dump", "all": args.all, "job": args.job});
    let report: Report = client::ask(args.socket.as_deref(), &request, PATIENCE)?;
    super::print_report(&report, args.json, args.all)
}
