//! Each scheduler's commands to show a node, take it out of service and bring it back.

use std::time::Duration;

use anyhow::{Context, bail};

use super::drain::{self, Health, Node, Step};
use crate::batch_system::Scheduler;
use sys::tools::Tools;

const PATIENCE: Duration = Duration::from_millis(2500);
/// The most that `pbsnodes -C` takes.
const LONGEST_PBS_COMMENT: usize = 80;

/// Looks at the node first, since a drain overwrites the reason of an earlier one.
pub async fn apply(
    scheduler: Scheduler,
    tools: &Tools,
    name: &str,
    health: &Health,
    may_resume: bool,
) -> anyhow::Result<Step> {
    let (program, arguments): (_, &[&str]) = match scheduler {
        Scheduler::Slurm => ("scontrol", &["show", "node", name]),
        Scheduler::Pbs => ("pbsnodes", &[name]),
        Scheduler::Lsf => ("bhosts", &["-l", name]),
        Scheduler::None => bail!("no scheduler was found"),
    };
    let shown = tools.ask(program, arguments, PATIENCE).await?;
    let node = match scheduler {
        Scheduler::Pbs => pbs_node(&shown),
        Scheduler::Lsf => lsf_node(&shown),
        _ => slurm_node(&shown),
    };
    let node = node.with_context(|| format!("cannot read the node's state from {program}"))?;
    let step = drain::decide(&node, health, may_resume);

    // Only Torque counts a node's processors as `np`.
    let is_torque = pbs_attribute(&shown, "np").is_some();
    let slurm_name = format!("NodeName={name}");
    let change: &[&str] = match (scheduler, &step) {
        (Scheduler::Slurm, Step::Drain(reason)) => {
            &["scontrol", "update", &slurm_name, "State=DRAIN", &format!("Reason={reason}")]
        }
        (Scheduler::Slurm, Step::Resume) => &["scontrol", "update", &slurm_name, "State=RESUME"],
        (Scheduler::Pbs, Step::Drain(reason)) if is_torque => &["pbsnodes", "-o", "-N", reason, name],
        (Scheduler::Pbs, Step::Resume) if is_torque => &["pbsnodes", "-c", "-N", "", name],
        (Scheduler::Pbs, Step::Drain(reason)) => &["pbsnodes", "-o", "-C", &pbs_comment(reason), name],
        (Scheduler::Pbs, Step::Resume) => &["pbsnodes", "-r", "-C", "", name],
        (Scheduler::Lsf, Step::Drain(reason)) => &["badmin", "hclose", "-C", reason, name],
        (Scheduler::Lsf, Step::Resume) => &["badmin", "hopen", name],
        _ => &[],
    };
    if let [program, arguments @ ..] = change {
        tools.ask(program, arguments, PATIENCE).await?;
    }
    Ok(step)
}

/// A reason that is cut ends in dots, so that the node is not resumed while a fault that was cut off remains.
fn pbs_comment(reason: &str) -> String {
    if reason.len() <= LONGEST_PBS_COMMENT {
        return reason.to_owned();
    }
    format!("{}...", &reason[..reason.floor_char_boundary(LONGEST_PBS_COMMENT - 3)])
}

pub(super) fn slurm_node(shown: &str) -> Option<Node> {
    let field = |name: &str| shown.lines().find_map(|line| line.trim_start().strip_prefix(name));
    let states = field("State=")?.split_whitespace().next()?;
    let is = |state: &str| states.split('+').any(|it| it.starts_with(state));
    // Slurm appends who set the reason and when.
    let reason = field("Reason=").map(|reason| reason.rsplit_once(" [").map_or(reason, |(reason, _)| reason));
    Some(Node {
        drained: is("DRAIN"),
        down: is("DOWN") || is("FAIL"),
        rebooting: is("REBOOT"),
        reason: reason.map(str::to_owned),
    })
}

fn pbs_attribute<'a>(shown: &'a str, name: &str) -> Option<&'a str> {
    shown.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" = "))
}

fn pbs_node(shown: &str) -> Option<Node> {
    let states = pbs_attribute(shown, "state")?;
    let is = |state: &str| states.split(',').any(|it| it.trim() == state);
    // A comment outlives the state that it explained.
    let comment = pbs_attribute(shown, "comment").or(pbs_attribute(shown, "note")).filter(|_| is("offline"));
    Some(Node { drained: is("offline"), down: is("down"), rebooting: false, reason: comment.map(str::to_owned) })
}

fn lsf_node(shown: &str) -> Option<Node> {
    let mut from_header = shown.lines().skip_while(|line| !line.trim_start().starts_with("STATUS"));
    let status = from_header.nth(1)?.split_whitespace().next()?;
    let drained = status == "closed_Adm";
    let comment = shown.lines().find_map(|line| line.trim().strip_prefix("ADMIN ACTION COMMENT:"));
    let reason = comment.filter(|_| drained).map(|comment| comment.trim().trim_matches('"').to_owned());
    Some(Node { drained, down: matches!(status, "unavail" | "unreach"), rebooting: false, reason })
}
