//! The work of each hook. Its parts run side by side, so that one that fails or hangs costs only itself.

use std::thread::scope;

use anyhow::Context;
use serde_json::json;

use super::context::{self, Job};
use super::guard::{self, Ending, Word};
use super::health::check_node;
use super::ledger::{Ledger, Snapshot};
use super::summary::leave_summary;
use super::{Call, Phase, evidence, health, private_tmp, stale, vfs};
use model::report::text;
use node::ports::PortReader;
use sys::words::JobId;

pub fn work(call: &Call) -> anyhow::Result<Ending> {
    match call.phase {
        Phase::Prolog => prolog(call),
        Phase::Epilog => epilog(call),
        Phase::Health => Ok(scope(|scope| {
            scope.spawn(|| call.ask_for_summaries(json!({})));
            check_node(call, &read_ports(call))
        })),
        Phase::Unkillable => unkillable(call),
        Phase::Clear => anyhow::bail!("`hook clear` is for an administrator, not for a scheduler"),
    }
}

fn read_ports(call: &Call) -> Snapshot {
    Snapshot::of(PortReader::new(health::port_setup(&call.config)).read())
}

fn prolog(call: &Call) -> anyhow::Result<Ending> {
    let (job, ledger) = (Job::of(&call.arguments)?, Ledger::of(&call.config));
    // Noted before ucx_vfs is looked for, or an epilog that sees no other job could stop it.
    let _ = ledger.note_start(&job, &Snapshot::of(Vec::new()));
    Ok(scope(|scope| {
        scope.spawn(|| call.forget(&job));
        scope.spawn(|| call.attempt("start ucx_vfs", serve_trees(call, &job, &ledger)));
        let start = read_ports(call);
        call.attempt("note the ports' counters", ledger.note_start(&job, &start));
        let ending = check_node(call, &start);
        guard::tell(&Word::Decided(ending.clone()));
        ending
    }))
}

fn serve_trees(call: &Call, job: &Job, ledger: &Ledger) -> anyhow::Result<()> {
    if call.config.hook.start_vfs
        && let Some(server) = vfs::ensure(&job.user, &call.config.tools(), ledger)?
    {
        private_tmp::arrange(&server)?;
    }
    Ok(())
}

fn epilog(call: &Call) -> anyhow::Result<Ending> {
    let (job, ledger, tools) = (Job::of(&call.arguments)?, Ledger::of(&call.config), call.config.tools());
    let start = ledger.note_end(&job);
    scope(|scope| {
        scope.spawn(|| {
            call.attempt("clear stale mounts", stale::clear(&job.user, &tools));
            call.attempt("stop ucx_vfs", vfs::release(&job.user, &tools, &ledger));
        });
        let end = read_ports(call);
        let checked = end.clone();
        scope.spawn(move || check_node(call, &checked));
        leave_summary(call, &job, start.as_ref(), &end);
    });
    // A failing epilog would drain the node under a reason that is not ours.
    Ok(Ending::default())
}

fn unkillable(call: &Call) -> anyhow::Result<Ending> {
    let id = context::caller(&call.arguments).1.context("SLURM_JOB_ID is not set")?;
    let id: JobId = id.parse().map_err(anyhow::Error::msg)?;
    let mut threads = evidence::blocked_threads()?;
    evidence::add_stacks(&mut threads);
    let blocked = text::count(threads.len() as u64, "blocked thread");
    let report = call.ask(&json!({"op": "dump", "job": id.as_str()})).ok();
    let path = evidence::save(&call.config, id.as_str(), threads, report)?;
    call.note(
        true,
        "unkillable",
        &format!("job {id} cannot be killed; {blocked}; the evidence is in {}", path.display()),
    );
    Ok(Ending::default())
}
