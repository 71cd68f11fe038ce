//! Asking a running daemon.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

/// Sends one request and returns its one answer. Without `socket`, asks the default daemon.
pub fn ask<T: DeserializeOwned>(
    _socket: Option<&Path>,
    _request: &serde_json::Value,
    _deadline: Duration,
) -> anyhow::Result<T> {
    unimplemented!()
}
