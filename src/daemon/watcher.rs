//! The watcher behind `run --watch`: one process on each node, which the first rank starts and
//! which ends with the last. No rank waits for it or has it as a child, so each exits when, and
//! as, it would without it.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

use crate::bridge::socket;
use crate::config::Config;
use crate::node::discovery::JOB_VARIABLES;
use crate::node::proc::Stat;
use crate::sys::user::own_uid;
use crate::units::Pid;

/// How long a rank's start may be held up.
const JOIN_WAIT: Duration = Duration::from_secs(10);
/// Short, as a scheduler kills what is left of a step soon after its last rank.
const EXIT_POLL: Duration = Duration::from_millis(200);
const MAX_RANKS: usize = 65_536;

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
            if stream.read_exact(&mut [0]).is_ok() {
                return Ok(());
            }
        }
        ensure!(!is_new, "the watcher ended at once");
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("the watcher does not answer")
}

/// Each step of a job has its own watcher, because the scheduler ends all of a step's processes.
fn address(dir: &Path) -> io::Result<SocketAddr> {
    let step: Vec<_> = JOB_VARIABLES.iter().chain(&["SLURM_STEP_ID", "JOB_ID"]).map(std::env::var_os).collect();
    let mut hash = DefaultHasher::new();
    (dir, step, std::fs::read_link("/proc/self/ns/pid")?).hash(&mut hash);
    socket::address(&format!("watch/{}/{:016x}", own_uid(), hash.finish()))
}

/// Leaves the rank that started it, then watches. Standard input is the listening socket.
pub fn serve(config: Config) -> anyhow::Result<()> {
    close_inherited()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr().context("only `qpwatch run --watch` can start a watcher")?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;
    nix::unistd::daemon(true, true).context("cannot detach the watcher")?;
    crate::sys::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let ranks = ranks_last(tokio::net::UnixListener::from_std(listener)?);
        let end = async {
            tokio::select! {
                () = ranks => {}
                _ = terminate.recv() => {}
            }
        };
        super::watch_until(config, end).await
    })
}

/// A launcher can take the closing of a rank's PMI socket as the sign of its death.
fn close_inherited() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|fd| fd.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // One of them was the listing's own.
        let _ = nix::unistd::close(fd);
    }
    Ok(())
}

/// Admits ranks, and returns when all of them have exited.
async fn ranks_last(listener: tokio::net::UnixListener) {
    let mut ranks = VecDeque::new();
    let mut looks = tokio::time::interval_at(tokio::time::Instant::now() + EXIT_POLL, EXIT_POLL);
    loop {
        tokio::select! {
            biased;
            _ = looks.tick() => {
                // One living rank is reason enough to stay, so the others need no look.
                while ranks.pop_front_if(|rank: &mut Rank| !rank.lives()).is_some() {}
                if ranks.is_empty() {
                    return;
                }
            }
            Ok((stream, _)) = listener.accept(), if ranks.len() < MAX_RANKS => {
                ranks.extend(stream.into_std().ok().and_then(Rank::admit));
            }
        }
    }
}

struct Rank {
    pid: Pid,
    started: u64,
}

impl Rank {
    fn admit(mut stream: UnixStream) -> Option<Self> {
        let pid = Pid(socket::peer(&stream).ok().filter(|peer| peer.uid == own_uid())?.pid as u32);
        let started = Stat::read(pid)?.start;
        stream.write_all(b"\n").ok()?;
        Some(Self { pid, started })
    }

    fn lives(&self) -> bool {
        Stat::read(self.pid).is_some_and(|stat| stat.start == self.started && !stat.has_ended())
    }
}
