//! What one node remembers of one job. It reads like a report, with the job's history added.

mod hang;
mod observe;
pub(super) mod stored;

use std::collections::HashSet;
use std::fmt::Write;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::hang::{ActionTaken, Hang};
use super::groups::{self, Member};
use model::report::{
    Activity, Cause, Event, EventKind, Job, Peer, Port, Process, RankEnd, SCHEMA, Visibility, Workload, text,
};
use model::units::{Pid, QpNum, Span};

/// The version of the stored format.
pub const VERSION: u32 = 1;
const MOST_STALLS: usize = 200;
const MOST_PROCESSES: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "stored::Summary", into = "stored::Summary")]
pub struct Summary {
    pub schema: u32,
    pub host: String,
    /// When it was last brought up to date.
    pub time: Timestamp,
    pub summary: History,
    /// The job's state when its ranks were last seen together.
    pub jobs: Vec<Job>,
    /// Its processes at that moment.
    pub processes: Vec<Process>,
    /// The node's ports at the end, with what grew since the prolog.
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "stored::History")]
pub struct History {
    pub version: u32,
    pub owner: Workload,
    /// How many summaries of the job this node had left before.
    pub run: u32,
    /// For a heterogeneous job: the raw id of the component whose epilog left the summary.
    pub component: Option<String>,
    /// All the nodes of the job, or of that component, as the scheduler lists them.
    pub nodes: Option<String>,
    pub started: Timestamp,
    /// Set by the epilog.
    pub ended: Option<Timestamp>,
    /// When `jobs` and `processes` were taken.
    pub last_seen: Option<Timestamp>,
    /// For how long at least one of its processes was observed.
    pub watched_s: f64,
    pub stalls: Vec<Stall>,
    /// Stalls beyond the limit, which are only counted.
    pub stalls_omitted: u64,
    /// Why part of the job may be missing from this summary.
    pub gap: Option<String>,
    /// How its processes ended, in order. `None` in a summary from before that was recorded.
    pub ends: Option<Vec<RankEnd>>,
    /// A hang that has not been seen to end.
    pub hang: Option<Hang>,
    pub actions: Vec<ActionTaken>,
}

/// A QP that stalled, a process that did not answer, or a silence of the whole job.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Stall {
    /// The event that reported it.
    pub kind: EventKind,
    /// The QP's id in that event.
    pub id: Option<String>,
    pub pid: Option<Pid>,
    pub rank: Option<u32>,
    pub qp_num: Option<QpNum>,
    pub device: Option<String>,
    pub path: Option<String>,
    #[schemars(with = "String")]
    pub since: Timestamp,
    pub stalled_s: f64,
    pub cause: Option<Cause>,
    pub activity: Option<Activity>,
    /// The event that ended it; null while it lasts, or if its end was not seen.
    pub outcome: Option<EventKind>,
    #[serde(flatten)]
    pub peer: Peer,
}

/// The daemon's answer to `{"op": "summary"}`.
#[derive(Default, Serialize, Deserialize)]
pub struct Remembered {
    pub summaries: Vec<Summary>,
}

impl History {
    /// Whether it records ends, and has none for one of these processes.
    pub fn lacks_an_end(&self, processes: &[&Process]) -> bool {
        let Some(ends) = self.ends.as_ref().filter(|ends| ends.len() < MOST_PROCESSES) else { return false };
        let ended: HashSet<_> = ends.iter().map(|end| end.pid).collect();
        processes.iter().any(|process| process.visibility != Visibility::OptedOut && !ended.contains(&process.pid))
    }

    /// The share of the job's time for which the node watched it, to two decimals.
    /// `now` stands in for an end that no epilog has set.
    pub fn watched_share(&self, now: Timestamp) -> f64 {
        let length_s = self.ended.unwrap_or(now).duration_since(self.started).as_secs_f64();
        let share = (self.watched_s / length_s.max(0.1)).clamp(0.0, 1.0);
        (share * 100.0).round() / 100.0
    }
}

impl Stall {
    pub fn recovered(&self) -> bool {
        self.outcome.is_some_and(EventKind::is_recovery)
    }

    fn is_open_silence(&self) -> bool {
        self.kind == EventKind::Quiet && self.outcome.is_none()
    }

    fn last_until(&mut self, time: Timestamp) {
        self.stalled_s = self.stalled_s.max(tenths(time.duration_since(self.since).as_secs_f64()));
    }
}

/// The counters of a port that grew, if any did.
pub fn port_growth(port: &Port) -> Option<String> {
    let grown = port.growth.iter().filter(|(_, growth)| **growth > 0);
    let grown: Vec<_> = grown.map(|(counter, growth)| format!("{counter} +{growth}")).collect();
    (!grown.is_empty()).then(|| format!("port {}:{} {}", port.device, port.port, grown.join(", ")))
}

fn tenths(seconds: f64) -> f64 {
    (seconds * 10.0).round() / 10.0
}

/// `seconds` before `time`; `time` itself for a figure that makes no sense.
pub fn before(time: Timestamp, seconds: f64) -> Timestamp {
    SignedDuration::try_from_secs_f64(seconds.max(0.0)).and_then(|span| time.checked_sub(span)).unwrap_or(time)
}

impl Summary {
    pub fn new(owner: Workload, host: &str, now: Timestamp) -> Self {
        let summary = History { version: VERSION, owner, started: now, ends: Some(Vec::new()), ..History::default() };
        Self { schema: SCHEMA, host: host.into(), time: now, summary, jobs: vec![], processes: vec![], ports: vec![] }
    }

    /// Takes an event of this job.
    pub fn note(&mut self, event: &Event) {
        use EventKind::*;
        let (begins, ends): (bool, &[EventKind]) = match event.event {
            Stuck | Unconfirmed | Unpolled | QpError | Unresponsive | Quiet => (true, &[]),
            Hung => {
                self.note_hang(event);
                // A `resumed` for another node's work has closed this node's silence too.
                return self.note(&Event { event: Quiet, ..event.clone() });
            }
            Lost => (true, &[Stuck, Unconfirmed, Unpolled]),
            Recovered | Gone => (false, &[Stuck, Unconfirmed, Unpolled]),
            Responsive => (false, &[Unresponsive]),
            Resumed => (false, &[Quiet]),
            _ => return,
        };
        self.time = event.time;
        if event.event == Resumed {
            self.summary.hang = None;
            self.end_qp_errors(event.time);
        }
        let history = &mut self.summary;
        let lasted = event.stalled_s.or(event.quiet_s).unwrap_or(0.0);
        // By path and not by id, so that a stall that outlives the daemon stays one stall.
        let open = history.stalls.iter_mut().find(|stall| {
            let related = stall.kind == event.event || ends.contains(&stall.kind) || event.path.is_some();
            related
                && stall.outcome.is_none()
                && (stall.pid, stall.qp_num, &stall.path) == (event.pid, event.qp_num, &event.path)
        });
        let outcome = (!ends.is_empty()).then_some(event.event);
        if let Some(stall) = open {
            stall.last_until(event.time);
            stall.outcome = outcome;
            stall.cause = event.cause.filter(|cause| *cause != Cause::Unknown).or(stall.cause);
            if event.event == Stuck {
                stall.kind = Stuck;
            }
        } else if begins {
            if history.stalls.len() >= MOST_STALLS {
                history.stalls_omitted += 1;
                // What a job died of matters more than what it got over, and a certain stall more than a doubt.
                let lesser = |stall: &Stall| stall.recovered() || (event.event == Stuck && stall.kind != Stuck);
                let Some(place) = history.stalls.iter().position(lesser) else { return };
                history.stalls.remove(place);
            }
            history.stalls.push(Stall {
                kind: event.event,
                id: event.id.clone(),
                pid: event.pid,
                rank: event.rank,
                qp_num: event.qp_num,
                device: event.device.clone(),
                path: event.path.clone(),
                since: before(event.time, lasted),
                stalled_s: lasted,
                cause: event.cause,
                activity: event.activity,
                outcome,
                peer: event.peer,
            });
        }
        self.drop_pauses();
    }

    /// At the limit, a normal end makes room: the earliest abnormal ones say why the job died.
    pub fn note_end(&mut self, end: RankEnd) {
        self.time = self.time.max(end.at);
        let ends = self.summary.ends.get_or_insert_default();
        if ends.len() >= MOST_PROCESSES {
            let Some(place) = ends.iter().position(RankEnd::is_normal) else { return };
            ends.remove(place);
        }
        ends.push(end);
    }

    /// Adds to an end that was noted how many QPs on its adapters ran out of retries.
    pub fn note_failed_qps(&mut self, of: &RankEnd, failed_qps: u64) {
        if let Some(end) = self.summary.ends.iter_mut().flatten().find(|end| *end == of) {
            end.failed_qps = failed_qps;
        }
    }

    fn open_silences(&mut self) -> impl Iterator<Item = &mut Stall> {
        self.summary.stalls.iter_mut().filter(|stall| stall.is_open_silence())
    }

    /// No event ends a QP's error. A job that goes on without the QP no longer waits for it.
    fn end_qp_errors(&mut self, time: Timestamp) {
        let lasting = self.summary.stalls.iter_mut().filter(|stall| stall.outcome.is_none());
        for stall in lasting.filter(|stall| stall.kind == EventKind::QpError && stall.since < time) {
            stall.outcome = Some(EventKind::Resumed);
        }
    }

    /// A process that was stopped and then continued, as by a debugger, has not stalled.
    fn drop_pauses(&mut self) {
        let is_pause =
            |stall: &Stall| stall.kind == EventKind::Unresponsive && stall.activity == Some(Activity::Stopped);
        self.summary.stalls.retain(|stall| !(is_pause(stall) && stall.recovered()));
    }

    /// The summary in one line, for the journal.
    pub fn line(&self) -> String {
        let History { owner, stalls, .. } = &self.summary;
        let length = self.summary.ended.unwrap_or(self.time).duration_since(self.summary.started).as_secs_f64();
        let mut line = format!(
            "job {} of uid {} on {}: watched for {} of {}; {}",
            owner.name().unwrap_or_default(),
            owner.uid,
            self.host,
            Span::of(self.summary.watched_s.min(length)),
            Span::of(length),
            text::count(stalls.len() as u64 + self.summary.stalls_omitted, "stall"),
        );
        let mut add = |part: String| _ = write!(line, "; {part}");
        let (over, lasting): (Vec<_>, Vec<_>) = stalls.iter().partition(|stall| stall.recovered());
        for stall in lasting.iter().chain(&over).take(3) {
            let qp = stall.qp_num.map_or(String::new(), |number| format!(" QP {number}"));
            let rank = stall.rank.map_or(String::new(), |rank| format!(" of rank {rank}"));
            let cause = stall.cause.map_or(String::new(), |cause| format!(" (cause {cause})"));
            add(format!("{}{qp}{rank} for {} from {:.0}{cause}", stall.kind, Span::of(stall.stalled_s), stall.since));
        }
        let member = |process| Member {
            host: &self.host,
            process,
            position: self.jobs.first().and_then(|job| job.position_of(process)),
        };
        let (groups, _) = groups::count(self.processes.iter().map(member));
        if !groups.is_empty() {
            add(format!("at the end {}", groups::describe(&groups)));
        }
        if let Some(end) = self.summary.ends.iter().flatten().find(|end| end.is_known() && !end.is_normal()) {
            let who = end.rank.map_or(format!("process {}", end.pid), |rank| format!("rank {rank}"));
            add(format!("{who} ended first here ({})", end.how()));
        }
        self.summary.actions.iter().for_each(|action| add(format!("action {}: {}", action.name, action.outcome)));
        self.ports.iter().filter_map(port_growth).for_each(&mut add);
        self.summary.gap.iter().cloned().for_each(add);
        line
    }
}

#[cfg(test)]
mod tests;
