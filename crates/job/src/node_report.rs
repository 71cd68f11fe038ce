//! One node's report or summary: the two have the same parts.

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::summary::{self, History};
use model::report::port::PortFault;
use model::report::{
    Activity, Basis, CallKind, Cause, Coverage, EventKind, Finding, Job, JobState, OtherProcess, Port, Process, Qp,
    QpState, Report, SCHEMA, Status, Transport, Visibility, Workload,
};

#[derive(Debug, Deserialize)]
pub struct NodeReport {
    schema: u32,
    pub host: String,
    pub time: Timestamp,
    /// A summary has neither a status nor `complete`.
    pub status: Option<Status>,
    pub complete: Option<bool>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub jobs: Vec<Job>,
    pub processes: Vec<Process>,
    #[serde(default)]
    pub qps: Vec<Qp>,
    #[serde(default)]
    pub ports: Vec<Port>,
    pub summary: Option<History>,
    /// These three are only in a node's answer to `qpwatch job`.
    #[serde(default)]
    pub others: Vec<OtherProcess>,
    /// By this node's daemon: the node that runs an action for the job.
    pub turn_holder: Option<String>,
    #[serde(default)]
    pub has_raised_hung: bool,
    /// Part of it was not understood, and that part could bear on the verdict.
    #[serde(skip)]
    pub is_partial: bool,
}

impl From<Report> for NodeReport {
    fn from(report: Report) -> Self {
        let Report { schema, host, time, status, complete, findings, jobs, processes, qps, ports, .. } = report;
        let (status, complete) = (Some(status), Some(complete));
        Self {
            schema,
            host,
            time,
            status,
            complete,
            findings,
            jobs,
            processes,
            qps,
            ports,
            summary: None,
            others: Vec::new(),
            turn_holder: None,
            has_raised_hung: false,
            is_partial: false,
        }
    }
}

impl NodeReport {
    /// Every job that the node speaks of, with repeats.
    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        // A summary is of one job, whatever its processes called it.
        let is_live = self.summary.is_none();
        let present = self.jobs.iter().map(|job| &job.owner).chain(self.living().map(|process| &process.owner));
        self.summary.iter().map(|history| &history.owner).chain(present.take_while(move |_| is_live))
    }

    pub fn living(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.visibility != Visibility::Stale)
    }

    /// A new schema or version means that known fields have changed their meaning.
    pub fn check_version(self) -> anyhow::Result<Self> {
        let is_newer_summary = self.summary.as_ref().is_some_and(|history| history.version > summary::VERSION);
        ensure!(self.schema <= SCHEMA && !is_newer_summary, "was written by a newer qpwatch");
        Ok(self)
    }

    /// Reads a report of which some parts are unknown to this version, as a node with a newer one may send.
    pub fn read_leniently(mut report: Value) -> anyhow::Result<Self> {
        ensure!(report["schema"].as_u64() <= Some(SCHEMA.into()), "was written by a newer qpwatch");
        let mut reader = LenientReader::default();
        let unknown = || json!("unknown");
        reader.replace::<Status>(&mut report, "status", unknown());
        reader.list::<Finding>(&mut report, "/findings", |reader, finding| {
            reader.replace::<Status>(finding, "status", unknown());
        });
        reader.list::<Job>(&mut report, "/jobs", |reader, job| {
            reader.replace::<JobState>(job, "state", unknown());
            reader.replace::<Basis>(job, "basis", json!("silence"));
            for position in job.get_mut("positions").and_then(Value::as_array_mut).into_iter().flatten() {
                reader.replace::<CallKind>(position, "kind", json!("running"));
            }
        });
        reader.list::<Process>(&mut report, "/processes", |reader, process| {
            reader.replace::<Visibility>(process, "visibility", json!("denied"));
            reader.replace::<Activity>(process, "activity", unknown());
            drop_detail::<Coverage>(process, "coverage");
        });
        reader.list::<Qp>(&mut report, "/qps", |reader, qp| {
            reader.replace::<QpState>(qp, "state", unknown());
            drop_detail::<Transport>(qp, "transport");
            drop_detail::<Cause>(qp, "cause");
        });
        reader.list::<Port>(&mut report, "/ports", |reader, port| {
            reader.list::<PortFault>(port, "/faults", |_, _| {});
        });
        reader.list::<summary::stored::Stall>(&mut report, "/summary/stalls", |reader, stall| {
            reader.replace::<EventKind>(stall, "outcome", Value::Null);
            drop_detail::<Activity>(stall, "activity");
            drop_detail::<Cause>(stall, "cause");
        });
        let report: Self = serde_json::from_value(report).context("is not a whole report or summary")?;
        Self { is_partial: reader.has_lost_something, ..report }.check_version()
    }
}

#[derive(Default)]
struct LenientReader {
    has_lost_something: bool,
}

impl LenientReader {
    /// Puts `stand_in` in place of a field that is no `T`.
    fn replace<T: DeserializeOwned>(&mut self, object: &mut Value, field: &str, stand_in: Value) {
        if let Some(value) = unreadable_field::<T>(object, field) {
            *value = stand_in;
            self.has_lost_something = true;
        }
    }

    /// Mends each entry of a list, and removes those that are still no `T`.
    fn list<T: DeserializeOwned>(&mut self, object: &mut Value, pointer: &str, mend: impl Fn(&mut Self, &mut Value)) {
        let Some(entries) = object.pointer_mut(pointer).and_then(Value::as_array_mut) else { return };
        entries.retain_mut(|entry| {
            mend(self, entry);
            let is_readable = T::deserialize(&*entry).is_ok();
            self.has_lost_something |= !is_readable;
            is_readable
        });
    }
}

/// Clears a field that is no `T`, and that no status depends on.
fn drop_detail<T: DeserializeOwned>(object: &mut Value, field: &str) {
    if let Some(value) = unreadable_field::<T>(object, field) {
        *value = Value::Null;
    }
}

fn unreadable_field<'a, T: DeserializeOwned>(object: &'a mut Value, field: &str) -> Option<&'a mut Value> {
    object.get_mut(field).filter(|value| Option::<T>::deserialize(&**value).is_err())
}
