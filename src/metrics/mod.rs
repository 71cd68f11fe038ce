//! Reports as Prometheus metrics: the node's, which the daemon serves, and the fabric's.

pub mod cost;
pub mod fabric;
pub mod hangs;
mod jobs;
mod page;
pub mod series;
pub mod sight;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use model::units::Span;

/// However often it is asked for, a page is made no more often than this.
pub const FRESH: Duration = Duration::from_secs(1);

/// The `[metrics]` section of the configuration.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
    pub textfile: Option<PathBuf>,
    pub textfile_interval: Span,
    /// How many jobs get series of their own. None by default, since every user of a node can read its metrics.
    pub max_jobs: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { listen: None, textfile: None, textfile_interval: Span::secs(15), max_jobs: 0 }
    }
}

impl Settings {
    /// Refuses values that cannot work, and touches neither the network nor the disk.
    pub fn validate(&self) -> anyhow::Result<()> {
        self.listen.as_deref().map(address).transpose()?;
        if let Some(file) = &self.textfile {
            ensure!(
                file.extension().is_some_and(|extension| extension == "prom"),
                "[metrics] textfile is {file:?}, but node_exporter reads only files whose names end in .prom"
            );
        }
        ensure!(self.textfile_interval.0 >= FRESH, "[metrics] textfile_interval must be at least 1 s");
        ensure!(self.max_jobs <= 1024, "[metrics] max_jobs must be at most 1024");
        Ok(())
    }
}

/// Takes no host name, since looking one up could block the daemon.
pub fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let on = |host: Ipv4Addr, port: &str| Some(SocketAddr::from((host, port.parse().ok()?)));
    match text.trim().to_lowercase().rsplit_once(':') {
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.trim().parse().ok(),
    }
    .with_context(|| format!("cannot serve metrics on {text:?}: write an IP address and a port, as in 127.0.0.1:9758"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, meant) in [
            (":9758", "0.0.0.0:9758"),
            (" LocalHost:9758", "127.0.0.1:9758"),
            ("127.0.0.2:80", "127.0.0.2:80"),
            ("[::1]:9758", "[::1]:9758"),
        ] {
            assert_eq!(address(text).unwrap().to_string(), meant);
        }
        for text in ["", "9758", "127.0.0.1", "n017:9758", ":65536", "http://127.0.0.1:9758"] {
            assert!(address(text).unwrap_err().to_string().contains("an IP address and a port"), "{text}");
        }
    }

    #[test]
    fn settings_that_cannot_work_are_refused_by_name() {
        for (text, named) in [
            ("listen = 'n017'", "n017"),
            ("textfile = '/var/lib/node_exporter'", ".prom"),
            ("textfile_interval = 0", "textfile_interval"),
            ("max_jobs = 1025", "max_jobs"),
        ] {
            let error = toml::from_str::<Settings>(text).unwrap().validate().unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
        Settings::default().validate().unwrap();
    }
}
