//! Active checks of services: what a site declares, and the outcome of running it.

mod checks;
pub mod fca;
mod settings;

use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;

use self::settings::Kind;
pub use self::settings::Probe;
use crate::units::seconds;

/// The outcome of one probe.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Outcome {
    pub name: String,
    pub passed: bool,
    /// For a probe with several steps: the one that failed.
    pub step: Option<&'static str>,
    pub detail: String,
    pub took_s: f64,
}

struct Failure {
    step: Option<&'static str>,
    detail: String,
}

impl Probe {
    async fn run(self) -> Outcome {
        let (start, deadline) = (Instant::now(), self.timeout.0);
        let whole = |error: anyhow::Error| Failure { step: None, detail: format!("{error:#}") };
        let result = match &self.kind {
            Kind::Tcp(address) => checks::tcp(address, deadline).await.map_err(whole),
            Kind::Command(program) => checks::command(program, deadline).await.map_err(whole),
            Kind::Pair(pair) => checks::pair(pair, deadline).await.map_err(whole),
            Kind::Fca(settings) => fca::check(settings, deadline).await,
        };
        let (passed, step, detail) = match result {
            Ok(detail) => (true, None, detail),
            Err(Failure { step, detail }) => (false, step, detail),
        };
        Outcome { name: self.name, passed, step, detail, took_s: seconds(start.elapsed()) }
    }
}

/// Runs the probes side by side, so that all of them take no longer than the slowest.
pub async fn run_all(probes: Vec<Probe>) -> anyhow::Result<Vec<Outcome>> {
    let running: Vec<_> = probes.into_iter().map(|probe| tokio::task::spawn_local(probe.run())).collect();
    let mut outcomes = Vec::new();
    for probe in running {
        outcomes.push(probe.await?);
    }
    Ok(outcomes)
}
