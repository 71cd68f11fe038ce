//! The configuration: one TOML file and its drop-in fragments.

mod action;
mod hook;
mod job;
mod layer;
mod places;
mod ranges;

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Deserialize;

pub use self::action::Action;
pub use self::job::Launcher;
pub use self::places::{NODE_STATE_DIR, fragment_dir, private_dir};
pub use self::ranges::{interval, positive};
pub use self::watch::WatchSettings;
use crate::batch_system::Scheduler;
use sys::tools::Tools;
use sys::user::own_uid;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub daemon: Daemon,
    pub watch: WatchSettings,
    pub ports: detect::ports::Settings,
    pub metrics: crate::metrics::Settings,
    pub hook: hook::Settings,
    pub job: job::Settings,
    pub action: Vec<Action>,
    pub probe: Vec<crate::probe::Probe>,
}

/// The `[daemon]` section.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Daemon {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub sysfs: Option<PathBuf>,
    pub host: Option<String>,
    /// How much of the disk the stored events may take.
    pub history_mib: u32,
}

impl Default for Daemon {
    fn default() -> Self {
        Self { socket: None, state_dir: None, sysfs: None, host: None, history_mib: 256 }
    }
}

impl Config {
    /// Loads `file` with its fragments, or else the default files that exist.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let mut all = toml::Table::new();
        match file {
            Some(file) => layer::read_with_fragments(file, true, &mut all)?,
            None if own_uid() == 0 => layer::read_with_fragments(places::SITE_FILE.as_ref(), false, &mut all)?,
            None => {
                all = site_settings_for_users()?;
                if let Some(file) = places::user_file() {
                    layer::read_with_fragments(&file, false, &mut all)?;
                }
            }
        }
        all.try_into().context("the configuration's files do not fit together")
    }

    /// The main files that `load` looks at, whether or not they exist.
    pub fn files(file: Option<&Path>) -> Vec<PathBuf> {
        match file {
            Some(file) => vec![file.into()],
            None => [places::SITE_FILE.into()].into_iter().chain(places::user_file()).collect(),
        }
    }

    /// Where this user's daemon listens.
    pub fn socket(&self) -> PathBuf {
        self.daemon.socket.clone().unwrap_or_else(places::socket)
    }

    /// Where clients look: for their own daemon, then for the node's.
    /// A broken file is passed over, since a daemon that refused it still runs.
    pub fn sockets_to_try() -> Vec<PathBuf> {
        let node = Self::site().daemon.socket.unwrap_or(places::NODE_SOCKET.into());
        let mut sockets = vec![Self::load(None).unwrap_or_default().socket(), node];
        sockets.dedup();
        sockets
    }

    /// The node's own settings, as far as this user can read them.
    pub fn site() -> Self {
        let mut all = toml::Table::new();
        let _ = layer::read_with_fragments(places::SITE_FILE.as_ref(), false, &mut all);
        all.try_into().unwrap_or_default()
    }

    pub fn sysfs(&self) -> &Path {
        self.daemon.sysfs.as_deref().unwrap_or(Path::new("/sys"))
    }

    pub fn state_dir(&self) -> PathBuf {
        self.daemon.state_dir.clone().unwrap_or_else(places::state_dir)
    }

    pub fn tools(&self) -> Tools {
        Tools::new(self.hook.path.clone(), self.hook.slurm_conf.clone())
    }

    /// The configured scheduler, or else the one that is set up on this machine.
    pub fn scheduler(&self) -> Scheduler {
        self.job.scheduler.unwrap_or_else(|| Scheduler::detect(&self.tools()))
    }

    /// What bears on the verdict on a whole job.
    pub fn verdict_settings(&self) -> ::job::Settings {
        ::job::Settings { quiet_after: self.watch.quiet_after, accept: self.watch.accept.clone() }
    }

    pub fn host(&self) -> String {
        self.daemon.host.clone().unwrap_or_else(sys::host_name)
    }
}

/// The site's rules hold for users too, but its daemon's places, listener and actions are not theirs.
fn site_settings_for_users() -> anyhow::Result<toml::Table> {
    let mut site = toml::Table::new();
    layer::read_with_fragments(places::SITE_FILE.as_ref(), false, &mut site)?;
    site.retain(|section, _| !["metrics", "action"].contains(&section));
    if let Some(toml::Value::Table(daemon)) = site.get_mut("daemon") {
        daemon.retain(|key, _| !["socket", "state_dir"].contains(&key));
    }
    Ok(site)
}

#[cfg(test)]
mod tests;
mod watch;
