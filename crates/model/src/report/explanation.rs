//! The evidence behind one verdict.

use serde::{Deserialize, Serialize};

use super::{Process, Qp};

/// What `explain` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub schema: u32,
    pub qp: Qp,
    pub process: Process,
    /// Oldest first.
    pub samples: Vec<ExplainedSample>,
    /// The rule that decided whether a completion is owed.
    pub rule: String,
    pub process_evidence: String,
    pub port_evidence: String,
    pub kernel_evidence: String,
    /// How sure the verdict is, and why.
    pub confidence: String,
    /// Whether the fault points at this node or beyond it.
    pub points_at: String,
    /// Commands worth running next.
    pub next: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainedSample {
    pub age_s: f64,
    pub method: super::Method,
    pub counters: String,
}
