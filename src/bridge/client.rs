//! Reads a process's tree through its bridge.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::socket;
use crate::units::Pid;
use crate::vfs::tree::Tree;

const MAX_REQUEST: usize = 1024;
const MAX_ANSWER: u32 = 16 << 20;

/// Connects as the process's owner. Refuses a socket that another process serves.
pub fn connect(pid: Pid) -> io::Result<Box<dyn Tree>> {
    let refuse = |why: &str| io::Error::new(ErrorKind::PermissionDenied, why);
    let stream = match UnixStream::connect_addr(&socket::address(&socket_name(pid)?)?) {
        Err(_) if in_another_network(pid) => {
            return Err(refuse("its bridge is in another network namespace: use `qpwatch run --watch` inside it"));
        }
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Err(Errno::NOTCONN.into()),
        connected => connected?,
    };
    if socket::peer(&stream)?.pid as u32 != pid.0 {
        return Err(refuse("another process has taken the name of its bridge's socket"));
    }
    let mut bridge = Bridge::over(stream);
    // The bridge hangs up on whom it will not serve, which later would look like an exit.
    match bridge.ask(b'L', Path::new("")).map_err(|error| Errno::from_io_error(&error)) {
        Err(Some(Errno::NOTCONN)) if super::listens(pid) => {
            Err(refuse("its bridge answers only its owner, and only 16 clients at once"))
        }
        Err(Some(Errno::NOSYS)) => Err(refuse("its UCX is older than 1.12, and keeps no tree of its queues")),
        _ => Ok(Box::new(bridge)),
    }
}

/// The bridge knows only its own pid namespace, and its pid there.
fn socket_name(pid: Pid) -> io::Result<String> {
    // `hidepid` can hide a living process, so only its socket says that it has gone.
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    let inner: Option<u32> = pids.split_whitespace().skip(1).last().and_then(|inner| inner.parse().ok());
    // A process that is not dumpable hides its namespaces, so ours stands in where it is the same.
    let space = fs::read_link(inner.map_or("/proc/self/ns/pid".into(), |_| format!("/proc/{pid}/ns/pid")))?;
    Ok(format!("{}/{}", space.display(), inner.unwrap_or(pid.0)))
}

fn in_another_network(pid: Pid) -> bool {
    fs::read_link(format!("/proc/{pid}/ns/net"))
        .is_ok_and(|theirs| fs::read_link("/proc/self/ns/net").is_ok_and(|ours| ours != theirs))
}

struct Bridge {
    /// `None` once the conversation has broken down, as what follows would answer other questions.
    stream: Option<BufReader<UnixStream>>,
    buffer: Vec<u8>,
}

impl Bridge {
    fn over(stream: UnixStream) -> Self {
        Self { stream: Some(BufReader::with_capacity(256, stream)), buffer: Vec::new() }
    }

    fn ask(&mut self, operation: u8, path: &Path) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.buffer.shrink_to(MAX_REQUEST);
        self.buffer.extend([&[operation, b'/'], path.as_os_str().as_bytes(), &[0]].into_iter().flatten());
        if self.buffer.len() > MAX_REQUEST {
            return Err(Errno::NAMETOOLONG.into());
        }
        match self.exchange() {
            Some(0) => Ok(&self.buffer),
            Some(errno) => Err(io::Error::from_raw_os_error(errno.min(4095) as i32)),
            None => {
                self.stream = None;
                Err(Errno::NOTCONN.into())
            }
        }
    }

    /// Sends the buffer, replaces it with the answer, and gives the answer's errno.
    fn exchange(&mut self) -> Option<u32> {
        let stream = self.stream.as_mut()?;
        rustix::io::retry_on_intr(|| rustix::net::send(stream.get_ref(), &self.buffer, SendFlags::NOSIGNAL)).ok()?;
        let mut head = [[0; 4]; 2];
        stream.read_exact(head.as_flattened_mut()).ok()?;
        let [errno, length] = head.map(u32::from_ne_bytes);
        if length > MAX_ANSWER {
            return None;
        }
        self.buffer.clear();
        let received = stream.take(length.into()).read_to_end(&mut self.buffer).ok()?;
        (received == length as usize).then_some(errno)
    }
}

impl Tree for Bridge {
    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>> {
        /// Far above any interface's endpoints; it keeps tiny names from multiplying in memory.
        const MAX_NAMES: usize = 1 << 20;

        let names = self.ask(b'L', dir)?.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let mut names: Vec<_> = names.take(MAX_NAMES + 1).collect();
        if names.len() > MAX_NAMES {
            return Err(Errno::FBIG.into());
        }
        // Two copies of UCX in one process both list the directories near the root.
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().map(|name| OsStr::from_bytes(name).into()).collect())
    }

    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize> {
        self.ask(b'R', file)?.read(into)
    }

    fn link(&mut self, link: &Path) -> io::Result<PathBuf> {
        Ok(OsStr::from_bytes(self.ask(b'K', link)?).into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixListener;

    use super::*;

    /// A bridge whose far end has said this, and will say no more.
    fn hearing(answers: &[(u32, u32, &[u8])]) -> (Bridge, UnixStream) {
        let (near, mut far) = UnixStream::pair().unwrap();
        for (errno, length, body) in answers {
            far.write_all(&[&errno.to_ne_bytes(), &length.to_ne_bytes(), *body].concat()).unwrap();
        }
        far.shutdown(std::net::Shutdown::Write).unwrap();
        (Bridge::over(near), far)
    }

    fn errno<T>(outcome: io::Result<T>) -> Option<Errno> {
        Errno::from_io_error(&outcome.err()?)
    }

    #[test]
    fn answers_become_names_values_and_errors() {
        let (mut bridge, _far) = hearing(&[(0, 12, b"uct\0ucp\0uct\0"), (2, 0, b""), (0, 4, b"256\n")]);
        assert_eq!(bridge.list(Path::new("")).unwrap(), ["ucp", "uct"]);
        assert_eq!(errno(bridge.link(Path::new("gone"))), Some(Errno::NOENT));
        let mut value = [0; 2];
        assert_eq!((bridge.read(Path::new("available"), &mut value).unwrap(), &value), (2, b"25"));
    }

    #[test]
    fn a_cut_or_oversized_answer_ends_the_conversation() {
        for answers in [&[(0, 9, &b"12"[..])][..], &[(0, u32::MAX, b""), (0, 2, b"1\n")]] {
            let (mut bridge, _far) = hearing(answers);
            for _ in 0..2 {
                assert_eq!(errno(bridge.read(Path::new("available"), &mut [0; 8])), Some(Errno::NOTCONN));
            }
        }
    }

    #[test]
    fn a_socket_that_another_process_serves_is_refused() {
        let mut cat = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let pid = Pid(cat.id());
        let _stand_in = UnixListener::bind_addr(&socket::address(&socket_name(pid).unwrap()).unwrap()).unwrap();
        assert!(connect(pid).err().unwrap().to_string().contains("another process"));
        cat.wait().unwrap();
    }
}
