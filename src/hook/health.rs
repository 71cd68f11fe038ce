//! Whether this node has a fault of its own, and what each scheduler is told of it.

use super::drain::{Fault, Health, Step};
use super::guard::{self, Ending, Word};
use super::ledger::{Ledger, Snapshot};
use super::{Call, HoldFile, Phase, batch, context, hold, ports};
use crate::batch_system::Scheduler;
use crate::config::Config;
use model::readings::PortReading;
use node::ports::Setup;
use sys::block_on;

const PORT_HISTORY: &str = "ports.json";
/// Errors count once, so NHC keeps its own count: the other hooks would use them up and drain nothing.
const PORT_HISTORY_FOR_NHC: &str = "ports-nhc.json";
pub const PORT_HISTORY_FILES: [&str; 2] = [PORT_HISTORY, PORT_HISTORY_FOR_NHC];
const WARNINGS: &str = "warnings.json";

pub fn port_setup(config: &Config) -> Setup {
    Setup::new(config.sysfs(), &config.state_dir(), &config.ports).writing_the_record()
}

fn health_of_ports(now: &Snapshot, history: &mut ports::PortHistory, config: &Config) -> Health {
    // While an adapter is missing, the port that is up under its name can be the next adapter's.
    let is_missed = |port: &PortReading| port.absence.is_some() && !config.ports.ignores(&port.device, port.port);
    let names_are_sure = !now.ports.iter().any(is_missed);
    let up = now.ports.iter().filter(|port| names_are_sure && port.is_up() == Some(true));
    Health { faults: history.judge(now, &config.ports), cleared: up.map(|port| Fault::Down(port.name())).collect() }
}

fn run_probes(call: &Call, ledger: &Ledger, health: &mut Health) -> anyhow::Result<()> {
    let probes: Vec<_> = call.config.probe.iter().filter(|probe| probe.hooks.contains(&call.phase)).cloned().collect();
    let Some(longest) = probes.iter().map(|probe| probe.timeout.0).max() else { return Ok(()) };
    // Two runs of one probe can fail each other, as when both listen on one port.
    let turn = ledger.place("probes.lock").ok().and_then(|path| std::fs::File::create(path).ok());
    if turn.as_ref().is_some_and(|turn| matches!(turn.try_lock(), Err(std::fs::TryLockError::WouldBlock))) {
        anyhow::bail!("another hook is running its own");
    }
    guard::tell(&Word::Extend(longest));
    let outcomes = block_on(crate::probe::run_all(probes.clone(), &call.config.tools()))?;
    for (probe, outcome) in probes.iter().zip(outcomes) {
        if outcome.passed {
            health.cleared.push(Fault::Probe(outcome.name));
            continue;
        }
        call.note(true, "probe", &format!("probe {} failed: {}", outcome.name, outcome.detail));
        // A mistyped program is missing on every node.
        health.faults.extend((probe.local && !outcome.unstarted).then_some(Fault::Probe(outcome.name)));
    }
    Ok(())
}

/// Takes the node out of service for a fault of its own, in the way of the scheduler that called.
pub fn check_node(call: &Call, now: &Snapshot) -> Ending {
    let ledger = Ledger::of(&call.config);
    let ending = match &call.nhc {
        Some(holds) => check_for_nhc(call, now, holds, &ledger),
        None => check_for_the_scheduler(call, now, &ledger),
    };
    if call.phase == Phase::Health {
        guard::tell(&Word::Decided(ending.clone()));
        note_new_warnings(call, now, &ledger);
    }
    ending
}

/// A node with no daemon has no other way to tell of what does not drain it.
fn note_new_warnings(call: &Call, now: &Snapshot, ledger: &Ledger) {
    let told: Vec<String> = ledger.read(WARNINGS).unwrap_or_default();
    let warnings = ports::warnings(now, &call.config.ports);
    if warnings != told && ledger.write(WARNINGS, &warnings).is_ok() {
        let fresh: Vec<_> = warnings.into_iter().filter(|warning| !told.contains(warning)).collect();
        if !fresh.is_empty() {
            call.note(true, "ports", &fresh.join("; "));
        }
    }
}

fn check_for_nhc(call: &Call, now: &Snapshot, file: &HoldFile, ledger: &Ledger) -> Ending {
    let Ok(mut holds) = file.read() else { return file.last_verdict() };
    let mut history: ports::PortHistory = ledger.read(PORT_HISTORY_FOR_NHC).unwrap_or_default();
    let mut health = health_of_ports(now, &mut history, &call.config);
    let mut keep = |health: &Health| {
        holds = hold::update(std::mem::take(&mut holds), health, now, &call.config, |it| history.has_been_up(it));
        let verdict = hold::verdict(&holds, &health.faults);
        guard::tell(&Word::Decided(verdict.clone()));
        let is_kept = call.attempt("keep the node's faults", file.write(&holds)).is_some();
        call.attempt("keep the node's faults for a run with a broken configuration", file.link());
        (verdict, is_kept)
    };
    // Errors that are not kept must be found again by the next run.
    if let (_, true) = keep(&health) {
        call.attempt("remember the ports", ledger.write(PORT_HISTORY_FOR_NHC, &history));
    }
    call.attempt("run the probes", run_probes(call, ledger, &mut health));
    keep(&health).0
}

fn check_for_the_scheduler(call: &Call, now: &Snapshot, ledger: &Ledger) -> Ending {
    let before: ports::PortHistory = ledger.read(PORT_HISTORY).unwrap_or_default();
    let mut history = before.clone();
    let mut health = health_of_ports(now, &mut history, &call.config);
    call.attempt("remember the ports", ledger.write(PORT_HISTORY, &history));
    call.attempt("run the probes", run_probes(call, ledger, &mut health));

    let reason = health.reason();
    if !call.config.hook.drain {
        if let Some(reason) = &reason {
            call.note(true, "drain", &format!("would have drained this node, but [hook] drain is off: {reason}"));
        }
        return Ending::default();
    }
    if reason.is_none() && call.phase != Phase::Health {
        return Ending::default();
    }
    let scheduler = match context::caller(&call.arguments).0 {
        Scheduler::None => call.config.scheduler(),
        caller => caller,
    };
    // The job would start here all the same, unless its prolog fails.
    let refuse = |code: u8| match call.phase {
        Phase::Prolog => Ending { code, line: reason.clone() },
        _ => Ending::default(),
    };
    match scheduler {
        Scheduler::Slurm => match drain(call, scheduler, &health) {
            Some(true) => refuse(1),
            None if reason.is_some() => {
                // So that the next hook finds the same errors, and tries again.
                let _ = ledger.write(PORT_HISTORY, &before);
                Ending::default()
            }
            _ => Ending::default(),
        },
        Scheduler::Pbs | Scheduler::Lsf => {
            // Here a prolog that fails only requeues the job, which is right even if the node cannot be closed.
            let ending = refuse(if scheduler == Scheduler::Pbs { 2 } else { 1 });
            guard::tell(&Word::Decided(ending.clone()));
            if drain(call, scheduler, &health).is_none() {
                note_unfit(call, &health);
            }
            ending
        }
        Scheduler::None => {
            note_unfit(call, &health);
            Ending::default()
        }
    }
}

fn note_unfit(call: &Call, health: &Health) {
    if let Some(reason) = health.reason() {
        call.note(true, "drain", &format!("this node is unfit for jobs, and is still in service: {reason}"));
    }
}

/// Whether the node is now drained under a reason of ours; `None` if the scheduler could not be asked.
fn drain(call: &Call, scheduler: Scheduler, health: &Health) -> Option<bool> {
    let (tools, node) = (call.config.tools(), context::variable("SLURMD_NODENAME").unwrap_or(call.config.host()));
    let applied = block_on(batch::apply(scheduler, &tools, &node, health, call.phase == Phase::Health));
    let step = call.attempt("drain or resume the node", applied)?;
    match &step {
        Step::Drain(reason) => call.note(true, "drain", &format!("drained {node}: {reason}")),
        Step::Resume => call.note(false, "resume", &format!("resumed {node}: its fault has cleared")),
        Step::Leave => {
            let reason = health.reason().unwrap_or_default();
            call.note(true, "drain", &format!("{node} is out of service for another reason, which stays: {reason}"));
        }
        Step::Nothing | Step::Keep => {}
    }
    Some(matches!(step, Step::Drain(_) | Step::Keep))
}
