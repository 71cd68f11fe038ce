//! What one node remembers of one job. It reads like a report, with the job's history added.

mod hang;
pub(super) mod stored;

use std::collections::HashSet;
use std::fmt::Write;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::hang::{ActionTaken, Hang};
use super::groups::{self, Member};
use model::report::{
    Activity, Cause, Event, EventKind, Job, JobState, Peer, Port, Process, RankEnd, SCHEMA, Visibility, Workload, text,
};
use model::units::{Pid, QpNum, Span};

/// The version of the stored format.
pub const VERSION: u32 = 1;
const MOST_STALLS: usize = 200;
const MOST_PROCESSES: usize = 1024;
/// For this long after a rank has ended, the others are taken to be ending too.
const ENDING: SignedDuration = SignedDuration::from_secs(60);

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

    fn last_until(&mut self, time: Timestamp) {
        self.stalled_s = self.stalled_s.max(tenths(time.duration_since(self.since).as_secs_f64()));
    }
}

/// Whether it has QPs, and each is shown to be idle or to move.
fn is_healthy(rank: &Process) -> bool {
    let healthy = rank.counts.idle + rank.counts.active;
    rank.visibility == Visibility::Observed && healthy > 0 && healthy == rank.counts.total()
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

    fn open_silences(&mut self) -> impl Iterator<Item = &mut Stall> {
        self.summary.stalls.iter_mut().filter(|stall| stall.kind == EventKind::Quiet && stall.outcome.is_none())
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

    /// Takes a look at the job, which stands for the `covered` time since the previous one.
    /// While its ranks end, the picture of them from before is kept. So is that of a hang, until those ranks move again.
    pub fn observe(&mut self, now: Timestamp, covered: Duration, job: Option<&Job>, ranks: &[&Process]) {
        self.time = now;
        if ranks.iter().any(|rank| rank.visibility == Visibility::Observed) {
            self.summary.watched_s = tenths(self.summary.watched_s + covered.as_secs_f64());
        }
        for stall in self.summary.stalls.iter_mut().filter(|stall| stall.outcome.is_none()) {
            match stall.pid.map(|pid| ranks.iter().find(|rank| rank.pid == pid)) {
                Some(None) => {}
                // Its recovery had no event if the daemon was away.
                Some(Some(rank)) if stall.path.is_some() && is_healthy(rank) => {
                    stall.outcome = Some(EventKind::Recovered)
                }
                Some(Some(rank)) if stall.kind == EventKind::Unresponsive && is_healthy(rank) => {
                    stall.outcome = Some(EventKind::Responsive)
                }
                // Its tree can fall silent before it is seen to be stopped.
                Some(Some(rank))
                    if stall.kind == EventKind::Unresponsive && rank.activity == Some(Activity::Stopped) =>
                {
                    stall.activity = rank.activity;
                    stall.last_until(now);
                }
                _ => stall.last_until(now),
            }
        }
        self.drop_pauses();
        if job.is_some_and(|job| job.state == JobState::Communicating) {
            self.end_qp_errors(now);
        }
        let is_pictured = |rank: &&Process| self.processes.iter().any(|pictured| pictured.pid == rank.pid);
        let is_same_run = ranks.iter().any(is_pictured);
        let was_quiet = self.jobs.iter().any(|job| job.quiet);
        if !is_same_run && was_quiet && self.open_silences().next().is_some() {
            return;
        }
        // A daemon that was restarted raises no `resumed` for the silence of the one before it.
        if job.is_some_and(|job| job.state.is_moving()) {
            self.summary.hang = None;
            self.open_silences().for_each(|stall| stall.outcome = Some(EventKind::Resumed));
        }
        let holds_a_hang = was_quiet && self.open_silences().next().is_some();
        let (has_fewer, is_quiet) =
            (ranks.len().min(MOST_PROCESSES) < self.processes.len(), job.is_some_and(|job| job.quiet));
        let last_end = self.summary.ends.iter().flatten().last().map(|end| end.at).max(self.summary.last_seen);
        let has_just_lost_a_rank = has_fewer && last_end.is_some_and(|at| now.duration_since(at) < ENDING);
        let is_ending = is_same_run && has_just_lost_a_rank && !is_quiet && !was_quiet;
        // Ranks that are exiting are still listed, and their job no longer is.
        let has_just_gone = is_same_run && job.is_none() && !self.jobs.is_empty();
        if !(has_just_gone || is_ending || holds_a_hang && (has_fewer || !is_quiet)) {
            self.summary.last_seen = Some(now);
            self.jobs = job.into_iter().cloned().collect();
            let kept = |rank: &&Process| Process { kernel_qps: Vec::new(), coverage: None, ..(*rank).clone() };
            self.processes = ranks.iter().take(MOST_PROCESSES).map(kept).collect();
        }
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
mod tests {
    use super::*;

    fn event(kind: EventKind, second: i64, qp: u32) -> Event {
        let time = Timestamp::from_second(second).unwrap();
        let (pid, qp_num, path) = (Some(Pid(7)), Some(QpNum(qp)), Some(format!("/ep/{qp}")));
        Event { pid, qp_num, path, rank: Some(3), stalled_s: Some(10.0), ..Event::new(kind, time, "n1", String::new()) }
    }

    fn after(events: impl IntoIterator<Item = Event>) -> Summary {
        let owner = Workload { uid: 1001, job: Some("9912".into()), ..Workload::default() };
        let mut summary = Summary::new(owner, "n1", Timestamp::UNIX_EPOCH);
        events.into_iter().for_each(|event| summary.note(&event));
        summary
    }

    #[test]
    fn a_stall_that_is_confirmed_and_reported_again_stays_one_stall() {
        use EventKind::*;
        let summary = after([event(Unconfirmed, 20, 1), event(Stuck, 30, 1), event(Stuck, 50, 1), event(Gone, 70, 1)]);
        assert_eq!(
            summary.line(),
            "job 9912 of uid 1001 on n1: watched for 0 s of 70 s; 1 stall; stuck QP 0x1 of rank 3 for 60 s from 1970-01-01T00:00:10Z"
        );
    }

    #[test]
    fn a_stall_whose_end_had_no_event_is_over_once_its_rank_is_shown_healthy() {
        let mut summary = after([event(EventKind::Stuck, 20, 1)]);
        let mut recovered = |counts| {
            let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
            let rank = Process { counts, ..serde_json::from_value(rank).unwrap() };
            summary.observe(Timestamp::from_second(60).unwrap(), Duration::ZERO, None, &[&rank]);
            summary.summary.stalls[0].recovered()
        };
        let counts = |idle, suspect| model::report::Counts { idle, suspect, ..Default::default() };
        assert_eq!([counts(0, 0), counts(3, 1), counts(4, 0)].map(&mut recovered), [false, false, true]);
    }

    #[test]
    fn a_qps_error_is_over_once_the_job_communicates_again() {
        let error = Event { path: None, stalled_s: None, ..event(EventKind::QpError, 20, 1) };
        let mut summary = after([error.clone()]);
        let mut is_over = |state| {
            let job = Job { state, ..Job::default() };
            summary.observe(Timestamp::from_second(60).unwrap(), Duration::ZERO, Some(&job), &[]);
            summary.summary.stalls[0].recovered()
        };
        assert_eq!([JobState::Waiting, JobState::Communicating].map(&mut is_over), [false, true]);

        let resumed = Event::new(EventKind::Resumed, Timestamp::from_second(30).unwrap(), "n1", String::new());
        assert!(after([error, resumed]).summary.stalls[0].recovered());
    }

    #[test]
    fn the_picture_of_a_hang_outlasts_a_restart_and_the_ranks_exits_but_not_new_progress() {
        let mut summary = after([Event::new(EventKind::Quiet, Timestamp::UNIX_EPOCH, "n1", String::new())]);
        let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
        let rank: Process = serde_json::from_value(rank).unwrap();
        let mut kept = |state, quiet, ranks| {
            let job = Job { state, quiet, ..Job::default() };
            summary.observe(Timestamp::UNIX_EPOCH, Duration::ZERO, Some(&job), &vec![&rank; ranks]);
            (summary.jobs[0].quiet, summary.processes.len(), summary.summary.stalls[0].recovered())
        };
        assert_eq!(kept(JobState::Waiting, true, 3), (true, 3, false));
        assert_eq!(kept(JobState::Waiting, false, 3), (true, 3, false));
        assert_eq!(kept(JobState::Waiting, true, 1), (true, 3, false));
        assert_eq!(kept(JobState::Working, false, 1), (false, 1, true));
    }

    #[test]
    fn a_look_at_ranks_that_are_exiting_does_not_lose_the_jobs_size() {
        let rank = serde_json::json!({"pid": 7, "uid": 1001, "visibility": "observed"});
        let (rank, mut summary): (Process, _) = (serde_json::from_value(rank).unwrap(), after([]));
        for job in [Some(&Job { size: Some(4), ..Job::default() }), None] {
            summary.observe(Timestamp::UNIX_EPOCH, Duration::ZERO, job, &[&rank]);
        }
        assert_eq!(summary.jobs[0].size, Some(4));
    }

    #[test]
    fn a_hang_is_kept_until_the_job_resumes() {
        let event = |kind, second| {
            let blank = Event::new(kind, Timestamp::from_second(second).unwrap(), "n1", String::new());
            Event { quiet_s: Some(300.0), ..blank }
        };
        let hung = after([event(EventKind::Quiet, 400), event(EventKind::Hung, 410)]).summary;
        assert_eq!((hung.hang.unwrap().since.as_second(), hung.stalls.len()), (110, 1));
        assert!(after([event(EventKind::Hung, 410), event(EventKind::Resumed, 500)]).summary.hang.is_none());
    }

    #[test]
    fn at_the_limit_the_stall_that_lasts_displaces_one_that_recovered() {
        let passing = (0..500).flat_map(|qp| [event(EventKind::Stuck, 20, qp), event(EventKind::Recovered, 21, qp)]);
        let History { stalls, stalls_omitted, .. } = after(passing.chain([event(EventKind::Stuck, 90, 999)])).summary;
        assert_eq!((stalls.len(), stalls_omitted), (200, 301));
        assert_eq!(stalls.iter().find(|stall| !stall.recovered()).unwrap().qp_num, Some(QpNum(999)));
    }
}
