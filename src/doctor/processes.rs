//! The processes that run now, and what keeps any of them from being seen.

use super::{Check, Facts, rollout};
use model::report::text::{count, plain};
use model::report::{Finding, Process, Visibility};

pub const RUN: &str = "start the job as `qpwatch run -- COMMAND` (after srun or mpirun), which works with any UCX";

/// Named in one check; the rest are counted.
const MAX_NAMED: usize = 3;

pub fn checks(facts: &Facts) -> Vec<Check> {
    let all = &facts.report.processes;
    let with = |visibility| all.iter().filter(move |process| process.visibility == visibility);
    let summary = match all.len() as u64 {
        0 if facts.uid == 0 => "no UCX or RDMA process is running".into(),
        0 => "no UCX or RDMA process of yours runs now".into(),
        total => format!("found {}, {} observed", count(total, "process"), with(Visibility::Observed).count()),
    };
    let mut checks = vec![Check::ok("processes", summary)];
    for visibility in <Visibility as strum::IntoEnumIterator>::iter() {
        // A rank on TCP or shared memory has no queues to miss.
        let is_of_note = |process: &&Process| visibility == Visibility::Stale || process.hides_queues();
        let processes: Vec<_> = with(visibility).filter(is_of_note).collect();
        let Some(first) = processes.first() else { continue };
        let (trouble, remedy) = match visibility {
            Visibility::Observed => continue,
            Visibility::NoVfs => no_vfs(facts),
            Visibility::Unresponsive => (
                "the VFS does not answer, as when its process is stopped or hung",
                format!(
                    "look at it with `ps -L -o tid,stat,wchan:30 {}`; `kill -CONT` continues a stopped one",
                    first.pid
                ),
            ),
            Visibility::Denied => ("the VFS may not be read", denied_remedy(facts)),
            Visibility::Stale => (
                "the process is dead, and its mount is left",
                format!("`umount -l` its directory, usually /tmp/ucx/{}", first.pid),
            ),
            Visibility::NoUcx => (
                "its QPs cannot be read, so only the kernel's view of them and the job's state are seen",
                "`qpwatch check --job ID` still tells whether the job is quiet".into(),
            ),
            Visibility::OptedOut => {
                ("not read, on request", "unset QPWATCH_DISABLE, or change the exclusions in [watch]".into())
            }
        };
        let reason = first.reason.as_ref().filter(|_| matches!(visibility, Visibility::Denied | Visibility::NoUcx));
        let reason = reason.map(|reason| format!(" ({})", plain(reason))).unwrap_or_default();
        let check = Check::blind(visibility.into(), format!("{}: {trouble}{reason}", names(&processes)), remedy);
        checks.push(match visibility {
            Visibility::Stale | Visibility::NoUcx | Visibility::OptedOut => check.excused("no fault"),
            _ if facts.accepted.contains(&visibility) => check.excused("accepted in [watch]"),
            _ => check,
        });
    }
    let unsearched =
        |spot: &Finding| Check::blind("search", plain(&spot.text), spot.remedy.clone().unwrap_or_default());
    checks.extend(facts.blind_spots.iter().map(unsearched));
    checks
}

/// The trouble and the remedy, for when no other check explains it.
fn no_vfs(facts: &Facts) -> (&'static str, String) {
    if facts.slurm.as_ref().and_then(rollout::check).is_some() {
        let trouble = "UCX runs without the bridge: outside Slurm, in a container, or linked statically";
        return (trouble, RUN.into());
    }
    let trouble = match facts.willing.is_empty() {
        true => "UCX publishes no queues: it was built without FUSE, or has its VFS turned off",
        false => "UCX runs, but publishes no queues",
    };
    (trouble, remedy(facts))
}

fn denied_remedy(facts: &Facts) -> String {
    match facts.uid {
        0 => "`qpwatch check` gives each process's reason".into(),
        _ => "run qpwatch as root, or as the job's user".into(),
    }
}

/// How to make any UCX publish.
pub fn remedy(facts: &Facts) -> String {
    if facts.uid == 0 { format!("{}; or {RUN}", rollout::TURN_ON) } else { RUN.into() }
}

/// "lmp (41), lmp (42), lmp (43) and 5 more".
pub fn names(processes: &[&Process]) -> String {
    let name = |process: &&Process| match &process.command {
        Some(command) => format!("{} ({})", plain(command), process.pid),
        None => format!("process {}", process.pid),
    };
    let named = processes.iter().take(MAX_NAMED).map(name).collect::<Vec<_>>().join(", ");
    match processes.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
