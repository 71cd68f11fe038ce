//! Whether this node has a fault of its own, and what each scheduler is told of it.

use super::drain::{self, Fault, Health, Step};
use super::guard::{self, Ending, Word};
use super::ledger::{Ledger, Snapshot};
use super::{Call, Phase, context, ports};
use crate::job::scheduler::Scheduler;
use crate::sys::block_on;

impl Call {
    /// Errors count once, so NHC keeps its own count: the other hooks would use them up and drain nothing.
    fn memory_file(&self) -> &'static str {
        if self.nhc { "ports-nhc.json" } else { "ports.json" }
    }

    fn examine(&self, now: &Snapshot, mut memory: ports::Memory, ledger: &Ledger) -> Health {
        let faults = memory.judge(now, &self.config.ports);
        self.attempt("remember the ports", ledger.write(self.memory_file(), &memory));
        let up = now.ports.iter().filter(|port| port.is_up() == Some(true));
        let mut health = Health { faults, cleared: up.map(|port| Fault::Down(port.name())).collect() };
        self.attempt("run the probes", self.run_probes(ledger, &mut health));
        health
    }

    fn run_probes(&self, ledger: &Ledger, health: &mut Health) -> anyhow::Result<()> {
        let probes: Vec<_> =
            self.config.probe.iter().filter(|probe| probe.hooks.contains(&self.phase)).cloned().collect();
        let Some(longest) = probes.iter().map(|probe| probe.timeout.0).max() else { return Ok(()) };
        // Two runs of one probe can fail each other, as when both listen on one port.
        let turn = ledger.place("probes.lock").ok().and_then(|path| std::fs::File::create(path).ok());
        if turn.as_ref().is_some_and(|turn| matches!(turn.try_lock(), Err(std::fs::TryLockError::WouldBlock))) {
            anyhow::bail!("another hook is running its own");
        }
        guard::tell(&Word::Extend(longest));
        let outcomes = block_on(crate::probe::run_all(probes.clone(), &self.config.tools()))?;
        for (probe, outcome) in probes.iter().zip(outcomes) {
            if outcome.passed {
                health.cleared.push(Fault::Probe(outcome.name));
                continue;
            }
            self.note(true, "probe", &format!("probe {} failed: {}", outcome.name, outcome.detail));
            // A mistyped program is missing on every node.
            health.faults.extend((probe.local && !outcome.unstarted).then_some(Fault::Probe(outcome.name)));
        }
        Ok(())
    }

    /// Takes the node out of service for a fault of its own, in the way of the scheduler that called.
    pub(super) fn check_node(&self, now: &Snapshot) -> Ending {
        let ledger = Ledger::of(&self.config);
        let before: ports::Memory = ledger.read(self.memory_file()).unwrap_or_default();
        let health = self.examine(now, before.clone(), &ledger);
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
                let drained = self.drain(&health);
                if drained.is_none() && reason.is_some() {
                    // So that the next hook finds the same errors, and tries again.
                    let _ = ledger.write(self.memory_file(), &before);
                }
                // The job would start here all the same, unless its prolog fails.
                if drained == Some(true) && self.phase == Phase::Prolog { refuse(1) } else { Ending::default() }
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

    /// Whether the node is now drained under a reason of ours; `None` if Slurm could not be asked.
    fn drain(&self, health: &Health) -> Option<bool> {
        let (tools, node) = (self.config.tools(), context::variable("SLURMD_NODENAME").unwrap_or(self.config.host()));
        let applied = block_on(drain::apply(&tools, &node, health, self.phase == Phase::Health));
        let step = self.attempt("drain or resume the node", applied)?;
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
        Some(matches!(step, Step::Drain(_) | Step::Keep))
    }
}
