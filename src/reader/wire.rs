//! A reader's end of its socket.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::protocol::{Reply, Request, decode, encode};
use crate::sys::pool::lock;

/// A reader with work in hand says something this often, which tells it from one that was stopped.
pub const BEAT: Duration = Duration::from_millis(500);

pub struct Wire {
    socket: UnixStream,
    received: Vec<u8>,
    pub outbox: Outbox,
}

/// The socket, and when it was last written to.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<(UnixStream, Instant)>>);

impl Wire {
    pub fn from_stdin() -> anyhow::Result<Self> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        anyhow::ensure!(socket.local_addr().is_ok(), "only qpwatch itself starts a reader");
        let outbox = Outbox(Arc::new(Mutex::new((socket.try_clone()?, Instant::now()))));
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
        let mut bytes = Vec::with_capacity(256);
        let encoded = encode(reply, &mut bytes);
        let mut line = lock(&self.0);
        if encoded.is_err() || line.0.write_all(&bytes).is_err() {
            std::process::exit(0);
        }
        line.1 = Instant::now();
    }

    /// `since` is when the work in hand began.
    pub fn beat(&self, since: Instant) {
        if lock(&self.0).1.max(since).elapsed() >= BEAT {
            self.send(&Reply::Beat);
        }
    }
}
