//! The node's processes, each looked at when it is new and ever less often after that.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{DirEntryExt, FileExt};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use super::Target;
use super::inspect::{Details, Identity};
use super::labels::launcher;
use crate::activity::is_frozen;
use crate::proc::Stat;
use model::units::Pid;
use sys::pool::{PATIENCE, Pool};

/// How long a round waits for its processes' details. Later ones are taken up by a later round.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);
/// The longest pause between looks at a process: one that is reported has little left to show.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_WHEN_READ: Duration = Duration::from_secs(240);
/// Up to this many reported processes are checked for being stopped in every round. Beyond it, each is checked
/// when its CPU time comes to a halt, and in its turn while that lasts.
const MOST_CHECKED_EVERY_ROUND: usize = 32;
const ROUNDS_BETWEEN_CHECKS: u64 = 60;

pub struct Entry {
    pub stat: Stat,
    pub identity: Identity,
    /// `None` until they have been read once.
    pub details: Option<Details>,
    pub launcher: Option<Pid>,
    pub stopped: bool,
    /// It is reported, and with a tree.
    followed: Option<bool>,
    /// Its details have been asked for, and have not come.
    asked: bool,
    pause: Duration,
    due: Instant,
    /// Its CPU time at the last look. A process that has not run since cannot have changed.
    ran: Option<TimeSpec>,
    clock: Option<ClockId>,
    cpu_last_round: Option<TimeSpec>,
    /// Its CPU time stood still between the last two rounds.
    halted: bool,
}

impl Entry {
    /// To be stopped or to exit, a process has to run, and then runs no more.
    fn has_just_halted(&mut self) -> bool {
        let time = cpu_time(self.clock);
        let was_halted = self.halted;
        self.halted = time == self.cpu_last_round;
        self.cpu_last_round = time;
        time.is_none() || (self.halted && !was_halted)
    }

    fn postpone(&mut self, now: Instant) {
        let awaits_bridge =
            self.details.as_ref().is_some_and(|details| details.bridge_loaded && details.ucx == Some(true));
        let longest = match self.followed {
            Some(true) => LONGEST_PAUSE_WHEN_READ,
            _ if awaits_bridge => Duration::from_secs(2),
            _ => LONGEST_PAUSE,
        };
        self.pause = (self.pause * 3 / 2).min(longest);
        self.due = now + self.pause;
    }

    fn lacks_labels(&self) -> bool {
        self.followed.is_some() && self.details.as_ref().is_none_or(|details| details.labels.is_none())
    }
}

pub struct ProcessTable {
    pub own: Identity,
    /// The site's variables that name a job.
    pub job_variables: Vec<String>,
    pub entries: BTreeMap<Pid, Entry>,
    /// The mount namespaces of the processes that were looked at in this round.
    pub visited: BTreeSet<u64>,
    /// Every pid in `/proc`, with its entry's inode, which a reused pid does not share.
    listed: BTreeMap<Pid, u64>,
    /// Ends with the last pid that was given out, so no change means no new process.
    loadavg: Option<File>,
    last_pid: Vec<u8>,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
}

type Answer = (Pid, u64, Option<Details>);

impl ProcessTable {
    pub fn new() -> Self {
        Self {
            own: Identity::read("self").unwrap_or_default(),
            job_variables: Vec::new(),
            entries: BTreeMap::new(),
            visited: BTreeSet::new(),
            listed: BTreeMap::new(),
            loadavg: File::open("/proc/loadavg").ok(),
            last_pid: Vec::new(),
            answers: mpsc::channel(),
        }
    }

    /// Looks at the whole node, or only at `named`. Says whether anything of note has changed.
    pub fn update(&mut self, whole_node: bool, named: impl Iterator<Item = Pid>, pool: &Pool, sysfs: &OsStr) -> bool {
        let now = Instant::now();
        self.visited.clear();
        let present = if whole_node { self.list() } else { Some(named.map(|pid| (pid, 0)).collect()) };
        let mut due = Vec::new();
        for (pid, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.due <= now) {
            if entry.ran.is_some() && entry.ran == cpu_time(entry.clock) && !entry.lacks_labels() {
                entry.postpone(now);
            } else {
                due.push(*pid);
            }
        }
        let mut changed = false;
        if let Some(present) = present {
            self.entries.retain(|pid, entry| {
                changed |= entry.followed.is_some() && !present.contains_key(pid);
                present.contains_key(pid)
            });
            // A tree can be there before its process is, or outlast one whose pid is then reused.
            let is_new = |(pid, inode): &(&Pid, &u64)| {
                self.listed.get(pid) != Some(inode) || !whole_node && !self.entries.contains_key(pid)
            };
            due.extend(present.iter().filter(is_new).map(|(pid, _)| *pid));
            self.listed = present;
        }
        let known_before = self.entries.len();
        let asked = due.into_iter().filter(|pid| self.visit(*pid, now, &mut changed)).collect();
        // A named tree has got a process, perhaps a new one with the pid of one that has just ended.
        changed |= !whole_node && self.entries.len() > known_before;
        self.inspect(asked, pool, sysfs) || changed
    }

    fn list(&mut self) -> Option<BTreeMap<Pid, u64>> {
        let mut line = [0; 128];
        let length = self.loadavg.as_ref().and_then(|file| file.read_at(&mut line, 0).ok()).unwrap_or(0);
        let last_pid = line[..length].rsplit(|byte| *byte == b' ').next().unwrap_or_default();
        if length > 0 && last_pid == self.last_pid {
            return None;
        }
        self.last_pid = last_pid.to_owned();
        let entries = std::fs::read_dir("/proc").ok()?.flatten();
        Some(entries.filter_map(|entry| Some((Pid(entry.file_name().to_str()?.parse().ok()?), entry.ino()))).collect())
    }

    /// Reads what cannot block, and says whether the rest is worth reading.
    fn visit(&mut self, pid: Pid, now: Instant, changed: &mut bool) -> bool {
        let clock = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid.0 as i32)).ok();
        let ran = cpu_time(clock);
        let stat = Stat::read(pid).filter(|stat| !stat.is_kernel_thread() && !stat.has_ended());
        let known = self.entries.remove(&pid);
        *changed |= known.as_ref().is_some_and(|entry| {
            entry.followed.is_some() && stat.as_ref().is_none_or(|stat| stat.start != entry.stat.start)
        });
        let Some(stat) = stat else { return false };
        let known = known.filter(|entry| entry.stat.start == stat.start);
        let is_news = known.as_ref().is_none_or(|entry| {
            let settling = entry.pause < LONGEST_PAUSE && entry.followed != Some(true) && entry.stat.cpu != stat.cpu;
            settling || entry.lacks_labels() || entry.stat.size != stat.size || entry.stat.command != stat.command
        });
        let identity = if is_news { Identity::read(pid) } else { known.as_ref().map(|entry| entry.identity.clone()) };
        let Some(identity) = identity else { return false };
        self.visited.extend(identity.mount_namespace);
        let mut entry = match known {
            Some(known) => {
                *changed |=
                    known.followed.is_some() && (known.stat.command != stat.command || known.identity != identity);
                Entry { stat, identity, ..known }
            }
            None => {
                // What has run for long before the first round is unlikely to change soon.
                let pause = age(&stat).clamp(Duration::from_millis(250), LONGEST_PAUSE) / 2;
                Entry {
                    stat,
                    identity,
                    details: None,
                    launcher: None,
                    stopped: false,
                    followed: None,
                    asked: false,
                    pause,
                    due: now,
                    ran,
                    clock,
                    cpu_last_round: None,
                    halted: false,
                }
            }
        };
        entry.ran = ran;
        entry.postpone(now);
        let wanted = is_news && (self.own.ids.uid == 0 || entry.identity.ids.uid == self.own.ids.uid);
        self.entries.insert(pid, entry);
        wanted
    }

    /// Reads details on the pool's threads, and says whether any of note differ.
    fn inspect(&mut self, pids: Vec<Pid>, pool: &Pool, sysfs: &OsStr) -> bool {
        let mut awaited = BTreeSet::new();
        for pid in pids {
            let Some(entry) = self.entries.get_mut(&pid).filter(|entry| !entry.asked) else { continue };
            let (start, labelled, sysfs, answers) =
                (entry.stat.start, entry.followed.is_some(), PathBuf::from(sysfs), self.answers.0.clone());
            entry.asked = awaited.insert(pid);
            let variables = self.job_variables.clone();
            pool.submit(move || _ = answers.send((pid, start, Details::read(pid, &sysfs, &variables, labelled))));
        }
        let (begun, mut changed) = (Instant::now(), false);
        loop {
            let waits = !awaited.is_empty() && begun.elapsed() < LONGEST_WAIT;
            pool.tend();
            let Ok((pid, start, details)) = self.answers.1.recv_timeout(if waits { PATIENCE } else { Duration::ZERO })
            else {
                if waits { continue } else { return changed || !awaited.is_empty() }
            };
            let late = !awaited.remove(&pid);
            let Some(entry) = self.entries.get_mut(&pid).filter(|entry| entry.stat.start == start) else { continue };
            entry.asked = false;
            let Some(details) = details else {
                (entry.due, changed) = (begun, changed || late);
                continue;
            };
            if details.labels.is_some() {
                entry.launcher.get_or_insert_with(|| launcher(pid, &entry.stat));
            }
            changed |= late
                || (details.may_be_reported() || entry.followed.is_some()) && entry.details.as_ref() != Some(&details);
            entry.details = Some(details);
            // It was asked about before it was known to have a tree.
            if entry.lacks_labels() {
                entry.due = begun;
            }
        }
    }

    /// Notes which processes are reported. One that has just got a tree is read afresh; says whether any was.
    pub fn follow(&mut self, targets: &[Target], pool: &Pool, sysfs: &OsStr) -> bool {
        let mut followed = BTreeMap::new();
        targets
            .iter()
            .filter(|target| target.facts.alive)
            .for_each(|target| *followed.entry(target.key.pid).or_default() |= !target.key.tree.is_empty());
        let mut fresh = Vec::new();
        for (pid, entry) in &mut self.entries {
            let was = std::mem::replace(&mut entry.followed, followed.get(pid).copied());
            if entry.followed > was {
                entry.stopped = is_frozen(*pid);
                fresh.push(*pid);
            }
        }
        for pid in &fresh {
            self.visit(*pid, Instant::now(), &mut false);
        }
        let any = !fresh.is_empty();
        self.inspect(fresh, pool, sysfs);
        any
    }

    /// Sees whether the reported processes still run, and says whether that has changed for any.
    pub fn check_liveness(&mut self, round: u64) -> bool {
        let crowded = self.entries.values().filter(|entry| entry.followed.is_some()).count() > MOST_CHECKED_EVERY_ROUND;
        let mut changed = false;
        self.entries.retain(|pid, entry| {
            let turn = entry.halted && (u64::from(pid.0) + round).is_multiple_of(ROUNDS_BETWEEN_CHECKS);
            if entry.followed.is_none() || crowded && !entry.stopped && !entry.has_just_halted() && !turn {
                return true;
            }
            let stopped = is_frozen(*pid);
            let alive = Stat::read(*pid).is_some_and(|stat| !stat.has_ended() && stat.start == entry.stat.start);
            changed |= !alive || std::mem::replace(&mut entry.stopped, stopped) != stopped;
            alive
        });
        changed
    }

    /// Processes whose details were asked for and have never come.
    pub fn hidden(&self) -> impl Iterator<Item = Pid> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.asked && entry.details.is_none() && entry.followed.is_none())
            .map(|(pid, _)| *pid)
    }
}

/// One system call, where a file in `/proc` takes three and has to be composed.
fn cpu_time(clock: Option<ClockId>) -> Option<TimeSpec> {
    clock?.now().ok()
}

fn age(stat: &Stat) -> Duration {
    let uptime: Duration = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default();
    uptime.saturating_sub(Duration::from_millis(stat.start * 1000 / rustix::param::clock_ticks_per_second().max(1)))
}
