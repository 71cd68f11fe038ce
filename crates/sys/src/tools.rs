//! Finding and running the site's programs where there is no `PATH`, as in a hook.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{bail, ensure};
use tokio::process::Command;

use super::command;
use model::units::Span;

const USUAL_PLACES: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin:/opt/pbs/bin:/opt/hpcx/ucx/bin";

#[derive(Clone, Debug, Default)]
pub struct Tools {
    first: Vec<PathBuf>,
    slurm_conf: Option<PathBuf>,
}

impl Tools {
    /// `first` is searched before the usual places.
    pub fn new(first: Vec<PathBuf>, slurm_conf: Option<PathBuf>) -> Self {
        Self { first, slurm_conf: std::env::var_os("SLURM_CONF").map(PathBuf::from).or(slurm_conf) }
    }

    fn places(&self) -> Vec<PathBuf> {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let others = std::env::split_paths(&inherited).chain(std::env::split_paths(USUAL_PLACES));
        self.first.iter().cloned().chain(others).filter(|dir| dir.is_absolute()).collect()
    }

    /// The value of `PATH` for the programs that are run.
    pub fn path(&self) -> OsString {
        std::env::join_paths(self.places()).unwrap_or(USUAL_PLACES.into())
    }

    pub fn find(&self, program: &str) -> Option<PathBuf> {
        self.places().into_iter().map(|dir| dir.join(program)).find(|path| path.is_file())
    }

    /// Without a configuration, Slurm's commands would search the DNS for a controller.
    pub fn slurm_is_set_up(&self) -> bool {
        self.find("squeue").is_some_and(|squeue| {
            let beside = squeue.with_file_name("../etc");
            let dirs = [Path::new("/etc/slurm"), Path::new("/etc/slurm-llnl"), Path::new("/run/slurm/conf"), &beside];
            self.slurm_conf.is_some() || dirs.iter().any(|dir| dir.join("slurm.conf").exists())
        })
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", self.path()).envs(self.slurm_conf.iter().map(|file| ("SLURM_CONF", file)));
        // A user's own defaults for squeue would filter its answers.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
            command.env_remove(name);
        }
        command
    }

    /// What a program prints, if it succeeds in time.
    pub async fn ask(&self, program: &str, arguments: &[&str], deadline: Duration) -> anyhow::Result<String> {
        let output = command::run(self.command(program).args(arguments), b"", deadline, 16 << 20).await?;
        let Some(status) = output.status else { bail!("{program} did not answer within {}", Span(deadline)) };
        ensure!(status.success(), "{program} failed: {:.300}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
