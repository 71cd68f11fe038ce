//! The parent's end of one reader.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;
use tokio::sync::{mpsc, oneshot};

use super::protocol::{Reply, Request, decode, encode};
use model::units::Pid;
use node::discovery::Ids;

/// Tells one reader from the one that replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(pub u64);

pub enum Word {
    Replies(Vec<Reply>),
    /// It has ended, or talks nonsense, and has been sent SIGKILL.
    Lost,
    /// Its last thread has left the kernel, so it has no request outstanding anywhere.
    Reaped,
}

/// Dropping this kills the reader, and does not wait for it.
pub struct Child {
    pub serial: Serial,
    pub pid: Pid,
    pending: Vec<u8>,
    /// Bounded by the core, which has one order under way for each process.
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    _alive: oneshot::Sender<()>,
}

impl Child {
    /// It gets none of the parent's streams, environment or directory: a stuck reader would hold them for good.
    pub fn spawn(serial: Serial, ids: Option<Ids>, inbox: mpsc::Sender<(Serial, Word)>) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (input, output) = tokio::net::UnixStream::from_std(ours)?.into_split();
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("qpwatch")
            .arg("reader")
            .args(ids.iter().flat_map(|ids| [ids.uid.to_string(), ids.gid.to_string()]));
        command.env_clear().env("MALLOC_ARENA_MAX", "1").current_dir("/").process_group(0).kill_on_drop(true);
        let mut child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start a reader")?;
        let pid = Pid(child.id().unwrap_or_default());
        let ((outgoing, requests), (alive, dropped)) = (mpsc::unbounded_channel(), oneshot::channel());
        tokio::task::spawn_local(async move {
            tokio::select! {
                _ = listen(input, serial, &inbox) => {}
                _ = speak(output, requests) => {}
                _ = dropped => {}
            }
            let _ = child.start_kill();
            let _ = inbox.send((serial, Word::Lost)).await;
            let _ = child.wait().await;
            let _ = inbox.send((serial, Word::Reaped)).await;
        });
        Ok(Self { serial, pid, pending: Vec::new(), outgoing, _alive: alive })
    }

    pub fn queue(&mut self, request: &Request) {
        // Encoding fails only for types that postcard lacks, and these have none.
        let _ = encode(request, &mut self.pending);
    }

    /// Sends all that is queued in one write, which wakes the reader once.
    pub fn flush(&mut self) {
        if !self.pending.is_empty() {
            let _ = self.outgoing.send(std::mem::take(&mut self.pending));
        }
    }
}

async fn listen(mut input: OwnedReadHalf, serial: Serial, inbox: &mpsc::Sender<(Serial, Word)>) -> anyhow::Result<()> {
    const CHUNK: usize = 32 << 10;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(CHUNK);
        anyhow::ensure!(input.read_buf(&mut bytes).await? > 0, "the reader has ended");
        let replies = decode(&mut bytes)?;
        if !replies.is_empty() {
            bytes.shrink_to(2 * CHUNK);
            anyhow::ensure!(inbox.send((serial, Word::Replies(replies))).await.is_ok(), "nobody listens");
        }
    }
}

async fn speak(mut output: OwnedWriteHalf, mut requests: mpsc::UnboundedReceiver<Vec<u8>>) -> std::io::Result<()> {
    while let Some(bytes) = requests.recv().await {
        output.write_all(&bytes).await?;
    }
    Ok(())
}
