//! Where a job's accounts come from: its nodes while it runs, its summaries afterwards, or saved files.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::bail;
use serde_json::json;

use super::account;
use super::launch::{Launch, Launcher};
use super::scheduler::{Record, Scheduler, Stage, hostlist};
use super::store::Store;
use super::summary::Remembered;
use super::verdict::Evidence;
use crate::config::Config;
use crate::daemon::client;
use crate::report::{JobState, Report};
use crate::sys::command::until_interrupted;
use crate::sys::user::own_uid;
use crate::sys::words::JobId;
use crate::units::Span;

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
}

impl Query {
    fn evidence(&self) -> Evidence {
        let id = self.id.as_ref().map(JobId::to_string);
        Evidence { id, uid: self.uid, hosts: self.hosts.clone(), ..Evidence::default() }
    }

    pub fn saved(&self, paths: &[PathBuf]) -> anyhow::Result<Evidence> {
        let saved = account::read(paths)?;
        match saved.unreadable.first() {
            Some((_, reason)) if saved.accounts.is_empty() => bail!("{reason}"),
            None if saved.accounts.is_empty() => bail!("there is no report or summary in what --from names"),
            _ => {}
        }
        let gaps = saved.unreadable.into_iter().map(|(_, reason)| reason).collect();
        Ok(Evidence { accounts: saved.accounts, gaps, ..self.evidence() })
    }

    pub fn gather(&self) -> anyhow::Result<Evidence> {
        let (start, tools, mut evidence) = (Instant::now(), self.config.tools(), self.evidence());
        let mut record = None;
        if let Some(id) = self.id.as_ref().filter(|id| !id.as_str().starts_with("launcher-")) {
            let deadline = (self.timeout.0 / 2).min(Duration::from_secs(10));
            match crate::sys::block_on(Scheduler::of(&self.config).look_up(&tools, id, deadline)) {
                Ok(found) => record = found,
                Err(error) => evidence.gaps.push(format!("{error:#}")),
            }
        }
        if let Some(record) = &record {
            evidence.id = Some(record.id.clone());
            evidence.uid = Some(record.uid()?);
            if evidence.hosts.is_empty() {
                evidence.hosts.clone_from(&record.hosts);
            }
        }
        let stage = record.as_ref().map(|record| record.stage);
        let live = matches!(stage, Some(Stage::Running | Stage::Suspended));
        let by_srun = live && Scheduler::of(&self.config) == Scheduler::Slurm;
        let mut launcher = self.launcher.or(self.config.job.launcher);
        if live || !self.hosts.is_empty() {
            launcher = launcher.or(Some(if by_srun { Launcher::Srun } else { Launcher::Ssh }));
        }
        if !live && self.launcher.is_none() {
            launcher = launcher.filter(|launcher| *launcher != Launcher::Srun);
        }
        if stage == Some(Stage::Suspended) && launcher == Some(Launcher::Srun) {
            bail!("the job is suspended, so srun cannot reach its nodes; another --launcher can");
        }
        if !live && self.hosts.is_empty() {
            self.add_summaries(&mut evidence)?;
        }

        let answered: std::collections::HashSet<_> = evidence.accounts.iter().map(|account| &account.host).collect();
        let missing: Vec<_> = evidence.hosts.iter().filter(|host| !answered.contains(host)).cloned().collect();
        match launcher {
            Some(launcher) if !missing.is_empty() => {
                let deadline = self.timeout.0.saturating_sub(start.elapsed());
                let words = self.remote_command(&evidence, deadline, live)?;
                let record: Option<&Record> = record.as_ref().filter(|_| by_srun);
                let launch = Launch { launcher, tools: &tools, record, words, deadline };
                until_interrupted(launch.ask(&missing, &mut evidence))?;
            }
            _ if !evidence.accounts.is_empty() => {}
            _ if stage == Some(Stage::Pending) => bail!("the job has not started yet"),
            _ if stage == Some(Stage::Ended) => bail!(
                "the job has ended, and {} has no summary of it; if its nodes keep their own, fetch them with --launcher",
                Store::published(&self.config).0.display()
            ),
            _ => evidence.accounts = account::parse(&self.look_here()?)?,
        }
        Ok(evidence)
    }

    fn add_summaries(&self, evidence: &mut Evidence) -> anyhow::Result<()> {
        let Some(id) = &evidence.id else { return Ok(()) };
        let mut stores = Store::readable(&self.config).into_iter().map(|store| store.files_of(id));
        let Some(files) = stores.find(|files| !files.is_empty()) else { return Ok(()) };
        // Anyone can claim an array form, and so have their own summary listed under another's.
        let uids: Vec<_> = files.keys().copied().collect();
        let uid = match (evidence.uid, &uids[..]) {
            (Some(uid), _) | (None, &[uid]) => uid,
            _ if uids.contains(&own_uid()) => own_uid(),
            _ => bail!("the uids {uids:?} each have summaries of job {id}: choose the owner with --user"),
        };
        evidence.uid = Some(uid);
        let saved = account::read(files.get(&uid).map_or(&[], Vec::as_slice))?;
        if let Some((_, reason)) = saved.unreadable.first().filter(|_| saved.accounts.is_empty()) {
            bail!("{reason}");
        }
        evidence.gaps.extend(saved.unreadable.into_iter().map(|(_, reason)| reason));
        evidence.accounts = saved.accounts;
        if let Some(nodes) = account::latest_nodes(evidence.accounts.iter()) {
            evidence.hosts = hostlist::expand(nodes)?;
        }
        Ok(())
    }

    fn remote_command(&self, evidence: &Evidence, deadline: Duration, live: bool) -> anyhow::Result<Vec<String>> {
        let program = match &self.config.job.program {
            Some(program) => program.clone(),
            None => std::env::current_exe()?.to_string_lossy().into_owned(),
        };
        let interval = self.interval.0.min(deadline / 2).as_secs_f64();
        let mut words = vec![program, "job".into(), "--answer".into(), format!("--interval={interval}")];
        words.extend(live.then(|| "--live".into()));
        words.extend(self.passed_on.iter().cloned().chain(evidence.id.clone()));
        Ok(words)
    }

    /// This node's answer to a launcher.
    pub fn answer(&self) -> anyhow::Result<String> {
        Ok(super::frames::wrap(&crate::sys::host_name(), &self.look_here()?))
    }

    /// This node's account as JSON: the daemon's report, what is remembered of a job that has left, or a check.
    fn look_here(&self) -> anyhow::Result<String> {
        const PATIENCE: Duration = Duration::from_secs(5);

        let id = self.id.as_ref().map(JobId::as_str);
        let socket = self.socket.as_deref().or(self.config.daemon.socket.as_deref());
        let dumped = client::ask::<Report>(socket, &json!({"op": "dump", "job": id}), PATIENCE).ok();
        let running = dumped.as_ref().is_some_and(|report| !report.jobs.is_empty());
        if let Some(id) = id.filter(|_| !running && !self.live) {
            let mut summaries: Vec<_> =
                Store::readable(&self.config).iter().flat_map(|store| store.of_job(id)).collect();
            let host = dumped.as_ref().map_or_else(|| self.config.host(), |report| report.host.clone());
            summaries.retain(|summary| summary.host == host);
            if summaries.is_empty() && dumped.is_some() {
                let request = json!({"op": "summary", "job": id});
                summaries = client::ask::<Remembered>(socket, &request, PATIENCE).map_or(Vec::new(), |it| it.summaries);
            }
            if !summaries.is_empty() {
                return Ok(summaries.iter().map(serde_json::to_string).collect::<Result<_, _>>()?);
            }
        }
        let report = match dumped {
            Some(report) => report,
            None => self.check(id)?,
        };
        Ok(serde_json::to_string(&report)?)
    }

    fn check(&self, id: Option<&str>) -> anyhow::Result<Report> {
        let mut report = crate::sys::block_on(crate::pipeline::check(&self.config, self.interval.0, id))?;
        // A check raises quiet only for a job that it was given by name.
        for job in report.jobs.iter_mut().filter(|job| id.is_none() && job.state == JobState::Waiting) {
            job.quiet |= job.quiet_s.is_some_and(|quiet| quiet >= 0.8 * self.interval.0.as_secs_f64());
        }
        Ok(report)
    }
}
