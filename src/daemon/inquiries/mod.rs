//! Turns one node's `quiet` into the whole job's `hung`, by asking all its nodes. `docs/actions.md` has the rules.

mod asker;
mod schedule;
mod turns;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

pub use self::asker::Asker;
use self::schedule::Schedule;
use self::turns::Turns;
use super::hub::Hub;
use super::summaries::Summaries;
use crate::gather::inquiry::{Finding, Outcome, TIMEOUT};
use crate::gather::notice::{Notice, Purpose, Reply};
use crate::metrics::hangs::{Hangs, HungJob};
use model::report::{Event, EventKind, Job, Report, Scope, Workload};
use model::units::{Span, Time};

/// Inquiries that one node runs at a time, and jobs that it follows for one user.
const MOST_AT_ONCE: usize = 4;
const MOST_FOR_A_USER: usize = 256;
const LONGEST_NAME: usize = 255;
/// No leader pauses for longer than this.
const LONGEST_PROMISE: Duration = Duration::from_secs(3600);

/// A job is its uid and its name together.
type Key = (u32, Option<String>);

fn key(owner: &Workload) -> Key {
    (owner.uid, owner.name())
}

/// What the latest inquiry has found.
#[derive(Clone)]
pub struct Answer {
    pub asked: Time,
    pub finding: Finding,
}

struct QuietJob {
    owner: Workload,
    schedule: Schedule,
    /// Present from `hung` until `resumed`. Actions wait on it.
    hang: Option<watch::Sender<Answer>>,
    /// Up to when its lost time has been counted.
    counted: Time,
    /// An action waits for the next inquiry to begin.
    is_wanted: bool,
    is_out_of_reach: bool,
    /// `hung` has been put off once, for nodes that were a little behind this one.
    has_put_off: bool,
}

pub struct Inquiries {
    hub: Rc<Hub>,
    summaries: Rc<Summaries>,
    config_file: Option<PathBuf>,
    socket: PathBuf,
    jobs: RefCell<BTreeMap<Key, QuietJob>>,
    turns: RefCell<Turns>,
    running: Cell<usize>,
    lost_node_s: Cell<f64>,
    changed: Notify,
}

impl Inquiries {
    pub fn start(hub: Rc<Hub>, summaries: Rc<Summaries>, config_file: Option<PathBuf>, socket: PathBuf) -> Rc<Self> {
        let (jobs, turns, running, lost_node_s, changed) = Default::default();
        let this = Rc::new(Self { hub, summaries, config_file, socket, jobs, turns, running, lost_node_s, changed });
        spawn_local(this.clone().follow());
        this
    }

    pub fn asker(&self) -> Asker {
        Asker { host: self.hub.host(), config: self.config_file.clone(), socket: self.socket.clone() }
    }

    /// The answers about a job for which this node has raised `hung`. They end with the hang.
    pub fn answers(&self, owner: &Workload) -> Option<watch::Receiver<Answer>> {
        Some(self.jobs.borrow().get(&key(owner))?.hang.as_ref()?.subscribe())
    }

    pub fn ask_again(&self, owner: &Workload) {
        if let Some(job) = self.jobs.borrow_mut().get_mut(&key(owner)) {
            job.is_wanted = true;
            self.changed.notify_one();
        }
    }

    pub fn hangs(&self) -> Hangs {
        let hung = |job: &QuietJob| {
            let finding = &job.hang.as_ref()?.borrow().finding;
            finding.hung.then(|| HungJob { owner: job.owner.clone(), certain: finding.certain })
        };
        Hangs { jobs: self.jobs.borrow().values().filter_map(hung).collect(), lost_node_s: self.lost_node_s.get() }
    }

    /// The notice comes from a process of the job's owner, who can thus keep the job from being asked.
    pub fn take_notice(&self, scope: &Scope, Notice { owner, from, purpose }: Notice) -> anyhow::Result<Reply> {
        ensure!(scope.covers(&owner), "only its owner and root may send a notice about a job");
        let name = owner.name().unwrap_or_default();
        ensure!(from.len().max(name.len()) <= LONGEST_NAME, "a name is longer than {LONGEST_NAME} bytes");
        let full_name = |turn: String| format!("{name} {turn:.LONGEST_NAME$}");
        let mut reply = Reply::default();
        match purpose {
            Purpose::Inquire { .. } if from == self.hub.host() => {}
            Purpose::Inquire { again_within } => {
                let promised = self.hub.clock.now() + again_within.0.min(LONGEST_PROMISE);
                let host = self.hub.host();
                self.with_job(&owner, |job| match job.hang {
                    // The node that has raised `hung` stays the one that asks.
                    Some(_) => reply.has_raised_hung = true,
                    None => job.schedule.follow(promised, from < host),
                });
            }
            Purpose::TakeTurn { turn } => {
                reply.turn_holder = Some(self.turns.borrow_mut().take(owner.uid, full_name(turn), from));
            }
            Purpose::ReleaseTurn { turn } => self.turns.borrow_mut().release(owner.uid, &full_name(turn)),
            Purpose::AskTurn { turn } => reply.turn_holder = self.turns.borrow().holder(owner.uid, &full_name(turn)),
        }
        Ok(reply)
    }

    /// Long enough for an inquiry to reach every node, and shorter where the site wants to hear of hangs sooner.
    fn slot(&self) -> Duration {
        self.hub.config.borrow().watch.quiet_after.0.clamp(Duration::from_secs(5), TIMEOUT.0)
    }

    fn with_job(&self, owner: &Workload, change: impl FnOnce(&mut QuietJob)) {
        let mut jobs = self.jobs.borrow_mut();
        let of_user = jobs.keys().filter(|(uid, _)| *uid == owner.uid).count();
        if of_user < MOST_FOR_A_USER || jobs.contains_key(&key(owner)) {
            change(jobs.entry(key(owner)).or_insert_with(|| QuietJob {
                owner: owner.clone(),
                schedule: Schedule::new(self.slot()),
                hang: None,
                counted: Time::default(),
                is_wanted: false,
                is_out_of_reach: false,
                has_put_off: false,
            }));
        }
    }

    async fn follow(self: Rc<Self>) {
        let mut events = self.hub.events.subscribe();
        let mut next_look = Instant::now();
        loop {
            let has_jobs = !self.jobs.borrow().is_empty();
            tokio::select! {
                batch = events.recv() => match batch {
                    Ok(batch) if batch.iter().filter(|event| self.note(event)).count() > 0 => {}
                    Ok(_) | Err(RecvError::Lagged(_)) => continue,
                    Err(RecvError::Closed) => return,
                },
                () = self.changed.notified() => {}
                () = sleep_until(next_look), if has_jobs => {}
            }
            self.look();
            next_look = Instant::now() + self.slot() / 3;
        }
    }

    /// Says whether an inquiry may now be due.
    fn note(&self, event: &Event) -> bool {
        match (&event.owner, event.event) {
            (Some(owner), EventKind::Quiet) => self.with_job(owner, |_| {}),
            // The `resumed` that an inquiry raises has no `quiet_s`, and leaves the job quiet here.
            (Some(owner), EventKind::Resumed) if event.quiet_s.is_some() => {
                _ = self.jobs.borrow_mut().remove(&key(owner))
            }
            _ => {}
        }
        event.event == EventKind::Quiet
    }

    fn look(self: &Rc<Self>) {
        let (report, now) = (self.hub.overview(&Scope::default()), self.hub.clock.now());
        self.jobs.borrow_mut().retain(|name, job| {
            let Some(here) = report.jobs.iter().find(|here| key(&here.owner) == *name) else { return false };
            job.owner.clone_from(&here.owner);
            self.count_lost_time(job, now);
            if here.quiet {
                self.ask_if_due(job, here, &report, now);
            } else if let Some(hang) = &job.hang {
                // It is suspended, or out of sight. Actions start their wait anew.
                hang.send_replace(Answer { asked: now, finding: Finding::default() });
            }
            true
        });
    }

    fn count_lost_time(&self, job: &mut QuietJob, now: Time) {
        let elapsed = now - std::mem::replace(&mut job.counted, now);
        if let Some(answer) = job.hang.as_ref().map(watch::Sender::borrow).filter(|answer| answer.finding.hung) {
            self.lost_node_s.update(|lost| lost + elapsed.as_secs_f64() * answer.finding.nodes as f64);
        }
    }

    fn ask_if_due(self: &Rc<Self>, job: &mut QuietJob, here: &Job, report: &Report, now: Time) {
        if job.is_out_of_reach || self.running.get() >= MOST_AT_ONCE || !self.hub.config.borrow().job.inquire {
            return;
        }
        if job.is_wanted {
            job.schedule.ask_at_once(now);
        }
        let overdue = Span::of(here.quiet_s.unwrap_or_default() - here.limit_s.unwrap_or_default());
        let Some(place) = job.schedule.start(now, overdue.0, guessed_place(here, report)) else { return };
        job.is_wanted = false;
        self.running.update(|running| running + 1);
        let purpose = Purpose::Inquire { again_within: Span(job.schedule.pause() + TIMEOUT.0 + self.slot()) };
        let (this, owner) = (self.clone(), job.owner.clone());
        spawn_local(async move {
            let outcome = this.asker().ask(owner.clone(), purpose, place).await;
            this.running.update(|running| running - 1);
            this.take_outcome(&owner, now, outcome);
            this.changed.notify_one();
        });
    }

    fn take_outcome(&self, owner: &Workload, asked: Time, outcome: anyhow::Result<Outcome>) {
        let (mut jobs, now) = (self.jobs.borrow_mut(), self.hub.clock.now());
        // The job may have resumed meanwhile, and even become quiet again.
        let Some(job) = jobs.get_mut(&key(owner)).filter(|job| job.schedule.is_asking()) else { return };
        let name = owner.name().unwrap_or_default();
        let finding = match outcome {
            Ok(Outcome::NotYet { place }) => return job.schedule.finish_too_early(place),
            Ok(Outcome::Answered { finding, is_raised_elsewhere }) => {
                if is_raised_elsewhere && job.hang.is_none() {
                    job.schedule.follow(now + job.schedule.longest_pause(), true);
                }
                finding
            }
            // Only a notice about an action's turn is answered so, and none is sent from here.
            Ok(Outcome::Turn { .. }) => Finding::default(),
            Ok(Outcome::OutOfReach) => {
                job.is_out_of_reach = true;
                Finding::default()
            }
            Err(error) => {
                self.hub.journal.say(format!("cannot ask whether job {name} hangs on all its nodes: {error:#}"));
                Finding::default()
            }
        };
        if !job.schedule.finish(now) {
            return;
        }
        let event = |kind, message| Event {
            owner: Some(owner.clone()),
            ..Event::new(kind, Timestamp::now(), &self.hub.host(), message)
        };
        let hung = with_finding(event(EventKind::Hung, String::new()), &finding);
        match &job.hang {
            Some(_) if finding.moves => {
                job.hang = None;
                let resumed = event(EventKind::Resumed, format!("job {name} is moving again, on another node"));
                self.hub.publish(vec![resumed]);
            }
            Some(hang) => {
                if finding.hung {
                    self.summaries.change(owner, |summary| summary.note_hang(&hung));
                }
                hang.send_replace(Answer { asked, finding });
            }
            None if finding.hung && finding.is_early && !job.has_put_off => job.has_put_off = true,
            None if finding.hung => {
                self.lost_node_s.update(|lost| lost + finding.waited_s * finding.nodes as f64);
                (job.hang, job.counted) = (Some(watch::Sender::new(Answer { asked, finding })), now);
                self.hub.publish(vec![hung]);
            }
            None => {}
        }
    }
}

pub fn with_finding(hung: Event, finding: &Finding) -> Event {
    Event {
        message: finding.message.clone(),
        quiet_s: Some(finding.waited_s),
        certain: Some(finding.certain),
        suspects: Some(finding.suspects.clone()),
        ..hung
    }
}

/// How many nodes come before this one, if each has as many ranks. With this, most never have to ask the scheduler.
fn guessed_place(job: &Job, report: &Report) -> usize {
    let ranks = report.processes.iter().filter(|process| process.owner == job.owner).filter_map(|process| process.rank);
    let ranks: Vec<_> = ranks.collect();
    let (Some(lowest), Some(highest)) = (ranks.iter().min(), ranks.iter().max()) else { return 0 };
    let is_in_one_block = (highest - lowest) as usize + 1 == ranks.len();
    *lowest as usize / if is_in_one_block { ranks.len() } else { 1 }
}
