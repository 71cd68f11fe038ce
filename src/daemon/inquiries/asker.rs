//! Runs `qpwatch inquire`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;

use crate::gather::inquiry::{Outcome, Request, TIMEOUT};
use crate::gather::notice::{Notice, Purpose};
use model::report::Workload;
use sys::command;

/// For the scheduler's answer, and then the nodes'.
const DEADLINE: Duration = TIMEOUT.0.saturating_mul(2);
const LARGEST_OUTCOME: usize = 1 << 20;

/// All that it takes to ask in a daemon's name, from any thread.
#[derive(Clone)]
pub struct Asker {
    pub host: String,
    pub config: Option<PathBuf>,
    pub socket: PathBuf,
}

impl Asker {
    pub async fn ask(self, owner: Workload, purpose: Purpose, latest_place: usize) -> anyhow::Result<Outcome> {
        let notice = Notice { owner, from: self.host, purpose };
        let request = serde_json::to_vec(&Request { notice, config: self.config, socket: self.socket, latest_place })?;
        let mut child = Command::new("/proc/self/exe");
        child.arg0("qpwatch").arg("inquire").env_remove("NOTIFY_SOCKET");
        let output = command::run(&mut child, &request, DEADLINE, LARGEST_OUTCOME).await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let status = output.status.context("it took too long")?;
        ensure!(status.success(), "{:.300}", complaint.trim().trim_start_matches("qpwatch: "));
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
