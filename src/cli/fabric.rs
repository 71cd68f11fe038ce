//! `qpwatch fabric`.

use std::io::IsTerminal;
use std::process::ExitCode;

use fabric::verdict::Verdict;
use fabric::{errors, routing};

/// Check the fabric: port errors, silent nodes, fat-tree routing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  qpwatch fabric errors\n  qpwatch fabric routing --dir /var/log")]
pub struct Args {
    #[command(subcommand)]
    check: Check,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Check {
    /// Port errors and silent nodes across the fabric, from ibqueryerrors
    #[command(after_help = "Examples:
  qpwatch fabric errors --topology healthy.txt      scan now, and name silent nodes
  qpwatch fabric errors --baseline yesterday.json   which links are getting worse?
  qpwatch fabric errors --from out --stderr err     read a saved run")]
    Errors(errors::Options),
    /// Is the fat tree routed, complete and balanced?
    #[command(after_help = "Example:
  opensm -R ftree -D 0x43 -d2 -f dumps/opensm.log --dump_files_dir dumps &
  qpwatch fabric routing --dir dumps --wait 2m")]
    Routing(routing::Options),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match &args.check {
        Check::Errors(options) => {
            let mut report = errors::check(options);
            // Also after a failure, or the last good file would go on saying that all is well.
            if let Some(path) = &options.textfile {
                let page = crate::metrics::fabric::text(&report);
                report.verdict.attempt(sys::file::replace(path, page.as_bytes(), 0o644));
            }
            show(&report, &report.verdict, args.json, || errors::print::text(&report))
        }
        Check::Routing(options) => {
            let report = routing::check(options);
            show(&report, &report.verdict, args.json, || routing::print::text(&report))
        }
    }
}

fn show(
    report: &impl serde::Serialize,
    verdict: &Verdict,
    json: bool,
    text: impl Fn() -> String,
) -> anyhow::Result<ExitCode> {
    // What could not be read goes to standard error too, unless a person would then see it twice.
    if json || !std::io::stdout().is_terminal() {
        let blind = verdict.findings.iter().filter(|finding| finding.blind);
        blind.for_each(|finding| super::complain(&anyhow::anyhow!("{}", model::report::text::plain(&finding.text))));
    }
    if json { super::print_json(report) } else { super::print(&text()) }?;
    Ok(verdict.status.exit_code())
}
