//! The configuration: one TOML file and its drop-in fragments.

use std::path::{Path, PathBuf};

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub daemon: Daemon,
    pub watch: crate::watch::Settings,
    pub ports: crate::watch::ports::Settings,
    pub metrics: crate::metrics::Settings,
    pub hook: crate::hook::Settings,
    pub job: crate::job::Settings,
    pub action: Vec<crate::daemon::actions::Action>,
    pub probe: Vec<crate::probe::Probe>,
}

/// The `[daemon]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Daemon {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub sysfs: Option<PathBuf>,
    pub host: Option<String>,
}

impl Config {
    /// Loads `file`, or else the default file if there is one.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        match file {
            Some(file) => Ok(toml::from_str(&crate::sys::file::read_text(file, 1 << 20)?)?),
            None => Ok(Self::default()),
        }
    }

    pub fn sysfs(&self) -> &Path {
        self.daemon.sysfs.as_deref().unwrap_or(Path::new("/sys"))
    }

    pub fn state_dir(&self) -> PathBuf {
        self.daemon.state_dir.clone().unwrap_or("/var/lib/qpwatch".into())
    }

    pub fn host(&self) -> String {
        self.daemon.host.clone().unwrap_or_else(crate::sys::host_name)
    }
}
