//! `qpwatch run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::bridge;

/// Run a command so that its UCX can be watched, whatever UCX was built with
#[derive(clap::Args)]
#[command(after_help = "Examples:
  srun qpwatch run ./app                       for the node's daemon, or `qpwatch check`, to watch")]
pub struct Args {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // Trouble with the watching is no reason to lose a job that has waited in the queue.
    match bridge::library::preload() {
        Ok(list) => drop(command.envs(list.map(|list| ("LD_PRELOAD", list)))),
        Err(error) => super::complain(&error.context("running without the bridge")),
    }
    let error = command.exec();
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    super::complain(&anyhow::Error::new(error).context(format!("cannot run {:?}", args.command[0])));
    Ok(ExitCode::from(code))
}
