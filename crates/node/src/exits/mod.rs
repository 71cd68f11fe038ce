//! How and when each reported process ends, although none is our child. `docs/ends.md` compares the sources.

mod connector;
mod out_of_memory;
mod pidfd;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::signal::Signal;
use rustix::event::epoll;
use serde::{Deserialize, Serialize};

use self::connector::Connector;
use self::out_of_memory::OomCounters;
use crate::discovery::Target;
use crate::proc::Stat;
use model::evidence::Access;
use model::report::{RankEnd, Workload};
use model::units::Pid;
use sys::pool::lock;

/// An end that the kernel tells of is noticed within about this long.
const WHEN_TOLD: Duration = Duration::from_millis(10);
/// One that only a search of the node shows.
const WHEN_MISSED: Duration = Duration::from_secs(2);
/// A process has one descriptor here, and the others' ends have no status.
const MOST_PIDFDS: usize = 2048;
/// In place of a pid, among the keys of the epoll descriptor.
const CONNECTOR: u64 = 0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    pub owner: Workload,
    /// The RDMA devices that it was last seen to hold.
    pub devices: Vec<String>,
    pub end: RankEnd,
}

impl Ended {
    pub fn may_have_had_a_qp_fail(&self) -> bool {
        !self.devices.is_empty() && self.end.may_follow_an_error()
    }
}

#[derive(Clone)]
pub struct Exits {
    table: Arc<Mutex<Table>>,
    epoll: Arc<OwnedFd>,
    tell: Arc<dyn Fn(Ended) + Send + Sync>,
}

#[derive(Default)]
struct Table {
    followed: BTreeMap<Pid, Followed>,
    /// Open only while there is a process to follow.
    connector: Option<Connector>,
    oom: OomCounters,
}

#[derive(Default)]
struct Followed {
    start: u64,
    owner: Workload,
    rank: Option<u32>,
    devices: Vec<String>,
    pidfd: Option<OwnedFd>,
    /// Its end has been told, and the search has yet to miss it.
    has_ended: bool,
}

impl Exits {
    pub fn start(tell: impl Fn(Ended) + Send + Sync + 'static) -> std::io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let this = Self { table: Arc::default(), epoll, tell: Arc::new(tell) };
        let listener = this.clone();
        std::thread::Builder::new().name("exits".into()).spawn(move || listener.listen())?;
        Ok(this)
    }

    /// Takes what a search of the node has found.
    pub fn follow(&self, targets: &[Target]) {
        let is_wanted = |target: &&Target| target.facts.alive && !matches!(target.facts.access, Access::OptedOut(_));
        let wanted: BTreeMap<_, _> = targets.iter().filter(is_wanted).map(|target| (target.key.pid, target)).collect();
        let table = &mut *lock(&self.table);
        self.take_connector_news(table);

        let is_left = |pid, start| wanted.get(pid).is_none_or(|target: &&Target| target.key.start != start);
        let left: Vec<_> =
            table.followed.iter().filter(|(pid, it)| is_left(*pid, it.start)).map(|(pid, _)| *pid).collect();
        for pid in left {
            let followed = &table.followed[&pid];
            let lives = Stat::read(pid).is_some_and(|stat| stat.start == followed.start && !stat.has_ended());
            // One that has closed its device is no longer reported, and its end still matters.
            if lives && !followed.has_ended {
                continue;
            }
            let status = pidfd::status(pid, followed.start, followed.pidfd.as_ref());
            self.note_end(table, pid, status, WHEN_MISSED);
            table.followed.remove(&pid);
        }

        if wanted.is_empty() && table.followed.is_empty() {
            table.connector = None;
        } else if table.connector.is_none() && table.followed.is_empty() {
            table.connector = Connector::open().ok().filter(|connector| self.add(connector, CONNECTOR));
        }
        for (pid, target) in wanted {
            let needs_pidfd = table.connector.is_none() && table.followed.len() < MOST_PIDFDS;
            let followed = table.followed.entry(pid).or_insert_with(|| {
                table.oom.follow(pid, Instant::now());
                let pidfd =
                    needs_pidfd.then(|| pidfd::open(pid)).flatten().filter(|pidfd| self.add(pidfd, pid.0.into()));
                Followed { start: target.key.start, pidfd, ..Followed::default() }
            });
            (followed.owner, followed.rank) = (target.facts.owner.clone(), target.facts.rank);
            // A program may close its devices between an error and its exit.
            if !target.facts.devices.is_empty() {
                followed.devices.clone_from(&target.facts.devices);
            }
        }
    }

    /// Call it after each search.
    pub fn tend(&self) {
        lock(&self.table).oom.refresh(Instant::now());
    }

    fn add(&self, source: impl std::os::fd::AsFd, key: u64) -> bool {
        epoll::add(&*self.epoll, source, epoll::EventData::new_u64(key), epoll::EventFlags::IN).is_ok()
    }

    fn listen(&self) {
        let mut ready = Vec::with_capacity(64);
        loop {
            ready.clear();
            let _ = epoll::wait(&*self.epoll, rustix::buffer::spare_capacity(&mut ready), None);
            let table = &mut *lock(&self.table);
            self.take_connector_news(table);
            // All statuses first: a parent may reap its child at any moment.
            let status_of = |event: &epoll::Event| {
                let pid = Pid(event.data.u64() as u32);
                let followed = table.followed.get(&pid)?;
                Some((pid, pidfd::status(pid, followed.start, Some(followed.pidfd.as_ref()?))))
            };
            let ended: Vec<_> = ready.iter().filter_map(status_of).collect();
            ended.into_iter().for_each(|(pid, status)| self.note_end(table, pid, status, WHEN_TOLD));
        }
    }

    fn take_connector_news(&self, table: &mut Table) {
        while let Some((pid, status)) = table.connector.as_ref().and_then(Connector::next_exit) {
            // A main thread that ends alone, by `pthread_exit`, has the status 0.
            let goes_on = || status == 0 && Stat::read(pid).is_some_and(|stat| has_running_thread(pid, &stat));
            if table.followed.contains_key(&pid) && !goes_on() {
                self.note_end(table, pid, Some(status), WHEN_TOLD);
            }
        }
    }

    /// `status` is as `wait` gives it.
    fn note_end(&self, table: &mut Table, pid: Pid, status: Option<i32>, precision: Duration) {
        let Some(followed) = table.followed.get_mut(&pid).filter(|followed| !followed.has_ended) else { return };
        (followed.has_ended, followed.pidfd) = (true, None);
        let signal = status.filter(|status| libc::WIFSIGNALED(*status)).map(|status| libc::WTERMSIG(status));
        let name =
            |number| Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.as_str().into());
        let end = RankEnd {
            pid,
            rank: followed.rank,
            at: Timestamp::now(),
            precision_s: precision.as_secs_f64(),
            exit_code: status.filter(|status| libc::WIFEXITED(*status)).map(|status| libc::WEXITSTATUS(status) as u8),
            signal: signal.map(name),
            out_of_memory: table.oom.forget(pid, signal == Some(libc::SIGKILL)),
            failed_qps: 0,
        };
        (self.tell)(Ended { owner: followed.owner.clone(), devices: followed.devices.clone(), end });
    }
}

/// Whether a thread of the process is neither ending nor about to be killed by another's `exit`.
fn has_running_thread(pid: Pid, stat: &Stat) -> bool {
    const KILL_IS_PENDING: u64 = 1 << (libc::SIGKILL - 1);

    let threads = procfs::process::Process::new(pid.0 as i32).and_then(|process| process.tasks());
    let mut stats = threads.into_iter().flatten().filter_map(|thread| thread.ok()?.stat().ok());
    stat.size.threads > 1 && stats.any(|it| it.flags & libc::PF_EXITING as u32 == 0 && it.signal & KILL_IS_PENDING == 0)
}

#[cfg(test)]
mod tests;
