//! The watcher behind `run --watch`: one process on each node, which the first rank starts and
//! which ends with the last. No rank waits for it or has it as a child, so each exits when, and
//! as, it would without it.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::sys::signal::SigSet;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::bridge::socket;
use crate::config::Config;
use model::units::Pid;
use node::discovery::{JOB_VARIABLES, workload_of};
use node::proc::Stat;
use sys::user::own_uid;

/// How long a rank's start may be held up.
const JOIN_WAIT: Duration = Duration::from_secs(10);
/// Short, as a scheduler kills what is left of a step soon after its last rank.
const EXIT_POLL: Duration = Duration::from_millis(200);
const AFTER_SIGTERM: Duration = Duration::from_secs(3);
const MAX_RANKS: usize = 65_536;
/// Ranks whose standard error is kept, and ranks that are being admitted. Each takes a descriptor.
const MAX_STREAMS: usize = 256;

/// Has this process watched until it exits. `start` runs [`serve`], if no rank has done so yet.
pub fn join(dir: &Path, start: &mut Command) -> anyhow::Result<()> {
    let address = address(dir)?;
    let deadline = Instant::now() + JOIN_WAIT;
    // A watcher whose last rank has just left hangs up, and then the name is free again.
    while Instant::now() < deadline {
        let listener = UnixListener::bind_addr(&address);
        let stream = UnixStream::connect_addr(&address);
        let is_new = listener.is_ok();
        if let Ok(listener) = listener {
            let started = start.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).status();
            start.stdin(Stdio::null());
            ensure!(started.context("cannot start the watcher")?.success(), "the watcher did not start");
        }
        if let Ok(mut stream) = stream {
            ensure!(socket::peer(&stream)?.uid == own_uid(), "another user has taken the watcher's socket");
            stream.set_read_timeout(Some(JOIN_WAIT))?;
            if send_stderr(&stream).and_then(|()| stream.read_exact(&mut [0])).is_ok() {
                return Ok(());
            }
        }
        ensure!(!is_new, "the watcher ended at once");
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("the watcher does not answer")
}

fn send_stderr(stream: &UnixStream) -> io::Result<()> {
    let stderr = io::stderr();
    let descriptors = [stderr.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(stream, &[IoSlice::new(b"\n")], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive_stderr(stream: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    Ok(attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}

/// Each step of a job has its own watcher, because the scheduler ends all of a step's processes.
/// The name has the version of what a rank and a watcher say to each other.
fn address(dir: &Path) -> io::Result<SocketAddr> {
    let step: Vec<_> = JOB_VARIABLES.iter().chain(&["SLURM_STEP_ID", "JOB_ID"]).map(std::env::var_os).collect();
    let mut hash = DefaultHasher::new();
    (dir, step, std::fs::read_link("/proc/self/ns/pid")?).hash(&mut hash);
    socket::address(&format!("watch2/{}/{:016x}", own_uid(), hash.finish()))
}

/// Leaves the rank that started it, then watches. Standard input is the listening socket.
pub fn serve(config: Config) -> anyhow::Result<()> {
    // A launcher can take the closing of a rank's PMI socket as the sign of its death.
    crate::reader::close_inherited();
    SigSet::all().thread_unblock()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr().context("only `qpwatch run --watch` can start a watcher")?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;
    nix::unistd::daemon(true, true).context("cannot detach the watcher")?;
    sys::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let (jobs, joined) = tokio::sync::mpsc::unbounded_channel();
        let variables = config.watch.job_variables.clone();
        let note_job = move |pid| _ = workload_of(pid, &variables).map(|job| jobs.send(job));
        let ranks = ranks_last(tokio::net::UnixListener::from_std(listener)?, note_job);
        let end = async {
            let mut ranks = std::pin::pin!(ranks);
            tokio::select! {
                () = &mut ranks => {}
                // A scheduler signals the whole step, and the ranks' ends are still to come.
                _ = terminate.recv() => tokio::time::timeout(AFTER_SIGTERM, ranks).await.unwrap_or(()),
            }
        };
        super::watch_until(config, joined, end).await
    })
}

/// Admits ranks, and returns when all of them have exited.
async fn ranks_last(listener: tokio::net::UnixListener, note_job: impl Fn(Pid)) {
    let mut ranks = Ranks::default();
    let mut joining = JoinSet::<Option<(Rank, UnixStream)>>::new();
    let mut looks = tokio::time::interval(EXIT_POLL);
    // On a busy node the first look can come before the first rank's connection is noticed.
    let mut earliest_end = Instant::now() + JOIN_WAIT;
    loop {
        let has_room = ranks.0.len() < MAX_RANKS && joining.len() < MAX_STREAMS;
        tokio::select! {
            biased;
            Some(joined) = joining.join_next() => {
                if let Ok(Some((rank, mut stream))) = joined {
                    // The rank executes its command once it is answered, and shows no environment while it does.
                    note_job(rank.pid);
                    if stream.write_all(b"\n").is_ok() {
                        ranks.add(rank);
                    }
                }
                earliest_end = Instant::now();
            }
            _ = looks.tick() => {
                ranks.forget_ended();
                if ranks.0.is_empty() && joining.is_empty() && Instant::now() >= earliest_end {
                    return;
                }
            }
            Ok((stream, _)) = listener.accept(), if has_room => {
                // Another user's connection must not keep the watcher waiting.
                let is_ours = |stream: &UnixStream| socket::peer(stream).is_ok_and(|peer| peer.uid == own_uid());
                if let Some(stream) = stream.into_std().ok().filter(is_ours) {
                    joining.spawn(Rank::receive(stream));
                }
            }
        }
    }
}

/// The living ranks, oldest first.
#[derive(Default)]
struct Ranks(Vec<Rank>);

impl Ranks {
    fn add(&mut self, mut rank: Rank) {
        if self.streams().count() >= MAX_STREAMS {
            rank.stderr = None;
        }
        self.0.push(rank);
    }

    fn streams(&self) -> impl Iterator<Item = &OwnedFd> {
        self.0.iter().filter_map(|rank| rank.stderr.as_ref())
    }

    /// Whoever reads an ended rank's standard error waits until it is closed, so events move on to another's.
    /// The last rank's is kept for the last events, as the watcher is then about to end.
    fn forget_ended(&mut self) {
        let before = self.0.len();
        self.0.retain(Rank::lives);
        if self.0.len() == before || self.0.is_empty() {
            return;
        }
        // If this fails, events stay where they are.
        let _ = match self.streams().next() {
            Some(stream) => rustix::stdio::dup2_stderr(stream),
            // Standard output is /dev/null.
            None => rustix::stdio::dup2_stderr(io::stdout()),
        };
    }
}

struct Rank {
    pid: Pid,
    started: u64,
    stderr: Option<OwnedFd>,
}

impl Rank {
    /// Also gives back the stream, on which the rank waits for its answer.
    async fn receive(stream: UnixStream) -> Option<(Self, UnixStream)> {
        let pid = Pid(socket::peer(&stream).ok()?.pid as u32);
        let started = Stat::read(pid)?.start;
        let stream = tokio::net::UnixStream::from_std(stream).ok()?;
        let receiving = stream.async_io(Interest::READABLE, || receive_stderr(&stream));
        let stderr = tokio::time::timeout(JOIN_WAIT, receiving).await.ok()?.ok()?;
        Some((Self { pid, started, stderr }, stream.into_std().ok()?))
    }

    fn lives(&self) -> bool {
        Stat::read(self.pid).is_some_and(|stat| stat.start == self.started && !stat.has_ended())
    }
}
