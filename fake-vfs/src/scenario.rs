//! Scenario files: what a node has, and what happens to it when.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fake_vfs::{Transport, Ucx};
use serde::{Deserialize, Serialize};

use crate::command::Command;
use crate::endpoint::Traffic;

const MAX_BYTES: u64 = 32 * 1024;
pub const MAX_RANKS: usize = 1024;
pub const MAX_QPS_IN_RANK: usize = 100_000;

const BUILT_IN: [(&str, &str); 6] = [
    ("idle", include_str!("../scenarios/idle.toml")),
    ("streaming", include_str!("../scenarios/streaming.toml")),
    ("stall", include_str!("../scenarios/stall.toml")),
    ("recovery", include_str!("../scenarios/recovery.toml")),
    ("churn", include_str!("../scenarios/churn.toml")),
    ("exit", include_str!("../scenarios/exit.toml")),
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// FUSE where it can be had, else plain files
    Auto,
    Fuse,
    Plain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    pub mode: Mode,
    pub ranks: usize,
    pub qps: usize,
    pub workers: usize,
    pub transports: Vec<Transport>,
    pub devices: Vec<String>,
    pub traffic: Traffic,
    ucx: Version,
    assertions: bool,
    pub opaque_names: bool,
    pub closed_memory: bool,
    pub libucp: bool,
    pub seed: u64,
    #[serde(rename = "step")]
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    #[serde(default)]
    pub at: Time,
    pub every: Option<Time>,
    #[serde(rename = "do")]
    pub command: Command,
}

/// Flags that replace the scenario's keys of the same names.
#[derive(clap::Args)]
pub struct Overrides {
    /// How the trees are served [default: auto]
    #[arg(long)]
    mode: Option<Mode>,
    /// Processes on the node [default: 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// QPs on each interface; a rank has one interface for each device and transport [default: 4]
    #[arg(long, value_name = "N")]
    qps: Option<usize>,
    /// Workers in a rank; all but the first use only shared memory [default: 1]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// [default: rc_mlx5]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    transports: Option<Vec<Transport>>,
    /// Adapters, which all use the same QP numbers [default: mlx5_0]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Option<Vec<String>>,
    /// What every QP does at first
    #[arg(long)]
    traffic: Option<Traffic>,
    /// The version whose layout is served, from 1.12 [default: 1.22]
    #[arg(long, value_name = "VERSION", value_parser = |text: &str| Version::try_from(text.to_owned()))]
    ucx: Option<Version>,
    /// A build with assertions, which shows hw_ci
    #[arg(long)]
    assertions: bool,
    /// Name endpoints after numbers that are not their addresses
    #[arg(long)]
    opaque_names: bool,
    /// Make the ranks not dumpable, which closes their memory to their own user
    #[arg(long)]
    closed_memory: bool,
    /// Map a stand-in for libucp and wait as on a UCX worker, so that stalls need confirming as a real job's do
    #[arg(long)]
    libucp: bool,
    /// Seeds the traffic and the heap's leftovers [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            mode: Mode::Auto,
            ranks: 2,
            qps: 4,
            workers: 1,
            transports: vec![Transport::RcMlx5],
            devices: vec!["mlx5_0".into()],
            traffic: Traffic::Idle,
            ucx: Version(22),
            assertions: false,
            opaque_names: false,
            closed_memory: false,
            libucp: false,
            seed: 0,
            steps: Vec::new(),
        }
    }
}

impl Scenario {
    pub fn load(name: &Path, flags: Overrides) -> Result<Self> {
        let file: Self = match BUILT_IN.iter().find(|(built_in, _)| name.as_os_str().eq_ignore_ascii_case(built_in)) {
            Some((_, text)) => toml::from_str(text)?,
            None => toml::from_str(&read(name)?).with_context(|| format!("bad scenario {}", name.display()))?,
        };
        let scenario = Self {
            mode: flags.mode.unwrap_or(file.mode),
            ranks: flags.ranks.unwrap_or(file.ranks),
            qps: flags.qps.unwrap_or(file.qps),
            workers: flags.workers.unwrap_or(file.workers),
            transports: flags.transports.unwrap_or(file.transports),
            devices: flags.devices.unwrap_or(file.devices),
            traffic: flags.traffic.unwrap_or(file.traffic),
            ucx: flags.ucx.unwrap_or(file.ucx),
            assertions: flags.assertions || file.assertions,
            opaque_names: flags.opaque_names || file.opaque_names,
            closed_memory: flags.closed_memory || file.closed_memory,
            libucp: flags.libucp || file.libucp,
            seed: flags.seed.unwrap_or(file.seed),
            steps: file.steps,
        };
        scenario.validate()?;
        Ok(scenario)
    }

    pub fn ucx(&self) -> Ucx {
        Ucx { minor: self.ucx.0, assertions: self.assertions }
    }

    pub fn qps_in_rank(&self) -> usize {
        self.qps.saturating_mul(self.devices.len() * self.transports.len())
    }

    fn validate(&self) -> Result<()> {
        ensure!((1..=MAX_RANKS).contains(&self.ranks), "ranks must be from 1 to {MAX_RANKS}");
        ensure!((1..=16).contains(&self.workers), "there must be from 1 to 16 workers");
        ensure!((1..=16).contains(&self.devices.len()), "there must be from 1 to 16 devices");
        ensure!((1..=16).contains(&self.transports.len()), "there must be from 1 to 16 transports");
        ensure!(self.qps_in_rank() <= MAX_QPS_IN_RANK, "a rank can have at most {MAX_QPS_IN_RANK} QPs");
        for device in &self.devices {
            let fits = (1..64).contains(&device.len()) && device.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(fits, "{device:?} is no device name: use up to 63 letters, digits and _");
        }
        for step in &self.steps {
            let too_often = step.every.is_some_and(|every| every.0 < Duration::from_millis(1));
            ensure!(!too_often, "`{}` can repeat at most every 1ms", step.command);
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).with_context(|| {
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        format!("{} is not a built-in scenario ({names}), and cannot be read as a file", path.display())
    })?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{} is larger than {MAX_BYTES} bytes", path.display());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The N of UCX 1.N.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Version(u8);

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let minor = text.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
        minor.filter(|&minor| minor >= 12).map(Self).ok_or(format!("{text:?} is not a UCX version from 1.12 on"))
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        format!("1.{}", version.0)
    }
}

/// A duration such as `1s 500ms`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration);

impl TryFrom<String> for Time {
    type Error = humantime::DurationError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_duration(&text).map(Self)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        humantime::format_duration(time.0).to_string()
    }
}
