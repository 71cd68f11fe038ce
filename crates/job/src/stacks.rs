//! The groups of ranks as people read them: a line each, or merged into one tree.

use std::fmt::Write;

use super::groups::{self, Group};
use super::verdict::Verdict;
use model::report::position::MOST_FRAMES;
use model::report::text::{self, count, plain};
use model::report::{Activity, CallKind};

/// The largest group is shown, and so many of the smallest.
const SMALLEST_SHOWN: usize = 5;
const FUNCTIONS_IN_A_LINE: usize = 3;
const LONGEST_FUNCTION: usize = 40;
const MOST_RANGES: usize = 8;

/// "511 ranks  MPI_Allreduce  solver.c:88  exchange < step < main". Empty if no stack is known.
pub fn lines(verdict: &Verdict) -> String {
    let groups = &verdict.groups;
    if groups.iter().all(|group| group.position.is_none()) {
        return String::new();
    }
    let first_suspect = verdict.suspects.first().and_then(|suspect| suspect.group);
    let is_shown =
        |place: &usize| *place == 0 || *place + SMALLEST_SHOWN >= groups.len() || Some(*place) == first_suspect;
    let width = groups[0].ranks.to_string().len();
    let row = |place: usize| {
        let group = &groups[place];
        let noun = if group.ranks == 1 { "rank" } else { "ranks" };
        let pointer = if Some(place) == first_suspect { "<- look here first" } else { "" };
        let site = group.site.clone().unwrap_or_default();
        vec![format!("{:>width$} {noun}", group.ranks), what(group), site, callers(group), who(group), pointer.into()]
    };
    let rows: Vec<_> = (0..groups.len()).filter(is_shown).map(row).collect();
    let left_out = groups.len() - rows.len();
    let mut out = text::columns(rows);
    if left_out > 0 {
        let _ = writeln!(out, "and {} (see --stacks)", count(left_out as u64, "more group"));
    }
    out
}

fn what(group: &Group) -> String {
    let is_running = group.position.as_ref().is_some_and(|position| position.kind == CallKind::Running);
    match &group.call {
        Some(call) if group.activity == Activity::Stopped => format!("{call}, stopped"),
        Some(call) => call.clone(),
        None if is_running && group.activity != Activity::Stopped => "(own code)".into(),
        None => format!("({})", groups::verb(group.activity, group.ranks)),
    }
}

/// "exchange < step < main".
fn callers(group: &Group) -> String {
    let frames = group.position.iter().flat_map(|position| &position.frames);
    // Without a line, the site is the innermost function already.
    let repeated = usize::from(frames.clone().next().is_some_and(|frame| frame.line.is_none()));
    let names =
        frames.skip(repeated).take(FUNCTIONS_IN_A_LINE).map(|frame| format!("{:.LONGEST_FUNCTION$}", frame.function));
    names.collect::<Vec<_>>().join(" < ")
}

/// "rank 17 on n003", for a group that is on one host.
fn who(group: &Group) -> String {
    match (&group.host, &group.members[..]) {
        (Some(host), [rank]) => format!("rank {rank} on {host}"),
        (Some(host), members @ [_, ..]) => format!("ranks {} on {host}", ranges(members)),
        _ => String::new(),
    }
}

/// "0-16,18-511".
fn ranges(ranks: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] if first != last => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut ranges: Vec<_> = ranks.chunk_by(|one, next| next - one <= 1).take(MOST_RANGES + 1).map(range).collect();
    ranges.iter_mut().skip(MOST_RANGES).for_each(|last| *last = "...".into());
    ranges.join(",")
}

/// All stacks from the outermost frame inwards, with the ranks on each branch.
pub fn tree(verdict: &Verdict) -> String {
    let with_stacks: Vec<_> = verdict.groups.iter().filter(|group| !group.stack.is_empty()).collect();
    if with_stacks.is_empty() {
        return "No stack is known. They are taken of a parallel job's ranks once a call fails to return.\n".into();
    }
    let mut out = String::new();
    write_branches(&mut out, with_stacks, 0);
    out
}

fn write_branches(out: &mut String, mut groups: Vec<&Group>, depth: usize) {
    let frame_of = |group: &Group| group.stack.iter().rev().nth(depth).cloned();
    // The limit holds for saved reports too, whose stacks may have any depth.
    groups.retain(|group| group.stack.len() > depth && depth <= MOST_FRAMES);
    groups.sort_by_cached_key(|group| frame_of(group));
    let mut branches: Vec<_> = groups.chunk_by(|one, other| frame_of(one) == frame_of(other)).collect();
    let ranks_of = |branch: &[&Group]| branch.iter().map(|group| group.ranks).sum::<u64>();
    branches.sort_by_key(|branch| std::cmp::Reverse(ranks_of(branch)));
    for branch in branches {
        let mut members: Vec<_> = branch.iter().flat_map(|group| group.members.iter().copied()).collect();
        members.sort_unstable();
        let (frame, indent) = (frame_of(branch[0]).unwrap_or_default(), "  ".repeat(depth));
        let _ = writeln!(out, "{indent}{}  [{}: {}]", plain(&frame), count(ranks_of(branch), "rank"), ranges(&members));
        write_branches(out, branch.to_vec(), depth + 1);
    }
}
