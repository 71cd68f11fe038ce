//! `qpwatch events`.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::client;
use crate::daemon::journal;
use model::report::Event;
use model::units::Span;

/// Print the daemon's stored events, oldest first
///
/// Exits 0, or 3 when no daemon answers or it stops before the end.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch events --follow --job 9912")]
pub struct Args {
    /// The daemon's socket [default: your own daemon's, then the node's]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Go on with events as they happen
    #[arg(short, long)]
    follow: bool,
    /// Only this job's events
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only the events of this last period, such as 30m or 7d
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut events = client::events(args.socket.as_deref(), args.job.as_deref(), args.follow)?;
    let mut out = BufWriter::new(std::io::stdout().lock());
    let earliest = args.since.map(|since| jiff::Timestamp::now() - since.0);
    let mut none = true;
    while let Some(mut line) = events.next_line()? {
        if !args.json || earliest.is_some() {
            let event: Event = serde_json::from_str(&line).context("cannot understand the daemon's event")?;
            if earliest.is_some_and(|earliest| event.time < earliest) {
                continue;
            } else if !args.json {
                line = journal::line(&event);
            }
        }
        none = false;
        match writeln!(out, "{line}").and_then(|()| if events.has_more_at_hand() { Ok(()) } else { out.flush() }) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            written => written.context("cannot write to standard output")?,
        }
    }
    if none && !args.json {
        let _ = writeln!(std::io::stderr(), "No events.");
    }
    match out.flush() {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to standard output"),
        _ => Ok(ExitCode::SUCCESS),
    }
}
