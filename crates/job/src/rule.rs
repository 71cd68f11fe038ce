//! The one rule that says whether a job hangs. `docs/jobs.md` has it in words.

use schemars::JsonSchema;
use serde::Serialize;

use super::missing::Missing;
use super::part::Part;
use super::ranks::{Rank, Stance};
use super::settings::Settings;
use model::report::{Activity, Basis, JobState, OtherProcess, Status};

/// What is the matter with a job as a whole, apart from its QPs and ports. Worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    /// No rank moves.
    Hung,
    /// A rank waits for storage, and moves no bytes.
    WaitsForStorage,
    /// Ranks have waited for long on one that works or sleeps.
    WaitsForRank,
    /// It has traffic or spins, and gets nowhere.
    Livelock,
    /// Part of it has waited for long, and the rest is not shown to.
    HeldUp,
    /// There is no evidence either way.
    Unknown,
    Suspended,
    #[default]
    Ok,
}

impl Condition {
    pub fn status(self) -> Status {
        match self {
            Self::Hung => Status::Critical,
            Self::WaitsForStorage | Self::WaitsForRank | Self::Livelock | Self::HeldUp => Status::Warning,
            Self::Unknown => Status::Unknown,
            Self::Suspended | Self::Ok => Status::Ok,
        }
    }
}

/// All that is known of one job.
pub struct WholeJob<'a> {
    /// Those of the nodes that saw something of it.
    pub parts: Vec<&'a Part<'a>>,
    pub ranks: &'a [Rank<'a>],
    pub missing: &'a Missing<'a>,
    pub has_silent_node: bool,
}

impl WholeJob<'_> {
    pub fn condition(&self, settings: &Settings) -> Condition {
        let count = |test: &dyn Fn(&Rank) -> bool| self.ranks.iter().filter(|rank| test(rank)).count();
        let (held_up, busy) = (count(&|rank| rank.is_held_up()), count(&|rank| rank.is_busy()));
        let is_quiet_somewhere = self.parts.iter().any(|part| part.quiet);
        let is_at_rest = self.is_at_rest(settings);
        // A node that does not answer is a suspect. One that was not asked may hold the rank that works.
        let is_all_asked = self.missing.unseen == 0 || self.has_silent_node;
        // As a job ends, its last picture may well be of ranks that wait for the one that writes the results.
        let has_ended = self.parts.iter().any(|part| part.has_ended());
        let communicates = self.state() == JobState::Communicating;
        let is_wait_telling = is_quiet_somewhere || !communicates && !has_ended;

        if self.state() == JobState::Suspended {
            Condition::Suspended
        } else if count(&|rank| rank.stance == Stance::WaitsForStorage) > 0
            && (is_at_rest || self.has_stalled_on_storage())
        {
            Condition::WaitsForStorage
        } else if is_at_rest && busy == 0 && is_all_asked {
            Condition::Hung
        } else if communicates && self.is_all_in_calls() || self.is_all_spinning() {
            Condition::Livelock
        } else if is_wait_telling && busy > 0 && (held_up >= busy || is_at_rest) {
            Condition::WaitsForRank
        } else if is_quiet_somewhere || is_wait_telling && held_up > 0 && held_up * 2 >= self.ranks.len() {
            Condition::HeldUp
        } else if self.parts.is_empty() || self.parts.iter().any(|part| part.shows_progress()) {
            Condition::Ok
        } else {
            Condition::Unknown
        }
    }

    /// The liveliest state of any node. A job is suspended only if it is so everywhere.
    pub fn state(&self) -> JobState {
        let states = || self.parts.iter().map(|part| part.state());
        match states().min() {
            Some(JobState::Suspended) if states().any(|state| state == JobState::Unknown) => JobState::Unknown,
            state => state.unwrap_or_default(),
        }
    }

    /// Some node has found it quiet, and no other has seen it move for the time that counts.
    fn is_at_rest(&self, settings: &Settings) -> bool {
        let quiet_times = self.parts.iter().filter(|part| part.quiet).map(|part| part.quiet_s());
        let Some(longest_quiet_s) = quiet_times.reduce(f64::max) else { return false };
        // For reports that state no limit. A node that worked until a moment ago may be about to release the others.
        let rest_s = (longest_quiet_s / 2.0).clamp(0.0, settings.quiet_after.0.as_secs_f64());
        self.parts.iter().all(|part| part.at_rest(part.limit_s().unwrap_or(rest_s)))
    }

    /// One rank's own wait for storage has lasted, whatever the others do.
    fn has_stalled_on_storage(&self) -> bool {
        let has_lasted = |rank: &Rank| rank.part.limit_s().is_some() && rank.process.waited_s >= rank.part.limit_s();
        self.ranks.iter().any(|rank| rank.stance == Stance::WaitsForStorage && has_lasted(rank))
    }

    fn is_all_in_calls(&self) -> bool {
        self.ranks.iter().any(Rank::waits_in_communication)
            && self.ranks.iter().all(|rank| matches!(rank.stance, Stance::Waits(_) | Stance::Stopped))
    }

    /// Its traffic has ceased, every rank polls, and the only work is done by the threads that poll.
    fn is_all_spinning(&self) -> bool {
        let only_waits = |rank: &Rank| !rank.process.works && rank.process.activity == Some(Activity::Polling);
        self.parts.iter().all(|part| part.job.is_some_and(|job| job.ceased))
            && self.ranks.iter().any(|rank| rank.process.spins)
            && self.ranks.iter().all(|rank| rank.process.spins || only_waits(rank))
    }

    /// For a hung job: what of it was not seen, or what could set it moving. `None` if the hang is certain.
    pub fn doubt(&self, others: &[(&str, &OtherProcess)]) -> Option<String> {
        let rank_that = |test: &dyn Fn(&Rank) -> bool, what: &str| {
            let Rank { part, process, .. } = self.ranks.iter().find(|rank| test(rank))?;
            let who = process.rank.map_or(format!("process {}", process.pid), |rank| format!("rank {rank}"));
            Some(format!("{who} on {} {what}", part.host()))
        };
        let node_that = |test: &dyn Fn(&Part) -> bool, what: &str| {
            self.parts.iter().find(|part| test(part)).map(|part| format!("on {}, {what}", part.host()))
        };
        let basis = |part: &Part| part.job.and_then(|job| job.basis);
        let of_other = |(host, other): &(&str, &OtherProcess)| {
            let what = if other.works { "still works" } else { "has QPWATCH_KEEP=1" };
            format!("{} (pid {}) on {host} {what}", other.command, other.pid)
        };
        let doubts = [
            rank_that(&|rank| rank.process.keep, "has QPWATCH_KEEP=1"),
            others.first().map(of_other),
            rank_that(&|rank| rank.process.traced, "is under a debugger or a tracer"),
            rank_that(&|rank| rank.stance == Stance::Stopped, "is stopped"),
            self.has_silent_node.then(|| "a node did not answer".into()),
            node_that(&|part| part.blind, "part of the job cannot be seen"),
            node_that(
                &|part| basis(part) == Some(Basis::CallsOnly),
                "its traffic cannot be seen, so this may be one very long transfer",
            ),
            rank_that(
                &|rank| matches!(rank.stance, Stance::Waits(kind) if !kind.communicates()),
                "waits for a GPU, or for something outside the job",
            ),
            node_that(&|part| basis(part) != Some(Basis::Calls), "its silence is the only evidence"),
            rank_that(&|rank| !rank.waits_in_communication(), "is not shown to wait for other ranks"),
            (self.missing.size.is_none() || self.missing.unseen > 0).then(|| "not all of its ranks were seen".into()),
        ];
        doubts.into_iter().flatten().next()
    }
}
