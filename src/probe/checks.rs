//! The three kinds of check: a port answers, a command prints a text, a server and its client both do.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use model::units::Span;
use sys::command::{self, Group};
use sys::tools::Tools;

/// How much of each of a program's streams is searched.
const OUTPUT_LIMIT: usize = 1 << 20;

/// A program, and what it must print on either stream.
#[derive(Clone, Debug)]
pub struct Program {
    pub words: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub expect: Option<String>,
    /// Texts that are known to mean failure, each with its meaning.
    pub failures: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Debug)]
pub struct Pair {
    pub server: Program,
    pub client: Program,
}

impl Program {
    fn command(&self, tools: &Tools) -> Command {
        let mut command = tools.command(&self.words[0]);
        command.args(&self.words[1..]).envs(self.env.iter().cloned());
        command
    }

    /// The verdict that the output so far allows, if any.
    fn judge(&self, printed: &str) -> Option<anyhow::Result<()>> {
        if self.expect.as_ref().is_some_and(|text| printed.contains(text)) {
            return Some(Ok(()));
        }
        let (text, meaning) = self.failures.iter().find(|(text, _)| printed.contains(text))?;
        Some(Err(anyhow!("{} printed {text:?}: {meaning}", self.words[0].display())))
    }

    /// Says what went wrong with a program that ended so, or (`None`) did not end in time.
    fn failure(&self, status: Option<ExitStatus>, printed: &str) -> anyhow::Error {
        let verdict = self.judge(printed);
        let missing = match (verdict, &self.expect) {
            (Some(Err(known)), _) => return known,
            (None, Some(text)) => format!(" without printing {text:?}"),
            _ => String::new(),
        };
        let ending = status.map_or("was killed at the deadline".into(), |status| format!("ended ({status})"));
        let last = printed.lines().map(str::trim).rfind(|line| !line.is_empty());
        let last = last.map_or(String::new(), |line| format!("; its last line: {line:.200}"));
        anyhow!("{} {ending}{missing}{last}", self.words[0].display())
    }

    /// Reads until the output decides, the program ends or `deadline` comes. It may go on running.
    async fn follow(&self, group: &mut Group, deadline: Instant) -> anyhow::Result<()> {
        let (mut stdout, mut stderr) = (group.child.stdout.take(), group.child.stderr.take());
        let (mut out, mut err, mut printed) = (Vec::new(), Vec::new(), String::new());
        let watch = async {
            loop {
                // Output first, since a program's last words may still be in the pipe when it has ended.
                tokio::select! {
                    biased;
                    () = more(&mut stdout, &mut out), if stdout.is_some() => {}
                    () = more(&mut stderr, &mut err), if stderr.is_some() => {}
                    status = group.child.wait() => {
                        let rest = async { while stdout.is_some() || stderr.is_some() {
                            tokio::join!(more(&mut stdout, &mut out), more(&mut stderr, &mut err));
                        }};
                        let _ = timeout(Duration::from_millis(200), rest).await;
                        printed = both(&out, &err);
                        return Some(status);
                    }
                }
                printed = both(&out, &err);
                if self.judge(&printed).is_some() {
                    return None;
                }
            }
        };
        let status = timeout_at(deadline, watch).await.ok().flatten().transpose()?;
        // A closed pipe would kill one side while the other still needs it.
        tokio::task::spawn_local(async move {
            while stdout.is_some() || stderr.is_some() {
                tokio::select! {
                    () = more(&mut stdout, &mut out), if stdout.is_some() => {}
                    () = more(&mut stderr, &mut err), if stderr.is_some() => {}
                }
            }
        });
        match self.judge(&printed) {
            Some(verdict) => verdict,
            None if self.expect.is_none() && status.is_some_and(|status| status.success()) => Ok(()),
            None => Err(self.failure(status, &printed)),
        }
    }

    /// Passes once the expected text is printed, however the program ends.
    pub async fn prints(&self, tools: &Tools, deadline: Duration) -> anyhow::Result<()> {
        self.follow(&mut Group::spawn(&mut self.command(tools))?, Instant::now() + deadline).await
    }
}

/// Takes the next piece of a stream, and forgets the stream at its end.
async fn more(stream: &mut Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    let mut piece = vec![0; 64 << 10];
    let Some(open) = stream else { return };
    match open.read(&mut piece).await {
        Ok(length @ 1..) => kept.extend(piece[..length].iter().take(OUTPUT_LIMIT - kept.len())),
        _ => *stream = None,
    }
}

fn both(stdout: &[u8], stderr: &[u8]) -> String {
    format!("{}\n{}", String::from_utf8_lossy(stdout), String::from_utf8_lossy(stderr))
}

pub async fn tcp(address: &str, deadline: Duration) -> anyhow::Result<String> {
    let Ok(connected) = timeout(deadline, TcpStream::connect(address)).await else {
        bail!("{address} did not answer within {}", Span(deadline));
    };
    connected.with_context(|| format!("cannot connect to {address}"))?;
    Ok(format!("{address} answers"))
}

/// Passes when the program exits with 0, having printed what is expected.
pub async fn command(program: &Program, tools: &Tools, deadline: Duration) -> anyhow::Result<String> {
    let output = command::run(&mut program.command(tools), b"", deadline, OUTPUT_LIMIT).await?;
    let printed = both(&output.stdout, &output.stderr);
    let as_expected = program.expect.as_ref().is_none_or(|text| printed.contains(text));
    ensure!(
        as_expected && output.status.is_some_and(|status| status.success()),
        program.failure(output.status, &printed)
    );
    Ok(program.expect.as_ref().map_or("exited with 0".into(), |text| format!("printed {text:?}")))
}

/// Runs both until each has printed its text, or the client has exited with 0, and then kills them.
pub async fn pair(Pair { server, client }: &Pair, tools: &Tools, deadline: Duration) -> anyhow::Result<String> {
    /// Time for the server to listen.
    const HEAD_START: Duration = Duration::from_millis(500);

    let deadline = Instant::now() + deadline;
    let mut serving = Group::spawn(&mut server.command(tools)).context("server")?;
    let mut asking = None;
    let server_side = async { server.follow(&mut serving, deadline).await.context("server") };
    let client_side = async {
        sleep(HEAD_START).await;
        let group = asking.insert(Group::spawn(&mut client.command(tools)).context("client")?);
        client.follow(group, deadline).await.context("client")
    };
    tokio::pin!(server_side, client_side);
    tokio::select! {
        biased;
        done = &mut client_side => {
            done?;
            if server.expect.is_some() {
                server_side.await?;
            }
        }
        done = &mut server_side => {
            done?;
            client_side.await?;
        }
    }
    Ok("the server and its client ran together".into())
}
