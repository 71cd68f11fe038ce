//! How a job ended, from the ends of its ranks on all nodes. `docs/ends.md` has the rule in words.

use std::collections::HashSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::part::Part;
use super::record::Outcome;
use super::summary::Stall;
use super::unreachable::is_of_a_path;
use model::report::{EventKind, RankEnd, Status};

/// How far apart the clocks of two nodes are taken to be.
pub const CLOCKS_APART_S: f64 = 0.25;
/// A launcher or a scheduler takes up to this long to end all ranks.
const TO_END_ALL_S: f64 = 120.0;
/// A rank that meets an error of the network ends within this long of the QP's last sample.
const TO_DIE_S: f64 = 15.0;
const MOST_LISTED: usize = 1000;

const REQUESTS_TO_END: [&str; 3] = ["SIGTERM", "SIGINT", "SIGHUP"];
/// What a shell, and many programs, exit with after SIGTERM and SIGINT.
const CODES_AFTER_A_REQUEST: [u8; 2] = [143, 130];
/// No rank gets these because another has ended.
const CRASHES: [&str; 4] = ["SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EndKind {
    Normal,
    Exit,
    Signal,
    OutOfMemory,
    Transport,
    Cancelled,
    Unknown,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct End {
    pub kind: EndKind,
    /// Of the first abnormal end. Null for a cancelled job, and where several came too close together to be ranked.
    pub rank: Option<u32>,
    pub host: Option<String>,
    #[schemars(with = "Option<String>")]
    pub at: Option<Timestamp>,
    /// The ranks that may have been first, up to 1,000.
    pub first: Vec<HostEnd>,
    /// How many others were then ended by the launcher, and how many failed.
    pub killed: u64,
    pub failed: u64,
    /// Some ranks were not seen to end: they still run, or their watcher was ended first.
    pub is_partial: bool,
    /// The summaries are of a version that records ends.
    #[serde(skip)]
    pub is_recorded: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct HostEnd {
    pub host: String,
    #[serde(flatten)]
    pub end: RankEnd,
}

impl End {
    pub fn status(&self) -> Status {
        match self.kind {
            EndKind::Transport => Status::Critical,
            EndKind::Exit | EndKind::Signal | EndKind::OutOfMemory => Status::Warning,
            EndKind::Unknown if self.at.is_some() => Status::Unknown,
            EndKind::Normal | EndKind::Cancelled | EndKind::Unknown => Status::Ok,
        }
    }

    pub fn is_death(&self) -> bool {
        self.status() >= Status::Warning
    }

    /// A QP whose peer has ended stalls too.
    pub fn is_cause_of(&self, stall: &Stall) -> bool {
        let began_later = |at: Timestamp| seconds_from(at, stall.since) > -2.0;
        let ends_ranks = self.kind == EndKind::Cancelled || self.status() == Status::Warning;
        ends_ranks && stall.qp_num.is_some() && self.at.is_some_and(began_later)
    }
}

fn seconds_from(earlier: Timestamp, later: Timestamp) -> f64 {
    later.duration_since(earlier).as_secs_f64()
}

type Ended<'a> = (&'a Part<'a>, &'a RankEnd);

fn was_asked_to_end(end: &RankEnd) -> bool {
    end.has_signal(&REQUESTS_TO_END) || end.exit_code.is_some_and(|code| CODES_AFTER_A_REQUEST.contains(&code))
}

fn was_killed(end: &RankEnd) -> bool {
    end.has_signal(&["SIGKILL"]) && !end.out_of_memory
}

/// The stalls in which a rank waited for the network until it ended.
pub fn last_stalls<'a>(stalls: impl Iterator<Item = &'a Stall>, end: &RankEnd) -> impl Iterator<Item = &'a Stall> {
    stalls.filter(|stall| {
        let before_the_end_s = seconds_from(stall.since, end.at);
        let lasted_until_then = before_the_end_s > 0.0 && before_the_end_s - stall.stalled_s <= TO_DIE_S;
        stall.pid == Some(end.pid) && stall.kind != EventKind::Unpolled && is_of_a_path(stall) && lasted_until_then
    })
}

/// Of the ends that are too close to the earliest to be ranked, those that may have caused the others.
fn first_ends<'a>(abnormal: &[Ended<'a>]) -> Vec<Ended<'a>> {
    let Some(&(first_part, first)) = abnormal.first() else { return Vec::new() };
    let is_together = |(part, end): &&Ended| {
        let clocks = if part.host() == first_part.host() { 0.0 } else { CLOCKS_APART_S };
        seconds_from(first.at, end.at) <= end.precision_s + clocks
    };
    let together: Vec<_> = abnormal.iter().filter(is_together).copied().collect();
    let is_lone_kill = together.iter().filter(|(_, end)| was_killed(end)).count() == 1;
    let likeliest_first: [&dyn Fn(&RankEnd) -> bool; 4] = [
        &|end| end.out_of_memory,
        &|end| end.has_signal(&CRASHES),
        &|end| !was_asked_to_end(end) && (is_lone_kill || !was_killed(end)),
        &|_| true,
    ];
    let matching = |test: &&dyn Fn(&RankEnd) -> bool| together.iter().filter(|(_, end)| test(end)).copied().collect();
    likeliest_first.iter().map(matching).find(|ends: &Vec<_>| !ends.is_empty()).unwrap_or_default()
}

fn kind(abnormal: &[Ended], first: &[Ended], outcome: Option<Outcome>) -> EndKind {
    let (earliest, cause) = (abnormal[0].1, first[0].1);
    let is_of_the_network = |(part, end): &Ended| {
        end.may_follow_an_error() && (end.failed_qps > 0 || last_stalls(part.stalls.iter(), end).next().is_some())
    };
    let is_all_at_once = abnormal.last().is_some_and(|(_, last)| seconds_from(earliest.at, last.at) <= TO_END_ALL_S);
    match outcome {
        _ if cause.out_of_memory => EndKind::OutOfMemory,
        _ if cause.has_signal(&CRASHES) => EndKind::Signal,
        _ if was_asked_to_end(earliest) => EndKind::Cancelled,
        Some(Outcome::Cancelled) if is_all_at_once => EndKind::Cancelled,
        _ if first.iter().any(is_of_the_network) => EndKind::Transport,
        None if first.len() > 1 && first.iter().all(|(_, end)| was_killed(end) || was_asked_to_end(end)) => {
            EndKind::Cancelled
        }
        _ if cause.signal.is_some() => EndKind::Signal,
        _ if cause.exit_code.is_some() => EndKind::Exit,
        _ => EndKind::Unknown,
    }
}

/// Whether some rank's end was not seen, or came no later than `at` and has no status.
fn may_have_lost_a_rank(parts: &[Part], ends: &[Ended], at: Option<Timestamp>) -> bool {
    let size = parts.iter().filter_map(|part| part.job?.size).max().unwrap_or_default();
    let numbers: HashSet<_> = ends.iter().filter_map(|(_, end)| end.rank).collect();
    numbers.len() < size as usize || ends.iter().any(|(_, end)| !end.is_known() && Some(end.at) <= at)
}

/// Every part has a summary. `outcome` is the scheduler's word, while it remembers the job.
pub fn find<'a>(parts: &'a [Part<'a>], outcome: Option<Outcome>) -> End {
    let recorded = |part: &'a Part<'a>| part.report.summary.as_ref()?.ends.as_deref();
    let mut ends: Vec<Ended> =
        parts.iter().flat_map(|part| recorded(part).into_iter().flatten().map(move |end| (part, end))).collect();
    // A process without a rank is then a helper, which is killed when the job is over.
    if ends.iter().any(|(_, end)| end.rank.is_some()) {
        ends.retain(|(_, end)| end.rank.is_some());
    }
    ends.sort_by_key(|(_, end)| end.at);
    let has_known_failure = ends.iter().any(|(_, end)| end.is_known() && !end.is_normal());
    let is_abnormal = |(_, end): &Ended| !end.is_normal() && (end.is_known() || !has_known_failure);
    let abnormal: Vec<_> = ends.iter().copied().filter(is_abnormal).collect();
    let is_partial =
        parts.iter().any(|part| part.report.summary.as_ref().is_some_and(|it| it.lacks_an_end(&part.ranks)));

    let mut first = first_ends(&abnormal);
    let kind = match outcome {
        _ if !first.is_empty() => kind(&abnormal, &first, outcome),
        _ if !ends.is_empty() && !is_partial => EndKind::Normal,
        Some(Outcome::Cancelled) => EndKind::Cancelled,
        _ => EndKind::Unknown,
    };
    let at = first.first().map(|(_, end)| end.at);
    if kind == EndKind::Cancelled {
        first.clear();
    }
    // A launcher ends the other ranks in the same way when one has died.
    let is_in_doubt = kind == EndKind::Cancelled && outcome != Some(Outcome::Cancelled);
    let kind = if is_in_doubt && may_have_lost_a_rank(parts, &ends, at) { EndKind::Unknown } else { kind };
    let is_later = |end: &&RankEnd| {
        at.is_some_and(|at| seconds_from(at, end.at) <= TO_END_ALL_S)
            && !first.iter().any(|(_, it)| std::ptr::eq(*it, *end))
    };
    let later = abnormal
        .iter()
        .map(|(_, end)| *end)
        .filter(|end| end.is_known() && first.len() <= MOST_LISTED)
        .filter(is_later);
    let (killed, failed): (Vec<_>, Vec<_>) = later.partition(|end| was_asked_to_end(end) || was_killed(end));
    let only = if let [only] = first[..] { Some(only) } else { None };
    End {
        kind,
        rank: only.and_then(|(_, end)| end.rank),
        host: only.map(|(part, _)| part.host().into()),
        at,
        killed: killed.len() as u64,
        failed: failed.len() as u64,
        first: first
            .iter()
            .take(MOST_LISTED)
            .map(|(part, end)| HostEnd { host: part.host().into(), end: (*end).clone() })
            .collect(),
        is_partial,
        is_recorded: parts.iter().any(|part| recorded(part).is_some()),
    }
}
