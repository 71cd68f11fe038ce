//! Other programs, run with no shell, under a deadline, with bounded output.

use std::ffi::OsString;
use std::fmt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

/// The context of an error from before a program started, which says nothing of what it was to check.
#[derive(Debug)]
pub struct CannotRun(OsString);

impl fmt::Display for CannotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {:?}", self.0)
    }
}

/// A child in a process group of its own, all of which is killed when this is dropped.
pub struct Group {
    pub child: Child,
    leader: Option<Pid>,
}

impl Group {
    /// Starts the command with all three standard streams piped.
    pub fn spawn(command: &mut Command) -> anyhow::Result<Self> {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn().with_context(|| CannotRun(command.as_std().get_program().into()))?;
        let leader = child.id().and_then(|pid| Pid::from_raw(pid as i32));
        Ok(Self { child, leader })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.leader {
            // The group may have ended already.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Runs work that starts [`Group`]s for a person. Ctrl-C does not reach those, so it ends the work, which kills them.
pub fn until_interrupted<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    super::block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            outcome = work => outcome,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    })
}

/// What a command printed, also when it was cut off.
#[derive(Debug, Default)]
pub struct Output {
    /// `None` when the deadline ended it.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// A stream passed the limit, and the rest of it was dropped.
    pub overflowed: bool,
}

/// Feeds `input` to the command, and keeps up to `limit` bytes of each stream.
pub async fn run(command: &mut Command, input: &[u8], deadline: Duration, limit: usize) -> anyhow::Result<Output> {
    /// How long to read on after the exit, since something that it started may hold the pipes.
    const LAST_WORDS: Duration = Duration::from_millis(200);

    let mut group = Group::spawn(command)?;
    let (stdin, stdout, stderr) = (group.child.stdin.take(), group.child.stdout.take(), group.child.stderr.take());
    let mut output = Output::default();
    {
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A command need not read its input.
                let _ = stdin.write_all(input).await;
            }
        };
        let streams = async {
            tokio::join!(feed, keep(stdout, &mut output.stdout, limit), keep(stderr, &mut output.stderr, limit))
        };
        let exit = tokio::time::timeout(deadline, group.child.wait());
        tokio::pin!(streams, exit);
        let ended = tokio::select! {
            _ = &mut streams => exit.await,
            ended = &mut exit => {
                let _ = tokio::time::timeout(LAST_WORDS, streams).await;
                ended
            }
        };
        output.status = ended.ok().transpose()?;
    }
    output.overflowed = output.stdout.len().max(output.stderr.len()) > limit;
    output.stdout.truncate(limit);
    output.stderr.truncate(limit);
    Ok(output)
}

/// Reads to the end, so that the writer never blocks, and stops keeping just past `limit`.
async fn keep(stream: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>, limit: usize) {
    let Some(mut stream) = stream else { return };
    let mut chunk = vec![0; 64 << 10];
    while let Ok(length @ 1..) = stream.read(&mut chunk).await {
        if kept.len() <= limit {
            kept.extend_from_slice(&chunk[..length]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, deadline: Duration) -> Output {
        crate::block_on(run(Command::new("sh").args(["-c", script]), b"in", deadline, 16)).unwrap()
    }

    #[test]
    fn a_command_past_its_deadline_keeps_what_it_printed() {
        let output = shell("cat; sleep 600", Duration::from_secs(2));
        assert_eq!((output.status, output.stdout.as_slice()), (None, &b"in"[..]));
    }

    #[test]
    fn output_beyond_the_limit_is_dropped_and_a_lingering_child_is_not_awaited() {
        let output = shell("sleep 600 & seq 100000", Duration::from_secs(600));
        assert!(output.status.unwrap().success() && output.overflowed);
        assert_eq!(output.stdout.len(), 16);
    }
}
