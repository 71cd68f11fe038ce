//! A reader's end of its socket.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::protocol::{Reply, Request, decode, encode};
use sys::pool::lock;

/// A reader with work in hand says something this often, which tells it from one that was stopped.
pub const BEAT: Duration = Duration::from_millis(500);

/// Less than a socket takes without blocking.
const MOST_HELD: usize = 128 << 10;

pub struct Wire {
    socket: UnixStream,
    received: Vec<u8>,
    pub outbox: Outbox,
}

#[derive(Clone)]
pub struct Outbox(Arc<Mutex<Line>>);

struct Line {
    socket: UnixStream,
    held: Vec<u8>,
    written: Instant,
}

impl Wire {
    pub fn from_stdin() -> anyhow::Result<Self> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        anyhow::ensure!(socket.local_addr().is_ok(), "only qpwatch itself starts a reader");
        let outbox = Outbox(Arc::new(Mutex::new(Line {
            socket: socket.try_clone()?,
            held: Vec::new(),
            written: Instant::now(),
        })));
        Ok(Self { socket, received: Vec::new(), outbox })
    }

    /// The requests that come within `timeout`. Ends the process when the parent has gone.
    pub fn receive(&mut self, timeout: Option<Duration>) -> anyhow::Result<Vec<Request>> {
        let timeout = timeout.map(Timespec::try_from).transpose()?;
        if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref()))? == 0 {
            return Ok(Vec::new());
        }
        self.received.reserve(4096);
        if rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut self.received))? == 0 {
            std::process::exit(0);
        }
        decode(&mut self.received)
    }
}

impl Outbox {
    pub fn send(&self, reply: &Reply) {
        self.hold(reply);
        self.flush();
    }

    /// Keeps a reply for the next `flush`. Waking the parent costs more than most replies do.
    pub fn hold(&self, reply: &Reply) {
        let mut line = lock(&self.0);
        if encode(reply, &mut line.held).is_err() {
            std::process::exit(0);
        }
        if line.held.len() >= MOST_HELD {
            line.flush();
        }
    }

    pub fn flush(&self) {
        lock(&self.0).flush();
    }

    /// `since` is when the work in hand began.
    pub fn beat(&self, since: Instant) {
        if lock(&self.0).written.max(since).elapsed() >= BEAT {
            self.send(&Reply::Beat);
        }
    }
}

impl Line {
    fn flush(&mut self) {
        if self.held.is_empty() {
            return;
        }
        if self.socket.write_all(&self.held).is_err() {
            std::process::exit(0);
        }
        self.held.clear();
        self.held.shrink_to(2 * MOST_HELD);
        self.written = Instant::now();
    }
}
