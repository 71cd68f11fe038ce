//! The work of each hook. Its parts run side by side, so that one that fails or hangs costs only itself.

use std::path::PathBuf;
use std::thread::scope;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use super::context::{self, Job};
use super::guard::{self, Ending, Word};
use super::ledger::{Ledger, Snapshot};
use super::{HoldFile, Phase, evidence, health, private_tmp, stale, vfs};
use crate::config::Config;
use crate::daemon::{client, journal};
use crate::job::summary::Remembered;
use crate::node::ports::PortReader;
use crate::report::text;
use crate::sys::words::JobId;

pub struct Call {
    pub phase: Phase,
    pub config: Config,
    pub socket: Option<PathBuf>,
    /// Set when NHC calls: where its failures are kept.
    pub nhc: Option<HoldFile>,
    /// What PBS passes.
    pub arguments: Vec<String>,
}

pub fn work(call: &Call) -> anyhow::Result<Ending> {
    match call.phase {
        Phase::Prolog => call.prolog(),
        Phase::Epilog => call.epilog(),
        Phase::Health => Ok(scope(|scope| {
            scope.spawn(|| call.ask_for_summaries(json!({})));
            call.check_node(&call.read_ports())
        })),
        Phase::Unkillable => call.unkillable(),
        Phase::Clear => anyhow::bail!("`hook clear` is for an administrator, not for a scheduler"),
    }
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

    fn ask<T: serde::de::DeserializeOwned>(&self, request: &Value) -> anyhow::Result<T> {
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

    fn read_ports(&self) -> Snapshot {
        Snapshot::of(PortReader::new(health::port_setup(&self.config)).read())
    }

    fn prolog(&self) -> anyhow::Result<Ending> {
        let (job, ledger) = (Job::of(&self.arguments)?, Ledger::of(&self.config));
        // Noted before ucx_vfs is looked for, or an epilog that sees no other job could stop it.
        let _ = ledger.note_start(&job, &Snapshot::of(Vec::new()));
        Ok(scope(|scope| {
            scope.spawn(|| self.forget(&job));
            scope.spawn(|| self.attempt("start ucx_vfs", self.serve_trees(&job, &ledger)));
            let start = self.read_ports();
            self.attempt("note the ports' counters", ledger.note_start(&job, &start));
            let ending = self.check_node(&start);
            guard::tell(&Word::Decided(ending.clone()));
            ending
        }))
    }

    fn serve_trees(&self, job: &Job, ledger: &Ledger) -> anyhow::Result<()> {
        if self.config.hook.start_vfs
            && let Some(server) = vfs::ensure(&job.user, &self.config.tools(), ledger)?
        {
            private_tmp::arrange(&server)?;
        }
        Ok(())
    }

    fn epilog(&self) -> anyhow::Result<Ending> {
        let (job, ledger, tools) = (Job::of(&self.arguments)?, Ledger::of(&self.config), self.config.tools());
        let start = ledger.note_end(&job);
        scope(|scope| {
            scope.spawn(|| {
                self.attempt("clear stale mounts", stale::clear(&job.user, &tools));
                self.attempt("stop ucx_vfs", vfs::release(&job.user, &tools, &ledger));
            });
            let end = self.read_ports();
            let checked = end.clone();
            scope.spawn(move || self.check_node(&checked));
            self.leave_summary(&job, start.as_ref(), &end);
        });
        // A failing epilog would drain the node under a reason that is not ours.
        Ok(Ending::default())
    }

    fn unkillable(&self) -> anyhow::Result<Ending> {
        let id = context::caller(&self.arguments).1.context("SLURM_JOB_ID is not set")?;
        let id: JobId = id.parse().map_err(anyhow::Error::msg)?;
        let mut threads = evidence::blocked_threads()?;
        evidence::add_stacks(&mut threads);
        let blocked = text::count(threads.len() as u64, "blocked thread");
        let report = self.ask(&json!({"op": "dump", "job": id.as_str()})).ok();
        let path = evidence::save(&self.config, id.as_str(), threads, report)?;
        self.note(
            true,
            "unkillable",
            &format!("job {id} cannot be killed; {blocked}; the evidence is in {}", path.display()),
        );
        Ok(Ending::default())
    }
}
