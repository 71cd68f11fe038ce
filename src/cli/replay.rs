//! `qpwatch replay`: a recording's verdicts, on any machine.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

/// Give the verdicts of a recording
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch replay hang.qpw")]
pub struct Args {
    /// From `qpwatch record`, or from the daemon's `stalls` directory
    file: PathBuf,
    /// List every QP, not only those that are neither idle nor active
    #[arg(short, long)]
    all: bool,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let replay = || crate::recording::replay(std::fs::File::open(&args.file)?, args.all);
    let report = replay().with_context(|| format!("cannot replay {}", args.file.display()))?;
    super::print_report(&report, args.json, args.all)
}
