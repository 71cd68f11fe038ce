//! The epilog's summary: what the daemon remembers of the job, completed and published.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::context::Job;
use super::ledger::Snapshot;
use super::{Call, ports};
use crate::summary_store::Store;
use job::hostlist;
use job::summary::Summary;

/// Summaries that a node keeps when the site has named no directory for them.
const MOST_SUMMARIES: usize = 10_000;
/// A shared file system that hangs must leave time to write the summary on the node.
const SHARED_PATIENCE: Duration = Duration::from_secs(2);

pub fn leave_summary(call: &Call, job: &Job, start: Option<&Snapshot>, end: &Snapshot) {
    let summary = summarize(call, job, start, end);
    // Slurm can repeat an epilog, and an empty summary would hide the real one.
    let unseen = start.is_none() && summary.summary.last_seen.is_none() && summary.summary.stalls.is_empty();
    if has_nothing_to_tell(&summary) {
        return;
    }
    let path = Store::published(&call.config).path(&summary);
    if unseen && in_time(move || Ok(path.exists())).unwrap_or(false) {
        return;
    }
    call.note(summary.summary.stalls.iter().any(|stall| !stall.recovered()), "summary", &summary.line());
    // Another component's epilog on this node may still need what the daemon remembers.
    if publish(call, &summary) && summary.summary.gap.is_none() && job.whole.is_none() {
        // A requeued job can come back without a prolog.
        let _ = call.forget(job);
    }
}

/// Most of a cluster's jobs have one node and no rank. Beside other nodes' summaries, a missing one would be a gap.
fn has_nothing_to_tell(summary: &Summary) -> bool {
    let history = &summary.summary;
    let hosts = history.nodes.as_deref().and_then(|nodes| hostlist::expand(nodes).ok());
    let is_on_one_node = history.component.is_none() && hosts.is_some_and(|hosts| hosts.len() == 1);
    let had_no_rank = history.last_seen.is_none() && history.ends.as_ref().is_none_or(Vec::is_empty);
    is_on_one_node && had_no_rank && history.stalls.is_empty() && history.gap.is_none()
}

/// Takes only what was seen of the job's real owner: others may have claimed its id.
fn summarize(call: &Call, job: &Job, start: Option<&Snapshot>, end: &Snapshot) -> Summary {
    let mut gap = None;
    let remembered = job.ids().find_map(|id| {
        let known = match call.ask_for_summaries(json!({"job": id, "uid": job.user.uid})) {
            Ok(answer) => answer.summaries,
            Err(_) => {
                gap = Some("the daemon did not answer at the job's end".into());
                Store::working(&call.config).of_job(id)
            }
        };
        // An array's id is also the raw id of one of its tasks, and brings the others' summaries too.
        let is_this_run = |summary: &Summary| {
            let owner = &summary.summary.owner;
            owner.uid == job.user.uid && owner.is_exactly(id) && start.is_none_or(|start| summary.time >= start.time)
        };
        known.into_iter().rfind(is_this_run)
    });
    let mut summary = remembered.unwrap_or_else(|| Summary::new(job.owner(), "", end.time));
    (summary.host, summary.time) = (call.config.host(), end.time);
    summary.ports = ports::compare(start.unwrap_or(end), end, &call.config.ports);
    let history = &mut summary.summary;
    history.owner.job_alias = job.alias.clone().or(history.owner.job_alias.take());
    if job.whole.is_some() {
        history.owner = job.owner();
        history.component = Some(job.id.to_string());
    }
    history.started = start.map_or(history.started, |start| start.time);
    (history.nodes, history.ended, history.gap) = (job.nodes.clone(), Some(end.time), gap);
    summary
}

/// Says whether the summary is now in some file.
fn publish(call: &Call, summary: &Summary) -> bool {
    let find_group = |name: String| call.attempt("find summary_group", in_time(move || sys::user::gid_of(&name)));
    let group = call.config.hook.summary_group.clone().and_then(find_group);
    let (shared, copy) = (call.config.hook.summary_dir.clone().map(Store), summary.clone());
    let written = shared.map(|shared| in_time(move || shared.publish(&copy, group)));
    if written.and_then(|written| call.attempt("write to summary_dir", written)).is_some() {
        return true;
    }
    let local = Store::of_node(&call.config);
    sys::dir::prune(&local.0, MOST_SUMMARIES);
    call.attempt("write the summary", local.publish(summary, group)).is_some()
}

fn in_time<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (outbox, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || outbox.send(work()));
    outcome.recv_timeout(SHARED_PATIENCE).context("the file system does not answer")?
}
