//! Prometheus metrics.

/// The `[metrics]` section of the configuration.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
}

/// Binds the listener, if one is set, and serves metrics in tasks of their own.
pub fn start(_hub: std::rc::Rc<crate::daemon::hub::Hub>) -> anyhow::Result<()> {
    Ok(())
}
