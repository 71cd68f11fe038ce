//! `qpwatch explain`: the evidence behind one verdict.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use model::report::{self, Explanation};

/// Show the evidence behind one QP's verdict, and what to try next
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  qpwatch explain 4242-17\n  qpwatch explain 0x1a2b")]
pub struct Args {
    /// An id from `dump`, or a number that only one QP has
    qp: String,
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let request = serde_json::json!({"op": "explain", "qp": args.qp});
    let explanation: Explanation =
        crate::daemon::client::ask(args.socket.as_deref(), &request, Duration::from_secs(10))?;
    if args.json {
        super::print_json(&explanation)?
    } else {
        super::print(&report::print::explanation(&explanation))?
    }
    Ok(ExitCode::SUCCESS)
}
