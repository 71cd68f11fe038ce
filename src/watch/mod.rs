//! Joins the pure crates: a source decodes what was read, `detect` judges it, and `schedule` says what to read next.

mod planner;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use detect::{Cursor, Detector, Rules};
use model::evidence::{Evidence, ProcId};
use model::report::{Event, Report, Scope};
use model::units::Time;
use serde::{Deserialize, Serialize};
use sources::{Decoder, ReadResult};

pub use self::planner::{Order, Planner};

/// All that the readers learn. Verdicts depend on this alone, so a recording of it replays to the same ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    /// Of a process's queues.
    Read(ProcId, ReadResult),
    Evidence(Evidence),
}

pub struct Watch {
    detector: Detector,
    decoders: BTreeMap<ProcId, Decoder>,
}

impl Watch {
    pub fn new(rules: Rules) -> Self {
        Self { detector: Detector::new(rules), decoders: BTreeMap::new() }
    }

    pub fn detector(&self) -> &Detector {
        &self.detector
    }

    pub fn rules_mut(&mut self) -> &mut Rules {
        self.detector.rules_mut()
    }

    /// The whole report. A check adds the verdict on each parallel job that is all on this node.
    pub fn report(&self, now: Time, scope: &Scope, all: bool) -> Report {
        let (mut report, rules) = (self.detector.overview(now, scope), self.detector.rules());
        if rules.check.is_some() {
            let findings = job::one_node::findings(&report, scope.job.is_some());
            findings.into_iter().for_each(|finding| report.add(finding));
        }
        Report { qps: self.detector.qps(scope, all, Cursor::default(), usize::MAX).0, ..report }
    }

    pub fn observe(&mut self, now: Time, input: &Input) -> Vec<Event> {
        match input {
            Input::Read(id, _) if self.detector.facts(*id).is_none() => Vec::new(),
            Input::Read(id, result) => {
                let decoder = self.decoders.entry(*id).or_default();
                // What the detector has let go of must not be inherited by new queues of the same names.
                if !self.detector.has_queues(*id) {
                    *decoder = Decoder::default();
                }
                let update = decoder.decode(now, result);
                self.detector.observe_queues(now, *id, update)
            }
            Input::Evidence(evidence) => {
                if let Evidence::Left(id) = evidence {
                    self.decoders.remove(id);
                }
                self.detector.observe(now, evidence)
            }
        }
    }
}
