//! Which action runs on which event, and when. Pure: it is told the time.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::config::Action;
use model::report::port::PortFault;
use model::report::{Event, EventKind, JobState, Report, Visibility};
use model::units::{Span, Time};

const HOUR: Duration = Duration::from_secs(3600);
/// Conditions that one action waits on for one user.
const MOST_WAITING: usize = 4096;

#[derive(Debug)]
pub enum Step {
    Run(Action, Box<Event>),
    /// Said once an hour at most.
    Limited(Action),
}

/// One action's dealings with one user, so that nobody can use up another's share.
#[derive(Default)]
struct Lane {
    ready: Vec<Event>,
    waiting: BTreeMap<String, (Time, Event)>,
    /// The last hour's runs, each with its job.
    runs: VecDeque<(Time, Option<String>)>,
    limited: Option<Time>,
}

#[derive(Default)]
pub struct Plan {
    lanes: BTreeMap<(String, Option<u32>), Lane>,
}

/// What an event is about: the same for the event that begins a condition and the one that ends it.
pub fn subject(event: &Event) -> Option<String> {
    use EventKind::*;
    match event.event {
        Stuck | Unconfirmed | Unpolled | Recovered | Gone | Lost => Some(format!("qp {:?}", event.id)),
        Unresponsive | Responsive => Some(format!("process {:?}", event.pid)),
        Quiet | Hung | Resumed => Some(format!("job {:?} {:?}", event.uid(), event.owner.clone()?.name())),
        PortDown | PortUp => Some(format!("port {:?} {:?}", event.device, event.port)),
        _ => None,
    }
}

/// Not every condition ends with an event: a quiet job can simply exit.
fn still_holds(event: &Event, report: &Report) -> bool {
    let process = report.processes.iter().find(|process| Some(process.pid) == event.pid);
    match event.event {
        EventKind::Stuck => process.is_some_and(|process| process.counts.stuck > 0),
        EventKind::Unconfirmed => process.is_some_and(|process| process.counts.suspect + process.counts.stuck > 0),
        EventKind::Unpolled => process.is_some_and(|process| process.counts.unpolled > 0),
        EventKind::Unresponsive => process.is_some_and(|process| process.visibility == Visibility::Unresponsive),
        EventKind::Quiet => job_of(event, report).is_some_and(|job| job.quiet),
        _ => report.ports.iter().any(|port| {
            (Some(&port.device), Some(port.port)) == (event.device.as_ref(), event.port)
                && port.faults.contains(&PortFault::Down)
        }),
    }
}

fn job_of<'a>(event: &Event, report: &'a Report) -> Option<&'a model::report::Job> {
    let owner = event.owner.clone()?;
    report.jobs.iter().find(|job| job.owner.uid == owner.uid && job.owner.name() == owner.name())
}

impl Plan {
    pub fn take(&mut self, now: Time, event: &Event, actions: &[Action]) {
        use EventKind::*;
        if matches!(event.event, Recovered | Gone | Lost | Responsive | Resumed | PortUp)
            && !self.lanes.is_empty()
            && let Some(subject) = subject(event)
        {
            self.lanes.values_mut().for_each(|lane| drop(lane.waiting.remove(&subject)));
        }
        for action in actions.iter().filter(|action| action.on.contains(&event.event)) {
            let lane = self.lanes.entry((action.identity(), event.uid())).or_default();
            // For `hung`, the wait depends on what later inquiries find, and is the runner's.
            match action.after.zip(subject(event)).filter(|_| event.event != Hung) {
                Some((after, subject)) if lane.waiting.len() < MOST_WAITING => {
                    let lasted = Span::of(event.stalled_s.or(event.quiet_s).unwrap_or(0.0));
                    lane.waiting.entry(subject).or_insert((now + after.0.saturating_sub(lasted.0), event.clone()));
                }
                None if lane.ready.len() < MOST_WAITING => lane.ready.push(event.clone()),
                _ => {}
            }
        }
    }

    /// The job has recovered, so its next event is of a new episode.
    pub fn forget_runs_for(&mut self, action: &Action, event: &Event) {
        let Some(lane) = self.lanes.get_mut(&(action.identity(), event.uid())) else { return };
        lane.runs.iter_mut().filter(|(_, job)| *job == event.job_name()).for_each(|(_, job)| *job = None);
    }

    pub fn next_due(&self) -> Option<Time> {
        self.lanes.values().flat_map(|lane| lane.waiting.values()).map(|(due, _)| *due).min()
    }

    /// What is to be done now. `report` is called only if a condition must be checked.
    pub fn due(&mut self, now: Time, actions: &[Action], report: impl FnOnce() -> Report) -> Vec<Step> {
        let (report, mut steps) = (LazyCell::new(report), Vec::new());
        self.lanes.retain(|(identity, _), lane| {
            let Some(action) = actions.iter().find(|action| action.identity() == *identity) else { return false };
            lane.waiting.retain(|_, (due, event)| {
                if *due > now {
                    return true;
                }
                // Time that a job spends suspended is not time that it is stuck.
                if job_of(event, &report).is_some_and(|job| job.state == JobState::Suspended) {
                    *due = now + action.after.map_or(HOUR, |after| after.0.max(Duration::from_secs(1)));
                    return true;
                }
                if still_holds(event, &report) {
                    lane.ready.push(event.clone());
                }
                false
            });
            lane.release(now, action, &mut steps);
            !lane.waiting.is_empty() || !lane.runs.is_empty()
        });
        steps
    }
}

impl Lane {
    fn release(&mut self, now: Time, action: &Action, steps: &mut Vec<Step>) {
        /// The events of one fault come within this time, and one of them is enough to ask whether the job is taken.
        const ONE_FAULT: Duration = Duration::from_secs(60);

        self.runs.retain(|(time, _)| now - *time < HOUR);
        for event in std::mem::take(&mut self.ready) {
            let job = event.job_name();
            let asked = |(time, other): &(Time, _)| *other == job && now - *time < ONE_FAULT;
            if action.once_per_job && (job.is_none() || self.runs.iter().any(asked)) {
                continue;
            }
            if self.runs.len() < action.max_per_hour {
                self.runs.push_back((now, job));
                steps.push(Step::Run(action.clone(), Box::new(event)));
            } else if self.limited.is_none_or(|time| now - time >= HOUR) {
                self.limited = Some(now);
                steps.push(Step::Limited(action.clone()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn action(keys: &str) -> [Action; 1] {
        [toml::from_str(&format!("on = ['stuck']\ncommand = ['true']\n{keys}")).unwrap()]
    }

    fn event(kind: EventKind, uid: u32, qp: u32) -> Event {
        let owner = Some(model::report::Workload { uid, job: Some("9912".into()), ..Default::default() });
        let blank = Event::new(kind, jiff::Timestamp::UNIX_EPOCH, "n1", String::new());
        Event { owner, id: Some(qp.to_string()), pid: Some(model::units::Pid(7)), stalled_s: Some(10.0), ..blank }
    }

    fn report(stuck: u64, state: &str) -> Report {
        let mut report = Report::default();
        report.jobs.push(serde_json::from_value(json!({"uid": 1, "job": "9912", "state": state})).unwrap());
        report.processes.push(serde_json::from_value(json!({"pid": 7, "uid": 1, "visibility": "observed"})).unwrap());
        report.processes[0].counts.stuck = stuck;
        report
    }

    fn waiting_for_half_an_hour() -> (Plan, [Action; 1]) {
        let (mut plan, actions) = (Plan::default(), action("after = '30m'"));
        plan.take(Time(0), &event(EventKind::Stuck, 1, 1), &actions);
        assert!(plan.due(Time(1_789_999), &actions, || unreachable!()).is_empty());
        (plan, actions)
    }

    #[test]
    fn a_delay_counts_from_the_start_of_the_stall() {
        let (mut plan, actions) = waiting_for_half_an_hour();
        assert_eq!(plan.due(Time(1_790_000), &actions, || report(1, "waiting")).len(), 1);
        assert_eq!(plan.next_due(), None);
    }

    #[test]
    fn nothing_runs_for_a_stall_that_has_ended_or_a_job_that_is_suspended() {
        let (mut plan, actions) = waiting_for_half_an_hour();
        plan.take(Time(5), &event(EventKind::Recovered, 1, 1), &actions);
        assert_eq!(plan.next_due(), None);

        let (mut plan, actions) = waiting_for_half_an_hour();
        assert!(plan.due(Time(1_790_000), &actions, || report(0, "waiting")).is_empty());

        let (mut plan, actions) = waiting_for_half_an_hour();
        assert!(plan.due(Time(1_790_000), &actions, || report(1, "suspended")).is_empty());
        assert_eq!(plan.next_due(), Some(Time(3_590_000)));
    }

    #[test]
    fn a_namesake_of_another_user_cannot_end_the_wait() {
        let actions = [toml::from_str("on = ['quiet']\ncommand = ['true']\nafter = 70").unwrap()];
        let mut plan = Plan::default();
        plan.take(Time(0), &event(EventKind::Quiet, 1, 0), &actions);
        plan.take(Time(1), &event(EventKind::Resumed, 2, 0), &actions);
        assert_eq!(plan.next_due(), Some(Time(60_000)));
    }

    #[test]
    fn the_rate_limit_is_each_users_own_and_lifts_after_an_hour() {
        let (mut plan, actions) = (Plan::default(), action("max_per_hour = 3"));
        let mut storm = |now, uid| {
            (0..1000).for_each(|qp| plan.take(Time(now), &event(EventKind::Stuck, uid, qp), &actions));
            let steps = plan.due(Time(now), &actions, || unreachable!());
            (steps.iter().filter(|step| matches!(step, Step::Run(..))).count(), steps.len())
        };
        assert_eq!([storm(0, 1), storm(1, 1), storm(2, 2), storm(3_600_000, 1)], [(3, 4), (0, 0), (3, 4), (3, 4)]);
    }

    #[test]
    fn a_delay_on_an_event_that_does_not_last_is_refused() {
        let error = toml::from_str::<Action>("on = ['gone']\ncommand = ['true']\nafter = 5").unwrap_err();
        assert!(error.to_string().contains("\"gone\" is not"), "{error}");
    }
}
