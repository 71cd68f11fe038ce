//! Finds the socket of a process's bridge, and makes sure that the process itself serves it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::socket;
use model::units::Pid;
use sys::live_thread;

/// The bridge's own numbers are below 2,100, unless the program had taken those.
const MOST_DESCRIPTORS: usize = 65_536;

/// Tries the abstract name, which needs no search, and then the file that crosses network namespaces.
pub fn connect(pid: Pid) -> io::Result<UnixStream> {
    // After the main thread's end, only another thread shows the process's namespaces and descriptors.
    let thread = PathBuf::from(format!("/proc/{pid}/task/{}", live_thread(pid)));
    let by_name = abstract_name(pid, &thread).and_then(|name| UnixStream::connect_addr(&socket::address(&name)?));
    let error = match by_name.and_then(|stream| served_by(pid, stream)) {
        Ok(stream) => return Ok(stream),
        Err(error) => error,
    };
    let by_file = socket_files(&thread).find_map(|file| served_by(pid, UnixStream::connect(file).ok()?).ok());
    by_file.ok_or_else(|| explain(error, pid, &thread))
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, why)
}

fn served_by(pid: Pid, stream: UnixStream) -> io::Result<UnixStream> {
    if socket::peer(&stream)?.pid as u32 != pid.0 {
        return Err(refusal("another process has taken the name of its bridge's socket"));
    }
    Ok(stream)
}

/// The bridge knows only its own pid namespace, and its pid there.
fn abstract_name(pid: Pid, thread: &Path) -> io::Result<String> {
    // `hidepid` can hide a living process, so only its socket says that it has gone.
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    let inner: Option<u32> = pids.split_whitespace().skip(1).last().and_then(|inner| inner.parse().ok());
    // A process that is not dumpable hides its namespaces, so ours stands in where it is the same.
    let space = fs::read_link(inner.map_or("/proc/self/ns/pid".into(), |_| thread.join("ns/pid")))?;
    Ok(format!("{}/{}", space.display(), inner.unwrap_or(pid.0)))
}

/// The descriptors that hold the bridge's unlinked socket file. Reading their links touches no file system.
fn socket_files(thread: &Path) -> impl Iterator<Item = PathBuf> {
    let is_bridges =
        |target: PathBuf| target.file_name().is_some_and(|name| name.as_bytes().starts_with(b".qpwatch-bridge."));
    let descriptors = fs::read_dir(thread.join("fd")).into_iter().flatten().flatten().take(MOST_DESCRIPTORS);
    descriptors.map(|entry| entry.path()).filter(move |link| fs::read_link(link).is_ok_and(is_bridges))
}

/// `error` is what the abstract name gave.
fn explain(error: io::Error, pid: Pid, thread: &Path) -> io::Error {
    let ours = fs::read_link("/proc/self/ns/net").ok();
    match fs::read_link(thread.join("ns/net")) {
        _ if !super::listens(pid) && error.kind() == ErrorKind::ConnectionRefused => Errno::NOTCONN.into(),
        Ok(theirs) if Some(&theirs) != ours.as_ref() => refusal(
            "it is in another network namespace, and its bridge has no socket that crosses it: \
             restart the job with this version's bridge, and with a writable /dev/shm or /tmp",
        ),
        Err(closed) if closed.kind() == ErrorKind::PermissionDenied && super::listens(pid) => refusal(
            "it is in a container, and closed to its own user (not dumpable, or in a user namespace of root's): \
             use `qpwatch run --watch` inside the container",
        ),
        _ if error.kind() == ErrorKind::ConnectionRefused => Errno::NOTCONN.into(),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_socket_that_another_process_serves_is_refused() {
        let mut cat = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let pid = Pid(cat.id());
        let name = abstract_name(pid, Path::new(&format!("/proc/{pid}"))).unwrap();
        let _stand_in = UnixListener::bind_addr(&socket::address(&name).unwrap()).unwrap();
        assert!(connect(pid).err().unwrap().to_string().contains("another process"));
        cat.wait().unwrap();
    }
}
