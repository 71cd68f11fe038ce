//! Which process each tree belongs to, and with whose ids it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::census::{Census, Entry};
use super::mounts::{Mount, Mounts};
use super::parents::Parents;
use super::{Address, Findings, Ids, Key, Search, Target, blind_spot};
use crate::report::text::count;
use crate::report::{Finding, Owner, Source};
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

/// A tree that was found, before it is known whose it is.
struct Tree<'a> {
    source: Source,
    path: PathBuf,
    mount: u32,
    /// The pid in its name, and the process that is taken to be meant.
    pid: Pid,
    process: Option<&'a Entry>,
    ids: Ids,
    /// The path from here, if there is one that its owner may take.
    root: Option<PathBuf>,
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
            unknown.map(|error| blind_spot(format!("{error:#}"), "correct `[watch] exclude_users`")).collect();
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
                    pid,
                    process: Some(entry),
                    ids,
                });
            // The bridge comes to life with UCX's first thread, before which there is no queue to miss.
            } else if !(details.bridge_loaded && details.ucx == Some(true) && details.devices.is_empty()) {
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
        targets.sort_by(|a, b| a.key.cmp(&b.key));
        targets.dedup_by(|a, b| a.key == b.key);
        for (uid, _) in per_user.into_iter().filter(|(_, count)| *count > MOST_TREES_A_USER) {
            blind_spots.push(blind_spot(
                format!("uid {uid} has more than {MOST_TREES_A_USER} trees"),
                "unmount those that are not in use",
            ));
        }
        if let hidden @ [first, ..] = &census.hidden().collect::<Vec<_>>()[..] {
            let text =
                format!("{} (pid {first}) whose files in /proc do not answer", count(hidden.len() as u64, "process"));
            blind_spots.push(blind_spot(text, "look for a hung file system"));
        }
        if !mounts.is_readable() {
            blind_spots.push(blind_spot("/proc/self/mountinfo cannot be read".into(), "mount /proc"));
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
                owner: Owner { uid: tree.ids.uid, ..Owner::default() },
                command: None,
                rank: None,
                ucx: false,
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
            owner: Owner {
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

/// Anyone can name a tree after any pid, so only root's word counts for another user's process.
fn may_speak_for(owner: Ids, entry: &Entry) -> bool {
    owner.uid == 0 || owner.uid == entry.identity.ids.uid
}

fn counts_here(uid: u32, census: &Census) -> bool {
    census.own.ids.uid == 0 || census.own.ids.uid == uid
}

fn named_trees<'a>(
    census: &'a Census,
    mounts: &Mounts,
    parents: &Parents,
    blind_spots: &mut Vec<Finding>,
) -> Vec<Tree<'a>> {
    let mounted: BTreeMap<&Path, &Mount> = mounts.own.iter().map(|mount| (mount.point.as_path(), mount)).collect();
    let (mut trees, mut seen) = (Vec::new(), BTreeSet::new());
    for (dir, listing) in &parents.listings {
        let listing = match listing {
            Ok(listing) if seen.insert(&listing.canonical) => listing,
            Ok(_) => continue,
            Err(why) => {
                blind_spots.push(blind_spot(
                    format!("cannot list {}: {why}", dir.display()),
                    "name the directory that holds the <pid> trees",
                ));
                continue;
            }
        };
        for (&pid, owner) in &listing.trees {
            let (path, entry) = (dir.join(pid.to_string()), census.entries.get(&pid));
            let mount =
                listing.canonical.join(pid.to_string()).ancestors().find_map(|above| mounted.get(above).copied());
            let Some(owner) = mount.map(|mount| mount.ids).or(*owner).or(entry.map(|entry| entry.identity.ids)) else {
                continue;
            };
            let process = entry.filter(|entry| may_speak_for(owner, entry));
            let whose = process.map(|entry| entry.identity.ids.uid).or(mount.map(|mount| mount.ids.uid));
            if whose.is_some_and(|uid| !counts_here(uid, census)) || mount.is_some_and(|mount| mount.of_daemon) {
                continue;
            }
            let source = if mount.is_some() { Source::Mount } else { Source::Directory };
            let ids = if census.own.ids.uid == 0 { owner } else { census.own.ids };
            trees.push(Tree {
                source,
                root: Some(path.clone()),
                path,
                mount: mount.map_or(0, |mount| mount.id),
                pid,
                process,
                ids,
            });
        }
    }
    trees
}

fn mounted_trees<'a>(census: &'a Census, mounts: &Mounts) -> Vec<Tree<'a>> {
    // Each mount once, with every namespace that has it. `None` is our own, and comes first.
    let mut views: BTreeMap<&str, Vec<(Option<u64>, &Mount)>> = BTreeMap::new();
    let foreign =
        mounts.foreign.iter().flat_map(|(namespace, table)| table.1.iter().map(|mount| (Some(*namespace), mount)));
    for (namespace, mount) in
        mounts.own.iter().map(|mount| (None, mount)).chain(foreign).filter(|(_, mount)| mount.ucx && !mount.of_daemon)
    {
        views.entry(&mount.device).or_default().push((namespace, mount));
    }
    let mut by_pid: BTreeMap<u32, Vec<(Pid, &Entry)>> = BTreeMap::new();
    for (pid, entry) in census.entries.iter().filter(|_| !views.is_empty()) {
        entry.identity.pids.iter().for_each(|inner| by_pid.entry(*inner).or_default().push((*pid, entry)));
    }
    let trees = views.values().filter_map(|views| {
        let (ours, mount) = (views[0].0.is_none(), views[0].1);
        let named = mount.pid.unwrap_or_default();
        let view_of = |entry: &Entry| {
            views
                .iter()
                .find(|view| view.0.or(census.own.mount_namespace) == entry.identity.mount_namespace)
                .map(|view| view.1)
        };
        let contained = |entry: &Entry| !ours && entry.identity.user_namespace != census.own.user_namespace;
        let candidates = by_pid.get(&named).into_iter().flatten().filter(|(pid, entry)| match view_of(entry) {
            Some(_) => contained(entry) || may_speak_for(mount.ids, entry),
            None => ours && pid.0 == named && may_speak_for(mount.ids, entry),
        });
        // Where `ucx_vfs` runs beside us it names our pids, and otherwise most likely the innermost.
        let best = candidates.max_by_key(|(pid, entry)| {
            let ucx = entry.details.as_ref().is_some_and(|details| details.ucx == Some(true));
            (
                ucx,
                if ours { pid.0 == named } else { entry.identity.pids.last() == Some(&named) },
                view_of(entry).is_some(),
            )
        });
        let (pid, process) = best.map_or((Pid(named), None), |(pid, entry)| (*pid, Some(*entry)));
        let ids = process.filter(|entry| contained(entry)).map_or(mount.ids, |entry| entry.identity.ids);
        let (path, root) = match process.and_then(view_of) {
            Some(view) if !ours => (
                view.point.clone(),
                Some(Path::new(&format!("/proc/{pid}/root")).join(view.point.strip_prefix("/").ok()?)),
            ),
            _ => (mount.point.clone(), ours.then(|| mount.point.clone())),
        };
        let tree = Tree { source: Source::Mount, path, mount: mount.id, pid, process, ids, root };
        counts_here(ids.uid, census).then_some(tree)
    });
    trees.collect()
}
