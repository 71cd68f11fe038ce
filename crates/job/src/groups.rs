//! A job's ranks, grouped by what they do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use model::report::Activity;

/// How many groups a line names.
const MOST_NAMED: usize = 5;

/// The ranks that do one thing in one library.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Group {
    pub activity: Activity,
    pub library: Option<String>,
    pub ranks: u64,
}

/// Largest first. A rank that nobody had reason to look at is in no group.
pub fn count<'a>(ranks: impl Iterator<Item = (Option<Activity>, Option<&'a str>)>) -> Vec<Group> {
    let mut counts = BTreeMap::new();
    for (activity, library) in ranks {
        if let Some(activity) = activity {
            *counts.entry((activity, library)).or_insert(0) += 1;
        }
    }
    let mut groups = Vec::new();
    for ((activity, library), ranks) in counts {
        groups.push(Group { activity, library: library.map(String::from), ranks });
    }
    groups.sort_by_key(|group| Reverse(group.ranks));
    groups
}

/// Adds the ranks of other groups, and keeps the largest first.
pub fn add(groups: &mut Vec<Group>, others: Vec<Group>) {
    for other in others {
        match groups.iter_mut().find(|group| group.activity == other.activity && group.library == other.library) {
            Some(group) => group.ranks += other.ranks,
            None => groups.push(other),
        }
    }
    groups.sort_by_key(|group| Reverse(group.ranks));
}

pub fn verb(activity: Activity, ranks: u64) -> &'static str {
    let (one, many) = match activity {
        Activity::Polling => ("polls", "poll"),
        Activity::Computing => ("computes", "compute"),
        Activity::Gpu => ("is on the GPU", "are on the GPU"),
        Activity::Io => ("does file I/O", "do file I/O"),
        Activity::Blocked => ("is blocked in the kernel", "are blocked in the kernel"),
        Activity::Sleeping => ("sleeps", "sleep"),
        Activity::Stopped => ("is stopped", "are stopped"),
        Activity::Unknown => ("could not be sampled", "could not be sampled"),
    };
    if ranks == 1 { one } else { many }
}

/// "510 poll".
pub fn doing(activity: Activity, ranks: u64) -> String {
    format!("{ranks} {}", verb(activity, ranks))
}

/// "510 poll in libucp, 1 sleeps, 1 is stopped".
pub fn describe(groups: &[Group]) -> String {
    let group = |group: &Group| {
        let library = group.library.as_ref().map_or(String::new(), |library| format!(" in {library:.40}"));
        doing(group.activity, group.ranks) + &library
    };
    let rest: u64 = groups.iter().skip(MOST_NAMED).map(|group| group.ranks).sum();
    let rest = (rest > 0).then(|| format!("{rest} more"));
    groups.iter().take(MOST_NAMED).map(group).chain(rest).collect::<Vec<_>>().join(", ")
}
