//! Which of the reports on a job are of one run, and of one moment.

use std::collections::{BTreeMap, HashSet};

use jiff::SignedDuration;

use super::node_report::NodeReport;
use super::part::Part;
use super::select::Selection;
use super::settings::Settings;
use model::units::Span;

/// Saved reports count as one look at the job if they are this close. Gathering them by hand takes minutes.
const LONGEST_SPREAD: SignedDuration = SignedDuration::from_mins(15);
/// A summary that ends this long before another begins is not of the same run, however the clocks are set.
const BETWEEN_RUNS: SignedDuration = SignedDuration::from_secs(60);

/// Each node's latest report on the job's latest run. Also names the summaries that are of some other run.
pub fn latest<'a>(
    reports: &[&'a NodeReport],
    job: &Selection,
    hosts: &[String],
    settings: &Settings,
    notes: &mut Vec<String>,
) -> (Vec<Part<'a>>, Vec<String>) {
    let expected: HashSet<_> = hosts.iter().map(String::as_str).collect();
    let ours = |part: &Part| match &part.report.summary {
        Some(history) => job.covers(&history.owner),
        None => !part.is_empty() || part.blind || expected.contains(part.host()),
    };
    let mut parts: Vec<_> = reports.iter().map(|report| Part::new(report, job, settings)).filter(ours).collect();
    // Not every Slurm tells the epilog which run it ends, so the runs are told apart by time.
    let histories = || parts.iter().filter_map(|part| part.report.summary.as_ref());
    let mut nodes_of = BTreeMap::new();
    let has_moved = histories().any(|it| *nodes_of.entry(&it.component).or_insert(&it.nodes) != &it.nodes);
    if has_moved || histories().any(|history| history.run > 0) {
        let begun = histories().filter(|it| Some(it.started) < it.ended).map(|history| history.started).max();
        parts.retain(|part| Some(part.report.time) >= begun);
        notes.push(
            "the job was requeued; this is its last run, and --from reads the summaries of an earlier one".into(),
        );
    }
    // Components that share a node leave the same summary, unless the daemon took them for different jobs.
    let source = |part: &Part<'a>| {
        let is_component = part.report.summary.as_ref().is_some_and(|history| history.component.is_some());
        let seen_as = part.report.processes.first().and_then(|process| process.owner.job.as_deref());
        (part.host(), seen_as.filter(|_| is_component))
    };
    parts.sort_by_key(|part| (source(part), std::cmp::Reverse(part.report.time)));
    let mut of_other_runs = Vec::new();
    let launcher = |part: &Part| part.report.summary.as_ref().and_then(|history| history.owner.launcher);
    parts.dedup_by(|earlier, later| {
        let is_same_node = source(earlier) == source(later);
        of_other_runs.extend((is_same_node && launcher(earlier) != launcher(later)).then(|| of_another_run(earlier)));
        is_same_node
    });
    let watched = parts.iter().filter_map(|part| part.report.summary.as_ref()).filter(|it| it.last_seen.is_some());
    if let Some(begun) = watched.map(|history| history.started).max() {
        let is_earlier =
            |part: &mut Part| part.report.summary.is_some() && begun.duration_since(part.report.time) > BETWEEN_RUNS;
        of_other_runs.extend(parts.extract_if(.., is_earlier).map(|part| of_another_run(&part)));
    }
    (parts, of_other_runs)
}

fn of_another_run(part: &Part) -> String {
    let name = part.report.summary.as_ref().and_then(|history| history.owner.name()).unwrap_or_default();
    let (host, time) = (part.host(), part.report.time);
    format!(
        "{host}'s summary of job {name} from {time:.0} is of another run, and was left out: give --from only that run's files"
    )
}

/// Names each report that is too old to stand beside the newest. A summary's time is when the job left its node.
pub fn outdated(parts: &[Part]) -> Vec<String> {
    let reports = || parts.iter().map(|part| part.report).filter(|report| report.summary.is_none());
    let Some(newest) = reports().map(|report| report.time).max() else { return Vec::new() };
    let note = |report: &NodeReport| {
        let age = newest.duration_since(report.time);
        (age > LONGEST_SPREAD).then(|| {
            let (host, time, age) = (&report.host, report.time, Span::of(age.as_secs_f64().round()));
            format!("the report of {host} is from {time:.0}, {age} before the newest: save it again, or set its clock")
        })
    };
    reports().filter_map(note).collect()
}
