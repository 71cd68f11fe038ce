//! Active checks of services: what a site declares, and the outcome of running it.

mod checks;
pub mod fca;
mod settings;

use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;

use self::settings::Kind;
pub use self::settings::Probe;
use model::units::seconds;
use sys::command::CannotRun;
use sys::tools::Tools;

/// The outcome of one probe.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Outcome {
    pub name: String,
    pub passed: bool,
    /// For a probe with several steps: the one that failed.
    pub step: Option<&'static str>,
    pub detail: String,
    pub took_s: f64,
    /// One of its programs could not be started.
    #[serde(skip)]
    pub unstarted: bool,
}

struct Failure {
    step: Option<&'static str>,
    error: anyhow::Error,
}

async fn run(probe: Probe, tools: Tools) -> Outcome {
    let (start, deadline) = (Instant::now(), probe.timeout.0);
    let whole = |error| Failure { step: None, error };
    let result = match &probe.kind {
        Kind::Tcp(address) => checks::tcp(address, deadline).await.map_err(whole),
        Kind::Command(program) => checks::command(program, &tools, deadline).await.map_err(whole),
        Kind::Pair(pair) => checks::pair(pair, &tools, deadline).await.map_err(whole),
        Kind::Fca(settings) => fca::check(settings, &tools, deadline).await,
    };
    let unstarted = result.as_ref().is_err_and(|failure| failure.error.is::<CannotRun>());
    let (passed, step, detail) = match result {
        Ok(detail) => (true, None, detail),
        Err(Failure { step, error }) => (false, step, format!("{error:#}")),
    };
    Outcome { name: probe.name, passed, step, detail, took_s: seconds(start.elapsed()), unstarted }
}

/// Runs the probes side by side, so that all of them take no longer than the slowest.
pub async fn run_all(probes: Vec<Probe>, tools: &Tools) -> anyhow::Result<Vec<Outcome>> {
    let running: Vec<_> = probes.into_iter().map(|probe| tokio::task::spawn_local(run(probe, tools.clone()))).collect();
    let mut outcomes = Vec::new();
    for probe in running {
        outcomes.push(probe.await?);
    }
    Ok(outcomes)
}
