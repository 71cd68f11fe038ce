//! An episode of one job, for one action: from the first event that the action is for, until each such condition has
//! ended. A `once_per_job` action has one turn in each.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;

use super::plan::subject;
use crate::config::Action;
use model::report::{Event, EventKind};

/// A job that simply exits ends no episode, so the oldest make room.
const MOST_EPISODES: usize = 1024;
const MOST_CONDITIONS: usize = 4096;

/// The action's identity, and the job's uid and name.
type Key = (String, Option<u32>, Option<String>);

struct Episode {
    number: u64,
    conditions: BTreeSet<String>,
    has_recovered: watch::Sender<bool>,
}

#[derive(Default)]
pub struct Episodes {
    open: BTreeMap<Key, Episode>,
    begun: u64,
}

fn key(action: &Action, event: &Event) -> Key {
    (action.identity(), event.uid(), event.job_name())
}

impl Episodes {
    /// Says whether the event ends an episode in which the job has recovered.
    pub fn take(&mut self, action: &Action, event: &Event) -> bool {
        use EventKind::*;
        let Some(subject) = subject(event).filter(|_| action.once_per_job && event.owner.is_some()) else {
            return false;
        };
        let key = key(action, event);
        if matches!(event.event, Recovered | Responsive | Resumed | Gone | Lost) {
            let Some(episode) = self.open.get_mut(&key) else { return false };
            if !episode.conditions.remove(&subject) || !episode.conditions.is_empty() {
                return false;
            }
            // A job that loses its stalled QPs is most often ending.
            let has_recovered = !matches!(event.event, Gone | Lost);
            episode.has_recovered.send_replace(has_recovered);
            self.open.remove(&key);
            return has_recovered;
        }
        if action.on.contains(&event.event) {
            self.begin(key, subject);
        }
        false
    }

    fn begin(&mut self, key: Key, subject: String) {
        if self.open.len() >= MOST_EPISODES && !self.open.contains_key(&key) {
            let oldest = self.open.values().map(|episode| episode.number).min();
            self.open.retain(|_, episode| Some(episode.number) != oldest);
        }
        self.begun += 1;
        let new =
            || Episode { number: self.begun, conditions: BTreeSet::new(), has_recovered: watch::Sender::new(false) };
        let conditions = &mut self.open.entry(key).or_insert_with(new).conditions;
        if conditions.len() < MOST_CONDITIONS {
            conditions.insert(subject);
        }
    }

    /// Completes when the event's episode has ended, with whether the job recovered.
    pub fn recovery(&self, action: &Action, event: &Event) -> impl Future<Output = bool> + use<> {
        let news = self.open.get(&key(action, event)).map(|episode| episode.has_recovered.subscribe());
        async move {
            let Some(mut news) = news else { return false };
            news.wait_for(|has_recovered| *has_recovered).await.is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use EventKind::*;
    use model::report::Workload;

    /// For each event, whether it gives the job a new turn.
    fn ends(events: &[(EventKind, u32)]) -> Vec<bool> {
        let action = toml::from_str("on = ['quiet', 'stuck']\ncommand = ['true']\nonce_per_job = true").unwrap();
        let owner = Some(Workload { job: Some("7".into()), ..Workload::default() });
        let mut episodes = Episodes::default();
        let take = |(kind, qp): &(EventKind, u32)| {
            let blank = Event::new(*kind, jiff::Timestamp::UNIX_EPOCH, "n1", String::new());
            episodes.take(&action, &Event { owner: owner.clone(), id: Some(qp.to_string()), ..blank })
        };
        events.iter().map(take).collect()
    }

    #[test]
    fn a_silence_that_resumes_gives_its_turn_back() {
        assert_eq!(ends(&[(Quiet, 0), (Resumed, 0), (Stuck, 1)]), [false, true, false]);
    }

    #[test]
    fn an_episode_lasts_until_its_last_condition_has_ended_in_recovery() {
        assert_eq!(ends(&[(Stuck, 1), (Stuck, 2), (Recovered, 1), (Recovered, 2)]), [false, false, false, true]);
        assert_eq!(ends(&[(Stuck, 1), (Gone, 1), (Resumed, 0)]), [false; 3]);
    }
}
