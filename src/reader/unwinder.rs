//! The child of the node reader that reads one user's programs and libraries, and what the two say to each other.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::{decode, encode};
use model::report::Position;
use model::units::Pid;
use node::calls::Unwound;
use node::calls::sample::Sample;
use node::proc::Task;
use stacks::Stacks;

/// Files are mapped and not copied, so this is for the tables that are made from them.
const MOST_MEMORY: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Unwind(Pid, Vec<Sample>),
    /// For this thread.
    AddLines(Pid, u32, Unwound),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Unwound(Vec<Unwound>),
    Position(Position),
    Failed(String),
}

/// With the CPU time that it took.
pub type Reply = (Answer, Duration);

/// Answers on standard input, a socket, until the node reader hangs up.
pub fn serve() -> anyhow::Result<()> {
    // A lower limit may be in force already.
    let _ = setrlimit(Resource::Data, Rlimit { current: Some(MOST_MEMORY), maximum: Some(MOST_MEMORY) });
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (mut stacks, mut counted) = (Stacks::default(), Duration::ZERO);
    loop {
        let answer = match receive(&mut socket, || true)? {
            Request::Unwind(pid, samples) => stacks.unwind(pid, &samples).map(Answer::Unwound),
            Request::AddLines(pid, tid, unwound) => stacks.add_lines(Task { pid, tid }, unwound).map(Answer::Position),
        };
        let before = std::mem::replace(&mut counted, sys::thread_cpu_time());
        let reply: Reply = (answer.unwrap_or_else(|error| Answer::Failed(error.to_string())), counted - before);
        send(&mut socket, &reply)?;
    }
}

pub fn send(socket: &mut UnixStream, message: &impl Serialize) -> anyhow::Result<()> {
    let mut bytes = Vec::new();
    encode(message, &mut bytes)?;
    Ok(socket.write_all(&bytes)?)
}

pub fn receive<T: DeserializeOwned>(socket: &mut UnixStream, has_time: impl Fn() -> bool) -> anyhow::Result<T> {
    let (mut bytes, mut chunk) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        let length = socket.read(&mut chunk)?;
        anyhow::ensure!(length > 0 && has_time(), "no whole message came");
        bytes.extend_from_slice(&chunk[..length]);
        if let Some(message) = decode(&mut bytes)?.pop() {
            return Ok(message);
        }
    }
}
