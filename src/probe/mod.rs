//! Active checks of services.

/// The `[[probe]]` section of the configuration.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Probe {}
