//! The node: starts the ranks, passes commands on to them, and clears up after them as `ucx_vfs` would.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde_json::Value;

use crate::command::{self, Command};
use crate::ending;
use crate::scenario::Scenario;

const JOB_VARIABLE: &str = "SLURM_JOB_ID";

struct Process {
    pid: Pid,
    directory: PathBuf,
    /// `None` once it has been reaped, after which its pid may be another's.
    child: Mutex<Option<Child>>,
}

struct Pipes {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

pub fn run(mut scenario: Scenario, parent: &Path, job: Option<String>) -> Result<()> {
    for step in &scenario.steps {
        let exists = step.command.rank.is_none_or(|rank| rank < scenario.ranks);
        ensure!(exists, "the step `{}` names a rank that the node lacks", step.command);
    }
    let job = job.or(std::env::var(JOB_VARIABLE).ok()).unwrap_or("1000".into());
    let (mut processes, mut pipes, mut identities) = (Vec::new(), Vec::new(), Vec::new());
    let started = (0..scenario.ranks).try_for_each(|rank| {
        let (process, mut pipe) = start(&scenario, parent, &job, rank)?;
        processes.push(process);
        let mut ready = pipe.receive()?.with_context(|| format!("rank {rank} did not start"))?;
        // The first rank settles `auto` for all.
        scenario.mode = serde_json::from_value(ready["mode"].take())?;
        identities.push(ready["ranks"][0].take());
        pipes.push(pipe);
        anyhow::Ok(())
    });
    let processes: Arc<[Process]> = processes.into();
    if started.is_err() {
        processes.iter().for_each(Process::kill);
    } else {
        let processes = processes.clone();
        ending::when_told(move || processes.iter().for_each(Process::kill));
        crate::announce(scenario.mode, identities);
    }
    let answering = Arc::new(Mutex::new(()));
    let turn = answering.clone();
    std::thread::spawn(move || {
        for command in command::from_stdin() {
            let _turn = turn.lock();
            command::reply(command.and_then(|command| forward(command, &mut pipes)));
        }
    });
    let failed = std::thread::scope(|scope| {
        let waiters: Vec<_> = processes.iter().map(|process| scope.spawn(|| process.clear_up_after())).collect();
        waiters.into_iter().filter_map(|waiter| waiter.join().ok()).filter(|&failed| failed).count()
    });
    // The last rank's `exit` still gets its answer.
    drop(answering.lock());
    started?;
    ensure!(failed == 0, "{failed} of the ranks failed");
    Ok(())
}

fn start(scenario: &Scenario, parent: &Path, job: &str, rank: usize) -> Result<(Process, Pipes)> {
    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.args(["--single", "--resolved", &serde_json::to_string(scenario)?, "--parent"]).arg(parent);
    command.env("SLURM_PROCID", rank.to_string()).env(JOB_VARIABLE, job);
    if job.is_empty() {
        command.env_remove(JOB_VARIABLE);
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a rank")?;
    let (input, output) = child.stdin.take().zip(child.stdout.take()).context("a rank has no pipes")?;
    let (pid, directory) = (Pid::from_child(&child), parent.join(child.id().to_string()));
    Ok((Process { pid, directory, child: Some(child).into() }, Pipes { input, output: BufReader::new(output) }))
}

/// Ranks that have ended are left out of `all`.
fn forward(command: Command, pipes: &mut [Pipes]) -> Result<Vec<Value>> {
    let mut chosen: Vec<_> = pipes.iter_mut().enumerate().filter(|&(rank, _)| command.is_for(rank)).collect();
    chosen.retain_mut(|(_, pipe)| pipe.input.write_all(format!("{command}\n").as_bytes()).is_ok());
    let answers: Vec<_> = chosen.into_iter().filter_map(|(_, pipe)| pipe.receive().ok().flatten()).collect();
    ensure!(!answers.is_empty(), "no such rank is running");
    let unwrap = |mut answer: Value| match answer["error"].as_str() {
        Some(error) => bail!("{error}"),
        None => Ok(answer["ranks"][0].take()),
    };
    answers.into_iter().map(unwrap).collect()
}

impl Pipes {
    fn receive(&mut self) -> Result<Option<Value>> {
        let line = (&mut self.output).lines().next().transpose()?;
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }
}

impl Process {
    /// SIGKILL, since the rank may be stopped.
    fn kill(&self) {
        if let Some(child) = self.child.lock().unwrap().as_mut() {
            let _ = child.kill();
        }
    }

    /// Waits for the rank's end, and says whether it failed by itself.
    fn clear_up_after(&self) -> bool {
        let _ = retry_on_intr(|| waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
        ending::remove_tree(&self.directory);
        let status = self.child.lock().unwrap().take().and_then(|mut child| child.wait().ok());
        status.and_then(|status| status.code()).is_some_and(|code| code != 0)
    }
}
