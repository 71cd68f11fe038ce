//! Keeps one `ucx_vfs` running for a user from their first job on the node to their last.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with, sockopt};
use rustix::process::Pid;

use super::context::User;
use super::ledger::Ledger;
use super::stale;
use sys::dir::make_dir;
use sys::tools::Tools;

const SHARED_TREES: &str = "/tmp/ucx";

/// A `ucx_vfs` that answers.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Server {
    pub pid: i32,
    pub socket: PathBuf,
}

/// Where UCX looks through 1.17.
pub fn old_socket(user: &User) -> PathBuf {
    format!("/tmp/ucx-vfs-{}.sock", user.name).into()
}

fn runtime_dir(user: &User) -> PathBuf {
    format!("/run/user/{}", user.uid).into()
}

fn sockets(user: &User) -> [PathBuf; 2] {
    [old_socket(user), runtime_dir(user).join("ucx/vfs.sock")]
}

/// To be called as the user. A server that is stopped, with its backlog full, is not waited for.
fn find(user: &User) -> Option<Server> {
    sockets(user).into_iter().filter(|socket| !socket.is_symlink()).find_map(|socket| {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let client = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        connect(&client, &SocketAddrUnix::new(&socket).ok()?).ok()?;
        let peer = sockopt::socket_peercred(&client).ok().filter(|peer| peer.uid.as_raw() == user.uid)?;
        Some(Server { pid: Pid::as_raw(Some(peer.pid)), socket })
    })
}

fn remove_links(user: &User) {
    sockets(user).iter().filter(|socket| socket.is_symlink()).for_each(|link| drop(fs::remove_file(link)));
}

/// One job's epilog must not stop the server that another's prolog has just found.
fn lock(ledger: &Ledger, user: &User) -> anyhow::Result<File> {
    let file = File::create(ledger.place(format!("vfs/{}.lock", user.uid))?)?;
    file.lock()?;
    Ok(file)
}

fn started_by_us(user: &User) -> String {
    format!("vfs/{}.json", user.uid)
}

/// `None` on a node that has no `ucx_vfs`.
pub fn ensure(user: &User, tools: &Tools, ledger: &Ledger) -> anyhow::Result<Option<Server>> {
    let Some(program) = tools.find("ucx_vfs") else { return Ok(None) };
    // A full disk must not cost the job its watching.
    let _lock = lock(ledger, user);
    let runtime = runtime_dir(user);
    if !runtime.exists() && make_dir(&runtime, 0o700).is_ok() {
        chown(&runtime, Some(user.uid), Some(user.gid))?;
    }
    // Left to itself, ucx_vfs would make it for its own user only.
    let _ = make_dir(Path::new(SHARED_TREES), 0o1777);
    let shared = fs::symlink_metadata(SHARED_TREES)
        .is_ok_and(|dir| dir.is_dir() && dir.uid() == 0 && dir.mode() & 0o1777 == 0o1777);
    let trees = if shared { SHARED_TREES.into() } else { runtime.join("ucx-trees") };

    let (server, fresh) = user.act(|| {
        let _ = make_dir(&runtime.join("ucx"), 0o700);
        let (server, fresh) = match find(user) {
            Some(server) => (server, false),
            None => (start(user, &program, &trees, tools)?, true),
        };
        // Old and new UCX look in different places, and say the same there.
        for socket in sockets(user) {
            let _ = symlink(&server.socket, socket);
        }
        Ok((server, fresh))
    })?;
    if fresh {
        let _ = ledger.write(started_by_us(user), &server);
    }
    Ok(Some(server))
}

fn start(user: &User, program: &Path, trees: &Path, tools: &Tools) -> anyhow::Result<Server> {
    remove_links(user);
    let mut command = Command::new(program);
    command.arg("-d").arg(trees).arg("start").env_clear().env("PATH", tools.path()).current_dir("/").process_group(0);
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let status = status.with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "{} ended with {status}; it needs fusermount3", program.display());
    // It detaches before it listens.
    let deadline = Instant::now() + Duration::from_secs(3);
    loop {
        if let Some(server) = find(user) {
            return Ok(server);
        }
        ensure!(Instant::now() < deadline, "{} does not listen; see `qpwatch doctor`", program.display());
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Stops the server that a prolog started, unless the user still has a job or a tree. Leaves every directory.
pub fn release(user: &User, tools: &Tools, ledger: &Ledger) -> anyhow::Result<()> {
    if ledger.read::<Server>(started_by_us(user)).is_none() {
        return Ok(());
    }
    let _lock = lock(ledger, user)?;
    let Some((ours, program)) = ledger.read::<Server>(started_by_us(user)).zip(tools.find("ucx_vfs")) else {
        return Ok(());
    };
    if ledger.has_job_of(user.uid) || stale::mounts_of(user.uid)?.iter().any(stale::Mount::serves_a_job) {
        return Ok(());
    }
    user.act(|| {
        if find(user).is_some_and(|server| server.pid == ours.pid) {
            let mut stop = Command::new(program);
            stop.arg("stop").env_clear().env("PATH", tools.path()).env("UCX_VFS_ENABLE", "n").current_dir("/");
            stop.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
            // Its last act is to remove the socket, which by then could be a successor's.
            let deadline = Instant::now() + Duration::from_secs(2);
            while ours.socket.exists() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            remove_links(user);
        }
        Ok(())
    })?;
    Ok(fs::remove_file(ledger.place(started_by_us(user))?)?)
}
