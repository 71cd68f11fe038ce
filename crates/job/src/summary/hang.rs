//! What a summary keeps of the `hung` event, and of the site's actions. These types are stored as they are.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Summary, before};
use model::report::{Event, EventKind, Suspect};

const MOST_ACTIONS: usize = 32;

/// A hang of the whole job, in the summary of the node that raised `hung`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hang {
    pub since: Timestamp,
    pub certain: bool,
    pub suspects: Vec<Suspect>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ActionTaken {
    #[schemars(with = "String")]
    pub at: Timestamp,
    pub name: String,
    pub event: EventKind,
    /// `started`, `done`, `failed` or `dry run`. A command that ends the job may never get beyond `started`.
    pub outcome: String,
}

impl Summary {
    /// Takes the `hung` event, or a later answer to the same question.
    pub fn note_hang(&mut self, event: &Event) {
        let since = self.summary.hang.as_ref().map(|hang| hang.since);
        self.summary.hang = Some(Hang {
            since: since.unwrap_or(before(event.time, event.quiet_s.unwrap_or_default())),
            certain: event.certain == Some(true),
            suspects: event.suspects.clone().unwrap_or_default(),
        });
    }

    /// Replaces what was noted of the same run of the action.
    pub fn note_action(&mut self, action: ActionTaken) {
        let actions = &mut self.summary.actions;
        actions.retain(|noted| (noted.at, &noted.name) != (action.at, &action.name));
        if actions.len() >= MOST_ACTIONS {
            actions.remove(0);
        }
        actions.push(action);
    }
}
