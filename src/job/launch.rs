//! Runs qpwatch on a job's nodes through the site's own launcher, and takes their answers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail};
use nix::unistd::{Uid, User};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::account;
use super::frames;
use super::scheduler::Record;
use super::verdict::Evidence;
use crate::sys::tools::Tools;
use crate::sys::{command, user};

/// Nodes that are asked at once, by the launchers that connect to each.
const FANOUT: usize = 128;
const LARGEST_OUTPUT: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Launcher {
    Srun,
    Pdsh,
    Clush,
    Ssh,
}

pub struct Launch<'a> {
    pub launcher: Launcher,
    pub tools: &'a Tools,
    pub record: Option<&'a Record>,
    /// What each node is to run.
    pub words: Vec<String>,
    pub deadline: Duration,
}

impl Launch<'_> {
    /// Adds an account or an excuse for each of the hosts.
    pub async fn ask(&self, hosts: &[String], evidence: &mut Evidence) -> anyhow::Result<()> {
        let remote = shlex::try_join(self.words.iter().map(String::as_str))?;
        let (list, fanout) = (hosts.join(","), FANOUT.to_string());
        let one = |program: &str, arguments: &[&str]| {
            let mut command = self.tools.command(program);
            // clush is killed at the deadline like the others, and must not take the answers with it.
            command.args(arguments).env("PYTHONUNBUFFERED", "1");
            command
        };
        // The list goes through standard input, as that of a large job is too long for one argument.
        let runs: Vec<(&[String], Command, &str)> = match self.launcher {
            Launcher::Srun => vec![(hosts, self.srun(hosts)?, "")],
            Launcher::Pdsh => vec![(hosts, one("pdsh", &["-f", &fanout, "-w", "-", &remote]), &list)],
            Launcher::Clush => {
                vec![(hosts, one("clush", &["--nostdin", "-f", &fanout, "--hostfile", "/dev/stdin", &remote]), &list)]
            }
            Launcher::Ssh => {
                let ssh = |host: &str| one("ssh", &["-n", "-T", "-o", "BatchMode=yes", host, &remote]);
                hosts.chunks(1).map(|host| (host, ssh(&host[0]), "")).collect()
            }
        };
        let (turns, deadline) = (Rc::new(Semaphore::new(FANOUT)), Instant::now() + self.deadline);
        let start = |(hosts, mut command, input): (_, Command, &str)| {
            let (turns, input) = (turns.clone(), input.replace(',', "\n") + "\n");
            let run = async move {
                let _turn = turns.acquire().await;
                let left = deadline.saturating_duration_since(Instant::now());
                if left.is_zero() {
                    return Ok(command::Output::default());
                }
                command::run(&mut command, input.as_bytes(), left, LARGEST_OUTPUT).await
            };
            (hosts, tokio::task::spawn_local(run))
        };
        for (hosts, run) in runs.into_iter().map(start).collect::<Vec<_>>() {
            take(hosts, &run.await?.context("choose another launcher with --launcher")?, evidence);
        }
        if self.launcher != Launcher::Srun && hosts.len() > FANOUT && Instant::now() >= deadline {
            let gap =
                format!("only {FANOUT} nodes are asked at a time, so the silent ones may not have had their turn");
            evidence.gaps.push(gap + ": raise --timeout");
        }
        Ok(())
    }

    fn srun(&self, hosts: &[String]) -> anyhow::Result<Command> {
        let Some(record) = self.record else {
            bail!("srun reaches only a job that Slurm is running; choose another launcher with --launcher")
        };
        let mut srun = self.tools.command("srun");
        // Inside a job these describe its own steps, and srun would take them for options.
        for (name, _) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if name.starts_with("SRUN_") || (name.starts_with("SLURM_") && !name.starts_with("SLURM_CONF")) {
                srun.env_remove(&*name);
            }
        }
        srun.args(["--overlap", "--job-name=qpwatch", "--ntasks-per-node=1", "--cpus-per-task=1", "--mpi=none"]);
        srun.args(["--kill-on-bad-exit=0", "--wait=0", "--input=none", "--chdir=/", "--quiet"]);
        let minutes = self.deadline.as_secs() / 60 + 1;
        srun.args([format!("--jobid={}", record.id), format!("--time={minutes}")]);
        srun.args([format!("--nodes={}", hosts.len()), format!("--ntasks={}", hosts.len())]);
        if hosts != record.hosts {
            srun.arg(format!("--nodelist={}", hosts.join(",")));
        }
        let owner = record.uid()?;
        if user::own_uid() == 0 && owner != 0 {
            // Slurm lets only the owner start a step. Root's environment is not for the owner to read.
            let account = || Some(User::from_uid(Uid::from_raw(owner)).ok()??.gid.as_raw());
            let gid = record.gid.or_else(account).context("cannot tell the group of the job's owner")?;
            let set = srun.as_std().get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
            let kept: Vec<_> = set.collect();
            srun.env_clear().envs(kept).uid(owner).gid(gid).current_dir("/");
        }
        srun.args(&self.words);
        Ok(srun)
    }
}

/// Sorts one launcher's output into accounts, and into excuses for the hosts that gave none.
fn take(hosts: &[String], output: &command::Output, evidence: &mut Evidence) {
    let mut answers = frames::unwrap(&String::from_utf8_lossy(&output.stdout));
    let complaints = String::from_utf8_lossy(&output.stderr);
    let complaints: Vec<_> = complaints.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let mut by_word = BTreeMap::new();
    for line in complaints.iter().rev() {
        by_word.extend(line.split([' ', ':', ',']).take(12).map(|word| (word, *line)));
    }
    let nobody_answered = answers.is_empty();
    for host in hosts {
        let answer =
            if hosts.len() == 1 { answers.pop_first().map(|(_, answer)| answer) } else { answers.remove(host) };
        let complaint = by_word.get(host.as_str()).or(complaints.last().filter(|_| nobody_answered));
        let excuse = match (answer.map(|answer| account::parse(&answer)), complaint) {
            (Some(Ok(accounts)), _) => {
                for mut account in accounts {
                    account.host.clone_from(host);
                    evidence.accounts.push(account);
                }
                continue;
            }
            (Some(Err(error)), _) => format!("gave an answer that cannot be read: {error:#}"),
            (None, Some(complaint)) => format!("did not answer: {complaint:.150}"),
            (None, None) if output.status.is_none() => "did not answer in time".into(),
            (None, None) => continue,
        };
        evidence.excuses.insert(host.clone(), excuse);
    }
}
