//! `qpwatch daemon`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::{self, Config};
use crate::daemon::{self, reload::Source};
use model::units::Span;

/// Watch this node until stopped, in the foreground
///
/// Events go to the journal, or to standard error where none runs. `dump`, `events`, `explain` and `top` ask
/// through the socket. The configuration is read again when it changes and on SIGHUP; flags override it.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch daemon --stuck-after 30 --metrics 127.0.0.1:9758")]
pub struct Args {
    /// Configuration file [default: /etc/qpwatch/qpwatch.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// UCX VFS directory to read, such as /tmp/ucx; may be repeated [default: the whole node]
    #[arg(short, long = "path", value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// Where to listen [default: /run/qpwatch/qpwatch.sock; for a user, /tmp/qpwatch-UID/qpwatch.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where to keep events and job summaries [default: /var/lib/qpwatch; for a user, ~/.local/state/qpwatch/HOST]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where sysfs is mounted [default: /sys]
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Time between samples [default: 1]
    #[arg(long, value_name = "SECS", value_parser = config::interval)]
    interval: Option<Span>,
    /// How long a send may stay uncompleted before its QP is stuck [default: 10]
    #[arg(long, value_name = "SECS", value_parser = config::positive)]
    stuck_after: Option<Span>,
    /// How long a job may make no progress before it is reported [default: 5m]
    #[arg(long, value_name = "SECS", value_parser = config::positive)]
    quiet_after: Option<Span>,
    /// Serve Prometheus metrics at this address [default: no listener]
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

impl Args {
    fn override_file(&self, config: &mut Config) {
        let Config { daemon, watch, metrics, .. } = config;
        if !self.paths.is_empty() {
            watch.paths.clone_from(&self.paths);
        }
        daemon.socket = self.socket.clone().or(daemon.socket.take());
        daemon.state_dir = self.state_dir.clone().or(daemon.state_dir.take());
        daemon.sysfs = self.sysfs.clone().or(daemon.sysfs.take());
        watch.interval = self.interval.unwrap_or(watch.interval);
        watch.stuck_after = self.stuck_after.unwrap_or(watch.stuck_after);
        watch.quiet_after = self.quiet_after.unwrap_or(watch.quiet_after);
        metrics.listen = self.metrics.clone().or(metrics.listen.take());
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let source = Source { file: args.config.clone(), flags: Box::new(move |config| args.override_file(config)) };
    sys::block_on(daemon::serve(source))?;
    Ok(ExitCode::SUCCESS)
}
