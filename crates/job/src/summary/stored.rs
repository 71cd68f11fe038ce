//! Version 1 of a summary, as files and the daemon's socket hold it. `docs/schedulers.md` describes it to users.
//!
//! Summaries outlive an upgrade, so a field here keeps its name and meaning, and a new one needs a default.
//! The report's own types are a published format too, and stand here as they are.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ActionTaken, Hang};
use model::report::{Activity, Cause, EventKind, Job, Peer, Port, Process, RankEnd, Workload};
use model::units::{Pid, QpNum};

#[derive(Serialize, Deserialize)]
pub struct Summary {
    schema: u32,
    host: String,
    time: Timestamp,
    summary: History,
    jobs: Vec<Job>,
    processes: Vec<Process>,
    ports: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
pub struct History {
    version: u32,
    #[serde(flatten)]
    owner: Workload,
    run: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    component: Option<String>,
    nodes: Option<String>,
    started: Timestamp,
    ended: Option<Timestamp>,
    last_seen: Option<Timestamp>,
    watched_s: f64,
    stalls: Vec<Stall>,
    stalls_omitted: u64,
    gap: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ends: Option<Vec<RankEnd>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hang: Option<Hang>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    actions: Vec<ActionTaken>,
}

#[derive(Serialize, Deserialize)]
pub struct Stall {
    kind: EventKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    pid: Option<Pid>,
    rank: Option<u32>,
    qp_num: Option<QpNum>,
    device: Option<String>,
    path: Option<String>,
    since: Timestamp,
    stalled_s: f64,
    cause: Option<Cause>,
    activity: Option<Activity>,
    outcome: Option<EventKind>,
    #[serde(flatten)]
    peer: Peer,
}

impl From<super::Summary> for Summary {
    fn from(model: super::Summary) -> Self {
        Self {
            schema: model.schema,
            host: model.host,
            time: model.time,
            summary: model.summary.into(),
            jobs: model.jobs,
            processes: model.processes,
            ports: model.ports,
        }
    }
}

impl From<Summary> for super::Summary {
    fn from(stored: Summary) -> Self {
        Self {
            schema: stored.schema,
            host: stored.host,
            time: stored.time,
            summary: stored.summary.into(),
            jobs: stored.jobs,
            processes: stored.processes,
            ports: stored.ports,
        }
    }
}

impl From<super::History> for History {
    fn from(model: super::History) -> Self {
        Self {
            version: model.version,
            owner: model.owner,
            run: model.run,
            component: model.component,
            nodes: model.nodes,
            started: model.started,
            ended: model.ended,
            last_seen: model.last_seen,
            watched_s: model.watched_s,
            stalls: model.stalls.into_iter().map(Into::into).collect(),
            stalls_omitted: model.stalls_omitted,
            gap: model.gap,
            ends: model.ends,
            hang: model.hang,
            actions: model.actions,
        }
    }
}

impl From<History> for super::History {
    fn from(stored: History) -> Self {
        Self {
            version: stored.version,
            owner: stored.owner,
            run: stored.run,
            component: stored.component,
            nodes: stored.nodes,
            started: stored.started,
            ended: stored.ended,
            last_seen: stored.last_seen,
            watched_s: stored.watched_s,
            stalls: stored.stalls.into_iter().map(Into::into).collect(),
            stalls_omitted: stored.stalls_omitted,
            gap: stored.gap,
            ends: stored.ends,
            hang: stored.hang,
            actions: stored.actions,
        }
    }
}

impl From<super::Stall> for Stall {
    fn from(model: super::Stall) -> Self {
        Self {
            kind: model.kind,
            id: model.id,
            pid: model.pid,
            rank: model.rank,
            qp_num: model.qp_num,
            device: model.device,
            path: model.path,
            since: model.since,
            stalled_s: model.stalled_s,
            cause: model.cause,
            activity: model.activity,
            outcome: model.outcome,
            peer: model.peer,
        }
    }
}

impl From<Stall> for super::Stall {
    fn from(stored: Stall) -> Self {
        Self {
            kind: stored.kind,
            id: stored.id,
            pid: stored.pid,
            rank: stored.rank,
            qp_num: stored.qp_num,
            device: stored.device,
            path: stored.path,
            since: stored.since,
            stalled_s: stored.stalled_s,
            cause: stored.cause,
            activity: stored.activity,
            outcome: stored.outcome,
            peer: stored.peer,
        }
    }
}
