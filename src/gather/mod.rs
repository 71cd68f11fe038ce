//! Where a job's reports come from: its nodes while it runs, its summaries afterwards, or saved files.

mod answer;
mod frames;
pub mod inquiry;
mod launch;
pub mod notice;
mod saved;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::bail;

use self::answer::Question;
use self::launch::Launch;
use self::notice::Notice;
use self::saved::Saved;
pub use self::saved::is_bookkeeping;
use crate::batch_system::{Scheduler, owner_uid};
use crate::config::{Config, Launcher};
use crate::summary_store::Store;
use job::evidence::{Evidence, NoAnswer};
use job::record::{Record, Stage};
use model::report::workload::{first_component, whole_array};
use model::units::Span;
use sys::command::until_interrupted;
use sys::user::own_uid;
use sys::words::JobId;

const SCHEDULERS_TIME: Duration = Duration::from_secs(10);

pub struct Query {
    pub config: Config,
    pub id: Option<JobId>,
    pub uid: Option<u32>,
    pub hosts: Vec<String>,
    pub launcher: Option<Launcher>,
    pub socket: Option<PathBuf>,
    /// How long a node without a daemon watches.
    pub interval: Span,
    pub timeout: Span,
    /// The job is known to run, so any summary is of an earlier run or step.
    pub live: bool,
    /// Flags that the nodes need as well.
    pub passed_on: Vec<String>,
    pub notice: Option<Notice>,
}

/// The reports and summaries in these files, if there are any.
pub fn saved_reports(paths: &[PathBuf]) -> anyhow::Result<Evidence> {
    let paths: Vec<_> = paths.iter().filter(|path| !crate::recording::has_its_ending(path)).cloned().collect();
    let Saved { reports, gaps, .. } = saved::read(&paths)?;
    Ok(Evidence { reports, gaps, is_saved: true, ..Evidence::default() })
}

/// The summaries of a job that epilogs have left where this node can read them, or else that its daemon remembers.
pub fn past_of(id: &str, config: &Config, socket: Option<&Path>) -> anyhow::Result<Evidence> {
    let files = Store::readable(config).iter().map(|store| store.files_of(id)).find(|files| !files.is_empty());
    let readable = files.into_iter().flatten().filter(|(uid, _)| own_uid() == 0 || *uid == own_uid());
    let mut evidence = saved_reports(&readable.flat_map(|(_, files)| files).collect::<Vec<_>>())?;
    if evidence.reports.is_empty() {
        let socket = socket.or(config.daemon.socket.as_deref());
        let question = Question { config, id: Some(id), socket, interval: Duration::ZERO, live: false, notice: None };
        evidence.reports = saved::scan(&question.remembered()?).reports;
    }
    Ok(evidence)
}

impl Query {
    fn evidence(&self) -> Evidence {
        let id = self.id.as_ref().map(JobId::to_string);
        Evidence { id, uid: self.uid, hosts: self.hosts.clone(), ..Evidence::default() }
    }

    /// What this node is asked. `id` is `None` for all the jobs that the user may see.
    pub fn question<'a>(&'a self, id: Option<&'a str>) -> Question<'a> {
        let socket = self.socket.as_deref().or(self.config.daemon.socket.as_deref());
        let (interval, notice) = (self.interval.0, self.notice.as_ref());
        Question { config: &self.config, id, socket, interval, live: self.live, notice }
    }

    pub fn saved(&self, paths: &[PathBuf]) -> anyhow::Result<Evidence> {
        let Saved { reports, gaps, failures, .. } = saved::read(paths)?;
        if reports.is_empty() {
            match (gaps.first(), failures.first_key_value()) {
                (Some(gap), _) => bail!("{gap}"),
                (None, Some((host, failure))) => bail!("there is no report in what --from names; {host} {failure}"),
                (None, None) => bail!("there is no report or summary in what --from names"),
            }
        }
        let no_answers = failures.into_iter().map(|(host, failure)| (host, NoAnswer::new(failure))).collect();
        Ok(Evidence { reports, gaps, no_answers, is_saved: true, ..self.evidence() })
    }

    pub fn gather(&self) -> anyhow::Result<Evidence> {
        let start = Instant::now();
        let scheduler = self.config.scheduler();
        let mut evidence = self.evidence();
        let is_unknown = self.ask_scheduler(scheduler, &mut evidence)?;
        let records = evidence.scheduled.clone();
        let live = records.iter().any(Record::is_live);
        let by_srun = live && scheduler == Scheduler::Slurm;
        let launcher = self.choose_launcher(live, by_srun);
        if let Some(record) = records.first().filter(|_| live && own_uid() != 0 && evidence.uid != Some(own_uid())) {
            let owner = &record.user;
            evidence.obstacle = Some(format!("belongs to user {owner}: only its owner and root can examine it"));
            // Another launcher may log in as root.
            if launcher == Some(Launcher::Srun) {
                evidence.scheduled.clear();
                return Ok(evidence);
            }
        }
        if launcher == Some(Launcher::Srun) && live && !records.iter().any(|record| record.stage == Stage::Running) {
            bail!("the job is suspended, so srun cannot reach its nodes; another --launcher can");
        }
        if self.hosts.is_empty() {
            self.add_summaries(&mut evidence)?;
        }

        let unasked = self.hosts_to_ask(&evidence, live);
        let summaries = Store::published(&self.config).0;
        match (launcher, records.first().map(|record| record.stage)) {
            (Some(launcher), _) if !unasked.is_empty() => {
                let deadline = self.timeout.0.saturating_sub(start.elapsed());
                let words = self.remote_command(&records, deadline)?;
                let records = if by_srun { &records[..] } else { &[] };
                let launch = Launch { launcher, tools: &self.config.tools(), records, words, deadline };
                until_interrupted(launch.ask(&unasked, &mut evidence))?;
            }
            (Some(_), None) if !evidence.reports.is_empty() => {
                // A summary lists the job's nodes too, but its owner can edit it, and so send root's ssh anywhere.
                let reason =
                    "left no summary here; the scheduler has forgotten the job, so name its nodes with --hosts";
                evidence.usual_no_answer = Some(reason.into());
            }
            _ if !evidence.reports.is_empty() => {}
            (_, Some(Stage::Pending)) => bail!("the job has not started yet"),
            (_, Some(Stage::Ended)) => bail!(
                "the job has ended, and {} has no summary of it. A single-node job with no rank leaves none; \
                 if its nodes keep their own, fetch them with --launcher",
                summaries.display()
            ),
            _ => {
                let here = saved::scan(&self.question(evidence.id.as_deref()).answer()?);
                evidence.reports = here.reports;
                evidence.gaps.extend(here.gaps);
                if is_unknown {
                    let dir = summaries.display();
                    evidence.obstacle = Some(format!("is not known to the scheduler, and {dir} has no summary of it"));
                }
            }
        }
        Ok(evidence)
    }

    /// Says whether the scheduler has answered that it knows no such job.
    fn ask_scheduler(&self, scheduler: Scheduler, evidence: &mut Evidence) -> anyhow::Result<bool> {
        let is_schedulers = |id: &&JobId| scheduler != Scheduler::None && !id.as_str().starts_with("launcher-");
        let Some(id) = self.id.as_ref().filter(is_schedulers) else { return Ok(false) };
        let deadline = (self.timeout.0 / 2).min(SCHEDULERS_TIME);
        let mut records = match sys::block_on(scheduler.look_up(&self.config.tools(), id, deadline)) {
            Ok(records) => records,
            Err(error) => {
                evidence.gaps.push(format!("{error:#}"));
                return Ok(false);
            }
        };
        let Some(first) = records.first() else { return Ok(true) };
        evidence.uid = Some(owner_uid(first)?);
        let has_started = |record: &Record| record.stage != Stage::Pending && !record.hosts().is_empty();
        if records.iter().any(has_started) {
            evidence.has_pending_tasks = records.iter().any(|record| record.stage == Stage::Pending);
            records.retain(has_started);
        } else {
            records.truncate(1);
        }
        evidence.scheduled = records;
        Ok(false)
    }

    fn choose_launcher(&self, live: bool, by_srun: bool) -> Option<Launcher> {
        let configured = self.config.job.launcher.filter(|launcher| live || *launcher != Launcher::Srun);
        let usual = if by_srun { Launcher::Srun } else { Launcher::Ssh };
        self.launcher.or(configured).or((live || !self.hosts.is_empty()).then_some(usual))
    }

    /// Only the user and the scheduler are trusted to name hosts.
    fn hosts_to_ask(&self, evidence: &Evidence, live: bool) -> Vec<String> {
        if !self.hosts.is_empty() {
            return self.hosts.clone();
        }
        let summaries =
            evidence.reports.iter().filter_map(|it| Some((&it.host, it.summary.as_ref()?.owner.job.as_ref()?)));
        let summarized: HashSet<_> = summaries.collect();
        let mut seen = HashSet::new();
        let mut hosts = Vec::new();
        for record in evidence.scheduled.iter().filter(|record| record.is_live() == live) {
            let missing = record.hosts().into_iter().filter(|host| !summarized.contains(&(host, &record.id)));
            hosts.extend(missing.filter(|host| seen.insert(host.clone())));
        }
        hosts
    }

    /// Adds the summaries of the job, or of those tasks of the array that no longer run.
    fn add_summaries(&self, evidence: &mut Evidence) -> anyhow::Result<()> {
        let Some(id) = evidence.id.clone() else { return Ok(()) };
        self.add_summaries_of(first_component(&id).unwrap_or(&id), evidence)?;
        // Only a summary can tell whose component this is, once the scheduler has forgotten it.
        let mut histories = evidence.reports.iter().filter_map(|report| report.summary.as_ref());
        let whole = histories.find(|it| it.component.as_ref() == Some(&id)).and_then(|it| it.owner.job.clone());
        match whole.filter(|whole| *whole != id && evidence.scheduled.is_empty()) {
            Some(whole) => self.add_summaries_of(&whole, evidence),
            None => Ok(()),
        }
    }

    fn add_summaries_of(&self, id: &str, evidence: &mut Evidence) -> anyhow::Result<()> {
        let records = &evidence.scheduled;
        let array = whole_array(id);
        let may_be_array = records.iter().all(|record| record.workload(0).array() == Some(array));
        let running: Vec<_> =
            records.iter().filter(|record| record.is_live()).map(|record| record.workload(0)).collect();
        // A task that runs may have summaries of an earlier run.
        let running: HashSet<_> = running.iter().flat_map(|job| job.job.iter().chain(&job.job_alias)).collect();
        let files_in = |store: &Store| {
            let mut names: Vec<_> = records.iter().map(|record| record.id.clone()).collect();
            if may_be_array {
                names.push(id.to_owned());
                names.extend(store.tasks_of(array));
            }
            let mut files = BTreeMap::<u32, Vec<PathBuf>>::new();
            for (uid, paths) in names.iter().filter(|name| !running.contains(name)).flat_map(|it| store.files_of(it)) {
                files.entry(uid).or_default().extend(paths);
            }
            files
        };
        let Some(mut files) = Store::readable(&self.config).iter().map(files_in).find(|files| !files.is_empty()) else {
            return Ok(());
        };
        // Anyone can claim an array form, and so have their own summary listed under another's.
        let uids: Vec<_> = files.keys().copied().collect();
        let uid = match (evidence.uid, &uids[..]) {
            (Some(uid), _) | (None, &[uid]) => uid,
            _ if uids.contains(&own_uid()) => own_uid(),
            _ => bail!("the uids {uids:?} each have summaries of job {id}: choose the owner with --user"),
        };
        let mut saved = saved::read(&files.remove(&uid).unwrap_or_default())?;
        if let Some(gap) = saved.gaps.first().filter(|_| saved.reports.is_empty() && running.is_empty()) {
            bail!("{gap}");
        }
        saved
            .reports
            .retain(|report| report.workloads().all(|job| job.job.as_ref().is_none_or(|id| !running.contains(id))));
        evidence.uid = Some(uid);
        evidence.gaps.extend(saved.gaps);
        evidence.reports = saved.reports;
        Ok(())
    }

    fn remote_command(&self, records: &[Record], deadline: Duration) -> anyhow::Result<Vec<String>> {
        let program = match &self.config.job.program {
            Some(program) => program.clone(),
            None => std::env::current_exe()?.to_string_lossy().into_owned(),
        };
        let interval = self.interval.0.min(deadline / 2).as_secs_f64();
        let mut words = vec![program, "job".into(), "--answer".into(), format!("--interval={interval}")];
        words.extend(self.passed_on.iter().cloned());
        if let Some(notice) = &self.notice {
            words.push(format!("--notice={}", serde_json::to_string(notice)?));
        }
        let live = records.iter().any(Record::is_live);
        words.extend(live.then(|| "--live".into()));
        // A rank whose environment was cleaned, as in a container, knows only the raw id of its component or task.
        let has_many_ids = records.iter().flat_map(|record| &record.allocations).nth(1).is_some();
        match records {
            _ if live && has_many_ids => words.push("--all-jobs".into()),
            [record] => words.push(record.id.clone()),
            _ => words.extend(self.id.as_ref().map(JobId::to_string)),
        }
        Ok(words)
    }
}
