//! `qpwatch probe`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::config::Config;
use crate::probe::{self, Outcome, Probe, fca};
use model::report::{SCHEMA, text};
use model::units::Span;
use sys::command::until_interrupted;

/// Run active checks of services; exit 0 if all pass and 1 otherwise
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qpwatch probe                      run every [[probe]] of the configuration
  qpwatch probe fca --ip 10.1.0.17   check the Fabric Collective Accelerator")]
pub struct Args {
    /// Probes of the configuration, or the built-in `fca` [default: all of the configuration]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Replaces each probe's own deadline
    #[arg(long, value_name = "SECS")]
    timeout: Option<Span>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fca: fca::Settings,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let passed = Config::load(args.config.as_deref()).and_then(|config| {
        let outcomes = until_interrupted(probe::run_all(choose(&args, &config.probe)?, &config.tools()))?;
        let passed = outcomes.iter().all(|outcome| outcome.passed);
        if args.json {
            super::print_json(&serde_json::json!({"schema": SCHEMA, "passed": passed, "probes": outcomes}))?;
        } else {
            super::print(&outcomes.iter().map(line).collect::<String>())?;
        }
        Ok(passed)
    });
    Ok(if passed.inspect_err(super::complain).unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn choose(args: &Args, declared: &[Probe]) -> anyhow::Result<Vec<Probe>> {
    let named = |name: &String| {
        let found = declared.iter().find(|probe| probe.name == *name).cloned();
        found.or_else(|| (name == "fca").then(Probe::fca)).with_context(|| {
            let others: String = declared.iter().map(|probe| format!(", {}", probe.name)).collect();
            format!("there is no probe {name:?}; there are: fca{others}")
        })
    };
    let mut probes: Vec<_> = if args.names.is_empty() {
        declared.to_vec()
    } else {
        args.names.iter().map(named).collect::<Result<_, _>>()?
    };
    ensure!(!probes.is_empty(), "the configuration declares no [[probe]]; declare one, or run `qpwatch probe fca`");
    let mut flags_used = args.fca == fca::Settings::default();
    for probe in &mut probes {
        probe.timeout = args.timeout.unwrap_or(probe.timeout);
        if let Some(settings) = probe.fca_settings() {
            settings.override_with(&args.fca);
            flags_used = true;
        }
    }
    ensure!(flags_used, "--fca-dir, --reduce-test, --ip and --port belong to `qpwatch probe fca`");
    Ok(probes)
}

fn line(outcome: &Outcome) -> String {
    let verdict = if outcome.passed { "PASS" } else { "FAIL" };
    let step = outcome.step.map_or(String::new(), |step| format!(" at step {step}"));
    format!("{verdict} {}{step}: {}\n", outcome.name, text::plain(&outcome.detail))
}
