//! Whether the descriptors that a thread waits on bring completions.

use std::collections::HashMap;

use crate::proc;
use model::units::Pid;

/// Looked at for one process, in one look.
const MAX_DESCRIPTORS: usize = 512;
/// How deep epoll sets are followed into each other.
const MAX_DEPTH: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A verbs completion channel, or the device's events, which look the same.
    Verbs,
    /// A UCX worker's event descriptor.
    UcxWorker,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Epoll,
    Event,
    Verbs,
    Other,
}

pub struct Descriptors {
    pid: Pid,
    kinds: HashMap<u32, Kind>,
    sets_read: usize,
}

/// One descriptor in an epoll set.
struct Member {
    fd: u32,
    /// What the set hands back with its events.
    data: String,
}

impl Descriptors {
    /// `pid` may be that of any thread, and must be that of a live one.
    pub fn new(pid: Pid) -> Self {
        Self { pid, kinds: HashMap::new(), sets_read: 0 }
    }

    /// `polled` says that the thread waits for the descriptors to become ready, rather than takes events from them.
    pub fn among(&mut self, fds: &[u32], polled: bool) -> Option<Source> {
        fds.iter().filter_map(|fd| self.source(*fd, u32::from(polled))).max()
    }

    /// For when it cannot be seen which ones a thread waits on.
    pub fn among_all(&mut self) -> Option<Source> {
        self.among(&proc::numbered(format!("/proc/{}/fd", self.pid), MAX_DESCRIPTORS).ok()?, true)
    }

    fn kind(&mut self, fd: u32) -> Kind {
        if self.kinds.len() >= MAX_DESCRIPTORS {
            return self.kinds.get(&fd).copied().unwrap_or(Kind::Other);
        }
        *self.kinds.entry(fd).or_insert_with(|| {
            match std::fs::read_link(format!("/proc/{}/fd/{fd}", self.pid)).unwrap_or_default().to_str() {
                Some("anon_inode:[eventpoll]") => Kind::Epoll,
                Some("anon_inode:[eventfd]") => Kind::Event,
                Some("anon_inode:[infinibandevent]") => Kind::Verbs,
                _ => Kind::Other,
            }
        })
    }

    fn source(&mut self, fd: u32, depth: u32) -> Option<Source> {
        match self.kind(fd) {
            Kind::Verbs => Some(Source::Verbs),
            Kind::Epoll if depth <= MAX_DEPTH && self.sets_read < MAX_DESCRIPTORS => {
                self.sets_read += 1;
                let members = self.members(fd);
                if self.is_ucx_set(&members, depth > 0) {
                    return Some(Source::UcxWorker);
                }
                members.iter().filter_map(|member| self.source(member.fd, depth + 1)).max()
            }
            _ => None,
        }
    }

    /// An event loop tells its descriptors apart by their data. A UCX worker has no need to, and gives its own
    /// eventfd and its transports' descriptors all the same: zero unless the program chose another.
    fn is_ucx_set(&mut self, members: &[Member], polled: bool) -> bool {
        members.iter().any(|member| {
            let alike = members.iter().filter(|other| other.data == member.data).count();
            let alone = polled && members.len() == 1 && member.data == "0";
            (alike > 1 || alone) && self.kind(member.fd) == Kind::Event
        })
    }

    /// Each is a line `tfd: 5 events: 19 data: 0 ...`, of which the first fifty or so are read.
    fn members(&self, set: u32) -> Vec<Member> {
        let member = |line: &str| {
            let mut words = line.strip_prefix("tfd:")?.split_whitespace();
            Some(Member { fd: words.next()?.parse().ok()?, data: words.nth(3)?.to_owned() })
        };
        proc::read(format!("/proc/{}/fdinfo/{set}", self.pid)).unwrap_or_default().lines().filter_map(member).collect()
    }
}
