//! One `[[action]]` of the configuration.

use serde::Deserialize;

use model::report::EventKind;
use model::units::Span;
use sys::words::{CommandLine, Label};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Action {
    name: Option<String>,
    pub on: Vec<EventKind>,
    pub command: CommandLine,
    /// How long the condition must have lasted.
    pub after: Option<Span>,
    pub timeout: Span,
    /// For each user's events, and for the node's own.
    pub max_per_hour: usize,
    /// One node runs it, once until the job's trouble has ended.
    pub once_per_job: bool,
    /// It runs on a `hung` that is not certain, too.
    pub when_uncertain: bool,
    /// The journal says that it would have run.
    pub dry_run: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: Option<Label>,
    on: Vec<EventKind>,
    command: CommandLine,
    after: Option<Span>,
    timeout: Option<Span>,
    max_per_hour: Option<usize>,
    #[serde(default)]
    once_per_job: bool,
    #[serde(default)]
    when_uncertain: bool,
    #[serde(default)]
    dry_run: bool,
}

impl TryFrom<Written> for Action {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        use EventKind::*;
        let Written { name, on, command, after, timeout, max_per_hour, once_per_job, when_uncertain, dry_run } =
            written;
        let (timeout, max_per_hour) = (timeout.unwrap_or(Span::secs(30)), max_per_hour.unwrap_or(20));
        if on.is_empty() {
            return Err("`on` names no event".into());
        }
        let lasts =
            |kind: &&EventKind| matches!(kind, Stuck | Unconfirmed | Unpolled | Unresponsive | Quiet | Hung | PortDown);
        if let Some(kind) = on.iter().find(|kind| after.is_some() && !lasts(kind)) {
            return Err(format!("`after` needs a condition that lasts, which \"{kind}\" is not"));
        }
        if when_uncertain && !on.contains(&Hung) {
            return Err("`when_uncertain` is only for an action with \"hung\" in `on`".into());
        }
        if timeout.0.is_zero() || timeout > Span::secs(3600) {
            return Err("`timeout` must be above 0 and at most an hour".into());
        }
        if !(1..=3600).contains(&max_per_hour) {
            return Err("`max_per_hour` must be from 1 to 3600".into());
        }
        Ok(Self {
            name: name.map(|name| name.0),
            on,
            command,
            after,
            timeout,
            max_per_hour,
            once_per_job,
            when_uncertain,
            dry_run,
        })
    }
}

impl Action {
    pub fn program(&self) -> &str {
        &self.command.words()[0]
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_else(|| self.command.words()[0].rsplit('/').next().unwrap_or_default())
    }

    /// The same on every node and in every release, and different for two actions that differ in what they do.
    pub fn identity(&self) -> String {
        let mut sum = flate2::Crc::new();
        let kinds = self.on.iter().map(ToString::to_string);
        let after = self.after.map(|after| after.0.as_millis().to_string());
        for word in kinds.chain(after).chain(self.command.words().iter().cloned()).chain(self.name.clone()) {
            sum.update((word + "\0").as_bytes());
        }
        format!("{:08x}", sum.sum())
    }
}
