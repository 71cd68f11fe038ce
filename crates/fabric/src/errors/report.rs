//! The report on port errors: what scripts parse.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counters::Kind;
use crate::ids::{End, Guid, Name, PortNum};
use crate::rate::Rate;
use crate::verdict::Verdict;

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The run was not cut off.
    pub complete: bool,
    pub covers: Option<Covers>,
    pub nodes_checked: Option<u64>,
    pub ports_checked: Option<u64>,
    pub suppressed: Vec<String>,
    /// Whether links are ranked by growth since a baseline, or by value.
    pub compared: bool,
    pub counters: Vec<Counter>,
    pub meanings: BTreeMap<&'static str, &'static str>,
    pub links: Vec<Link>,
    pub slow_links: Vec<SlowLink>,
    pub failed_paths: Vec<FailedPath>,
    pub failed_queries: Vec<FailedQuery>,
    pub silent_nodes: Vec<Silent>,
    /// Nodes that can be reached only through silent ones.
    pub hidden_nodes: Vec<Name>,
    pub down_ports: Vec<Down>,
    pub unparsed_count: u64,
    /// The first of them.
    pub unparsed_lines: Vec<Unparsed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Covers {
    All,
    Switches,
    Adapters,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Counter {
    #[serde(flatten)]
    pub end: End,
    pub counter: Cow<'static, str>,
    pub value: u64,
    pub kind: Kind,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub saturated: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reset: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growth: Option<u64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub details: BTreeMap<&'static str, u64>,
}

impl Counter {
    /// A counter of a name that is new to qpwatch is taken for an error, since ibqueryerrors lists it as one.
    pub fn new(end: End, name: &str, value: u64, wide: bool) -> Self {
        let known = super::counters::find(name);
        Self {
            end,
            counter: known.map_or_else(|| name.to_owned().into(), |known| known.name.into()),
            value,
            kind: known.map_or(Kind::Drops, |known| known.kind),
            saturated: value == known.filter(|_| !wide).map_or(u64::MAX, |known| known.most),
            reset: false,
            growth: None,
            details: BTreeMap::new(),
        }
    }

    /// Its growth where there is a baseline, else its value.
    pub fn counted(&self) -> u64 {
        self.growth.unwrap_or(self.value)
    }
}

/// A cable, with the sums of the counters at both its ends.
#[derive(Serialize)]
pub struct Link {
    pub from: End,
    pub to: Option<End>,
    pub damage: u64,
    pub drops: u64,
    pub congestion: u64,
    /// A counter of damage or drops has stopped at its maximum, so the sums are too low.
    pub saturated: bool,
    /// Its damage and drops are no more than reboots cause.
    pub routine: bool,
    /// One end is known to be an adapter.
    #[serde(skip)]
    pub leads_to_host: bool,
    /// Its entries in the report's counters.
    #[serde(skip)]
    pub counters: Vec<usize>,
}

impl Link {
    pub fn is_faulty(&self) -> bool {
        (self.damage > 0 || self.drops > 0) && !self.routine
    }
}

#[derive(Serialize)]
pub struct SlowLink {
    pub from: End,
    pub to: End,
    pub rate: Rate,
    /// What both its ends can do, if that is more.
    pub could_be: Option<Rate>,
    /// Its rate in the earlier topology, if that is more.
    pub was: Option<Rate>,
}

/// A direct route on which discovery got no answer.
#[derive(Debug, PartialEq, Serialize)]
pub struct FailedPath {
    pub path: String,
    pub status: i64,
    pub error: String,
    pub attribute: String,
    /// The node at its end, where a topology knows it.
    pub node: Option<Name>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct FailedQuery {
    pub query: String,
    pub node: Name,
    pub lid: Option<u16>,
    pub port: PortNum,
}

#[derive(Default, Serialize)]
pub struct Silent {
    pub guid: Option<Guid>,
    pub node: Option<Name>,
    pub hangs_from: Vec<End>,
    pub paths: Vec<String>,
}

#[derive(Serialize)]
pub struct Down {
    #[serde(flatten)]
    pub end: End,
    /// What an earlier topology had at the other end.
    pub was: Option<End>,
}

#[derive(Clone, Serialize)]
pub struct Unparsed {
    pub file: String,
    pub line: u64,
    pub text: String,
}
