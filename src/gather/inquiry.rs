//! A daemon's question to all the nodes of a job. It runs in a process of its own, `qpwatch inquire`, since it can
//! block, and since the answers of a large job take much memory.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::notice::{Notice, Purpose};
use super::{Query, saved};
use crate::batch_system::{Scheduler, owners_record};
use crate::config::Config;
use job::evidence::Evidence;
use job::print;
use job::record::{Record, Stage};
use model::report::text::count;
use model::report::{Job, JobState, Suspect};
use model::units::Span;

/// For all nodes to answer.
pub const TIMEOUT: Span = Span::secs(30);
const MOST_SUSPECTS: usize = 20;
const MOST_CALLS_NAMED: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub notice: Notice,
    /// The daemon's own configuration file and socket.
    pub config: Option<PathBuf>,
    pub socket: PathBuf,
    /// Nobody is asked if this node comes later than this among the job's nodes, counted from 0.
    pub latest_place: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    /// Nodes before this one ask first.
    NotYet { place: usize },
    /// The job spans nodes that the daemon has no launcher for.
    OutOfReach,
    Answered {
        finding: Finding,
        /// Another node has raised `hung`, and goes on asking.
        is_raised_elsewhere: bool,
    },
    /// For a notice about an action's turn. The first of the job's nodes whose daemon has answered names its holder.
    Turn { holder: Option<String> },
}

/// What a daemon needs of the verdict.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finding {
    pub hung: bool,
    pub certain: bool,
    /// Some rank is shown to work or to communicate.
    pub moves: bool,
    /// A node watches the job's calls, and has not yet done so for the whole time that counts.
    pub is_early: bool,
    pub waited_s: f64,
    pub nodes: u64,
    pub suspects: Vec<Suspect>,
    /// One line for the journal, which gets none of the program's own frames.
    pub message: String,
    /// As `qpwatch job` prints it.
    pub report: String,
}

impl Finding {
    fn of(evidence: Evidence, settings: &job::Settings) -> anyhow::Result<Self> {
        let is_early = evidence.reports.iter().flat_map(|report| &report.jobs).any(is_undecided);
        let verdict = job::merge(evidence, settings)?;
        let calls = verdict.groups.iter().filter_map(|group| Some((group.ranks, group.call.as_ref()?)));
        let calls = calls.take(MOST_CALLS_NAMED).map(|(ranks, call)| format!("{} in {call}", count(ranks, "rank")));
        let suspect = verdict.suspects.first().map(|suspect| match suspect.rank {
            Some(rank) => format!("first suspect: rank {rank} on {}", suspect.host),
            None => format!("first suspect: {}", suspect.host),
        });
        let doubt = verdict.doubt.as_ref().map(|doubt| format!("not certain: {doubt}"));
        let parts: Vec<_> = [print::finding(&verdict)].into_iter().chain(calls).chain(suspect).chain(doubt).collect();
        Ok(Self {
            is_early,
            hung: verdict.hung,
            certain: verdict.certain,
            moves: !verdict.hung && verdict.state.is_moving(),
            waited_s: verdict.waited_s.unwrap_or_default(),
            nodes: verdict.nodes + verdict.silent.len() as u64,
            message: parts.join("; "),
            report: print::verdict(&verdict, false),
            suspects: verdict.suspects.into_iter().take(MOST_SUSPECTS).collect(),
        })
    }
}

fn is_undecided(job: &Job) -> bool {
    job.state == JobState::Waiting && job.unwatched.is_none() && job.basis.is_none()
}

/// `None` for a job that no scheduler knows, which is then judged by this node alone.
fn running_record(config: &Config, notice: &Notice) -> anyhow::Result<Option<Record>> {
    let record = owners_record(config.scheduler(), &config.tools(), &notice.owner)?;
    ensure!(record.as_ref().is_none_or(|it| it.stage == Stage::Running), "the scheduler does not have it running");
    Ok(record)
}

pub fn run(request: Request) -> anyhow::Result<Outcome> {
    let Request { notice, config, socket, latest_place } = request;
    let config = Config::load(config.as_deref())?;
    let record = running_record(&config, &notice)?;
    let spans_nodes = record.as_ref().is_some_and(|record| record.hosts().len() > 1);
    let place = record.as_ref().map_or(Some(0), |record| record.place_of(&notice.from));
    let place = place.with_context(|| format!("it does not run on {} now", notice.from))?;
    if spans_nodes && config.scheduler() != Scheduler::Slurm && config.job.launcher.is_none() {
        return Ok(Outcome::OutOfReach);
    } else if place > latest_place {
        return Ok(Outcome::NotYet { place });
    }
    // An array's id is also the raw id of one of its tasks, and would bring all the others.
    let name = record.as_ref().map_or(notice.owner.name(), |it| it.alias.clone().or(Some(it.id.clone())));
    let name = name.context("the job has no name")?;
    let is_inquiry = matches!(notice.purpose, Purpose::Inquire { .. });
    let query = Query {
        id: name.parse().ok(),
        uid: Some(notice.owner.uid),
        hosts: Vec::new(),
        launcher: None,
        interval: Span::secs(10),
        timeout: TIMEOUT,
        live: true,
        passed_on: vec![format!("--socket={}", std::path::absolute(&socket)?.display())],
        socket: Some(socket),
        notice: Some(notice),
        config,
    };
    let evidence = if spans_nodes {
        query.gather()?
    } else {
        let here = saved::scan(&query.question(Some(&name)).answer()?);
        Evidence { id: Some(name), reports: here.reports, gaps: here.gaps, ..query.evidence() }
    };
    if !is_inquiry {
        return Ok(Outcome::Turn { holder: evidence.reports.into_iter().find_map(|report| report.turn_holder) });
    }
    let is_raised_elsewhere = evidence.reports.iter().any(|report| report.has_raised_hung);
    Ok(Outcome::Answered { finding: Finding::of(evidence, &query.config.verdict_settings())?, is_raised_elsewhere })
}
