//! What the daemon of one of a job's nodes tells the others, along with its question.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client;
use model::report::Workload;
use model::units::Span;

/// A node passes this to its own daemon, as a socket request whose `op` is `notice`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub owner: Workload,
    /// The node that sends it.
    pub from: String,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    /// The sender asks whether the job hangs, and will ask again within this time.
    Inquire {
        again_within: Span,
    },
    /// The sender wants to be the one node that runs the action with this name.
    TakeTurn {
        turn: String,
    },
    /// The sender asks which node runs that action, and claims nothing.
    AskTurn {
        turn: String,
    },
    ReleaseTurn {
        turn: String,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// The node that runs the action.
    pub turn_holder: Option<String>,
    /// For an inquiry: the node that replies has raised `hung` for the job.
    pub has_raised_hung: bool,
}

impl Notice {
    /// A node without a daemon has nothing to reply.
    pub fn deliver(&self, socket: Option<&Path>) -> Reply {
        client::ask(socket, &json!({"op": "notice", "notice": self}), Duration::from_secs(5)).unwrap_or_default()
    }
}
