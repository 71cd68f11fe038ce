//! What is reported of each process and tree, and which of them may be read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::exclusions::ExcludedUsers;
use super::inspect::Details;
use super::labels::is_launcher;
use super::mounts::Mounts;
use super::parents::Parents;
use super::process_table::{Entry, ProcessTable};
use super::trees::{Tree, mounted_trees, named_trees};
use super::{Address, Findings, InMemory, Key, Search, Target, container};
use model::evidence::{Access, Facts};
use model::readings::RankFacts;
use model::report::text::count;
use model::report::text::matches_any;
use model::report::{Finding, TreeAccess, Workload};
use model::units::Pid;

/// A user can make mounts without end, and each silent one would hold a thread.
const MOST_TREES_A_USER: usize = 2048;

/// The last facts of each tree's process, by the tree's path and mount.
type Lived = BTreeMap<(PathBuf, u32), Facts>;

#[derive(Default)]
pub struct Matcher {
    /// As the configuration has them.
    exclude_users: Vec<String>,
    excluded: ExcludedUsers,
    /// The trees that have had a live process. Without one now, they are stale.
    lived: Lived,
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
        // What is known stays known through a reload, during which the directory service may be down.
        if self.exclude_users != search.exclude_users {
            self.exclude_users.clone_from(&search.exclude_users);
            self.excluded = ExcludedUsers::new(&search.exclude_users);
        }
    }

    /// Says whether another set of users is excluded now.
    pub fn update_exclusions(&mut self, processes: &ProcessTable) -> bool {
        self.excluded.update(processes.entries.values().map(|entry| entry.identity.ids.uid))
    }

    pub fn awaits(&self, pid: Pid) -> bool {
        self.awaited.contains(&pid)
    }

    pub fn awaits_any(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn findings(
        &mut self,
        processes: &ProcessTable,
        mounts: &Mounts,
        parents: &Parents,
        search: &Search,
    ) -> Findings {
        let mut blind_spots = self.excluded.blind_spots();
        let whole_node = search.parents.is_empty();
        let mut trees = if whole_node {
            mounted_trees(processes, mounts)
        } else {
            named_trees(processes, mounts, parents, &mut blind_spots)
        };
        let with_tree: BTreeSet<_> = trees.iter().filter(|tree| tree.process.is_some()).map(|tree| tree.pid).collect();
        let others = processes
            .entries
            .iter()
            .filter(|(pid, entry)| whole_node && !with_tree.contains(pid) && entry.stat.command != "ucx_vfs");
        let mut targets = Vec::new();
        for (&pid, entry) in others {
            let Some(details) = entry.details.as_ref().filter(|details| details.may_be_reported()) else { continue };
            if details.bridge {
                trees.push(bridge_of(pid, entry));
            } else if has_queues_to_miss(entry, details, processes) || is_rank(entry, processes) {
                targets.push(self.target_without_tree(pid, entry, details, search));
            }
        }
        self.awaited = targets.iter().filter(|target| target.facts.ucx).map(|target| target.key.pid).collect();

        let lived = std::mem::take(&mut self.lived);
        let mut per_user = BTreeMap::<u32, usize>::new();
        for tree in trees {
            let target = self.target_through_bridge_or_tree(tree, &lived, search);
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
        if let hidden @ [first, ..] = &processes.hidden().collect::<Vec<_>>()[..] {
            let text =
                format!("{} (pid {first}) whose files in /proc do not answer", count(hidden.len() as u64, "process"));
            blind_spots.push(Finding::blind_spot(text, "look for a hung file system"));
        }
        if !mounts.is_readable() {
            blind_spots.push(Finding::blind_spot("/proc/self/mountinfo cannot be read".into(), "mount /proc"));
        }
        if whole_node {
            blind_spots.extend(container::blind_spot(Path::new(&search.sysfs)));
        }
        Findings { targets, blind_spots }
    }

    fn target_without_tree(&self, pid: Pid, entry: &Entry, details: &Details, search: &Search) -> Target {
        let source = TreeAccess::Verbs;
        let access = if details.verbs {
            Access::Tree { source, path: format!("verbs:{pid}"), mount: 0 }
        } else {
            Access::Nothing
        };
        let facts = self.facts(pid, entry, access, search);
        let address =
            Address { ids: entry.identity.ids, source, root: "".into(), pid: Some(pid), in_memory: in_memory(entry) };
        let address = matches!(facts.access, Access::Tree { .. }).then_some(address);
        Target { key: Key { pid, start: entry.stat.start, tree: "".into() }, facts, address }
    }

    /// A process that has both is read through the bridge: only there can no read overlap an endpoint's teardown.
    fn target_through_bridge_or_tree(&mut self, tree: Tree, lived: &Lived, search: &Search) -> Target {
        let has_bridge = |entry: &&Entry| entry.details.as_ref().is_some_and(|details| details.bridge);
        let bridged = tree.process.filter(|_| tree.source == TreeAccess::Mount).filter(has_bridge);
        let bridge = bridged.map(|entry| bridge_of(tree.pid, entry));
        // This also notes whose the mount is, in case that it outlives the process.
        let target = self.target(tree, lived, search);
        bridge.map_or(target, |bridge| self.target(bridge, lived, search))
    }

    fn target(&mut self, tree: Tree, lived: &Lived, search: &Search) -> Target {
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
                as_rank: RankFacts::default(),
                ucx: tree.ucx,
                other_rdma: false,
                devices: Vec::new(),
                ports: Vec::new(),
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
                in_memory: tree.process.map(in_memory).unwrap_or_default(),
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
        let size = details.job_size();
        let as_rank = RankFacts {
            size: size.map(|size| size.all),
            local_size: size.and_then(|size| size.on_node),
            has_calls: search.stacks && (details.mpi || details.torch || details.other_rdma || details.gpu_runtime),
            has_gpu_runtime: details.gpu_runtime,
            keep: details.labels.as_ref().is_some_and(|labels| labels.keep),
        };
        let labels = details.labels.unwrap_or_default();
        Facts {
            pid,
            alive: true,
            owner: Workload {
                uid,
                launcher: entry.launcher.filter(|_| labels.workload.job.is_none()),
                ..labels.workload
            },
            command: Some(entry.stat.command.clone()),
            rank: labels.rank,
            as_rank,
            ucx: details.ucx.unwrap_or(true),
            other_rdma: details.other_rdma,
            devices: details.devices,
            // NCCL does not heed UCX's list.
            ports: if details.other_rdma { Vec::new() } else { labels.ports },
            stopped: entry.stopped,
            access: self.exclusion(uid, &entry.stat.command, search).unwrap_or(access),
        }
    }

    fn exclusion(&self, uid: u32, command: &str, search: &Search) -> Option<Access> {
        let of_command = || matches_any(&search.exclude_commands, command).then_some("the site excludes its command");
        self.excluded.reason(uid).or_else(of_command).map(|reason| Access::OptedOut(reason.into()))
    }
}

fn in_memory(entry: &Entry) -> InMemory {
    let Some(details) = &entry.details else { return InMemory::default() };
    InMemory {
        verbs: details.verbs,
        beside_ucx: details.verbs && details.ucx == Some(true),
        peers: details.bridge_loaded && details.labels.as_ref().is_some_and(|labels| labels.learns_peers),
    }
}

fn bridge_of(pid: Pid, entry: &Entry) -> Tree<'_> {
    let path = PathBuf::from(format!("bridge:{pid}"));
    Tree {
        source: TreeAccess::Bridge,
        root: Some(path.clone()),
        path,
        mount: 0,
        ucx: true,
        pid,
        process: Some(entry),
        ids: entry.identity.ids,
    }
}

/// For a process with no tree.
fn has_queues_to_miss(entry: &Entry, details: &Details, processes: &ProcessTable) -> bool {
    // The bridge comes to life with UCX's first thread, before which there is no queue.
    let early = details.bridge_loaded && details.ucx == Some(true) && details.devices.is_empty();
    // A forked helper, such as a data loader's, holds its parent's libraries and devices, and uses neither.
    let parent = processes.entries.get(&Pid(entry.stat.parent)).and_then(|parent| parent.details.as_ref());
    let is_helper = details.only_inherits && parent.is_some_and(|parent| parent.ucx == details.ucx);
    details.uses_rdma() && !early && !is_helper
}

/// Whether a launcher started it as a rank of a parallel job, and not a rank as its helper.
fn is_rank(entry: &Entry, processes: &ProcessTable) -> bool {
    /// A shell or a fork server may stand between a rank and its helper.
    const GENERATIONS: usize = 3;

    let claimed_rank = |entry: &Entry| {
        let details = entry.details.as_ref().filter(|_| !is_launcher(&entry.stat))?;
        details.job_size().and(details.labels.as_ref()?.rank)
    };
    let parent_of = |entry: &Entry| processes.entries.get(&Pid(entry.stat.parent));
    let mut ancestors = std::iter::successors(parent_of(entry), |entry| parent_of(entry)).take(GENERATIONS);
    claimed_rank(entry).is_some_and(|rank| ancestors.all(|ancestor| claimed_rank(ancestor) != Some(rank)))
}

/// A job has one alias on a node, although a rank may lack its array's variables, or be in another component.
fn share_aliases(targets: &mut [Target]) {
    let key = |owner: &Workload| (owner.uid, owner.job.clone());
    let owners = targets.iter().map(|target| &target.facts.owner);
    let aliases: BTreeMap<_, _> = owners.filter_map(|owner| Some((key(owner), owner.job_alias.clone()?))).collect();
    for owner in targets.iter_mut().map(|target| &mut target.facts.owner).take_while(|_| !aliases.is_empty()) {
        owner.job_alias = aliases.get(&key(owner)).cloned();
    }
}
