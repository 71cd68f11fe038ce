//! A job's end as people read it.

use super::end::{End, EndKind, HostEnd, last_stalls};
use super::unreachable::is_firm;
use super::verdict::Verdict;
use model::report::text::count;
use model::units::Span;

const MOST_NAMED: usize = 3;

/// The end of a sentence that begins with the job, if the end is known.
pub fn finding(end: &End) -> Option<String> {
    let at = end.at.map_or(String::new(), |at| format!(" at {at:.0}"));
    let died = if end.is_partial && end.killed + end.failed == 0 { "lost a rank" } else { "died" };
    Some(match end.kind {
        EndKind::Transport => format!("died{at} of a network fault"),
        EndKind::OutOfMemory => format!("ran out of memory{at}"),
        EndKind::Signal => format!("{died}{at}, by {}", end.first.first()?.end.how()),
        EndKind::Exit => format!("failed{at}, with {}", end.first.first()?.end.how()),
        EndKind::Cancelled => format!("was cancelled or reached its time limit{at}"),
        EndKind::Normal => "ended normally".into(),
        EndKind::Unknown => format!("ended at {:.0}, and how is unknown", end.at?),
    })
}

fn who(HostEnd { host, end }: &HostEnd) -> String {
    end.rank.map_or(format!("process {} on {host}", end.pid), |rank| format!("rank {rank} on {host}"))
}

/// ", after 8 s with no answer from n017, port mlx5_2:1".
fn last_wait(verdict: &Verdict, HostEnd { host, end }: &HostEnd) -> String {
    let on_its_node = || verdict.stalls.iter().filter(|it| it.host == *host);
    let is_last = |stall| last_stalls(std::iter::once(stall), end).next().is_some();
    let stalls: Vec<_> = on_its_node().filter(|it| is_last(&it.stall)).collect();
    let Some(longest) = stalls.iter().map(|it| end.at.duration_since(it.stall.since).as_secs_f64()).reduce(f64::max)
    else {
        return if end.failed_qps > 0 { ", as a QP on its adapter ran out of retries".into() } else { String::new() };
    };
    let is_the_silent_one = |it: &&&super::verdict::HostStall| {
        it.peer_host.is_some() && (it.peer_host == verdict.unreachable || stalls.len() == 1 || is_firm(&it.stall))
    };
    let peer = stalls.iter().find(is_the_silent_one).map_or("a peer".into(), |it| {
        let port = it.peer_port.as_ref().map_or(String::new(), |port| format!(", port {port}"));
        format!("{}{port}", it.peer_host.as_deref().unwrap_or_default())
    });
    format!(", after {} with no answer from {peer}", Span::of(longest.round()))
}

/// Who ended first, and what became of the others.
pub fn lines(verdict: &Verdict, end: &End) -> Vec<String> {
    let mut lines = Vec::new();
    let wait = |first: &HostEnd| if end.kind == EndKind::Transport { last_wait(verdict, first) } else { String::new() };
    let last_call = |first: &HostEnd| {
        let group =
            verdict.groups.iter().find(|group| first.end.rank.is_some_and(|rank| group.members.contains(&rank)));
        group.and_then(|group| group.place()).map_or(String::new(), |place| format!("; it was last seen in {place}"))
    };
    let told = |first: &HostEnd, verb: &str| {
        format!("{} {verb} ({}){}{}", who(first), first.end.how(), wait(first), last_call(first))
    };
    match &end.first[..] {
        [] => {}
        [only] => lines.push(told(only, "ended first")),
        several => {
            lines.push(format!(
                "{} ended too close together to tell which was first:",
                count(several.len() as u64, "rank")
            ));
            lines.extend(several.iter().take(MOST_NAMED).map(|first| format!("  {}", told(first, "ended"))));
        }
    }
    if end.is_death() {
        let others = |number| count(number, "other rank");
        let was = if end.killed == 1 { "was" } else { "were" };
        lines.extend((end.killed > 0).then(|| format!("{} {was} then ended by the launcher", others(end.killed))));
        lines.extend((end.failed > 0).then(|| format!("{} failed later", others(end.failed))));
    }
    if end.kind == EndKind::Transport && verdict.unreachable.is_none() {
        let knows_peers = verdict.stalls.iter().any(|it| it.stall.peer.has_address());
        let remedy = if knows_peers {
            "try `qpwatch fabric errors`"
        } else {
            "QPWATCH_PEERS=1 lets the bridge learn each QP's peer"
        };
        lines.push(format!("which side is at fault is unknown: {remedy}"));
    }
    lines
}
