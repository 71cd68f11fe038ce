//! Chooses what to judge: one job, the tasks of an array, or a job that was not found.

use std::collections::HashSet;

use super::evidence::{Evidence, NoAnswer};
use super::judge::{judge, refusals, silent};
use super::missing::Missing;
use super::rule::Condition;
use super::settings::Settings;
use super::suspects::{self, JobContext};
use super::verdict::Verdict;
use super::{array, select};
use model::report::{SCHEMA, Status, text};

pub fn merge(mut evidence: Evidence, settings: &Settings) -> anyhow::Result<Verdict> {
    evidence.use_given_host_names();
    let selected = select::select(&evidence)?;
    let mut verdict = match &selected[..] {
        [] => not_found(&evidence),
        [job] if !evidence.has_pending_tasks => {
            let reports: Vec<_> = evidence.reports.iter().collect();
            let mut verdict = judge(&evidence, job, &reports, &expected_hosts(&evidence, &job.hosts), settings);
            if evidence.id.is_some() && !select::is_whole_array(&evidence, &job.workload) {
                verdict.name.clone_from(&evidence.id);
            }
            verdict
        }
        tasks => array::judge(&evidence, tasks, settings),
    };
    if !evidence.gaps.is_empty() {
        verdict.status = verdict.status.max(Status::Unknown);
        (verdict.complete, verdict.certain) = (false, false);
        verdict.doubt = verdict.doubt.or(verdict.hung.then(|| "not all of it could be seen".into()));
        verdict.notes.splice(..0, evidence.gaps);
    }
    Ok(verdict)
}

/// The hosts that the user or else the scheduler named, and those that are known to have failed.
fn expected_hosts(evidence: &Evidence, scheduled: &[String]) -> Vec<String> {
    let named = if evidence.hosts.is_empty() { scheduled } else { &evidence.hosts };
    let mut seen = HashSet::new();
    named.iter().chain(evidence.no_answers.keys()).filter(|host| seen.insert(*host)).cloned().collect()
}

/// Neither the scheduler nor any node speaks of the job.
fn not_found(evidence: &Evidence) -> Verdict {
    let answered: HashSet<_> = evidence.reports.iter().map(|report| report.host.as_str()).collect();
    let silent = silent(evidence, &expected_hosts(evidence, &[]), &answered, &NoAnswer::new("did not answer"));
    let unsearched = evidence.reports.iter().filter_map(|report| {
        let finding = super::part::unsearched(report)?;
        Some(format!("{}: {}", report.host, finding.text))
    });
    let reason = match (&evidence.obstacle, &evidence.id) {
        (Some(obstacle), _) => Some(obstacle.clone()),
        (None, Some(_)) if silent.is_empty() => {
            let nodes = text::count(answered.len() as u64, "node");
            Some(format!("was not found on the {nodes} that answered: check the id, and the job's nodes (--hosts)"))
        }
        (None, _) => None,
    };
    Verdict {
        schema: SCHEMA,
        job: evidence.id.clone(),
        name: evidence.id.clone(),
        uid: evidence.uid,
        status: Status::Unknown,
        condition: Condition::Unknown,
        reason,
        nodes: answered.len() as u64,
        suspects: suspects::find(&[], &silent, &Missing::default(), &[], &[], &JobContext::default()),
        notes: refusals(&silent).into_iter().chain(unsearched).collect(),
        silent: silent.into_iter().map(|(host, _)| host).collect(),
        ..Verdict::default()
    }
}
