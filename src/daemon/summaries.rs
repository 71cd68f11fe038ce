//! A summary for each job, kept in the state directory.

use std::rc::Rc;

use super::hub::Hub;
use crate::report::Scope;

/// The fields of a socket request whose `op` is `summary`.
#[derive(Debug, serde::Deserialize)]
pub struct Request {}

pub struct Summaries;

impl Summaries {
    /// Starts keeping summaries, in a task of its own.
    pub fn start(_hub: Rc<Hub>) -> Rc<Self> {
        Rc::new(Self)
    }

    /// `scope.uid` is `None` for root and the daemon's own user, who alone may change anything.
    pub async fn answer(&self, _scope: &Scope, _request: Request) -> anyhow::Result<serde_json::Value> {
        Ok(serde_json::Value::Null)
    }

    /// Saves what is not yet saved, as the daemon stops.
    pub async fn flush(&self) {}
}
