//! A job's verdict as people read it: one screen, however many nodes it has.

use std::fmt::Write;

use super::end::{End, EndKind};
use super::rule::Condition;
use super::summary::ActionTaken;
use super::verdict::{HostStall, Task, Verdict};
use super::{groups, print_end, stacks, unreachable};
use model::report::text::{self, count, or_dash};
use model::report::{Activity, JobState, Status};
use model::units::Span;

/// Rows in each list.
const ROWS: usize = 5;

/// The job and what is the matter with it, such as "job 7 has been hung for 6 min".
pub fn finding(verdict: &Verdict) -> String {
    let tense = |now: &'static str, then: &'static str| if verdict.ended { then } else { now };
    let stuck = count(verdict.stuck, "stuck QP");
    let lasted = verdict.waited_s.map_or(String::new(), |seconds| format!(" for {}", Span::of(seconds.round())));
    let hung = format!("{}{lasted}", tense("has been hung", "was hung"));
    let waited = format!("{}{lasted}", tense("has waited", "had waited"));
    let end = verdict.end.as_ref().and_then(print_end::finding);
    let name = verdict.name.as_ref().map_or("the job".into(), |job| format!("job {job}"));
    let is_told_by_its_end =
        |end: &End| end.kind == EndKind::Transport || end.is_death() && !verdict.hung && verdict.stuck == 0;
    if let Some(end) = end.as_ref().filter(|_| verdict.end.as_ref().is_some_and(is_told_by_its_end)) {
        return format!("{name} {end}");
    }
    let finding = match verdict.state {
        _ if verdict.hung && verdict.stuck > 0 => format!("{hung}, with {stuck}"),
        _ if verdict.hung => hung,
        _ if verdict.stuck > 0 => format!("{} {stuck}", tense("has", "had")),
        _ if verdict.condition == Condition::WaitsForStorage => format!("{waited} on storage that moves no data"),
        _ if verdict.condition == Condition::WaitsForRank => format!("{waited} on {}", awaited_rank(verdict)),
        JobState::Communicating if verdict.condition == Condition::Livelock => {
            format!(
                "{} traffic, but no call has returned{lasted}: a livelock, or one long transfer",
                tense("has", "had")
            )
        }
        _ if verdict.condition == Condition::Livelock => {
            format!("{} no traffic, while every rank polls and spins: a livelock", tense("has", "had"))
        }
        _ if verdict.since.is_some() => format!("{} in part, and may be hung", tense("has stalled", "had stalled")),
        _ if verdict.status >= Status::Warning => format!("{} a port with a fault, named below", tense("has", "had")),
        _ if let Some(reason) = &verdict.reason => reason.clone(),
        _ if verdict.nodes == 0 => "could not be examined".into(),
        _ if verdict.ranks == 0 => "has no rank that could be seen".into(),
        _ if verdict.condition == Condition::Unknown => "shows neither progress nor a hang".into(),
        _ if verdict.ended => "showed no lasting stall".into(),
        JobState::Unknown => "shows no stall".into(),
        state => format!("is {state}"),
    };
    let since = verdict.since.map_or(String::new(), |since| format!(" (since {since:.0})"));
    let then = end.map_or(String::new(), |end| format!(", and {end}"));
    format!("{name} {finding}{since}{then}")
}

/// "rank 3, which is still computing".
fn awaited_rank(verdict: &Verdict) -> String {
    let named = verdict.suspects.first().and_then(|it| Some((it.rank?, verdict.groups.get(it.group?)?.activity)));
    let is = if verdict.ended { "was" } else { "is" };
    match named {
        Some((rank, Activity::Computing)) => format!("rank {rank}, which {is} still computing"),
        Some((rank, Activity::Io)) => format!("rank {rank}, which {is} still doing file I/O"),
        Some((rank, _)) => format!("rank {rank}, which {is} working or asleep"),
        None => format!("a rank that {is} working or asleep"),
    }
}

fn headline(verdict: &Verdict) -> String {
    let finding = match verdict.tasks.first() {
        None => finding(verdict),
        Some(worst) if worst.status != Status::Ok => worst.text.clone(),
        Some(_) => format!("no task of job {} has a lasting stall", or_dash(verdict.name.as_ref())),
    };
    let unseen = match verdict.silent.len() as u64 {
        _ if verdict.complete || verdict.reason.is_some() => String::new(),
        0 if verdict.condition == Condition::Unknown => String::new(),
        0 => "; not all of it could be seen".into(),
        silent => format!("; nothing came from {}", count(silent, "node")),
    };
    format!("{}: {finding}{unseen}", verdict.status.to_string().to_uppercase())
}

/// "40 tasks: 2 critical (7_3, 7_9), 38 ok".
fn tasks(tasks: &[Task]) -> String {
    let alike = |tasks: &[Task]| {
        let status = tasks[0].status;
        if status == Status::Ok {
            return format!("{} {status}", tasks.len());
        }
        let names = tasks.iter().take(ROWS).map(|task| or_dash(task.job_alias.as_ref().or(task.job.as_ref())));
        let names: Vec<_> = names.chain((tasks.len() > ROWS).then(|| "...".into())).collect();
        format!("{} {status} ({})", tasks.len(), names.join(", "))
    };
    let by_status: Vec<_> = tasks.chunk_by(|one, other| one.status == other.status).map(alike).collect();
    format!("{}: {}", count(tasks.len() as u64, "task"), by_status.join(", "))
}

/// In the verdict on an array, ranks of different tasks have the same numbers.
fn place(host: &str, task: Option<&String>) -> String {
    task.map_or(host.into(), |task| format!("{host} ({task})"))
}

/// A stall's victim is easily taken for its cause, and a deadlock for a fault of the fabric.
fn advice(verdict: &Verdict) -> Option<&'static str> {
    let has_stalled_qp = verdict.stalls.iter().any(|it| it.stall.path.is_some() || it.stall.qp_num.is_some());
    let has_stacks = verdict.groups.iter().any(|group| group.position.is_some());
    Some(match verdict.groups.len() {
        _ if !verdict.suspects.is_empty() || verdict.since.is_none() => return None,
        _ if verdict.end.as_ref().is_some_and(End::is_death) => return None,
        _ if has_stalled_qp || verdict.stuck > 0 => {
            "No node or rank stands out. A stalled QP is often the victim: try `qpwatch fabric errors`."
        }
        1 if has_stacks && verdict.hung => {
            "All ranks wait in the same call, so none stands out: check its arguments, and the order of sends and receives."
        }
        _ if has_stacks => "No rank stands out: compare the calls above, or see --stacks.",
        _ => "No node or rank stands out, and no QP is stalled.",
    })
}

/// `with_tree` puts all stacks in place of a line for each group.
pub fn verdict(verdict: &Verdict, with_tree: bool) -> String {
    let mut out = format!("{}\n", text::plain(&headline(verdict)));
    if !verdict.tasks.is_empty() {
        let _ = writeln!(out, "{}", text::plain(&tasks(&verdict.tasks)));
    }
    for line in verdict.end.iter().flat_map(|end| print_end::lines(verdict, end)) {
        let _ = writeln!(out, "{}", text::plain(&line));
    }
    if verdict.nodes > 0 && verdict.reason.is_none() {
        let watched = verdict.watched.map(|share| format!(", watched for at least {:.0}% of its time", share * 100.0));
        let when = if verdict.ended { "; at the end " } else { ": " };
        let stacks = if with_tree { stacks::tree(verdict) } else { stacks::lines(verdict) };
        let doing = (!verdict.groups.is_empty() && stacks.is_empty())
            .then(|| format!("{when}{}", groups::describe(&verdict.groups)));
        let (ranks, nodes) = (count(verdict.ranks, "rank"), count(verdict.nodes, "node"));
        let line = format!("{ranks} on {nodes}{}{}", watched.unwrap_or_default(), doing.unwrap_or_default());
        let _ = write!(out, "{}\n{}{stacks}", text::plain(&line), if stacks.is_empty() { "" } else { "\n" });
    }
    let suspects = verdict.suspects.iter();
    let suspects = suspects
        .map(|it| vec![place(&it.host, it.task.as_ref()), or_dash(it.rank), or_dash(it.pid), it.reason.clone()]);
    list(&mut out, &["SUSPECT", "RANK", "PID", "WHY"], suspects, 0);
    if let Some(advice) = advice(verdict) {
        let _ = writeln!(out, "\n{advice}");
    }
    let mut paths = Vec::new();
    for path in verdict.stalls.iter().filter_map(broken_path) {
        if !paths.contains(&path) {
            paths.push(path);
        }
    }
    if !paths.is_empty() {
        out.push('\n');
    }
    paths.iter().take(ROWS).for_each(|path| _ = writeln!(out, "{}", text::plain(path)));
    more(&mut out, paths.len().saturating_sub(ROWS) as u64);
    let header = ["HOST", "RANK", "QP", "DEVICE", "STALL", "SINCE", "FOR", "CAUSE", "END"];
    list(&mut out, &header, verdict.stalls.iter().map(stall_row), verdict.stalls_omitted);
    let doubt =
        verdict.doubt.iter().filter(|_| !verdict.ended).map(|doubt| format!("The hang is not certain: {doubt}."));
    let action = |it: &ActionTaken| format!("{:.0} action {} on {}: {}", it.at, it.name, it.event, it.outcome);
    let remarks: Vec<_> = doubt.chain(verdict.actions.iter().take(ROWS).map(action)).collect();
    if !verdict.notes.is_empty() || !remarks.is_empty() {
        out.push('\n');
    }
    remarks.iter().for_each(|remark| _ = writeln!(out, "{}", text::plain(remark)));
    for note in verdict.notes.iter().take(3) {
        let _ = writeln!(out, "{}", text::plain(note));
    }
    more(&mut out, verdict.notes.len().saturating_sub(3) as u64);
    out
}

/// "rank 12 on n003 cannot reach n017, port mlx5_2:1".
fn broken_path(HostStall { host, stall, peer_host, peer_port, .. }: &HostStall) -> Option<String> {
    let peer = peer_host.clone().or(stall.peer.has_address().then(|| stall.peer.to_string()))?;
    let port = peer_port.as_ref().map_or(String::new(), |port| format!(", port {port}"));
    let rank = stall.rank.map_or(String::new(), |rank| format!("rank {rank} on "));
    let verb = match stall {
        _ if stall.recovered() => return None,
        _ if !unreachable::is_of_a_path(stall) => "waits for a free receive buffer on",
        _ if unreachable::is_firm(stall) => "cannot reach",
        _ => "may not reach",
    };
    Some(format!("{rank}{host} {verb} {peer}{port}"))
}

fn stall_row(HostStall { host, task, stall, .. }: &HostStall) -> Vec<String> {
    vec![
        place(host, task.as_ref()),
        or_dash(stall.rank),
        or_dash(stall.qp_num),
        or_dash(stall.device.as_ref()),
        stall.kind.to_string(),
        format!("{:.0}", stall.since),
        Span::of(stall.stalled_s.round()).to_string(),
        or_dash(stall.cause),
        or_dash(stall.outcome),
    ]
}

fn list(out: &mut String, header: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>, omitted: u64) {
    let length = rows.len();
    if length > 0 {
        let _ = write!(out, "\n{}", text::table(header, rows.take(ROWS)));
        more(out, omitted.saturating_add(length.saturating_sub(ROWS) as u64));
    }
}

fn more(out: &mut String, number: u64) {
    if number > 0 {
        let _ = writeln!(out, "and {number} more (see --json)");
    }
}
