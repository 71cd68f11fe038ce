//! `qpwatch doctor`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::Config;
use crate::doctor::{Diagnosis, Facts};

/// Say whether this node can be watched, and what must change if not
///
/// Exits 0 (ok), 1 (port trouble, or a set-up that harms jobs), 2 (a required port is down) or 3 (something would not be seen).
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch doctor    best while a job runs, since its processes are examined too")]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Jobs here start under `qpwatch run`, so FUSE and ucx_vfs are not needed
    #[arg(long)]
    bridge: bool,
    /// UCX VFS directory to read, such as /tmp/ucx; may be repeated [default: the whole node]
    #[arg(short, long = "path", value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// The configuration file [default: /etc/qpwatch/qpwatch.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemon's socket [default: your own daemon's, then the node's]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Read ports from this directory in place of /sys
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut config, config_error) = match Config::load(args.config.as_deref()) {
        Ok(config) => (config, None),
        Err(error) => (Config::default(), Some(format!("{error:#}"))),
    };
    if !args.paths.is_empty() {
        config.watch.paths = args.paths;
    }
    config.daemon.sysfs = args.sysfs.or(config.daemon.sysfs);
    let socket = args.socket.or(config.daemon.socket.clone());
    let mut facts = sys::block_on(Facts::gather(&config, socket))?;
    facts.config_error = config_error;
    facts.bridged |= args.bridge;
    let diagnosis = Diagnosis::of(&facts);
    if args.json {
        super::print_json(&diagnosis)?
    } else {
        super::print(&diagnosis.text())?
    }
    Ok(diagnosis.status.exit_code())
}
