//! Asking a running daemon.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::de::DeserializeOwned;

use crate::batch_system::Scheduler;
use crate::config::{Config, private_dir};
use model::units::Pid;
use node::proc::{self, Stat};

/// The line after the last stored event, for a client that asked for one.
pub const END_OF_EVENTS: &str = r#"{"end":true}"#;

/// Room for a report of more than a million QPs.
const LONGEST_ANSWER: u64 = 512 << 20;
const EVENT_PATIENCE: Duration = Duration::from_secs(120);

/// Sends one request and returns its one answer. Without `socket`, asks the default daemon.
pub fn ask<T: DeserializeOwned>(
    socket: Option<&Path>,
    request: &serde_json::Value,
    deadline: Duration,
) -> anyhow::Result<T> {
    let mut answers = Answers::to(socket, request, deadline)?;
    serde_json::from_str(&answers.line()?)
        .with_context(|| format!("cannot understand the daemon at {}", answers.path.display()))
}

/// The stored events, and with `follow` the live ones after them.
pub fn events(socket: Option<&Path>, job: Option<&str>, follow: bool) -> anyhow::Result<Events> {
    let request = serde_json::json!({"op": "events", "job": job, "follow": follow, "end": true});
    Ok(Events { answers: Answers::to(socket, &request, EVENT_PATIENCE)?, follow })
}

pub struct Events {
    answers: Answers,
    follow: bool,
}

impl Events {
    /// The next event as JSON. A stream that breaks off is an error, not an end.
    pub fn next_line(&mut self) -> anyhow::Result<Option<String>> {
        self.answers.input.get_mut().until = (!self.follow).then(|| Instant::now() + EVENT_PATIENCE);
        Ok(Some(self.answers.line()?).filter(|line| line != END_OF_EVENTS))
    }

    /// Whether `next_line` would return without waiting.
    pub fn has_more_at_hand(&self) -> bool {
        self.answers.input.buffer().contains(&b'\n')
    }
}

struct Answers {
    input: BufReader<Timed>,
    path: PathBuf,
}

impl Answers {
    fn to(socket: Option<&Path>, request: &serde_json::Value, deadline: Duration) -> anyhow::Result<Self> {
        let until = Some(Instant::now() + deadline);
        let (mut stream, path) = find(socket, deadline)?;
        // A daemon that turns us away may hang up first, and its reason is still there to read.
        let _ = stream.write_all(format!("{request}\n").as_bytes());
        Ok(Self { input: BufReader::with_capacity(64 << 10, Timed { stream, until }), path })
    }

    fn line(&mut self) -> anyhow::Result<String> {
        let mut line = String::new();
        let path = self.path.display();
        match self.input.by_ref().take(LONGEST_ANSWER).read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the daemon at {path} did not answer in time"),
            read => read.with_context(|| format!("lost the daemon at {path}"))?,
        };
        ensure!((line.len() as u64) < LONGEST_ANSWER, "the answer from {path} is above {} MiB", LONGEST_ANSWER >> 20);
        ensure!(line.pop() == Some('\n'), "the daemon at {path} has stopped or hung up");
        if line.starts_with("{\"error\":") {
            let refusal: serde_json::Value = serde_json::from_str(&line)?;
            bail!("{}", refusal["error"].as_str().unwrap_or(&line));
        }
        Ok(line)
    }
}

/// A stream whose deadline holds for all reads together.
struct Timed {
    stream: UnixStream,
    until: Option<Instant>,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.until.map(|until| until.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.stream.set_read_timeout(left)?;
        self.stream.read(buffer)
    }
}

fn find(socket: Option<&Path>, deadline: Duration) -> anyhow::Result<(UnixStream, PathBuf)> {
    let mut failures = Vec::new();
    for path in socket.map_or_else(Config::sockets_to_try, |path| vec![path.into()]) {
        match connect(&path, deadline) {
            Ok(stream) => return Ok((stream, path)),
            Err(error) => failures.push(format!("{} ({error})", path.display())),
        }
    }
    let remedy = if socket.is_none() && is_login_node() {
        "This looks like a login node, and the daemon runs on compute nodes. \
         From here, ask about a job with `qpwatch job ID`."
    } else {
        "Start one with `systemctl start qpwatch` or `qpwatch daemon`, or look once with `qpwatch check`."
    };
    bail!("no daemon answers at {}\n{remedy}", failures.join(" or "))
}

/// Whether a scheduler is set up here, but runs no jobs here.
fn is_login_node() -> bool {
    /// What starts jobs on a compute node under Slurm, PBS and LSF.
    const NODE_DAEMONS: [&str; 3] = ["slurmd", "pbs_mom", "sbatchd"];

    let is_node_daemon = |pid| Stat::read(Pid(pid)).is_some_and(|stat| NODE_DAEMONS.contains(&stat.command.as_str()));
    let runs_jobs =
        || proc::numbered("/proc".into(), usize::MAX).is_ok_and(|pids| pids.into_iter().any(is_node_daemon));
    // Slurm sets this in jobs and hooks, where /proc may hide its daemon.
    std::env::var_os("SLURMD_NODENAME").is_none() && Config::site().scheduler() != Scheduler::None && !runs_jobs()
}

/// Unlike `UnixStream::connect`, gives up on a stopped daemon whose queue of callers is full.
pub fn connect(path: &Path, deadline: Duration) -> io::Result<UnixStream> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(deadline.max(Duration::from_millis(1))))?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    // Anyone can make a directory in /tmp before its rightful owner does.
    if path.starts_with(private_dir()) && sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(io::Error::other("another user listens there"));
    }
    Ok(socket.into())
}
