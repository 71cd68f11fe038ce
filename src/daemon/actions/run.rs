//! Runs one action: checks whose the job is, takes the job's one turn, and starts the command.
//!
//! All of that can wait on a sick file system, even starting a program, so none of it runs on the daemon's thread.

use std::fs::File;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::batch_system::{Scheduler, owner_uid};
use crate::config::{Action, Config};
use crate::daemon::hub::Hub;
use crate::summary_store::Store;
use job::hostlist::short_name;
use job::record::{Record, Stage};
use model::report::{Event, EventKind, Workload, text};
use sys::dir::{make_dir, prune};
use sys::tools::Tools;
use sys::words::JobId;
use sys::{block_on, command};

const SCHEDULERS_TIME: Duration = Duration::from_secs(20);
const LONGEST_QUEUEING: Duration = Duration::from_secs(3600);

pub struct Runner {
    hub: Rc<Hub>,
    slots: Semaphore,
}

impl Runner {
    pub fn new(hub: Rc<Hub>) -> Rc<Self> {
        Rc::new(Self { hub, slots: Semaphore::new(4) })
    }

    pub async fn run(self: Rc<Self>, action: Action, event: Event) {
        let job = event.job_name().map_or(String::new(), |job| format!(" of job {job}"));
        let occasion = format!("action {} on {}{job}", action.name(), event.event);
        let outcome = async {
            let _slot = timeout(LONGEST_QUEUEING, self.slots.acquire()).await.context("earlier actions hang")?;
            let config = Config::clone(&self.hub.config.borrow());
            spawn_blocking(move || attempt(&config, &action, event)).await?
        };
        let outcome = outcome.await.unwrap_or_else(|error| format!("failed: {error:#}"));
        self.hub.journal.say(format!("{occasion}: {outcome}"));
    }
}

/// Gives the outcome in words.
fn attempt(config: &Config, action: &Action, mut event: Event) -> anyhow::Result<String> {
    let tools = config.tools();
    let (record, outcome) = match confirm(config, &tools, &event) {
        Ok(record) => (record, "done".into()),
        Err(doubt) if action.once_per_job => return Ok(format!("not run: {doubt:#}")),
        Err(doubt) => {
            // The fault is real, whoever's job it claims to be in.
            event.owner = event.uid().map(|uid| Workload { uid, ..Workload::default() });
            (None, format!("done, without naming the job: {doubt:#}"))
        }
    };
    if action.once_per_job && !take_turn(config, action, &event, record.as_ref())? {
        return Ok("not run: it runs once for the job, and did so before or does so on another node".into());
    }

    let words = action.command.words();
    let mut command = tools.command(&words[0]);
    command.args(&words[1..]).env_remove("NOTIFY_SOCKET").env_remove("QPWATCH_JOB");
    command.env("QPWATCH_EVENT", event.event.to_string()).env("QPWATCH_HOST", &event.host);
    command.env("QPWATCH_MESSAGE", &*text::plain(&event.message));
    command.envs(event.uid().map(|uid| ("QPWATCH_UID", uid.to_string())));
    command.envs(record.map(|record| ("QPWATCH_JOB", record.id)));
    let input = serde_json::to_string(&event)? + "\n";
    let output = block_on(command::run(&mut command, input.as_bytes(), action.timeout.0, 4096))?;
    let Some(status) = output.status else { bail!("it was killed after {}", action.timeout) };
    ensure!(status.success(), "{status}: {:.300}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(outcome)
}

/// The scheduler's record of the event's job, if it bears the event out. `None` where there is no job or no scheduler.
fn confirm(config: &Config, tools: &Tools, event: &Event) -> anyhow::Result<Option<Record>> {
    let scheduler = config.scheduler();
    let Some(Workload { job: Some(job), uid, .. }) = event.owner.clone().filter(|_| scheduler != Scheduler::None)
    else {
        return Ok(None);
    };
    let id: JobId = job.parse().map_err(anyhow::Error::msg)?;
    // An array's id is also the raw id of one of its tasks, and brings the others' records too.
    let is_meant = |record: &Record| {
        record.workload(uid).is_exactly(&job) || record.allocations.iter().any(|allocation| allocation.id == job)
    };
    let records = block_on(scheduler.look_up(tools, &id, SCHEDULERS_TIME))?;
    let record = records.into_iter().find(is_meant).context("the scheduler knows no such job")?;
    let owner = owner_uid(&record)?;
    ensure!(owner == uid, "uid {uid} claims a job that belongs to uid {owner}");
    ensure!(record.stage != Stage::Pending, "the job is not running");
    // A rank that an earlier run has left behind must not bring a requeue on the run that has replaced it.
    use EventKind::*;
    if matches!(event.event, Stuck | Unconfirmed | Unpolled | QpError | Unresponsive | Quiet) {
        let here = record.hosts().iter().any(|host| is_same_host(host, &event.host));
        ensure!(here && record.stage != Stage::Ended, "the job does not run on {} now", event.host);
    }
    Ok(Some(record))
}

fn is_same_host(one: &str, other: &str) -> bool {
    short_name(one) == short_name(other)
}

/// Whether this node is the one to act. The first to create a file in the shared directory is; with no such
/// directory, the job's first node.
fn take_turn(config: &Config, action: &Action, event: &Event, record: Option<&Record>) -> anyhow::Result<bool> {
    let store = match &config.hook.summary_dir {
        Some(shared) => Store(shared.clone()),
        None => {
            let first = record.and_then(|record| record.hosts().into_iter().next());
            if first.is_some_and(|first| !is_same_host(&first, &event.host)) {
                return Ok(false);
            }
            let own = config.state_dir().join("actions");
            make_dir(&own, 0o700)?;
            prune(&own, 1000);
            Store(own)
        }
    };
    let owner = event.owner.clone().context("the event has no job")?;
    let dir = store.make_job_dir(&record.map(|record| record.id.clone()).or(owner.name()).unwrap_or_default())?;
    let marker = format!(".action-{}.{}.run{}", action.identity(), owner.uid, record.map_or(0, |record| record.run));
    match File::create_new(dir.join(marker)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|_| true).with_context(|| format!("cannot write in {}", dir.display())),
    }
}
