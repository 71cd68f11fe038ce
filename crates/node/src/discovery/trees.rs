//! Which process each tree belongs to, and with whose ids it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Ids;
use super::mounts::{Mount, Mounts};
use super::parents::Parents;
use super::process_table::{Entry, ProcessTable};
use model::report::{Finding, TreeAccess};
use model::units::Pid;
use sys::live_thread;

/// A tree that was found, before it is known whose it is.
pub struct Tree<'a> {
    pub source: TreeAccess,
    pub path: PathBuf,
    pub mount: u32,
    /// Whether it is mounted as UCX mounts its own.
    pub ucx: bool,
    /// The pid in its name, and the process that is taken to be meant.
    pub pid: Pid,
    pub process: Option<&'a Entry>,
    pub ids: Ids,
    /// The path from here, if there is one that its owner may take.
    pub root: Option<PathBuf>,
}

/// Anyone can name a tree after any pid, so only root's word counts for another user's process.
fn may_speak_for(owner: Ids, entry: &Entry) -> bool {
    owner.uid == 0 || owner.uid == entry.identity.ids.uid
}

fn counts_here(uid: u32, processes: &ProcessTable) -> bool {
    processes.own.ids.uid == 0 || processes.own.ids.uid == uid
}

pub fn named_trees<'a>(
    processes: &'a ProcessTable,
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
                blind_spots.push(Finding::blind_spot(
                    format!("cannot list {}: {why}", dir.display()),
                    "name UCX's VFS directory, such as /tmp/ucx",
                ));
                continue;
            }
        };
        for (&pid, owner) in &listing.trees {
            let (path, entry) = (dir.join(pid.to_string()), processes.entries.get(&pid));
            let mount = mounted.get(listing.canonical.join(pid.to_string()).as_path()).copied();
            let Some(owner) = mount.map(|mount| mount.ids).or(*owner).or(entry.map(|entry| entry.identity.ids)) else {
                continue;
            };
            let process = entry.filter(|entry| may_speak_for(owner, entry));
            let whose = process.map(|entry| entry.identity.ids.uid).or(mount.map(|mount| mount.ids.uid));
            if whose.is_some_and(|uid| !counts_here(uid, processes)) || mount.is_some_and(|mount| mount.of_daemon) {
                continue;
            }
            let source = if mount.is_some() { TreeAccess::Mount } else { TreeAccess::Directory };
            let ids = if processes.own.ids.uid == 0 { owner } else { processes.own.ids };
            trees.push(Tree {
                source,
                root: Some(path.clone()),
                path,
                mount: mount.map_or(0, |mount| mount.id),
                ucx: mount.is_some_and(|mount| mount.ucx),
                pid,
                process,
                ids,
            });
        }
    }
    trees
}

pub fn mounted_trees<'a>(processes: &'a ProcessTable, mounts: &Mounts) -> Vec<Tree<'a>> {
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
    for (pid, entry) in processes.entries.iter().filter(|_| !views.is_empty()) {
        entry.identity.pids.iter().for_each(|inner| by_pid.entry(*inner).or_default().push((*pid, entry)));
    }
    let trees = views.values().filter_map(|views| {
        let (ours, mount) = (views[0].0.is_none(), views[0].1);
        let named = mount.pid.unwrap_or_default();
        let view_of = |entry: &Entry| {
            views
                .iter()
                .find(|view| view.0.or(processes.own.mount_namespace) == entry.identity.mount_namespace)
                .map(|view| view.1)
        };
        let contained = |entry: &Entry| !ours && entry.identity.user_namespace != processes.own.user_namespace;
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
                Some(Path::new(&format!("/proc/{}/root", live_thread(pid))).join(view.point.strip_prefix("/").ok()?)),
            ),
            _ => (mount.point.clone(), ours.then(|| mount.point.clone())),
        };
        let tree = Tree { source: TreeAccess::Mount, path, mount: mount.id, ucx: true, pid, process, ids, root };
        counts_here(ids.uid, processes).then_some(tree)
    });
    trees.collect()
}
