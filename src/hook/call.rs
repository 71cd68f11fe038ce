//! One call of a hook: its arguments, and its ways to the journal and the daemon.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::context::{self, Job};
use super::{HoldFile, Phase};
use crate::client;
use crate::config::Config;
use crate::daemon::journal;
use job::summary::Remembered;

pub struct Call {
    pub phase: Phase,
    pub config: Config,
    pub socket: Option<PathBuf>,
    /// Set when NHC calls: where its failures are kept.
    pub nhc: Option<HoldFile>,
    /// What PBS passes.
    pub arguments: Vec<String>,
}

impl Call {
    pub(super) fn note(&self, warning: bool, kind: &str, message: &str) {
        journal::note(
            warning,
            kind,
            context::caller(&self.arguments).1.as_deref(),
            message,
            Duration::from_millis(500),
        );
    }

    /// Tells the journal of a part that failed.
    pub(super) fn attempt<T>(&self, what: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.note(true, "hook", &format!("hook {} cannot {what}: {error:#}", self.phase))).ok()
    }

    pub(super) fn ask<T: serde::de::DeserializeOwned>(&self, request: &Value) -> anyhow::Result<T> {
        let socket = self.socket.as_deref().or(self.config.daemon.socket.as_deref());
        client::ask(socket, request, Duration::from_millis(1500))
    }

    pub(super) fn ask_for_summaries(&self, mut request: Value) -> anyhow::Result<Remembered> {
        request["op"] = "summary".into();
        request["host"] = context::variable("SLURMD_NODENAME").into();
        self.ask(&request)
    }

    /// The daemon knows a heterogeneous job under its first component's id.
    pub(super) fn forget(&self, job: &Job) -> anyhow::Result<()> {
        for id in job.ids() {
            self.ask_for_summaries(json!({"job": id, "uid": job.user.uid, "forget": true}))?;
        }
        Ok(())
    }
}
