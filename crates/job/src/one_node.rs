//! The rule, applied to one node's report: for `check`, `explain` and `top`.

use std::fmt::Write;

use super::evidence::Evidence;
use super::rule::Condition;
use super::settings::Settings;
use super::verdict::Verdict;
use super::{merge, print, stacks};
use model::report::text::plain;
use model::report::{Finding, Job, Report, Status};
use model::units::Span;

fn verdict(report: &Report, job: &Job) -> anyhow::Result<Verdict> {
    // The node's own settings have gone into its report.
    let settings = Settings { quiet_after: Span::of(job.limit_s.unwrap_or_default()), accept: Vec::new() };
    let (id, uid) = (job.owner.job_alias.clone().or(job.owner.name()), Some(job.owner.uid));
    merge(Evidence { id, uid, reports: vec![report.clone().into()], ..Evidence::default() }, &settings)
}

/// For the parallel jobs that are all on this node. A job's hang is critical only to one who `asked` about that job,
/// since nothing is the matter with the node.
pub fn findings(report: &Report, asked: bool) -> Vec<Finding> {
    let finding = |job: &Job| {
        let verdict = verdict(report, job).ok()?;
        let is_all_here = job.size.is_some_and(|size| job.local_size == Some(size) || verdict.ranks >= size.into());
        let status = match verdict.condition.status() {
            _ if !is_all_here => return None,
            Status::Critical if !asked => Status::Warning,
            status if asked && status != Status::Ok => status,
            _ => return None,
        };
        let remedy = format!("`qpwatch job {}` says where", job.owner.name()?);
        let is_unknown = verdict.condition == Condition::Unknown;
        let remedy = if is_unknown { job.unwatched.clone().unwrap_or_default() } else { remedy };
        Some(Finding::new(status, is_unknown, print::finding(&verdict), &remedy))
    };
    report.jobs.iter().filter(|job| job.size.is_some()).filter_map(finding).collect()
}

/// The verdict on the report's only job, as far as this node can tell.
pub fn only_verdict(report: &Report) -> anyhow::Result<Verdict> {
    match &report.jobs[..] {
        [job] => verdict(report, job),
        [] => anyhow::bail!("the job has no rank on this node"),
        _ => anyhow::bail!("several jobs here have that id: `qpwatch job` can choose among them"),
    }
}

/// That verdict, with the evidence behind it.
pub fn explanation(report: &Report) -> anyhow::Result<String> {
    let (verdict, job) = (only_verdict(report)?, &report.jobs[0]);
    let ago = |seconds: Option<f64>| seconds.map_or("none was seen".into(), |it| format!("{} ago", Span::of(it)));
    let pending = report.processes.iter().filter(|rank| rank.waited_s.is_some()).count();
    let calls = match &job.unwatched {
        Some(why) => format!("cannot be watched: {why}"),
        None => format!("{pending} of {} ranks are inside one that has not returned", verdict.ranks),
    };
    let rule = job.limit_s.map_or("it is a service, and may wait for ever".into(), |limit| {
        format!("it is hung after {} with no traffic, no call that returns, and no work", Span::of(limit))
    });
    let certainty = match &verdict.doubt {
        Some(doubt) => format!("not certain: {doubt}"),
        None if verdict.hung => {
            "certain: every rank is inside a communication call that has not returned, or is gone".into()
        }
        None => "this is one node's view".into(),
    };
    let mut out = String::new();
    let mut line = |label: &str, text: &str| _ = writeln!(out, "{label:<11}{}", plain(text));
    line("Verdict", &print::finding(&verdict));
    line("Rule", &rule);
    line("Progress", &ago(job.progress_s));
    line("RDMA", &ago(job.silent_s));
    line("Calls", &calls);
    line("Certainty", &certainty);
    if let Some(suspect) = verdict.suspects.first() {
        let who = suspect.rank.map_or(suspect.host.clone(), |rank| format!("rank {rank}"));
        line("Points at", &format!("{who} {}", suspect.reason));
    }
    line("Next", &format!("qpwatch job {}", job.owner.name().unwrap_or_default()));
    Ok(format!("{out}\n{}", stacks::tree(&verdict)))
}
