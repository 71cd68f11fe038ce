//! `qpwatch hook`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::config::Config;
use crate::daemon::journal;
use crate::hook::guard::{self, Ending, Word};
use crate::hook::{self, Call, HoldFile, Phase};
use model::report::text;

/// Run from the batch scheduler's prolog, epilog or health check
///
/// It ends within 5 s plus any probes, and exits 0 if qpwatch itself fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qpwatch hook prolog          from Slurm's Prolog, or LSF's pre-exec
  qpwatch hook prolog \"$@\"     from a PBS prologue
  qpwatch hook health --nhc    from NHC
  qpwatch hook clear           by hand, once the node is repaired")]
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
    if args.phase == Phase::Clear {
        let lines = hook::clear(&load_config(&args)?, args.config.as_deref())?;
        super::print(&lines.iter().map(|line| format!("{}\n", text::plain(line))).collect::<String>())?;
        return Ok(ExitCode::SUCCESS);
    }
    let (phase, worker) = (args.phase, args.worker);
    let sequel = if args.nhc { "repeats its last verdict" } else { "lets the scheduler go on" };
    let give_up = move |why: String| {
        let message = format!("hook {phase} gave up, and {sequel}: {why}");
        journal::note(true, "hook", None, &message, Duration::from_millis(300));
    };
    std::panic::set_hook(Box::new(move |panic| {
        give_up(panic.to_string());
        std::process::exit(0)
    }));
    let holds = args.nhc.then(|| HoldFile::last_used_with(args.config.as_deref()));
    let outcome = match &args.link_to {
        Some(target) => hook::private_tmp::link(target).map(|()| Ending::default()),
        None if worker => work(args),
        None => sys::block_on(guard::supervise()),
    };
    let ending = outcome.map_err(|error| give_up(format!("{error:#}"))).ok();
    if worker {
        guard::tell(&ending.map_or(Word::GaveUp, Word::End));
        return Ok(ExitCode::SUCCESS);
    }
    let ending = ending.or_else(|| last_verdict(holds?)).unwrap_or_default();
    if let Some(line) = &ending.line {
        let _ = super::print(&format!("{}\n", text::plain(line)));
    }
    Ok(ending.code.into())
}

/// For when the child could not even be started. The disk may be why, so it gets only a moment.
fn last_verdict(holds: HoldFile) -> Option<Ending> {
    let (send, verdict) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || send.send(holds.last_verdict())).ok()?;
    verdict.recv_timeout(Duration::from_millis(200)).ok()
}

fn load_config(args: &Args) -> anyhow::Result<Config> {
    let mut config = Config::load(args.config.as_deref())?;
    config.daemon.sysfs = args.sysfs.clone().or(config.daemon.sysfs);
    Ok(config)
}

fn work(args: Args) -> anyhow::Result<Ending> {
    anyhow::ensure!(!args.nhc || args.phase == Phase::Health, "--nhc belongs to `hook health`");
    let config_file = args.config.as_deref();
    if args.nhc {
        guard::tell(&Word::Decided(HoldFile::last_used_with(config_file).last_verdict()));
    }
    let config = load_config(&args)?;
    let nhc = args.nhc.then(|| HoldFile::of(&config, config_file));
    if let Some(holds) = &nhc {
        guard::tell(&Word::Decided(holds.last_verdict()));
    }
    hook::work(&Call { phase: args.phase, config, socket: args.socket, nhc, arguments: args.arguments })
}
