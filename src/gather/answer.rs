//! What one node says when it is asked about a job.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::notice::{Notice, Purpose, Reply};
use crate::client;
use crate::config::Config;
use crate::summary_store::Store;
use job::summary::{Remembered, Summary};
use model::report::workload::whole_array;
use model::report::{OtherProcess, Report, Workload};
use node::discovery::others;

const DAEMONS_TIME: Duration = Duration::from_secs(5);

pub struct Question<'a> {
    pub config: &'a Config,
    /// `None` for all the jobs that the user may see.
    pub id: Option<&'a str>,
    pub socket: Option<&'a Path>,
    /// How long to watch if there is no daemon.
    pub interval: Duration,
    /// The job is known to run, so any summary is of an earlier run or step.
    pub live: bool,
    pub notice: Option<&'a Notice>,
}

/// A report, with what only an answer has.
#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    report: Report,
    others: Vec<OtherProcess>,
    #[serde(flatten)]
    reply: Reply,
}

impl Question<'_> {
    pub fn answer_to_launcher(&self) -> anyhow::Result<String> {
        Ok(super::frames::wrap(&sys::host_name(), &self.answer()?))
    }

    /// As JSON: the daemon's report, what is remembered of a job that has left, or a check.
    pub fn answer(&self) -> anyhow::Result<String> {
        let reply = self.notice.map(|notice| notice.deliver(self.socket)).unwrap_or_default();
        let dumped = client::ask::<Report>(self.socket, &json!({"op": "dump", "job": self.id}), DAEMONS_TIME).ok();
        let is_running = self.live || dumped.as_ref().is_some_and(|report| !report.jobs.is_empty());
        if let Some(id) = self.id.filter(|_| !is_running) {
            let summaries = self.summaries(id, dumped.as_ref());
            if !summaries.is_empty() {
                return Ok(summaries.iter().map(serde_json::to_string).collect::<Result<_, _>>()?);
            }
        }
        let report = match dumped {
            Some(report) => report,
            None => sys::block_on(crate::pipeline::check(self.config, self.interval, self.id))?,
        };
        Ok(serde_json::to_string(&Answer { others: self.other_processes(&report), report, reply })?)
    }

    /// Finding them takes seconds, and they matter only to a job that may be hung.
    fn other_processes(&self, report: &Report) -> Vec<OtherProcess> {
        let is_about_a_turn = self.notice.is_some_and(|notice| !matches!(notice.purpose, Purpose::Inquire { .. }));
        if is_about_a_turn || !report.jobs.is_empty() && report.jobs.iter().all(|job| job.state.is_moving()) {
            return Vec::new();
        }
        let is_wanted = |owner: &Workload| match self.id {
            Some(id) => owner.is_called(id),
            None => owner.job.is_some() || report.jobs.iter().any(|job| job.owner == *owner),
        };
        let ranks = report.processes.iter().map(|process| process.pid).collect();
        others::find(is_wanted, &ranks, self.config.sysfs(), &self.config.watch.job_variables)
    }

    /// What this node's epilogs have left, or else what its daemon remembers.
    fn summaries(&self, id: &str, dumped: Option<&Report>) -> Vec<Summary> {
        let mut summaries = Vec::new();
        for store in Store::readable(self.config) {
            summaries.extend(store.of_job(id));
            summaries.extend(store.tasks_of(whole_array(id)).iter().flat_map(|task| store.of_job(task)));
        }
        let host = dumped.map_or_else(|| self.config.host(), |report| report.host.clone());
        summaries.retain(|summary| summary.host == host);
        if summaries.is_empty() && dumped.is_some() { self.ask_for_summaries() } else { summaries }
    }

    /// The daemon's own summaries of the job, as JSON.
    pub fn remembered(&self) -> anyhow::Result<String> {
        Ok(self.ask_for_summaries().iter().map(serde_json::to_string).collect::<Result<_, _>>()?)
    }

    fn ask_for_summaries(&self) -> Vec<Summary> {
        let remembered =
            client::ask::<Remembered>(self.socket, &json!({"op": "summary", "job": self.id}), DAEMONS_TIME);
        remembered.map_or(Vec::new(), |remembered| remembered.summaries)
    }
}
