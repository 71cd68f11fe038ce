//! The command line: one file for each command, arguments in and exit code out.

mod check;
mod daemon;
mod doctor;
mod dump;
mod events;
mod explain;
mod fabric;
mod generate;
mod hook;
mod job;
mod probe;
mod record;
mod replay;
mod run;
mod stats;
mod top;

use std::ffi::OsString;
use std::io::{BufWriter, StdoutLock, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use model::report::{self, Report, Status, text};
use node::discovery::Ids;

/// Finds hung MPI and AI jobs, and stuck RDMA queue pairs (QPs), on InfiniBand and RoCE nodes
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:\n  qpwatch job 9912    why does this job hang, or why did it die?\n  qpwatch check       watch this node for 10 s, then say what is stuck"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Check(check::Args),
    Daemon(daemon::Args),
    Dump(dump::Args),
    Events(events::Args),
    Explain(explain::Args),
    Top(top::Args),
    Doctor(doctor::Args),
    Job(job::Args),
    Stats(stats::Args),
    Run(run::Args),
    Hook(hook::Args),
    Probe(probe::Args),
    Fabric(fabric::Args),
    Record(record::Args),
    Replay(replay::Args),
    Generate(generate::Args),
    /// Started by qpwatch itself, to make the calls that can block
    #[command(hide = true)]
    Reader {
        uid: Option<u32>,
        gid: Option<u32>,
    },
    /// Started by the daemon, to ask all the nodes of a job
    #[command(hide = true)]
    Inquire,
    /// Started by qpwatch itself, to read one user's programs
    #[command(hide = true)]
    Unwinder {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
    },
}

pub fn main() -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.first().is_some_and(|program| Path::new(program).ends_with("check_qps.sh")) {
        words.splice(..1, ["qpwatch", "check", "--legacy"].map(OsString::from));
    }
    let cli = match Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        Err(error) => return usage(error, &words),
    };
    let outcome = match cli.command {
        Command::Check(args) => check::run(args),
        Command::Daemon(args) => daemon::run(args),
        Command::Dump(args) => dump::run(args),
        Command::Events(args) => events::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Job(args) => job::run(args),
        Command::Stats(args) => stats::run(args),
        Command::Inquire => job::inquire(),
        Command::Run(args) => run::run(args),
        Command::Hook(args) => hook::run(args),
        Command::Probe(args) => probe::run(args),
        Command::Fabric(args) => fabric::run(args),
        Command::Record(args) => record::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Reader { uid, gid } => {
            crate::reader::serve(uid.zip(gid).map(|(uid, gid)| Ids { uid, gid })).map(|()| ExitCode::SUCCESS)
        }
        Command::Unwinder { uid, gid, groups } => {
            crate::reader::serve_stacks(Ids { uid, gid }, &groups).map(|()| ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        complain(&error);
        Status::Unknown.exit_code()
    })
}

fn usage(mut error: clap::Error, words: &[OsString]) -> ExitCode {
    escape_arguments(&mut error);
    let _ = error.print();
    match words.get(1).and_then(|word| word.to_str()) {
        _ if !error.use_stderr() => ExitCode::SUCCESS,
        // A mistyped hook line must not drain every node of a cluster.
        Some("hook") => ExitCode::SUCCESS,
        Some("probe") => ExitCode::FAILURE,
        Some("check") if words.iter().any(|word| word == "--legacy") => ExitCode::FAILURE,
        _ => Status::Unknown.exit_code(),
    }
}

/// clap quotes a bad argument as it came, and a job id or a path can be another user's text.
fn escape_arguments(error: &mut clap::Error) {
    use clap::error::{ContextKind, ContextValue};

    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        let Some(ContextValue::String(raw)) = error.get(kind) else { continue };
        let escaped = text::plain(raw).into_owned();
        if escaped != *raw {
            error.insert(kind, ContextValue::String(escaped));
            // The tip repeats the argument.
            error.remove(ContextKind::Suggested);
        }
    }
}

/// Prints an error with its causes on standard error.
fn complain(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(|line| text::plain(line).into_owned()).collect();
    let _ = writeln!(std::io::stderr(), "qpwatch: {}", lines.join("\n  "));
}

/// A reader that has left, as `head` does, is no error.
fn to_stdout(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> std::io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

fn print(text: &str) -> anyhow::Result<()> {
    to_stdout(|out| out.write_all(text.as_bytes()))
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    to_stdout(|out| {
        serde_json::to_writer(&mut *out, value)?;
        writeln!(out)
    })
}

/// Prints a report for scripts or for people, and gives its exit code.
fn print_report(report: &Report, json: bool, all: bool) -> anyhow::Result<ExitCode> {
    if json {
        print(&report::json::lines(report)?)?
    } else {
        print(&report::print::report(report, all))?
    }
    Ok(report.status.exit_code())
}
