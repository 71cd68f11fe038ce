//! Serves a simulated UCX node: one process for each rank, each publishing a tree like UCX's VFS.

mod command;
mod ending;
mod endpoint;
mod libucp;
mod mount;
mod node;
mod plain;
mod rank;
mod ring;
mod scenario;
mod state;
mod tree;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use scenario::{Mode, Overrides, Scenario};

const AFTER_HELP: &str = "\
Commands on standard input, one a line, each answered by a line of JSON:
  VERB [RANK[:QP]]    RANK and QP count from 0, and default to `all`
  for QPs:    idle stream saturate stall recover fail keepalive request-credits
              relocate close linger free qps
  for ranks:  add add-stalled add-unlisted churn wedge release compute rest status exit

Example:
  fake-vfs stall -p /tmp/demo &
  qpwatch check -p /tmp/demo -i 2";

/// A simulated UCX node, for trying and testing qpwatch without InfiniBand.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Args {
    /// A scenario file, or one of: idle, streaming, stall, recovery, churn, exit
    #[arg(default_value = "idle")]
    scenario: PathBuf,
    /// Where the <pid> trees go
    #[arg(short, long, value_name = "DIR", default_value = "/tmp/ucx")]
    parent: PathBuf,
    /// Be one rank, as under srun or mpirun, whose variables give its number
    #[arg(long)]
    single: bool,
    /// The ranks' SLURM_JOB_ID; empty for none
    #[arg(long, value_name = "ID", conflicts_with = "single")]
    job: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
    /// How a node hands its scenario to its ranks.
    #[arg(long, hide = true)]
    resolved: Option<String>,
}

fn run(args: Args) -> Result<()> {
    ending::hold_signals()?;
    let scenario = match &args.resolved {
        Some(json) => serde_json::from_str(json)?,
        None => Scenario::load(&args.scenario, args.overrides)?,
    };
    let parent = std::fs::create_dir_all(&args.parent)
        .and_then(|()| args.parent.canonicalize())
        .with_context(|| format!("cannot make the directory {}", args.parent.display()))?;
    if args.single { rank::run(&scenario, &parent) } else { node::run(scenario, &parent, args.job) }
}

/// The first line of output, which says that every tree is in place.
fn announce(mode: Mode, ranks: Vec<serde_json::Value>) {
    command::answer(&serde_json::json!({"schema": 1, "mode": mode, "ranks": ranks}));
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("fake-vfs: {error:#}");
            ExitCode::FAILURE
        }
    }
}
