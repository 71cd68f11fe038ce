//! Runs one action: checks whose the job is, takes the job's one turn, and starts the command.
//!
//! All of that can wait on a sick file system, even starting a program, so none of it runs on the daemon's thread.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::hung;
use super::turn::Turn;
use crate::batch_system::{Scheduler, owners_record};
use crate::config::{Action, Config};
use crate::daemon::hub::Hub;
use crate::daemon::inquiries::{Inquiries, with_finding};
use crate::daemon::summaries::Summaries;
use job::record::{Record, Stage};
use job::summary::ActionTaken;
use model::report::{Event, EventKind, Workload, text};
use sys::{block_on, command};

const AT_ONCE: usize = 4;
const LONGEST_QUEUEING: Duration = Duration::from_secs(3600);
/// A hang that was confirmed longer ago than this, as other actions ran first, is confirmed again.
const FRESH: Duration = Duration::from_secs(10);
const LONGEST_REPORT: usize = 16_000;

pub struct Runner {
    hub: Rc<Hub>,
    inquiries: Rc<Inquiries>,
    summaries: Rc<Summaries>,
    slots: Semaphore,
}

/// One run of an action.
struct Run {
    action: Action,
    event: Event,
    /// For `hung`: the verdict as `qpwatch job` prints it.
    report: Option<String>,
}

impl Runner {
    pub fn new(hub: Rc<Hub>, inquiries: Rc<Inquiries>, summaries: Rc<Summaries>) -> Rc<Self> {
        Rc::new(Self { hub, inquiries, summaries, slots: Semaphore::new(AT_ONCE) })
    }

    /// `recovery` completes when the job's trouble has ended, with whether the job went on.
    pub async fn run(self: Rc<Self>, action: Action, event: Event, recovery: impl Future<Output = bool>) {
        let job = event.job_name().map_or(String::new(), |job| format!(" of job {job}"));
        let occasion = format!("action {} on {}{job}", action.name(), event.event);
        let mut turn = None;
        let outcome = self.attempt(Run { action, event, report: None }, &mut turn).await;
        self.hub.journal.say(format!("{occasion}: {}", outcome.unwrap_or_else(|error| format!("failed: {error:#}"))));
        if let Some(turn) = turn
            && recovery.await
        {
            spawn_blocking(move || turn.release());
        }
    }

    /// Gives the outcome in words.
    async fn attempt(&self, mut run: Run, turn: &mut Option<Turn>) -> anyhow::Result<String> {
        let _slot = loop {
            if run.event.event == EventKind::Hung {
                let Some(finding) = hung::confirm(&self.inquiries, &self.hub.clock, &run.action, &run.event).await
                else {
                    return Ok("not run: the hang or the job ended first".into());
                };
                (run.event, run.report) = (with_finding(run.event, &finding), Some(finding.report));
            }
            let queued = self.hub.clock.now();
            let slot = timeout(LONGEST_QUEUEING, self.slots.acquire()).await.context("earlier actions hang")?;
            if run.report.is_none() || self.hub.clock.now() - queued < FRESH {
                break slot;
            }
        };
        let config = Config::clone(&self.hub.config.borrow());
        // It may have waited for hours, so the configuration of now decides.
        let is_same = |now: &&Action| now.identity() == run.action.identity();
        let is_allowed = |now: &&Action| now.when_uncertain || run.event.certain != Some(false);
        let Some(action) = config.action.iter().filter(is_same).find(is_allowed) else {
            return Ok("not run: it was changed or removed meanwhile".into());
        };
        run.action = action.clone();

        let (settings, event) = (config.clone(), run.event.clone());
        let (record, done) = match spawn_blocking(move || confirm_job(&settings, &event)).await? {
            Ok(record) => (record, "done".into()),
            Err(doubt) if run.action.once_per_job => return Ok(format!("not run: {doubt:#}")),
            Err(doubt) => {
                // The fault is real, whoever's job it claims to be in.
                run.event.owner = run.event.uid().map(|uid| Workload { uid, ..Workload::default() });
                (None, format!("done, without naming the job: {doubt:#}"))
            }
        };
        if run.action.once_per_job {
            let owner = run.event.owner.clone().context("the event has no job")?;
            let (config, asker, action, record) =
                (config.clone(), self.inquiries.asker(), run.action.clone(), record.clone());
            *turn = spawn_blocking(move || Turn::take(&config, asker, &action, &owner, record.as_ref())).await??;
            if !turn.as_ref().is_some_and(|turn| turn.is_ours) {
                return Ok("not run: it runs once for the job, and did so before or does so on another node".into());
            }
        }

        let note = self.note_in_summary(&run);
        if run.action.dry_run {
            note("dry run");
            return Ok(format!("dry run: would run {}", run.action.command.words().join(" ")));
        }
        note("started");
        let outcome = spawn_blocking(move || run.start(&config, record)).await?;
        note(if outcome.is_ok() { "done" } else { "failed" });
        outcome.map(|()| done)
    }

    /// The job's owner can read its summary, so it gets one word and none of the command's output.
    fn note_in_summary(&self, run: &Run) -> impl Fn(&str) + use<> {
        let (summaries, owner) = (self.summaries.clone(), run.event.owner.clone().unwrap_or_default());
        let (at, name, event) = (Timestamp::now(), run.action.name().to_owned(), run.event.event);
        move |outcome| {
            let taken = ActionTaken { at, name: name.clone(), event, outcome: outcome.into() };
            summaries.change(&owner, |summary| summary.note_action(taken));
        }
    }
}

impl Run {
    fn start(self, config: &Config, record: Option<Record>) -> anyhow::Result<()> {
        let Self { action, event, report } = self;
        let words = action.command.words();
        let mut command = config.tools().command(&words[0]);
        command.args(&words[1..]).env_remove("NOTIFY_SOCKET").env_remove("QPWATCH_JOB");
        command.env("QPWATCH_EVENT", event.event.to_string()).env("QPWATCH_HOST", &event.host);
        command.env("QPWATCH_MESSAGE", &*text::plain(&event.message));
        command.envs(event.uid().map(|uid| ("QPWATCH_UID", uid.to_string())));
        command.envs(record.map(|record| ("QPWATCH_JOB", record.id)));
        command.envs(event.certain.map(|certain| ("QPWATCH_CERTAIN", certain.to_string())));
        command.envs(report.map(|report| ("QPWATCH_REPORT", format!("{:.LONGEST_REPORT$}", report.trim_end()))));
        let input = serde_json::to_string(&event)? + "\n";
        let output = block_on(command::run(&mut command, input.as_bytes(), action.timeout.0, 4096))?;
        let Some(status) = output.status else { bail!("it was killed after {}", action.timeout) };
        ensure!(status.success(), "{status}: {:.300}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}

/// The scheduler's record of the event's job, if it bears the event out. `None` where there is no job or no scheduler.
fn confirm_job(config: &Config, event: &Event) -> anyhow::Result<Option<Record>> {
    let scheduler = config.scheduler();
    let Some(owner) = event.owner.as_ref().filter(|owner| owner.job.is_some() && scheduler != Scheduler::None) else {
        return Ok(None);
    };
    let record = owners_record(scheduler, &config.tools(), owner)?.context("the scheduler knows no such job")?;
    ensure!(record.stage != Stage::Pending, "the job is not running");
    // A rank that an earlier run has left behind must not bring an action on the run that has replaced it.
    use EventKind::*;
    if matches!(event.event, Stuck | Unconfirmed | Unpolled | QpError | Unresponsive | Quiet | Hung) {
        let here = record.place_of(&event.host).is_some();
        ensure!(here && record.stage != Stage::Ended, "the job does not run on {} now", event.host);
    }
    ensure!(event.event != Hung || record.stage == Stage::Running, "the job is suspended");
    Ok(Some(record))
}
