//! Keeps a summary for each job, since its processes are gone by the time its epilog asks.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Mutex, Notify};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{Instant, sleep, sleep_until};

use super::hub::Hub;
use crate::summary_store::Store;
use job::summary::{Remembered, Stall, Summary};
use model::report::{Event, EventKind, JobState, Scope, Visibility, Workload};
use model::units::Time;
use node::exits::Ended;
use sys::dir::make_dir;

const MOST_JOBS: usize = 256;
/// Only the id of an array brings more than one.
const MOST_IN_A_USERS_ANSWER: usize = 16;
/// How stale the file of a job without events may grow.
const SAVE_EVERY: Duration = Duration::from_secs(300);
/// Until a job has been watched for this long, its summary is saved as soon as it shows traffic.
const STARTING_S: f64 = 60.0;
/// A QP's failure bears on a rank's end if it came this shortly before. The ports show it within as long after.
const AROUND_AN_END: SignedDuration = SignedDuration::from_secs(5);

/// The fields of a socket request whose `op` is `summary`.
#[derive(Debug, serde::Deserialize)]
pub struct Request {
    job: Option<String>,
    uid: Option<u32>,
    /// From a hook: what is remembered under this id belongs to a run that is over.
    #[serde(default)]
    forget: bool,
    /// From a hook: the scheduler's name for this node.
    host: Option<String>,
}

/// A job is its uid and its name together.
type Key = (u32, String);

fn key(owner: &Workload) -> Option<Key> {
    Some((owner.uid, owner.name()?))
}

struct Entry {
    summary: Summary,
    /// How many of its processes the last look found.
    present: usize,
    /// When it must be on disk, if it has changed.
    due: Option<Time>,
    file: Option<PathBuf>,
    /// Its last write failed.
    unsaved: bool,
}

impl Entry {
    fn save_by(&mut self, time: Time) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

#[derive(Default)]
struct SummaryTable {
    entries: BTreeMap<Key, Entry>,
    /// The files of forgotten jobs.
    obsolete: Vec<PathBuf>,
    looked: Time,
}

impl SummaryTable {
    fn open(&mut self, key: Key, blank: impl FnOnce() -> Summary) -> &mut Entry {
        if self.entries.len() >= MOST_JOBS && !self.entries.contains_key(&key) {
            // From the user who has most, so that nobody can push out another's jobs by inventing ids.
            let mut held = HashMap::new();
            self.entries.keys().for_each(|(uid, _)| *held.entry(*uid).or_insert(0) += 1);
            let worth = |(key, entry): &(&Key, &Entry)| (-held[&key.0], entry.present > 0, entry.summary.time);
            if let Some(least) = self.entries.iter().min_by_key(worth).map(|(key, _)| key.clone()) {
                self.forget(&least);
            }
        }
        let new = || Entry { summary: blank(), present: 0, due: Some(Time::default()), file: None, unsaved: false };
        self.entries.entry(key).or_insert_with(new)
    }

    /// Notes how a write went. One that failed is tried again at `retry`.
    fn note_write(&mut self, key: &Key, succeeded: bool, retry: Time) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.unsaved = !succeeded;
        if !succeeded {
            entry.save_by(retry);
        }
    }

    fn forget(&mut self, key: &Key) {
        self.obsolete.extend(self.entries.remove(key).and_then(|entry| entry.file));
    }
}

pub struct Summaries {
    hub: Rc<Hub>,
    store: Store,
    /// Whether the directory is this daemon's alone, to prune.
    own: bool,
    table: RefCell<SummaryTable>,
    /// The jobs whose ranks have asked a watcher to watch them.
    opened: RefCell<Vec<Workload>>,
    /// Processes that have just ended with an error, and whose ports may yet show that a QP had failed.
    failed: RefCell<Vec<Ended>>,
    has_reloaded: Cell<bool>,
    changed: Notify,
    writing: Mutex<()>,
}

impl Summaries {
    /// Starts keeping summaries in the state directory, in tasks of its own.
    pub fn start(hub: Rc<Hub>) -> Rc<Self> {
        let store = Store::working(&hub.config.borrow());
        Self::spawn(hub, store, true)
    }

    /// The same in a directory that other nodes share, from which nothing is removed.
    pub fn start_in(hub: Rc<Hub>, dir: PathBuf) -> Rc<Self> {
        Self::spawn(hub, Store(dir), false)
    }

    fn spawn(hub: Rc<Hub>, store: Store, own: bool) -> Rc<Self> {
        let (table, opened, failed, has_reloaded, changed, writing) = Default::default();
        let this = Rc::new(Self { hub, store, own, table, opened, failed, has_reloaded, changed, writing });
        spawn_local(this.clone().follow());
        spawn_local(this.clone().follow_ends());
        spawn_local(this.clone().keep_saved());
        this
    }

    /// Saves a summary of a job that may end before it is found.
    pub async fn open(&self, owner: Workload) {
        let Some(key) = key(&owner).filter(|_| !self.opened.borrow().contains(&owner)) else { return };
        while !self.has_reloaded.get() {
            sleep(Duration::from_millis(10)).await;
        }
        self.opened.borrow_mut().push(owner.clone());
        self.table.borrow_mut().open(key, || Summary::new(owner, &self.hub.host(), Timestamp::now()));
        self.changed.notify_one();
    }

    pub fn opened_jobs(&self) -> Vec<Workload> {
        self.opened.borrow().clone()
    }

    /// Changes the summary of a job that has one.
    pub fn change(&self, owner: &Workload, change: impl FnOnce(&mut Summary)) {
        let mut table = self.table.borrow_mut();
        if let Some(entry) = key(owner).and_then(|key| table.entries.get_mut(&key)) {
            change(&mut entry.summary);
            entry.save_by(Time::default());
            self.changed.notify_one();
        }
    }

    /// Takes the ends that have come, and what the ports have shown of them. Says whether the ports may show more.
    pub fn note_ends(&self) -> bool {
        for ended in self.hub.ends.take() {
            self.note_end(&ended);
            if ended.may_have_had_a_qp_fail() {
                self.failed.borrow_mut().push(ended);
            }
        }
        let (watch, now, mut failed) = (self.hub.watch.borrow(), Timestamp::now(), self.failed.borrow_mut());
        failed.retain(|Ended { owner, devices, end }| {
            let on_device = |device: &String| watch.detector().failed_qps(device, end.at - AROUND_AN_END, end.at);
            let failed_qps = devices.iter().map(on_device).sum();
            if failed_qps > 0 {
                self.change(owner, |summary| summary.note_failed_qps(end, failed_qps));
            }
            failed_qps == 0 && now.duration_since(end.at) < AROUND_AN_END
        });
        !failed.is_empty()
    }

    fn note_end(&self, Ended { owner, end, .. }: &Ended) {
        let Some(key) = key(owner) else { return };
        let mut table = self.table.borrow_mut();
        let entry = table.open(key, || Summary::new(owner.clone(), &self.hub.host(), end.at));
        entry.summary.note_end(end.clone());
        // A normal end goes to disk with the next look, unless the scheduler may kill this watcher before that.
        if !end.is_normal() || !self.own {
            entry.save_by(Time::default());
            self.changed.notify_one();
        }
    }

    async fn follow_ends(self: Rc<Self>) {
        loop {
            self.hub.has_ends.notified().await;
            while self.note_ends() {
                let _ = tokio::time::timeout(Duration::from_millis(100), self.hub.has_ends.notified()).await;
            }
        }
    }

    /// `scope.uid` is `None` for root and the daemon's own user, who alone may change anything.
    pub fn answer(&self, scope: &Scope, request: Request) -> anyhow::Result<Box<RawValue>> {
        ensure!(scope.uid.is_none() || !(request.forget || request.host.is_some()), "only root may change a summary");
        if let Some(host) = request.host.filter(|_| self.hub.config.borrow().daemon.host.is_none()) {
            ensure!(host.len() <= 255, "`host` is too long");
            self.hub.watch.borrow_mut().rules_mut().host = host;
        }
        self.note_ends();
        let mut table = self.table.borrow_mut();
        if request.forget {
            table.forget(&request.uid.zip(request.job.clone()).context("`forget` needs `job` and `uid`")?);
            self.changed.notify_one();
        }
        let asked = Scope { uid: request.uid, job: request.job };
        let summaries = table.entries.values().map(|entry| &entry.summary);
        let wanted =
            |it: &&Summary| asked.job.is_some() && [scope, &asked].iter().all(|scope| scope.covers(&it.summary.owner));
        let most = if scope.uid.is_some() { MOST_IN_A_USERS_ANSWER } else { MOST_JOBS };
        let mut summaries: Vec<_> = summaries.filter(wanted).collect();
        // What the limit cuts off is then of other tasks than the one with this raw id, and of healthy ones.
        summaries.sort_by_key(|it| (it.summary.owner.job != asked.job, it.summary.stalls.iter().all(Stall::recovered)));
        Ok(to_raw_value(&Remembered { summaries: summaries.into_iter().take(most).cloned().collect() })?)
    }

    /// Saves what is not yet saved, as the daemon stops.
    pub async fn flush(&self) {
        self.note_ends();
        self.look();
        self.save(Time(u64::MAX)).await;
    }

    fn period(&self) -> Duration {
        let usual = self.hub.config.borrow().watch.interval.0 * 10;
        usual.max(self.hub.between_overviews()).clamp(Duration::from_millis(500), Duration::from_secs(60))
    }

    async fn follow(self: Rc<Self>) {
        /// Lets a burst of events cost one look.
        const SOON: Duration = Duration::from_millis(500);

        let mut events = self.hub.events.subscribe();
        let mut next = Instant::now() + SOON;
        let mut earliest_extra = next;
        loop {
            tokio::select! {
                // Events first, or a look could take a QP that has gone for one that has recovered.
                biased;
                batch = events.recv() => match batch {
                    Ok(batch) if self.note(&batch) => next = next.min(Instant::now() + SOON),
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                },
                // A short job may have ended before the next routine look.
                () = self.hub.grown.notified() => next = next.min(earliest_extra.max(Instant::now() + SOON)),
                () = sleep_until(next) => {
                    self.look();
                    earliest_extra = Instant::now() + self.hub.between_overviews();
                    next = Instant::now() + self.period();
                }
            }
        }
    }

    /// Says whether the ranks are worth a look. They are not as they exit.
    fn note(&self, events: &[Event]) -> bool {
        let (mut table, mut worth_a_look) = (self.table.borrow_mut(), false);
        for (event, owner) in events.iter().filter_map(|event| Some((event, event.owner.clone()?))) {
            let Some(key) = key(&owner) else { continue };
            let entry = table.open(key, || Summary::new(owner, &event.host, event.time));
            entry.summary.note(event);
            entry.save_by(Time::default());
            worth_a_look |= !matches!(event.event, EventKind::Gone | EventKind::Lost);
            self.changed.notify_one();
        }
        worth_a_look
    }

    fn look(&self) {
        let (report, now) = (self.hub.overview(&Scope::default()), self.hub.clock.now());
        let mut jobs: HashMap<_, Vec<_>> = HashMap::new();
        for process in report.processes.iter().filter(|process| process.visibility != Visibility::Stale) {
            if let Some(key) = key(&process.owner) {
                jobs.entry(key).or_default().push(process);
            }
        }
        let mut table = self.table.borrow_mut();
        let covered = (now - std::mem::replace(&mut table.looked, now)).min(self.period() * 2);
        for (_, entry) in table.entries.iter_mut().filter(|(key, entry)| entry.present > 0 && !jobs.contains_key(key)) {
            entry.present = 0;
            entry.save_by(now);
        }
        for (name, ranks) in jobs {
            let job = report.jobs.iter().find(|job| key(&job.owner).as_ref() == Some(&name));
            let entry = table.open(name, || Summary::new(ranks[0].owner.clone(), &report.host, report.time));
            let before = std::mem::replace(&mut entry.present, ranks.len());
            // It came at some time since the last look.
            let covered = if before == 0 { covered / 2 } else { covered };
            entry.summary.host.clone_from(&report.host);
            entry.summary.ports.clone_from(&report.ports);
            // What ports gathered since the daemon started is not this job's. The epilog knows what is.
            entry.summary.ports.iter_mut().for_each(|port| port.growth.clear());
            let has_traffic = |summary: &Summary| summary.jobs.iter().any(|job| job.state == JobState::Communicating);
            // The first look finds ranks that are still starting, and a short job may end before the next save.
            let was_starting = !has_traffic(&entry.summary) && entry.summary.summary.watched_s <= STARTING_S;
            entry.summary.observe(report.time, covered, job, &ranks);
            let troubled = entry.summary.summary.stalls.iter().any(|stall| stall.outcome.is_none());
            entry.save_by(match () {
                _ if before == 0 || was_starting && has_traffic(&entry.summary) => now,
                _ if troubled => now + self.period() / 2,
                _ => now + SAVE_EVERY,
            });
        }
        if table.entries.values().any(|entry| entry.due.is_some_and(|due| due <= now)) {
            self.changed.notify_one();
        }
    }

    async fn keep_saved(self: Rc<Self>) {
        self.reload().await;
        self.has_reloaded.set(true);
        loop {
            self.changed.notified().await;
            self.save(self.hub.clock.now()).await;
            sleep(Duration::from_millis(if self.own { 250 } else { 20 })).await;
        }
    }

    async fn reload(&self) {
        let (store, own, host) = (self.store.clone(), self.own, self.hub.host());
        let load = move || if own { store.load_all() } else { store.load_own(&host) };
        let found = spawn_blocking(load).await.unwrap_or_default();
        let mut table = self.table.borrow_mut();
        for (file, mut summary) in found {
            let Some(key) = key(&summary.summary.owner) else { continue };
            // A slow disk can let the watching get ahead of this.
            if let Some(young) = table.entries.remove(&key) {
                summary.summary.stalls.extend(young.summary.summary.stalls);
                young.summary.summary.ends.into_iter().flatten().for_each(|end| summary.note_end(end));
            }
            let entry = table.open(key, || summary);
            (entry.file, entry.due) = (Some(file), None);
        }
    }

    async fn save(&self, now: Time) {
        let _turn = self.writing.lock().await;
        let (mut due, mut obsolete) = (Vec::new(), Vec::new());
        {
            let table = &mut *self.table.borrow_mut();
            obsolete.append(&mut table.obsolete);
            for (key, entry) in &mut table.entries {
                if entry.due.take_if(|due| *due <= now).is_some() {
                    // The host's name is part of the file's, and a hook can change it.
                    let file = self.store.path(&entry.summary);
                    obsolete.extend(entry.file.replace(file.clone()).filter(|old| *old != file));
                    due.push((key.clone(), entry.summary.clone()));
                }
            }
        }
        if due.is_empty() && obsolete.is_empty() {
            return;
        }
        let (store, own) = (self.store.clone(), self.own);
        let write = move || {
            obsolete.iter().filter(|_| own).for_each(|file| Store::remove(file));
            let save = |summary| make_dir(&store.0, if own { 0o700 } else { 0o755 }).and_then(|()| store.save(summary));
            due.iter().map(|(key, summary)| (key.clone(), save(summary))).collect::<Vec<_>>()
        };
        let outcomes = spawn_blocking(write).await.unwrap_or_default();
        self.note_writes(&outcomes);
    }

    /// A full disk is one trouble, which ends only once a write has succeeded and no job still waits for one.
    fn note_writes(&self, outcomes: &[(Key, anyhow::Result<PathBuf>)]) {
        let retry = self.hub.clock.now() + self.period();
        for (key, outcome) in outcomes {
            self.table.borrow_mut().note_write(key, outcome.is_ok(), retry);
        }
        let all_are_saved = self.table.borrow().entries.values().all(|entry| !entry.unsaved);
        if let Some(error) = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().err()) {
            // Only the cause, since the file's name would tell everyone of the job.
            let text = format!("cannot save job summaries in {}: {}", self.store.0.display(), error_kind(error));
            self.hub.trouble("summaries", Some(text));
        } else if all_are_saved && !outcomes.is_empty() {
            self.hub.trouble("summaries", None);
        }
    }
}

fn error_kind(error: &anyhow::Error) -> String {
    error.downcast_ref::<std::io::Error>().map_or("they cannot be encoded".into(), |error| error.kind().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_invents_jobs_pushes_out_only_their_own() {
        let mut table = SummaryTable::default();
        for (uid, job) in [(1, 0)].into_iter().chain((0..1000).map(|job| (2, job))) {
            table.open((uid, job.to_string()), || Summary::new(Workload::default(), "n1", jiff::Timestamp::UNIX_EPOCH));
        }
        assert_eq!(table.entries.len(), MOST_JOBS);
        assert!(table.entries.contains_key(&(1, "0".into())));
    }
}
