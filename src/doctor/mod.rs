//! Whether this node can be watched, and what must change if not.

mod child;
mod daemon;
mod evidence;
mod facts;
mod processes;
mod publishing;
mod rollout;
mod slurm;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use self::facts::Facts;
use model::report::text::{count, plain};
use model::report::{SCHEMA, Status};

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    schema: u32,
    pub status: Status,
    checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Check {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    /// Something would not be seen.
    fn blind(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { name, status: Status::Unknown, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    /// Jobs would suffer from how qpwatch is set up.
    fn harmful(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::blind(name, detail, remedy) }
    }

    /// Still worth telling, but no reason to fail.
    fn excused(self, excuse: &str) -> Self {
        match self.status {
            Status::Ok => self,
            _ => Self { status: Status::Ok, detail: format!("{} ({excuse})", self.detail), ..self },
        }
    }
}

impl Diagnosis {
    pub fn of(facts: &Facts) -> Self {
        let publishing = publishing::checks(facts);
        let mut checks = processes::checks(facts);
        // One cause gives one line, and processes that publish nothing are only its effect.
        if publishing.iter().any(|check| check.status == Status::Unknown && check.name != "files") {
            checks.retain(|check| check.name != "no-vfs");
        }
        checks.extend(publishing);
        checks.extend(facts.slurm.iter().flat_map(rollout::container_checks));
        checks.extend(evidence::checks(facts));
        checks.extend(facts.file_checks.iter().cloned());
        checks.extend(daemon::check(facts));
        Self { schema: SCHEMA, status: checks.iter().map(|check| check.status).max().unwrap_or_default(), checks }
    }

    pub fn text(&self) -> String {
        let failed: Vec<_> =
            self.checks.iter().filter(|check| check.status != Status::Ok).map(|check| check.name).collect();
        let verdict = match failed.len() {
            0 => "this node can be watched".into(),
            number => format!("{}: {}", count(number as u64, "problem"), failed.join(", ")),
        };
        let mut text = format!("{}: {verdict}\n\n", self.status.to_string().to_uppercase());
        for check in &self.checks {
            let mut label = format!("{:8} {}", check.status, check.name);
            let remedy =
                check.remedy.iter().filter(|_| check.status != Status::Ok).map(|remedy| format!("-> {remedy}"));
            for line in check.detail.lines().map(str::to_owned).chain(remedy) {
                text += &format!("{:21} {}\n", std::mem::take(&mut label), plain(&line));
            }
        }
        text
    }
}
