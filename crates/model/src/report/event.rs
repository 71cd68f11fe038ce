//! One change that matters.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::words::words;
use super::{Activity, Cause, Peer, QpState, SCHEMA, Scope, Suspect, Transport, Workload};
use crate::units::{Pid, QpNum};

words! {
    EventKind, "kebab-case" {
        /// A QP owes a completion and makes no progress.
        Stuck,
        /// A stalled QP completes new work.
        Recovered,
        /// A QP was closed, or its process exited, while it was stuck.
        Gone,
        /// A QP was closed, or its process exited, after seconds of suspicion.
        Lost,
        /// A QP has waited for long enough to warn of, on evidence too weak to call it stuck.
        Unconfirmed,
        /// A QP has been unpolled for longer than the site allows.
        Unpolled,
        /// A QP stays in the error state while its process waits.
        QpError,
        Unresponsive,
        Responsive,
        /// A job's ranks on this node have made no progress for the time that counts.
        Quiet,
        /// No rank of a job makes progress, on any node that answered. One of its nodes raises this.
        Hung,
        /// A quiet or hung job makes progress again.
        Resumed,
        PortDown,
        PortUp,
        PortFlapping,
        PortSlow,
        PortErrors,
        /// The kernel log reports a fault of an adapter.
        AdapterFault,
        /// qpwatch itself is hindered: a full disk, a blocked journal, a rejected config.
        Trouble,
    }
}

impl EventKind {
    /// Whether it ends a stall or a silence, and the job goes on.
    pub fn is_recovery(self) -> bool {
        matches!(self, Self::Recovered | Self::Responsive | Self::Resumed)
    }
}

/// An event carries the fields of its QP, process, job or port. The others are null.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = allow_null_uid)]
pub struct Event {
    pub schema: u32,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    pub host: String,
    pub event: EventKind,
    /// The event in one line, for people.
    #[serde(default)]
    pub message: String,
    /// `None` for an event of the whole node.
    #[serde(flatten, serialize_with = "fields_or_nulls")]
    pub owner: Option<Workload>,
    pub pid: Option<Pid>,
    pub command: Option<String>,
    pub rank: Option<u32>,
    pub activity: Option<Activity>,
    pub id: Option<String>,
    pub qp_num: Option<QpNum>,
    pub device: Option<String>,
    pub port: Option<u32>,
    pub transport: Option<Transport>,
    pub path: Option<String>,
    pub state: Option<QpState>,
    pub pi: Option<u16>,
    pub ci: Option<u16>,
    pub stalled_s: Option<f64>,
    pub cause: Option<Cause>,
    #[serde(flatten)]
    pub peer: Peer,
    pub quiet_s: Option<f64>,
    /// For `hung`: all of the job was seen, and nothing outside it could set it moving.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certain: Option<bool>,
    /// For `hung`: up to 20, likeliest first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspects: Option<Vec<Suspect>>,
    /// For a port or an adapter: the processes that use the device.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<DeviceUser>,
}

/// An event without an owner has the owner's fields all the same, as null.
fn fields_or_nulls<S: Serializer>(owner: &Option<Workload>, out: S) -> Result<S::Ok, S::Error> {
    if let Some(owner) = owner {
        return owner.serialize(out);
    }
    let blank = serde_json::to_value(Workload::default()).map_err(serde::ser::Error::custom)?;
    let names = blank.as_object().into_iter().flat_map(|fields| fields.keys());
    out.collect_map(names.map(|name| (name, None::<u32>)))
}

fn allow_null_uid(schema: &mut schemars::Schema) {
    if let Some(uid) = schema.pointer_mut("/properties/uid") {
        uid["type"] = serde_json::json!(["integer", "null"]);
        uid["description"] = "Null for an event of the whole node.".into();
    }
}

/// A process that an event of its device concerns.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceUser {
    pub pid: Pid,
    #[serde(flatten)]
    pub owner: Workload,
    pub command: Option<String>,
    pub rank: Option<u32>,
}

impl Event {
    pub fn new(event: EventKind, time: Timestamp, host: &str, message: String) -> Self {
        Self {
            schema: SCHEMA,
            time,
            host: host.to_owned(),
            event,
            message,
            owner: None,
            pid: None,
            command: None,
            rank: None,
            activity: None,
            id: None,
            qp_num: None,
            device: None,
            port: None,
            transport: None,
            path: None,
            state: None,
            pi: None,
            ci: None,
            stalled_s: None,
            cause: None,
            peer: Peer::default(),
            quiet_s: None,
            certain: None,
            suspects: None,
            processes: Vec::new(),
        }
    }

    pub fn uid(&self) -> Option<u32> {
        self.owner.as_ref().map(|owner| owner.uid)
    }

    pub fn job_name(&self) -> Option<String> {
        self.owner.as_ref()?.name()
    }

    /// The event as someone limited to `scope` may see it, if at all.
    pub fn within(mut self, scope: &Scope) -> Option<Self> {
        self.processes.retain(|process| scope.covers(&process.owner));
        let shown = match &self.owner {
            Some(owner) => scope.covers(owner),
            None => scope.job.is_none() || !self.processes.is_empty(),
        };
        shown.then_some(self)
    }
}
