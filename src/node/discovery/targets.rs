//! What is reported of each process and tree, and which of them may be read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::census::{Census, Entry};
use super::inspect::Details;
use super::mounts::Mounts;
use super::parents::Parents;
use super::trees::{Tree, mounted_trees, named_trees};
use super::{Address, Findings, Key, Search, Target};
use crate::report::text::count;
use crate::report::{Finding, Source, Workload};
use crate::units::Pid;
use crate::watch::evidence::{Access, Facts};
use crate::watch::settings::matches_any;

/// A user can make mounts without end, and each silent one would hold a thread.
const MOST_TREES_A_USER: usize = 2048;

#[derive(Default)]
pub struct Matcher {
    excluded_users: BTreeSet<u32>,
    unknown_users: Vec<Finding>,
    /// The trees that have had a live process, by path and mount. Without one now, they are stale.
    lived: BTreeMap<(PathBuf, u32), Facts>,
    /// UCX processes with no tree yet.
    awaited: BTreeSet<Pid>,
}

impl Matcher {
    pub fn new(search: &Search) -> Self {
        let mut matcher = Self::default();
        matcher.configure(search);
        matcher
    }

    pub fn configure(&mut self, search: &Search) {
        let (found, unknown): (Vec<_>, Vec<_>) =
            search.exclude_users.iter().map(|user| crate::sys::user::uid_of(user)).partition(Result::is_ok);
        self.excluded_users = found.into_iter().flatten().collect();
        let unknown = unknown.into_iter().filter_map(Result::err);
        self.unknown_users =
            unknown.map(|error| Finding::blind_spot(format!("{error:#}"), "correct `[watch] exclude_users`")).collect();
    }

    pub fn awaits(&self, pid: Pid) -> bool {
        self.awaited.contains(&pid)
    }

    pub fn awaits_any(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn findings(&mut self, census: &Census, mounts: &Mounts, parents: &Parents, search: &Search) -> Findings {
        let mut blind_spots = self.unknown_users.clone();
        let whole_node = search.parents.is_empty();
        let mut trees = if whole_node {
            mounted_trees(census, mounts)
        } else {
            named_trees(census, mounts, parents, &mut blind_spots)
        };
        let with_tree: BTreeSet<_> = trees.iter().filter(|tree| tree.process.is_some()).map(|tree| tree.pid).collect();
        let others = census
            .entries
            .iter()
            .filter(|(pid, entry)| whole_node && !with_tree.contains(pid) && entry.stat.command != "ucx_vfs");
        let mut targets = Vec::new();
        for (&pid, entry) in others {
            let Some(details) = entry.details.as_ref().filter(|details| details.uses_rdma()) else { continue };
            if details.bridge {
                let (path, ids) = (PathBuf::from(format!("bridge:{pid}")), entry.identity.ids);
                trees.push(Tree {
                    source: Source::Bridge,
                    root: Some(path.clone()),
                    path,
                    mount: 0,
                    ucx: true,
                    pid,
                    process: Some(entry),
                    ids,
                });
            } else if has_queues_to_miss(entry, details, census) {
                targets.push(Target {
                    key: Key { pid, start: entry.stat.start, tree: "".into() },
                    facts: self.facts(pid, entry, Access::Nothing, search),
                    address: None,
                });
            }
        }
        self.awaited = targets.iter().filter(|target| target.facts.ucx).map(|target| target.key.pid).collect();

        let lived = std::mem::take(&mut self.lived);
        let mut per_user = BTreeMap::<u32, usize>::new();
        for tree in trees {
            let target = self.target(tree, &lived, search);
            let count = per_user.entry(target.facts.owner.uid).or_default();
            *count += 1;
            targets.extend(Some(target).filter(|_| *count <= MOST_TREES_A_USER));
        }
        share_aliases(&mut targets);
        targets.sort_by(|a, b| a.key.cmp(&b.key));
        targets.dedup_by(|a, b| a.key == b.key);
        for (uid, _) in per_user.into_iter().filter(|(_, count)| *count > MOST_TREES_A_USER) {
            blind_spots.push(Finding::blind_spot(
                format!("uid {uid} has more than {MOST_TREES_A_USER} trees"),
                "unmount those that are not in use",
            ));
        }
        if let hidden @ [first, ..] = &census.hidden().collect::<Vec<_>>()[..] {
            let text =
                format!("{} (pid {first}) whose files in /proc do not answer", count(hidden.len() as u64, "process"));
            blind_spots.push(Finding::blind_spot(text, "look for a hung file system"));
        }
        if !mounts.is_readable() {
            blind_spots.push(Finding::blind_spot("/proc/self/mountinfo cannot be read".into(), "mount /proc"));
        }
        Findings { targets, blind_spots }
    }

    fn target(&mut self, tree: Tree, lived: &BTreeMap<(PathBuf, u32), Facts>, search: &Search) -> Target {
        let name = (tree.path.clone(), tree.mount);
        let access =
            Access::Tree { source: tree.source, path: tree.path.to_string_lossy().into_owned(), mount: tree.mount };
        let mut facts = match (tree.process, lived.get(&name)) {
            (Some(entry), _) => self.facts(tree.pid, entry, access, search),
            (None, Some(before)) => {
                Facts { alive: false, stopped: false, devices: Vec::new(), access: Access::Stale, ..before.clone() }
            }
            (None, None) => Facts {
                pid: tree.pid,
                alive: false,
                owner: Workload { uid: tree.ids.uid, ..Workload::default() },
                command: None,
                rank: None,
                ucx: tree.ucx,
                other_rdma: false,
                devices: Vec::new(),
                stopped: false,
                access: self.exclusion(tree.ids.uid, "", search).unwrap_or(access),
            },
        };
        if tree.root.is_none() {
            facts.access = if facts.alive { Access::Nothing } else { Access::Stale };
        }
        if facts.alive || lived.contains_key(&name) {
            self.lived.insert(name, facts.clone());
        }
        let root = tree.root.filter(|_| matches!(facts.access, Access::Tree { .. }));
        Target {
            key: Key {
                pid: facts.pid,
                start: tree.process.map_or(0, |entry| entry.stat.start),
                tree: tree.path.into(),
            },
            address: root.map(|root| Address {
                ids: tree.ids,
                source: tree.source,
                root: root.into(),
                pid: facts.alive.then_some(tree.pid),
            }),
            facts,
        }
    }

    fn facts(&self, pid: Pid, entry: &Entry, access: Access, search: &Search) -> Facts {
        let (uid, details) = (entry.identity.ids.uid, entry.details.clone().unwrap_or_default());
        let access = match &details.labels {
            Some(labels) if labels.opted_out => Access::OptedOut("it has QPWATCH_DISABLE set".into()),
            Some(_) => access,
            None => Access::Hidden,
        };
        let labels = details.labels.unwrap_or_default();
        Facts {
            pid,
            alive: true,
            owner: Workload {
                uid,
                launcher: entry.launcher.filter(|_| labels.job.is_none()),
                job: labels.job,
                job_alias: labels.job_alias,
            },
            command: Some(entry.stat.command.clone()),
            rank: labels.rank,
            ucx: details.ucx.unwrap_or(true),
            other_rdma: details.other_rdma,
            devices: details.devices,
            stopped: entry.stopped,
            access: self.exclusion(uid, &entry.stat.command, search).unwrap_or(access),
        }
    }

    fn exclusion(&self, uid: u32, command: &str, search: &Search) -> Option<Access> {
        match () {
            _ if self.excluded_users.contains(&uid) => Some(Access::OptedOut("the site excludes its user".into())),
            _ if matches_any(&search.exclude_commands, command) => {
                Some(Access::OptedOut("the site excludes its command".into()))
            }
            _ => None,
        }
    }
}

/// For a process with no tree.
fn has_queues_to_miss(entry: &Entry, details: &Details, census: &Census) -> bool {
    // The bridge comes to life with UCX's first thread, before which there is no queue.
    let early = details.bridge_loaded && details.ucx == Some(true) && details.devices.is_empty();
    // A forked helper, such as a data loader's, holds its parent's libraries and devices, and uses neither.
    let parent = census.entries.get(&Pid(entry.stat.parent)).and_then(|parent| parent.details.as_ref());
    let inherits = |parent: &Details| (parent.ucx, &parent.devices) == (details.ucx, &details.devices);
    !(early || entry.stat.is_fork() && parent.is_some_and(inherits))
}

/// A rank that lacks its array's variables is part of the same job.
fn share_aliases(targets: &mut [Target]) {
    let key = |owner: &Workload| (owner.uid, owner.job.clone());
    let owners = targets.iter().map(|target| &target.facts.owner);
    let aliases: BTreeMap<_, _> = owners.filter_map(|owner| Some((key(owner), owner.job_alias.clone()?))).collect();
    for owner in targets.iter_mut().map(|target| &mut target.facts.owner).take_while(|_| !aliases.is_empty()) {
        owner.job_alias = aliases.get(&key(owner)).cloned();
    }
}
