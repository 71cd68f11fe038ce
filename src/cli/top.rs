//! `qpwatch top`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;

use crate::top::{self, Daemon};
use model::units::Span;

/// A live view of jobs, ranks, QPs and ports, worst first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch top --job 9912    then e explains the worst QP, ? lists the keys, q quits")]
pub struct Args {
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Show only this job
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Time between refreshes
    #[arg(short, long, value_name = "SECS", default_value = "1")]
    interval: Span,
    /// Use no colour, as when NO_COLOR is set
    #[arg(long)]
    no_color: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(args.interval.0 >= Duration::from_millis(100), "--interval must be at least 0.1 s");
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal: use `ssh -t`, or `qpwatch dump` for a pipe or a file"
    );
    let colour = !args.no_color && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    top::run(&Daemon { socket: args.socket, period: args.interval.0 }, args.job, colour)?;
    Ok(ExitCode::SUCCESS)
}
