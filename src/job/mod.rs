//! Many nodes' reports into one verdict.

/// The `[job]` section of the configuration.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {}
