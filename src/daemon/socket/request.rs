//! What a client may ask.

use anyhow::Context;
use serde::Deserialize;

use crate::daemon::summaries;
use crate::gather::notice::Notice;

/// A misspelt field is refused, since ignoring it would answer another question than was asked.
#[derive(Debug, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase", deny_unknown_fields)]
pub enum Request {
    Dump {
        all: Option<bool>,
        job: Option<Job>,
    },
    Events {
        follow: Option<bool>,
        job: Option<Job>,
        /// Whether to mark the end, so that the client can tell it from a daemon that died.
        end: Option<bool>,
    },
    Explain {
        qp: String,
    },
    Summary(summaries::Request),
    Notice {
        notice: Notice,
    },
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a job is a string or a whole number")]
pub enum Job {
    Name(String),
    Number(u64),
}

impl Job {
    pub fn into_name(self) -> String {
        match self {
            Self::Name(name) => name,
            Self::Number(number) => number.to_string(),
        }
    }
}

impl Request {
    pub fn parse(line: &[u8]) -> anyhow::Result<Self> {
        // By way of a map, because serde would also take an array.
        serde_json::from_slice(line)
            .and_then(|object| serde_json::from_value(serde_json::Value::Object(object)))
            .context(r#"bad request (one JSON object a line, such as {"op": "dump"})"#)
    }
}
