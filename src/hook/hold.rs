//! The faults for which NHC has been told to fail this node. NHC resumes a node on any pass, so each fault holds
//! until it is shown repaired or is cleared, through reboots and through runs that cannot look.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::Phase;
use super::drain::{self, Fault, Health};
use super::guard::Ending;
use super::ledger::Snapshot;
use crate::config::Config;
use model::readings::PortReading;
use sys::dir::make_dir;
use sys::file;
use sys::user::own_uid;

const VERSION: u32 = 1;
const LARGEST_FILE: u64 = 1 << 20;
const HOW_TO_CLEAR: &str = "after the repair, run qpwatch hook clear";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub fault: Fault,
    /// The PCI address of the fault's port, which a reboot cannot give to another adapter as it can the name.
    address: Option<String>,
    /// The port has not been up, and is a fault only because the configuration requires it.
    only_required: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    holds: Vec<Hold>,
}

impl Hold {
    fn new(fault: Fault, now: &Snapshot, has_been_up: bool) -> Self {
        let port = now.ports.iter().find(|port| Some(port.name().as_str()) == fault.port());
        Self {
            address: port.and_then(|port| port.adapter.address.clone()),
            only_required: matches!(fault, Fault::Down(_)) && !has_been_up,
            fault,
        }
    }

    fn has_ended(&self, health: &Health, now: &Snapshot, config: &Config) -> bool {
        let port = self.fault.port().and_then(|name| name.rsplit_once(':'));
        let (device, number) = port.map_or(("", 0), |(device, number)| (device, number.parse().unwrap_or(0)));
        let is_it = |port: &&PortReading| match &self.address {
            Some(_) => port.adapter.address == self.address && port.port == number,
            None => port.device.eq_ignore_ascii_case(device) && port.port == number,
        };
        match &self.fault {
            Fault::Probe(name) => {
                let mut counted = config.probe.iter().filter(|it| it.local && it.hooks.contains(&Phase::Health));
                health.cleared.contains(&self.fault) || !counted.any(|probe| probe.name == *name)
            }
            _ if config.ports.ignores(device, number) => true,
            Fault::Down(_) if self.only_required && !config.ports.requires(device, number) => true,
            Fault::Down(_) => now.ports.iter().filter(is_it).any(|port| port.is_up() == Some(true)),
            // Errors stop on an idle node, repaired or not.
            Fault::Errors(..) => false,
        }
    }
}

/// The holds after a look at the node.
pub fn update(
    mut holds: Vec<Hold>,
    health: &Health,
    now: &Snapshot,
    config: &Config,
    has_been_up: impl Fn(&str) -> bool,
) -> Vec<Hold> {
    holds.retain(|hold| !hold.has_ended(health, now, config));
    for fault in &health.faults {
        if !holds.iter().any(|hold| hold.fault.is_like(fault)) {
            holds.push(Hold::new(fault.clone(), now, fault.port().is_some_and(&has_been_up)));
        }
    }
    holds
}

/// What NHC is told. `seen` are the faults that show in this very run; any other may need an administrator.
pub fn verdict(holds: &[Hold], seen: &[Fault]) -> Ending {
    let Some(mut line) = drain::reason(holds.iter().map(|hold| &hold.fault)) else { return Ending::default() };
    if holds.iter().any(|hold| !seen.iter().any(|fault| fault.is_like(&hold.fault))) {
        line = format!("{line}; {HOW_TO_CLEAR}");
    }
    Ending { code: 1, line: Some(line) }
}

/// Where the holds are kept: in a file that exists only while the node fails.
pub struct HoldFile {
    /// A link to the file from a fixed place, since a broken configuration names no state directory.
    link: PathBuf,
    path: PathBuf,
}

impl HoldFile {
    /// Finds the file by the name of the configuration, without reading that.
    pub fn last_used_with(config_file: Option<&Path>) -> Self {
        let absolute = config_file.map(|file| std::path::absolute(file).unwrap_or(file.to_owned()));
        let name = absolute.map_or("default".into(), |file| file.to_string_lossy().replace('/', "%"));
        let link = Config::default().state_dir().join("hook/failed").join(name);
        Self { path: link.clone(), link }
    }

    pub fn of(config: &Config, config_file: Option<&Path>) -> Self {
        Self { path: config.state_dir().join("hook/failed.json"), ..Self::last_used_with(config_file) }
    }

    /// The link still leads to the holds after `state_dir` has been changed.
    pub fn read(&self) -> anyhow::Result<Vec<Hold>> {
        let exists = |path: &&PathBuf| path.exists();
        let Some(path) = [&self.path, &self.link].into_iter().find(exists) else { return Ok(Vec::new()) };
        let text = file::read_text(path, LARGEST_FILE)?;
        let stored: Stored = serde_json::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(stored.version == VERSION, "{} has format {}, not {VERSION}", path.display(), stored.version);
        Ok(stored.holds)
    }

    /// The verdict of a run that cannot look at the node.
    pub fn last_verdict(&self) -> Ending {
        match self.read() {
            Ok(holds) => verdict(&holds, &[]),
            Err(error) => {
                let line = format!("{}this node has failed before ({error}); {HOW_TO_CLEAR}", drain::PREFIX);
                Ending { code: 1, line: Some(line) }
            }
        }
    }

    pub fn write(&self, holds: &[Hold]) -> anyhow::Result<()> {
        let earlier = fs::read_link(&self.link).ok().filter(|earlier| *earlier != self.path);
        if holds.is_empty() {
            return [&self.path, &self.link].into_iter().chain(&earlier).try_for_each(|path| remove(path));
        }
        let content = serde_json::to_vec(&Stored { version: VERSION, holds: holds.to_vec() })?;
        if fs::read(&self.path).is_ok_and(|stored| stored == content) && earlier.is_none() {
            return Ok(());
        }
        let dir = self.path.parent().context("no directory")?;
        make_dir(dir, 0o700)?;
        file::replace(&self.path, &content, 0o600)?;
        // A node with a fault is often reset without a shutdown.
        for path in [self.path.as_path(), dir] {
            fs::File::open(path)?.sync_all()?;
        }
        earlier.map_or(Ok(()), |earlier| remove(&earlier))
    }

    /// Makes the holds that have been written findable without the configuration.
    pub fn link(&self) -> anyhow::Result<()> {
        if self.link.exists() || !self.path.exists() {
            return Ok(());
        }
        let dir = self.link.parent().context("no directory")?;
        if own_uid() == 0 {
            make_dir(dir.parent().context("no directory")?, 0o700)?;
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        for link in fs::read_dir(dir)?.flatten().map(|entry| entry.path()).filter(|link| !link.exists()) {
            remove(&link)?;
        }
        std::os::unix::fs::symlink(&self.path, &self.link).with_context(|| format!("cannot make {:?}", self.link))
    }
}

fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
