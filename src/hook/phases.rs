//! The work of each hook. Its parts run side by side, so that one that fails or hangs costs only itself.

use std::path::PathBuf;
use std::thread::scope;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::context::{self, Job};
use super::drain::{self, Fault, Health, Step};
use super::guard::{self, Ending, Word};
use super::ledger::{Ledger, Snapshot};
use super::{Phase, evidence, ports, private_tmp, stale, vfs};
use crate::config::Config;
use crate::daemon::{client, journal};
use crate::job::scheduler::Scheduler;
use crate::job::store::Store;
use crate::job::summary::Remembered;
use crate::job::summary::Summary;
use crate::node::ports::PortReader;
use crate::report::text;
use crate::sys::block_on;
use crate::sys::words::JobId;

/// Summaries that a node keeps when the site has named no directory for them.
const MOST_SUMMARIES: usize = 10_000;

pub struct Call {
    pub phase: Phase,
    pub config: Config,
    pub socket: Option<PathBuf>,
    pub nhc: bool,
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
    }
}

impl Call {
    fn note(&self, warning: bool, kind: &str, message: &str) {
        journal::note(
            warning,
            kind,
            context::caller(&self.arguments).1.as_deref(),
            message,
            Duration::from_millis(500),
        );
    }

    /// Tells the journal of a part that failed.
    fn attempt<T>(&self, what: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.note(true, "hook", &format!("hook {} cannot {what}: {error:#}", self.phase))).ok()
    }

    fn ask<T: serde::de::DeserializeOwned>(&self, request: &Value) -> anyhow::Result<T> {
        let socket = self.socket.as_deref().or(self.config.daemon.socket.as_deref());
        client::ask(socket, request, Duration::from_millis(1500))
    }

    fn ask_for_summaries(&self, mut request: Value) -> anyhow::Result<Remembered> {
        request["op"] = "summary".into();
        request["host"] = context::variable("SLURMD_NODENAME").into();
        self.ask(&request)
    }

    fn forget(&self, job: &Job) -> anyhow::Result<Remembered> {
        self.ask_for_summaries(json!({"job": job.id.as_str(), "uid": job.user.uid, "forget": true}))
    }

    fn read_ports(&self) -> Snapshot {
        Snapshot { time: Timestamp::now(), ports: PortReader::new(self.config.sysfs()).read() }
    }

    fn prolog(&self) -> anyhow::Result<Ending> {
        let (job, ledger) = (Job::of(&self.arguments)?, Ledger::of(&self.config));
        // Noted before ucx_vfs is looked for, or an epilog that sees no other job could stop it.
        let _ = ledger.note_start(&job, &Snapshot { time: Timestamp::now(), ports: Vec::new() });
        Ok(scope(|scope| {
            scope.spawn(|| self.forget(&job));
            scope.spawn(|| self.attempt("start ucx_vfs", self.serve_trees(&job, &ledger)));
            let start = self.read_ports();
            self.attempt("note the ports' counters", ledger.note_start(&job, &start));
            self.check_node(&start)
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
            let summary = self.summarize(&job, start.as_ref(), &end);
            // Slurm can repeat an epilog, and an empty summary would hide the real one.
            let unseen = start.is_none() && summary.summary.last_seen.is_none() && summary.summary.stalls.is_empty();
            self.note(summary.summary.stalls.iter().any(|stall| !stall.recovered()), "summary", &summary.line());
            if unseen && Store::published(&self.config).path(&summary).exists() {
                return;
            }
            if self.publish(&summary) && summary.summary.gap.is_none() {
                // A requeued job can come back without a prolog.
                let _ = self.forget(&job);
            }
        });
        // A failing epilog would drain the node under a reason that is not ours.
        Ok(Ending::default())
    }

    /// Takes only what was seen of the job's real owner: others may have claimed its id.
    fn summarize(&self, job: &Job, start: Option<&Snapshot>, end: &Snapshot) -> Summary {
        let asked = self.ask_for_summaries(json!({"job": job.id.as_str(), "uid": job.user.uid}));
        let gap = asked.is_err().then(|| "the daemon did not answer at the job's end".into());
        let mut known = asked.map_or_else(|_| Store::working(&self.config).of_job(job.id.as_str()), |it| it.summaries);
        known.retain(|it| it.summary.owner.uid == job.user.uid && start.is_none_or(|start| it.time >= start.time));
        let mut summary = known.pop().unwrap_or_else(|| Summary::new(job.owner(), "", end.time));
        (summary.host, summary.time) = (self.config.host(), end.time);
        summary.ports = ports::compare(start.unwrap_or(end), end, &self.config.ports);
        let history = &mut summary.summary;
        history.owner.job_alias = job.alias.clone().or(history.owner.job_alias.take());
        history.started = start.map_or(history.started, |start| start.time);
        (history.nodes, history.ended, history.gap) = (job.nodes.clone(), Some(end.time), gap);
        summary
    }

    /// Says whether the summary is now in some file.
    fn publish(&self, summary: &Summary) -> bool {
        let shared = self.config.hook.summary_dir.clone().map(Store);
        if shared.and_then(|shared| self.attempt("write to summary_dir", shared.publish(summary))).is_some() {
            return true;
        }
        let local = Store::of_node(&self.config);
        crate::sys::dir::prune(&local.0, MOST_SUMMARIES);
        self.attempt("write the summary", local.publish(summary)).is_some()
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

    fn examine(&self, now: &Snapshot) -> Health {
        let ledger = Ledger::of(&self.config);
        let mut memory: ports::Memory = ledger.read("ports.json").unwrap_or_default();
        let faults = memory.judge(now, &self.config.ports);
        self.attempt("remember the ports", ledger.write("ports.json", &memory));
        let up = now.ports.iter().filter(|port| port.is_up() == Some(true));
        let mut health = Health { faults, cleared: up.map(|port| Fault::Down(port.name())).collect() };

        let probes: Vec<_> =
            self.config.probe.iter().filter(|probe| probe.hooks.contains(&self.phase)).cloned().collect();
        let Some(longest) = probes.iter().map(|probe| probe.timeout.0).max() else { return health };
        guard::tell(&Word::Extend(longest));
        let outcomes = self.attempt("run the probes", block_on(crate::probe::run_all(probes.clone())));
        for (probe, outcome) in probes.iter().zip(outcomes.unwrap_or_default()) {
            if outcome.passed {
                health.cleared.push(Fault::Probe(outcome.name));
                continue;
            }
            self.note(true, "probe", &format!("probe {} failed: {}", outcome.name, outcome.detail));
            health.faults.extend(probe.local.then_some(Fault::Probe(outcome.name)));
        }
        health
    }

    /// Takes the node out of service for a fault of its own, in the way of the scheduler that called.
    fn check_node(&self, now: &Snapshot) -> Ending {
        let health = self.examine(now);
        let reason = health.reason();
        let refuse = |code: u8| Ending { code, line: reason.clone() };
        let scheduler = match context::caller(&self.arguments).0 {
            Scheduler::None => Scheduler::of(&self.config),
            caller => caller,
        };
        match &reason {
            Some(_) if self.nhc => refuse(1),
            Some(reason) if !self.config.hook.drain => {
                self.note(true, "drain", &format!("would have drained this node, but [hook] drain is off: {reason}"));
                Ending::default()
            }
            None if self.nhc || !self.config.hook.drain || self.phase != Phase::Health => Ending::default(),
            _ if scheduler == Scheduler::Slurm => {
                // The job would start here all the same, unless its prolog fails.
                if self.drain(&health) && self.phase == Phase::Prolog { refuse(1) } else { Ending::default() }
            }
            None => Ending::default(),
            Some(reason) => {
                self.note(true, "drain", &format!("this node is unfit for jobs: {reason}"));
                match (self.phase, scheduler) {
                    (Phase::Prolog, Scheduler::Pbs) => refuse(2),
                    (Phase::Prolog, Scheduler::Lsf) => refuse(1),
                    _ => Ending::default(),
                }
            }
        }
    }

    /// Whether the node is now drained under a reason of ours.
    fn drain(&self, health: &Health) -> bool {
        let (tools, node) = (self.config.tools(), context::variable("SLURMD_NODENAME").unwrap_or(self.config.host()));
        let applied = block_on(drain::apply(&tools, &node, health, self.phase == Phase::Health));
        let step = self.attempt("drain or resume the node", applied).unwrap_or(Step::Nothing);
        match &step {
            Step::Drain(reason) => self.note(true, "drain", &format!("drained {node}: {reason}")),
            Step::Resume => self.note(false, "resume", &format!("resumed {node}: its fault has cleared")),
            Step::Leave => {
                let reason = health.reason().unwrap_or_default();
                self.note(
                    true,
                    "drain",
                    &format!("{node} is out of service for another reason, which stays: {reason}"),
                );
            }
            Step::Nothing | Step::Keep => {}
        }
        matches!(step, Step::Drain(_) | Step::Keep)
    }
}
