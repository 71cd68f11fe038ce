//! Whether to drain or resume this node. The reason that the scheduler keeps is the only record of why.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::stored;

pub const PREFIX: &str = "qpwatch: ";

/// Evidence against this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "stored::Fault", into = "stored::Fault")]
pub enum Fault {
    Down(String),
    /// The port, and the counters that grew.
    Errors(String, Vec<String>),
    Probe(String),
}

impl Fault {
    pub fn port(&self) -> Option<&str> {
        match self {
            Self::Down(port) | Self::Errors(port, _) => Some(port),
            Self::Probe(_) => None,
        }
    }

    /// Whether it is the same fault, whatever the counters say.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Errors(port, _), Self::Errors(other, _)) => port == other,
            _ => self == other,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Down(port) => write!(f, "port {port} is down"),
            Self::Errors(port, grown) => write!(f, "port {port} has errors ({})", grown.join(", ")),
            Self::Probe(name) => write!(f, "probe {name} failed"),
        }
    }
}

/// What one hook found.
#[derive(Default)]
pub struct Health {
    pub faults: Vec<Fault>,
    /// The faults that were looked for and shown to be absent.
    pub cleared: Vec<Fault>,
}

impl Health {
    pub fn reason(&self) -> Option<String> {
        reason(self.faults.iter())
    }
}

pub fn reason<'a>(faults: impl Iterator<Item = &'a Fault>) -> Option<String> {
    let faults: Vec<_> = faults.map(Fault::to_string).collect();
    (!faults.is_empty()).then(|| PREFIX.to_owned() + &faults.join("; "))
}

/// The node as the scheduler has it.
#[derive(Debug)]
pub struct Node {
    /// Drained, offline or closed: it takes no new job.
    pub drained: bool,
    pub down: bool,
    pub rebooting: bool,
    pub reason: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Drain(String),
    /// It is already drained by qpwatch for all that is wrong.
    Keep,
    /// Somebody else has taken it out of service.
    Leave,
    Resume,
}

pub fn decide(node: &Node, health: &Health, may_resume: bool) -> Step {
    let only_drained = node.drained && !node.down && !node.rebooting;
    let Some(ours) = node.reason.as_deref().and_then(|reason| reason.strip_prefix(PREFIX)).filter(|_| only_drained)
    else {
        let out_of_service = node.reason.is_some() || node.drained || node.down;
        return match health.reason() {
            Some(_) if out_of_service => Step::Leave,
            reason => reason.map_or(Step::Nothing, Step::Drain),
        };
    };
    // Errors are never shown to be absent, nor is anything that an administrator has added.
    let mut clauses: Vec<_> = ours.split("; ").map(str::to_owned).collect();
    clauses.retain(|clause| !health.cleared.iter().any(|fault| fault.to_string().eq_ignore_ascii_case(clause)));
    let unchanged = clauses.len();
    for fault in health.faults.iter().map(Fault::to_string) {
        if !clauses.iter().any(|clause| clause.split('(').next() == fault.split('(').next()) {
            clauses.push(fault);
        }
    }
    match clauses.len() {
        0 if may_resume => Step::Resume,
        length if length > unchanged => Step::Drain(PREFIX.to_owned() + &clauses.join("; ")),
        _ if health.faults.is_empty() => Step::Nothing,
        _ => Step::Keep,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hook::batch::slurm_node;

    fn step(state: &str, reason: &str, faults: &[Fault], cleared: &[Fault]) -> Step {
        let reason =
            if reason.is_empty() { String::new() } else { format!("   Reason={reason} [root@2026-03-01T12:00:00]\n") };
        let node =
            slurm_node(&format!("NodeName=n1 Arch=x86_64\n   State={state} ThreadsPerCore=1\n{reason}")).unwrap();
        decide(&node, &Health { faults: faults.into(), cleared: cleared.into() }, true)
    }

    fn down() -> [Fault; 1] {
        [Fault::Down("mlx5_0:1".into())]
    }

    const DOWN: &str = "qpwatch: port mlx5_0:1 is down";
    const ERRORS: &str = "qpwatch: port mlx5_0:1 has errors (symbol_error +30)";

    #[test]
    fn a_fault_drains_once_and_its_repair_resumes() {
        assert_eq!(step("MIXED", "", &[], &down()), Step::Nothing);
        assert_eq!(step("MIXED", "", &down(), &[]), Step::Drain(DOWN.into()));
        assert_eq!(step("IDLE+DRAIN", DOWN, &down(), &[]), Step::Keep);
        assert_eq!(step("IDLE+DRAIN", DOWN, &[], &down()), Step::Resume);
    }

    #[test]
    fn another_drain_is_neither_overwritten_nor_resumed() {
        for (state, reason) in [("IDLE+DRAIN", "bad DIMM"), ("DOWN+DRAIN", DOWN), ("IDLE+DRAIN+REBOOT_REQUESTED", DOWN)]
        {
            assert_eq!(step(state, reason, &down(), &[]), Step::Leave);
            assert_eq!(step(state, reason, &[], &down()), Step::Nothing);
        }
        assert_eq!(step("IDLE+DRAIN", &format!("{DOWN}, cable ordered"), &[], &down()), Step::Nothing);
    }

    #[test]
    fn a_port_that_is_not_shown_to_be_up_again_keeps_its_drain() {
        assert_eq!(step("IDLE+DRAIN", DOWN, &[], &[Fault::Down("mlx5_1:1".into())]), Step::Nothing);
    }

    #[test]
    fn a_drain_for_errors_outlives_every_other_fault() {
        let both = format!("{ERRORS}; port mlx5_0:1 is down");
        assert_eq!(step("IDLE+DRAIN", ERRORS, &[], &down()), Step::Nothing);
        assert_eq!(step("IDLE+DRAIN", ERRORS, &down(), &[]), Step::Drain(both.clone()));
        assert_eq!(step("IDLE+DRAIN", &both, &[], &down()), Step::Nothing);
    }
}
