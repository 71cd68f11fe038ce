//! Reads a process's tree through its bridge.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::locate;
use model::units::Pid;
use sources::ucx::Tree;

const MAX_REQUEST: usize = 1024;
const MAX_ANSWER: u32 = 16 << 20;

/// The first byte of a request.
const LIST: u8 = b'L';
const READ: u8 = b'R';
const LINK: u8 = b'K';
const MARK_DIRTY: u8 = b'D';

/// The bridge's own file. That of release 0.1.0 has neither it nor `MARK_DIRTY`.
const PROTECTED_FILE: &str = "qpwatch/protected";

/// Connects as the process's owner. Refuses a socket that another process serves.
pub fn connect(pid: Pid) -> io::Result<Box<dyn Tree>> {
    let refuse = |why: &str| Err(io::Error::new(ErrorKind::PermissionDenied, why));
    let mut bridge = Bridge::over(locate::connect(pid)?);
    match bridge.learn_features().map_err(|error| Errno::from_io_error(&error)) {
        // The bridge hangs up on whom it will not serve, which later would look like an exit.
        Err(Some(Errno::NOTCONN)) if super::listens(pid) => {
            refuse("its bridge answers only its owner, and only 16 clients at once")
        }
        Err(Some(Errno::NOSYS)) => refuse("its UCX is older than 1.12, and has no VFS"),
        _ => Ok(Box::new(bridge)),
    }
}

struct Bridge {
    /// `None` once the conversation has broken down, as what follows would answer other questions.
    stream: Option<BufReader<UnixStream>>,
    buffer: Vec<u8>,
    /// A bridge that does not know `MARK_DIRTY` would hang up on it.
    can_mark_dirty: bool,
}

impl Bridge {
    fn over(stream: UnixStream) -> Self {
        let stream = Some(BufReader::with_capacity(256, stream));
        Self { stream, buffer: Vec::new(), can_mark_dirty: false }
    }

    fn learn_features(&mut self) -> io::Result<()> {
        self.ask(READ, Path::new(PROTECTED_FILE))?;
        self.can_mark_dirty = true;
        Ok(())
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

        let names = self.ask(LIST, dir)?.split(|&byte| byte == 0).filter(|name| !name.is_empty());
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
        self.ask(READ, file)?.read(into)
    }

    fn link(&mut self, link: &Path) -> io::Result<PathBuf> {
        Ok(OsStr::from_bytes(self.ask(LINK, link)?).into())
    }

    fn mark_dirty(&mut self, iface: &Path) -> io::Result<bool> {
        if !self.can_mark_dirty {
            return Ok(false);
        }
        match self.ask(MARK_DIRTY, iface) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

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
    fn a_bridge_of_release_0_1_is_read_and_never_sent_a_request_that_it_would_hang_up_on() {
        let (mut bridge, mut far) = hearing(&[(2, 0, b""), (0, 4, b"uct\0")]);
        assert_eq!(errno(bridge.learn_features()), Some(Errno::NOENT));
        assert!(!bridge.mark_dirty(Path::new("iface")).unwrap());
        assert_eq!(bridge.list(Path::new("")).unwrap(), ["uct"]);
        drop(bridge);
        let mut requests = String::new();
        far.read_to_string(&mut requests).unwrap();
        assert_eq!(requests, "R/qpwatch/protected\0L/\0");
    }

    #[test]
    fn marking_dirty_tells_done_from_impossible_and_gone() {
        let unsupported = Errno::OPNOTSUPP.raw_os_error() as u32;
        let (mut bridge, _far) = hearing(&[(0, 2, b"1\n"), (0, 0, b""), (unsupported, 0, b""), (2, 0, b"")]);
        bridge.learn_features().unwrap();
        let mut mark = || bridge.mark_dirty(Path::new("iface"));
        assert_eq!((mark().unwrap(), mark().unwrap(), errno(mark())), (true, false, Some(Errno::NOENT)));
    }
}
