//! The `[watch]` section of the configuration.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

use model::report::Visibility;
use model::units::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WatchSettings {
    /// Parents of `<pid>` trees. Empty: find every tree on the node.
    pub paths: Vec<PathBuf>,
    pub interval: Span,
    pub stuck_after: Span,
    pub quiet_after: Span,
    /// Replaces `quiet_after` while a rank is inside a GPU runtime.
    pub gpu_quiet_after: Span,
    /// When an unpolled QP becomes a warning; never by default.
    pub unpolled_warn_after: Option<Span>,
    /// Blind spots that leave the status alone.
    pub accept: Vec<Visibility>,
    /// Whether counters may be read from a process's memory.
    pub direct: bool,
    /// Whether ranks' stacks are read, and their calls watched.
    pub stacks: bool,
    /// The long-run ceiling, in percent of one core.
    pub cpu_budget: f64,
    /// Names or uids whose processes are never read.
    #[serde(deserialize_with = "names_or_uids")]
    pub exclude_users: Vec<String>,
    /// Patterns for commands that are never read.
    pub exclude_commands: Vec<String>,
    /// Patterns for commands of services, whose silence is normal.
    pub never_quiet: Vec<String>,
    /// Environment variables that hold a job's id where no scheduler sets one, as under Kubernetes.
    pub job_variables: Vec<String>,
}

impl WatchSettings {
    pub fn detection(&self) -> detect::Settings {
        let Self { interval, stuck_after, quiet_after, gpu_quiet_after, unpolled_warn_after, .. } = *self;
        let (accept, never_quiet) = (self.accept.clone(), self.never_quiet.clone());
        detect::Settings {
            interval,
            stuck_after,
            quiet_after,
            gpu_quiet_after,
            unpolled_warn_after,
            accept,
            never_quiet,
        }
    }
}

impl Default for WatchSettings {
    fn default() -> Self {
        let detect::Settings {
            interval,
            stuck_after,
            quiet_after,
            gpu_quiet_after,
            unpolled_warn_after,
            accept,
            never_quiet,
        } = detect::Settings::default();
        Self {
            paths: Vec::new(),
            interval,
            stuck_after,
            quiet_after,
            gpu_quiet_after,
            unpolled_warn_after,
            accept,
            direct: true,
            stacks: true,
            cpu_budget: schedule::DEFAULT_CPU_BUDGET,
            exclude_users: Vec::new(),
            exclude_commands: Vec::new(),
            never_quiet,
            job_variables: Vec::new(),
        }
    }
}

/// A uid may be written without quotes.
fn names_or_uids<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a user's name or uid")]
    enum User {
        Name(String),
        Uid(u32),
    }
    let as_text = |user| match user {
        User::Name(name) => name,
        User::Uid(uid) => uid.to_string(),
    };
    Ok(Vec::<User>::deserialize(input)?.into_iter().map(as_text).collect())
}
