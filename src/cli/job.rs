//! `qpwatch job`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use crate::config::{Config, Launcher};
use crate::gather::Query;
use job::{self, hostlist, print};
use model::units::Span;
use node::discovery::surrounding_job;
use sys::words::JobId;

/// Say whether a job hangs or why it died, and which rank, call or link is at fault
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qpwatch job 9912                          does it hang, where, and which node or rank is to blame?
  qpwatch job --hosts 'n[01-16]'            a job that no scheduler knows, over ssh
  qpwatch job 9912 --from reports/*.json    merge what `dump --json` printed on each node")]
pub struct Args {
    /// The scheduler's id: of a job, an array, or one task such as 9912_7 [default: the job that this runs in, or the only one]
    id: Option<JobId>,
    /// Merge saved reports or summaries: files, directories, or - for standard input
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "launcher")]
    from: Vec<PathBuf>,
    /// The job's nodes, such as n[01-16],gpu3 [default: those that the scheduler names]
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// How to reach the nodes [default: srun for a running Slurm job, else ssh]
    #[arg(long, value_name = "NAME")]
    launcher: Option<Launcher>,
    /// How long to wait for the nodes
    #[arg(long, value_name = "SECS", default_value = "30")]
    timeout: Span,
    /// How long a node without a daemon watches; at most half of the timeout
    #[arg(short, long, value_name = "SECS", default_value = "10")]
    interval: Span,
    /// The job's owner, where the scheduler cannot tell and several users claim the id
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// The daemon's socket, here and on the nodes
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The configuration file, here and on the nodes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print all ranks' stacks, merged into one tree
    #[arg(long, conflicts_with = "json")]
    stacks: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// What the launcher runs on each node.
    #[arg(long, hide = true)]
    answer: bool,
    /// With that: the scheduler has the job running.
    #[arg(long, hide = true)]
    live: bool,
    /// With that: the job has several ids, so answer for all jobs that this user may see.
    #[arg(long, hide = true)]
    all_jobs: bool,
    /// With that: what another node's daemon tells this one's, as JSON.
    #[arg(long, hide = true)]
    notice: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(!args.timeout.0.is_zero() && !args.interval.0.is_zero(), "--timeout and --interval must be above 0");
    let hosts = hostlist::expand(args.hosts.as_deref().unwrap_or_default())?;
    ensure!(args.hosts.is_none() || !hosts.is_empty(), "--hosts names no host");
    let config = Config::load(args.config.as_deref())?;
    let surrounding = || surrounding_job(&config.watch.job_variables)?.parse().ok();
    let mut passed_on = Vec::new();
    for (flag, path) in [("socket", &args.socket), ("config", &args.config)] {
        if let Some(path) = path {
            passed_on.push(format!("--{flag}={}", std::path::absolute(path)?.display()));
        }
    }
    let query = Query {
        live: args.live || args.id.is_none() || args.id == surrounding(),
        id: args.id.or_else(|| surrounding().filter(|_| args.from.is_empty())),
        uid: args.user.as_deref().map(sys::user::uid_of).transpose()?,
        hosts,
        launcher: args.launcher,
        socket: args.socket,
        interval: Span(args.interval.0.min(if args.answer { args.interval.0 } else { args.timeout.0 / 2 })),
        timeout: args.timeout,
        passed_on,
        notice: args.notice.as_deref().map(serde_json::from_str).transpose()?,
        config,
    };
    if args.answer {
        let id = query.id.as_ref().filter(|_| !args.all_jobs).map(JobId::as_str);
        super::print(&query.question(id).answer_to_launcher()?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let evidence = if args.from.is_empty() { query.gather()? } else { query.saved(&args.from)? };
    let verdict = job::merge(evidence, &query.config.verdict_settings())?;
    if args.json {
        super::print_json(&verdict)?;
    } else {
        super::print(&print::verdict(&verdict, args.stacks))?;
    }
    Ok(verdict.status.exit_code())
}

/// Takes a daemon's request on standard input.
pub fn inquire() -> anyhow::Result<ExitCode> {
    let outcome = crate::gather::inquiry::run(serde_json::from_reader(std::io::stdin().lock())?)?;
    super::print_json(&outcome).map(|()| ExitCode::SUCCESS)
}
