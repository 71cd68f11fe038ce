//! Many nodes' reports into one verdict.

pub mod answer;
mod array;
pub mod evidence;
mod frames;
pub mod gather;
pub mod launch;
mod node_report;
mod part;
pub mod print;
mod saved;
pub mod scheduler;
mod select;
pub mod store;
pub mod summary;
mod suspects;
pub mod verdict;

#[cfg(test)]
mod tests;

/// The `[job]` section of the configuration.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Detected when not given.
    pub scheduler: Option<scheduler::Scheduler>,
    pub launcher: Option<launch::Launcher>,
    /// Where qpwatch is on the compute nodes, if not where it is here.
    pub program: Option<String>,
}
