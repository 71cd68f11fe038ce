//! `qpwatch run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Context;

use crate::bridge::environment::Environment;
use crate::bridge::process_state;
use crate::config::Config;
use crate::daemon::watcher;

/// Run a command so that qpwatch can read its UCX queues
///
/// The command replaces qpwatch, with a small library added to LD_PRELOAD. It needs no FUSE and no privilege. If the
/// watching cannot be set up, qpwatch says why and runs the command all the same.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  srun qpwatch run ./app                    for the node's daemon or `qpwatch check` to watch
  srun qpwatch run --watch ~/watch ./app    with no daemon; then: qpwatch job --from ~/watch")]
pub struct Args {
    /// Also do the watching, once for each node: events go to standard error, summaries to DIR
    #[arg(long, value_name = "DIR")]
    watch: Option<PathBuf>,
    /// Configuration file for --watch [default: /etc/qpwatch/qpwatch.toml, if it exists]
    #[arg(long, value_name = "FILE", requires = "watch")]
    config: Option<PathBuf>,
    #[arg(long, hide = true, requires = "watch")]
    as_watcher: bool,
    /// The command and its arguments
    #[arg(required_unless_present = "as_watcher", trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.as_watcher {
        let mut config = Config::load(args.config.as_deref())?;
        config.daemon.state_dir = args.watch;
        return watcher::serve(config).map(|()| ExitCode::SUCCESS);
    }
    let program = args.command.first().context("no command was given")?;
    // Trouble with the watching is no reason to lose a job that has waited in the queue.
    if let Some(Err(error)) = args.watch.map(|dir| watch(&dir, args.config.as_deref())) {
        super::complain(&error.context("running without --watch"));
    }
    let mut environment = Environment::current();
    if environment.opts_out() {
        environment.remove_bridge();
    } else if let Err(error) = environment.add_bridge(program) {
        super::complain(&error.context("running without the bridge"));
    }
    let error = process_state::exec(&args.command, &environment.entries());
    // As a shell does.
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    super::complain(&anyhow::Error::new(error).context(format!("cannot run {program:?}")));
    Ok(ExitCode::from(code))
}

fn watch(dir: &Path, config: Option<&Path>) -> anyhow::Result<()> {
    let made = std::fs::create_dir_all(dir).and_then(|()| dir.canonicalize());
    let dir = made.with_context(|| format!("cannot make the directory {}", dir.display()))?;
    let mut start = Command::new(std::env::current_exe()?);
    start.args(["run", "--as-watcher", "--watch"]).arg(&dir);
    if let Some(file) = config {
        start.arg("--config").arg(file);
    }
    process_state::with_waitable_children(|| watcher::join(&dir, &mut start))?
}
