//! `qpwatch stats`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use jiff::Timestamp;

use crate::config::Config;
use crate::stats;
use crate::summary_store::Store;
use model::report::Status;
use model::units::Span;

/// Count hung jobs, the node-hours that they lost, and the nodes most often suspected
///
/// It reads the summaries that jobs leave when they end. Exits 0, or 3 if no file could be used.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch stats --since 30d")]
pub struct Args {
    /// Only the jobs that ended in this last period, such as 24h or 30d [default: all]
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Directories of summaries [default: [hook] summary_dir, or this node's own]
    #[arg(long, value_name = "DIR", num_args = 1..)]
    from: Vec<PathBuf>,
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::load(args.config.as_deref())?;
    let mut dirs = args.from;
    if dirs.is_empty() {
        dirs.extend(Store::readable(&config).into_iter().map(|store| store.0).find(|dir| dir.exists()));
        let usual = Store::published(&config).0;
        ensure!(!dirs.is_empty(), "{} does not exist: name a directory of summaries with --from", usual.display());
    }
    let since = args.since.map(|since| Timestamp::now() - since.0);
    let stats = stats::of(&dirs, since, &config.verdict_settings())?;
    if args.json { super::print_json(&stats) } else { super::print(&stats::print(&stats)) }?;
    Ok(if stats.has_used_no_file() { Status::Unknown } else { Status::Ok }.exit_code())
}
