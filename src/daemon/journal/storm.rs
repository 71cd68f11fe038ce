//! Thins out a storm of events to a few for each process, job or device and kind, and a count of the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use model::report::{Event, EventKind, Workload};
use model::units::{Pid, Time};

/// How many events of one process and kind pass before the counting starts.
const FEW: u32 = 5;
/// A storm is over after this long without an event. While it lasts, it is counted this often.
const OVER: Duration = Duration::from_secs(60);
/// The first count comes at the first pause of this length.
const PAUSE: Duration = Duration::from_secs(2);
/// Beyond this, further processes are counted together.
const MOST_STORMS: usize = 4096;

#[derive(Default)]
pub struct Storms(BTreeMap<(Subject, EventKind), Storm>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Process(Pid),
    Job(Workload),
    Device(String),
    Other,
}

impl Subject {
    fn of(event: &Event) -> Self {
        let job = || event.owner.clone().map(Self::Job);
        event.pid.map(Self::Process).or_else(job).or(event.device.clone().map(Self::Device)).unwrap_or(Self::Other)
    }
}

#[derive(Default)]
struct Storm {
    passed: u32,
    last: Time,
    counted: bool,
    held: Option<Held>,
}

struct Held {
    since: Time,
    count: u64,
    last: Box<Event>,
}

impl Storms {
    /// Whether the event gets an entry of its own. If not, `due` will count it.
    pub fn admits(&mut self, event: &Event, now: Time) -> bool {
        let mut key = (Subject::of(event), event.event);
        if self.0.len() >= MOST_STORMS && !self.0.contains_key(&key) {
            key.0 = Subject::Other;
        }
        let storm = self.0.entry(key).or_default();
        if storm.is_over(now) {
            *storm = Storm::default();
        }
        storm.last = now;
        if storm.passed < FEW {
            storm.passed += 1;
            return true;
        }
        let (since, count) = storm.held.take().map_or((now, 0), |held| (held.since, held.count));
        storm.held = Some(Held { since, count: count + 1, last: Box::new(event.clone()) });
        false
    }

    /// The counts to write now, each with the last event that it stands for.
    pub fn due(&mut self, now: Time) -> Vec<(Event, u64)> {
        let mut due = Vec::new();
        self.0.retain(|_, storm| {
            let first_pause = !storm.counted && now - storm.last >= PAUSE;
            if let Some(held) = storm.held.take_if(|held| first_pause || now - held.since >= OVER) {
                storm.counted = true;
                due.push((*held.last, held.count));
            }
            !storm.is_over(now)
        });
        due
    }

    pub fn hold_any(&self) -> bool {
        self.0.values().any(|storm| storm.held.is_some())
    }
}

impl Storm {
    fn is_over(&self, now: Time) -> bool {
        self.held.is_none() && now - self.last >= OVER
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn event(pid: u32, kind: EventKind) -> Event {
        Event { pid: Some(Pid(pid)), ..Event::new(kind, jiff::Timestamp::UNIX_EPOCH, "n1", String::new()) }
    }

    fn counts(storms: &mut Storms, now: u64) -> Vec<u64> {
        storms.due(Time(now)).into_iter().map(|(_, count)| count).collect()
    }

    #[test]
    fn a_storm_hides_neither_another_process_nor_another_kind() {
        let mut storms = Storms::default();
        assert_eq!((0..1000).filter(|_| storms.admits(&event(1, EventKind::Stuck), Time(0))).count(), 5);
        assert!(storms.admits(&event(2, EventKind::Stuck), Time(0)));
        assert!(storms.admits(&event(1, EventKind::Recovered), Time(0)));
        assert_eq!(counts(&mut storms, 1999), [0; 0]);
        assert_eq!(counts(&mut storms, 2000), [995]);
        assert!(storms.admits(&event(1, EventKind::Stuck), Time(60_000)));
    }

    #[test]
    fn each_quiet_job_gets_its_entry() {
        let mut storms = Storms::default();
        let quiet = |job: u32| Event {
            pid: None,
            owner: Some(Workload { uid: 1, job: Some(job.to_string()), ..Workload::default() }),
            ..event(0, EventKind::Quiet)
        };
        assert!((0..20).all(|job| storms.admits(&quiet(job), Time(0))));
    }

    #[test]
    fn a_storm_without_end_is_counted_once_a_minute() {
        let mut storms = Storms::default();
        let entries = (0..3600).map(|second| {
            usize::from(storms.admits(&event(1, EventKind::Stuck), Time(second * 1000)))
                + counts(&mut storms, second * 1000).len()
        });
        assert_eq!(entries.sum::<usize>(), 5 + 58);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn every_event_is_written_or_counted(steps in prop::collection::vec((0..3u32, 0..30usize, 0..90_000u64), 0..40)) {
            let (mut storms, mut now, mut told) = (Storms::default(), 0, 0);
            for &(pid, burst, pause) in &steps {
                told += (0..burst).filter(|_| storms.admits(&event(pid, EventKind::Stuck), Time(now))).count() as u64;
                now += pause;
                told += counts(&mut storms, now).iter().sum::<u64>();
            }
            told += counts(&mut storms, u64::MAX).iter().sum::<u64>();
            prop_assert_eq!(told, steps.iter().map(|step| step.1 as u64).sum::<u64>());
            prop_assert!(storms.0.is_empty());
        }
    }
}
