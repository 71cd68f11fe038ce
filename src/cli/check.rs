//! `qpwatch check`: one look, with no daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};

use crate::config::Config;
use crate::pipeline::Check;
use model::report::{self, Report, legacy};
use model::units::Span;

/// Watch this node for 10 s, then say what is stuck
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  qpwatch check\n  qpwatch check -p /tmp/ucx -i 30 --json\n\nExit codes: 0 ok, 1 warning, 2 critical, 3 unknown"
)]
pub struct Args {
    #[command(flatten)]
    look: LookArgs,
    /// Print the lines of UCX's check_qps.sh, and exit as it does
    #[arg(long, conflicts_with = "json")]
    legacy: bool,
}

/// What `check` and `record` have in common.
#[derive(clap::Args)]
pub struct LookArgs {
    /// List idle and active QPs too
    #[arg(short, long)]
    pub all: bool,
    /// UCX VFS directory to read, such as /tmp/ucx; may be repeated [default: the whole node]
    #[arg(short, long = "path", value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// How long to watch: a QP that waits for all of it is stuck
    #[arg(short, long, value_name = "SECS", default_value = "10")]
    interval: Span,
    /// Report only this job
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print the report as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Read this configuration in place of /etc/qpwatch/qpwatch.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read ports below DIR in place of /sys
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Nothing that is printed depends on stacks.
    #[arg(skip)]
    only_qps: bool,
}

impl LookArgs {
    /// `prepare` gets the check before it runs.
    pub fn look(&self, all: bool, prepare: impl FnOnce(&mut Check) -> anyhow::Result<()>) -> anyhow::Result<Report> {
        anyhow::ensure!(!self.interval.0.is_zero(), "the interval must be longer than 0");
        let mut config = Config::load(self.config.as_deref())?;
        if !self.paths.is_empty() {
            config.watch.paths.clone_from(&self.paths);
        }
        config.watch.stacks &= !self.only_qps;
        config.daemon.sysfs = self.sysfs.clone().or(config.daemon.sysfs);
        // Drawn only where standard error is a terminal.
        let bar = ProgressBar::new(self.interval.0.as_millis() as u64)
            .with_style(ProgressStyle::with_template("watching {bar:30} {percent:>3}%  {msg}")?);
        let report = sys::block_on(async {
            let mut check = Check::start(&config, self.interval.0, self.job.as_deref())?;
            prepare(&mut check)?;
            let progress = |elapsed: std::time::Duration, (read, found)| {
                bar.set_message(format!("{read} of {found} QPs read"));
                bar.set_position(elapsed.as_millis() as u64);
            };
            Ok(check.run(all, progress).await)
        });
        bar.finish_and_clear();
        report
    }
}

pub fn run(Args { look, legacy }: Args) -> anyhow::Result<ExitCode> {
    if !legacy {
        return super::print_report(&look.look(look.all, |_| Ok(()))?, look.json, look.all);
    }
    let look = LookArgs { only_qps: true, ..look };
    let report = match look.look(look.all, |_| Ok(())) {
        Ok(report) => report,
        Err(error) => {
            super::complain(&error);
            return Ok(ExitCode::FAILURE);
        }
    };
    super::print(&report.qps.iter().filter_map(|qp| legacy::line(qp, look.all)).collect::<String>())?;
    // The script exits 0 whatever it finds, so this is the only place to say what was not seen.
    if !report.complete {
        super::complain(&anyhow::Error::msg(report::print::headline(&report)));
    }
    Ok(ExitCode::SUCCESS)
}
