//! An earlier run, and how the counters have grown since.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::counters::Kind;
use super::report::{Counter, Covers, Report};
use super::scan::{LIMIT_MIB, Scan};
use crate::ids::End;
use crate::input::Input;
use model::report::{SCHEMA, Status};

/// The part of a report that a later run needs.
#[derive(Deserialize)]
pub struct Baseline {
    schema: u32,
    complete: bool,
    covers: Option<Covers>,
    nodes_checked: Option<u64>,
    counters: Vec<Earlier>,
}

#[derive(Deserialize)]
struct Earlier {
    #[serde(flatten)]
    end: End,
    counter: String,
    value: u64,
}

impl Baseline {
    /// From qpwatch's own JSON, or from the output of ibqueryerrors.
    pub fn open(path: &Path) -> Result<Self> {
        let text = Input::open(path)?.text(LIMIT_MIB)?;
        if let Some(start) = text.split_once("\"schema\"").and_then(|(head, _)| head.find('{')) {
            let wrong = || format!("{} is not a report of `qpwatch fabric errors --json`", path.display());
            // Reading one value leaves a prompt below it alone, as the search leaves a title above.
            let baseline =
                Self::deserialize(&mut serde_json::Deserializer::from_str(&text[start..])).with_context(wrong)?;
            ensure!(
                baseline.schema == SCHEMA,
                "{} has schema {}, and this qpwatch reads {SCHEMA}",
                path.display(),
                baseline.schema
            );
            return Ok(baseline);
        }
        let scan = Scan::read(Input::new(path.display(), text.as_bytes()), None)?;
        let (complete, covers) = (scan.complete(), scan.covers());
        let earlier =
            |counter: Counter| Earlier { end: counter.end, counter: counter.counter.into(), value: counter.value };
        let counters = scan.counters.into_iter().map(earlier).collect();
        Ok(Self { schema: SCHEMA, complete, covers, nodes_checked: scan.nodes_checked, counters })
    }

    /// Gives every counter its growth, and adds those that have gone back to zero.
    pub fn compare(&self, report: &mut Report) {
        report.compared = true;
        if !self.complete || self.covers.is_some_and(|covers| covers != Covers::All && Some(covers) != report.covers) {
            let text = "the baseline covers only part of the fabric, so counters that it lacks count in full";
            report.verdict.add(Status::Ok, text, "");
        }
        let key = |old: &Earlier| (old.end.key(), Cow::from(old.counter.clone()));
        let mut values: HashMap<_, _> = self.counters.iter().map(|old| (key(old), old.value)).collect();
        let mut listed = HashSet::new();
        for counter in &mut report.counters {
            let earlier = values.remove(&(counter.end.key(), counter.counter.clone())).unwrap_or(0);
            counter.reset = counter.value < earlier;
            counter.growth = Some(counter.value.checked_sub(earlier).unwrap_or(counter.value));
            listed.insert(counter.end.key());
        }

        // A port with no errors is not listed, but neither is one that was not reached.
        let failures = report.failed_paths.len() + report.failed_queries.len();
        let reached_all = report.complete
            && failures == 0
            && report.covers == Some(Covers::All)
            && report.nodes_checked >= self.nodes_checked;
        let mut cleared: Vec<_> =
            self.counters.iter().filter(|old| old.value > 0 && values.contains_key(&key(old))).collect();
        cleared.retain(|old| {
            (reached_all || listed.contains(&old.end.key())) && !report.suppressed.contains(&old.counter)
        });
        let zero = |old: &Earlier| Counter {
            reset: true,
            growth: Some(0),
            ..Counter::new(old.end.clone(), &old.counter, 0, false)
        };
        report.counters.extend(cleared.into_iter().map(zero).filter(|counter| counter.kind != Kind::Traffic));
    }
}
