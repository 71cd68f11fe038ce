//! `qpwatch hook`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::config::Config;
use crate::daemon::journal;
use crate::hook::guard::{self, Ending, Word};
use crate::hook::{self, Call, Phase};
use crate::report::text;

/// For the batch scheduler; ends within 5 s plus any probes, and exits 0 on any trouble of its own
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qpwatch hook prolog          from Slurm's Prolog, or LSF's pre-exec
  qpwatch hook prolog \"$@\"     from a PBS prologue
  qpwatch hook health --nhc    from NHC")]
pub struct Args {
    phase: Phase,
    /// What PBS passes to a prologue or an epilogue: the job, its user, its group, and more
    #[arg(value_name = "PBS_ARGUMENT", trailing_var_arg = true)]
    arguments: Vec<String>,
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read ports below this directory instead of /sys
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// With `health`: drain nothing, but exit 1 with one line for a fault of this node
    #[arg(long)]
    nhc: bool,
    /// Be the child that does the work.
    #[arg(long, hide = true)]
    worker: bool,
    /// Be the process that waits for the job's private /tmp.
    #[arg(long, hide = true)]
    link_to: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (phase, worker) = (args.phase, args.worker);
    let give_up = move |why: String| {
        let message = format!("hook {phase} gave up, and lets the scheduler go on: {why}");
        journal::note(true, "hook", None, &message, Duration::from_millis(300));
        Ending::default()
    };
    std::panic::set_hook(Box::new(move |panic| std::process::exit(give_up(panic.to_string()).code.into())));
    let outcome = match &args.link_to {
        Some(target) => hook::private_tmp::link(target).map(|()| Ending::default()),
        None if worker => work(args),
        None => crate::sys::block_on(guard::supervise()),
    };
    let ending = outcome.unwrap_or_else(|error| give_up(format!("{error:#}")));
    if worker {
        guard::tell(&Word::End(ending));
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(line) = &ending.line {
        let _ = super::print(&format!("{}\n", text::plain(line)));
    }
    Ok(ending.code.into())
}

fn work(Args { phase, arguments, socket, config, sysfs, nhc, .. }: Args) -> anyhow::Result<Ending> {
    anyhow::ensure!(!nhc || phase == Phase::Health, "--nhc belongs to `hook health`");
    let mut config = Config::load(config.as_deref())?;
    config.daemon.sysfs = sysfs.or(config.daemon.sysfs);
    hook::work(&Call { phase, config, socket, nhc, arguments })
}
