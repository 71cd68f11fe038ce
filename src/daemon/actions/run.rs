//! Runs one action: checks whose the job is, takes the job's one turn, and starts the command.

use std::fs::File;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Action;
use crate::config::Config;
use crate::daemon::hub::Hub;
use crate::job::scheduler::{JobId, Record, Scheduler, Stage, Tools};
use crate::job::store::{Store, make_dir, prune};
use crate::report::Event;
use crate::sys::command;

/// For the scheduler, the directory service and the shared file system each.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Runner {
    hub: Rc<Hub>,
    slots: Semaphore,
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> anyhow::Result<T> {
    timeout(PATIENCE, spawn_blocking(work)).await.context("a file system or the directory service hangs")??
}

impl Runner {
    pub fn new(hub: Rc<Hub>) -> Rc<Self> {
        Rc::new(Self { hub, slots: Semaphore::new(4) })
    }

    pub async fn run(self: Rc<Self>, action: Action, event: Event) {
        let _slot = self.slots.acquire().await;
        let job = event.job.as_ref().map_or(String::new(), |job| format!(" of job {job}"));
        let occasion = format!("action {} on {}{job}", action.name(), event.event);
        let outcome = self.attempt(&action, event, &occasion).await;
        self.hub.journal.say(format!("{occasion}: {}", outcome.unwrap_or_else(|error| format!("failed: {error:#}"))));
    }

    async fn attempt(&self, action: &Action, mut event: Event, occasion: &str) -> anyhow::Result<String> {
        let config = self.hub.config.borrow().clone();
        let tools = Tools::of(&config);
        let record = match confirm(&config, &tools, &event).await {
            Ok(record) => record,
            Err(doubt) if action.once_per_job => return Ok(format!("not run: {doubt:#}")),
            Err(doubt) => {
                // The fault is real, whoever's job it claims to be in.
                self.hub.journal.say(format!("{occasion}: the command is not told of the job: {doubt:#}"));
                (event.job, event.job_alias) = (None, None);
                None
            }
        };
        if action.once_per_job && !take_turn(&config, action, &event, record.as_ref()).await? {
            return Ok("not run: it runs once for the job, and did so before or does so on another node".into());
        }

        let words = action.command.words();
        let mut command = tools.command(&words[0]);
        command.args(&words[1..]).env_remove("NOTIFY_SOCKET").env_remove("QPWATCH_JOB");
        command.env("QPWATCH_EVENT", event.event.to_string()).env("QPWATCH_HOST", &event.host);
        command.env("QPWATCH_MESSAGE", &*crate::report::text::plain(&event.message));
        command.envs(event.uid.map(|uid| ("QPWATCH_UID", uid.to_string())));
        command.envs(record.map(|record| ("QPWATCH_JOB", record.id)));
        let input = serde_json::to_string(&event)? + "\n";
        let output = command::run(&mut command, input.as_bytes(), action.timeout.0, 4096).await?;
        let Some(status) = output.status else { bail!("it was killed after {}", action.timeout) };
        ensure!(status.success(), "{status}: {:.300}", String::from_utf8_lossy(&output.stderr).trim());
        Ok("done".into())
    }
}

/// The scheduler's record of the event's job, if it bears the event out. `None` where there is no job or no scheduler.
async fn confirm(config: &Config, tools: &Tools, event: &Event) -> anyhow::Result<Option<Record>> {
    let Some((job, uid)) = event.job.as_ref().zip(event.uid) else { return Ok(None) };
    let settings = config.clone();
    let scheduler = off_thread(move || Ok(Scheduler::of(&settings))).await?;
    if scheduler == Scheduler::None {
        return Ok(None);
    }
    let id: JobId = job.parse().map_err(anyhow::Error::msg)?;
    let record = scheduler.look_up(tools, &id, PATIENCE).await?.context("the scheduler knows no such job")?;
    let (owner, record) = off_thread(move || Ok((record.uid()?, record))).await?;
    ensure!(owner == uid, "uid {uid} claims a job that belongs to uid {owner}");
    ensure!(record.stage != Stage::Pending, "the job is not running");
    Ok(Some(record))
}

/// Whether this node is the one to act. The first to create a file in the shared directory is; with no such
/// directory, the job's first node.
async fn take_turn(config: &Config, action: &Action, event: &Event, record: Option<&Record>) -> anyhow::Result<bool> {
    let short = |host: &str| host.split('.').next().map(str::to_owned);
    let first = record.and_then(|record| record.hosts.first());
    let shared = config.hook.summary_dir.is_some();
    if !shared && first.is_some_and(|first| short(first) != short(&event.host)) {
        return Ok(false);
    }
    let owner = event.owner().context("the event has no job")?;
    let store = if shared { Store::published(config) } else { Store(config.state_dir().join("actions")) };
    let job = record.map(|record| record.id.clone()).or(owner.name()).unwrap_or_default();
    let name = format!(".action-{}.{}.run{}", action.identity(), owner.uid, record.map_or(0, |record| record.run));
    off_thread(move || {
        let dir = store.job_dir(&job);
        make_dir(&dir, 0o755)?;
        if !shared {
            prune(&store.0, 1000);
        }
        match File::create_new(dir.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|_| true).with_context(|| format!("cannot write in {}", dir.display())),
        }
    })
    .await
}
