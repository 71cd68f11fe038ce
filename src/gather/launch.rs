//! Runs qpwatch on a job's nodes through the site's own launcher, and takes their answers.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail};
use nix::unistd::{Uid, User};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::{frames, saved};
use crate::batch_system::owner_uid;
use crate::config::Launcher;
use job::evidence::{Evidence, NoAnswer};
use job::record::{Allocation, Record, Stage};
use sys::tools::Tools;
use sys::{command, user};

/// Nodes that are asked at once, by the launchers that connect to each.
const FANOUT: usize = 128;
/// Steps that are started at once, one for each task of an array. Each is several requests to Slurm's controller.
const STEPS_AT_ONCE: usize = 32;
const LARGEST_OUTPUT: usize = 1 << 30;

pub struct Launch<'a> {
    pub launcher: Launcher,
    pub tools: &'a Tools,
    /// The jobs that srun may enter.
    pub records: &'a [Record],
    /// What each node is to run.
    pub words: Vec<String>,
    pub deadline: Duration,
}

impl Launch<'_> {
    /// Adds a report or the reason for its lack, for each of the hosts.
    pub async fn ask(&self, hosts: &[String], evidence: &mut Evidence) -> anyhow::Result<()> {
        let remote = shlex::try_join(self.words.iter().map(String::as_str))?;
        if self.launcher == Launcher::Srun {
            let no_answer = NoAnswer::of_asking("has no running part of the job for srun to enter");
            let running = self.records.iter().filter(|record| record.stage == Stage::Running);
            let entered: HashSet<_> = running.flat_map(Record::hosts).collect();
            let others = hosts.iter().filter(|host| !entered.contains(*host));
            evidence.no_answers.extend(others.map(|host| (host.clone(), no_answer.clone())));
        }
        let (list, fanout) = (hosts.join(","), FANOUT.to_string());
        let one = |program: &str, arguments: &[&str]| {
            let mut command = self.tools.command(program);
            // clush is killed at the deadline like the others, and must not take the answers with it.
            command.args(arguments).env("PYTHONUNBUFFERED", "1");
            command
        };
        // The list goes through standard input, as that of a large job is too long for one argument.
        let runs: Vec<(Vec<String>, Command, &str)> = match self.launcher {
            Launcher::Srun => self.steps(hosts)?.into_iter().map(|(hosts, srun)| (hosts, srun, "")).collect(),
            // Without -K, pdsh drops the domain from the name that it puts before each line.
            Launcher::Pdsh => vec![(hosts.into(), one("pdsh", &["-K", "-f", &fanout, "-w", "-", &remote]), &list)],
            Launcher::Clush => {
                vec![(
                    hosts.into(),
                    one("clush", &["--nostdin", "-f", &fanout, "--hostfile", "/dev/stdin", &remote]),
                    &list,
                )]
            }
            Launcher::Ssh => {
                let ssh = |host: &str| one("ssh", &["-n", "-T", "-o", "BatchMode=yes", host, &remote]);
                hosts.iter().map(|host| (vec![host.clone()], ssh(host), "")).collect()
            }
        };
        let (at_once, asked, what) = match self.launcher {
            Launcher::Srun => (STEPS_AT_ONCE, runs.len(), "tasks"),
            _ => (FANOUT, hosts.len(), "nodes"),
        };
        let (turns, deadline) = (Rc::new(Semaphore::new(at_once)), Instant::now() + self.deadline);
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
            let output = run.await?.context("choose another launcher with --launcher")?;
            self.take(&hosts, &output, evidence);
        }
        if asked > at_once && Instant::now() >= deadline {
            let gap =
                format!("only {at_once} {what} are asked at a time, so the silent ones may not have had their turn");
            evidence.gaps.push(gap + ": raise --timeout");
        }
        Ok(())
    }

    /// Steps that together enter each of the hosts once. A step runs within one component or task.
    fn steps(&self, hosts: &[String]) -> anyhow::Result<Vec<(Vec<String>, Command)>> {
        if self.records.is_empty() {
            bail!("srun reaches only a job that Slurm is running; choose another launcher with --launcher");
        }
        let mut left: HashSet<_> = hosts.iter().collect();
        let mut steps = Vec::new();
        for record in self.records.iter().filter(|record| record.stage == Stage::Running) {
            for allocation in &record.allocations {
                let share: Vec<_> = allocation.hosts.iter().filter(|host| left.remove(host)).cloned().collect();
                if !share.is_empty() {
                    let srun = self.srun(record, allocation, &share)?;
                    steps.push((share, srun));
                }
            }
        }
        Ok(steps)
    }

    fn srun(&self, record: &Record, allocation: &Allocation, hosts: &[String]) -> anyhow::Result<Command> {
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
        srun.args(allocation.offset.map(|offset| format!("--het-group={offset}")));
        if hosts != allocation.hosts {
            srun.arg(format!("--nodelist={}", hosts.join(",")));
        }
        let owner = owner_uid(record)?;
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

    /// Sorts one launcher's output into reports, and into no_answers for the hosts that gave none.
    fn take(&self, hosts: &[String], output: &command::Output, evidence: &mut Evidence) {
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
            let no_answer = if let Some(answer) = answer {
                let mut saved = saved::scan(&answer);
                saved.reports.iter_mut().for_each(|report| report.host.clone_from(host));
                evidence.gaps.extend(saved.gaps.iter().map(|gap| format!("the answer of {host}: {gap}")));
                if !saved.reports.is_empty() {
                    evidence.reports.extend(saved.reports);
                    continue;
                }
                NoAnswer::of_asking("gave an answer that cannot be read")
            } else if let Some(complaint) = by_word.get(host.as_str()) {
                NoAnswer::new(format!("did not answer: {complaint:.150}"))
            } else if let Some(complaint) = complaints.last().filter(|_| nobody_answered) {
                // A launcher that gives up without naming a node has not reached any. ssh speaks of its one node.
                let has_given_up = output.status.is_some() && self.launcher != Launcher::Ssh;
                let no_answer = NoAnswer::new(format!("did not answer: {complaint:.150}"));
                NoAnswer { blames_node: no_answer.blames_node && !has_given_up, ..no_answer }
            } else if output.status.is_none() {
                NoAnswer::new("did not answer in time")
            } else {
                continue;
            };
            evidence.no_answers.insert(host.clone(), no_answer);
        }
    }
}
