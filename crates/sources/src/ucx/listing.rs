//! Finding the send queues in a tree, in every layout from UCX 1.12 on.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::raw::Fault;
use super::raw::Name;
use super::tree::Tree;

pub const MOST_QUEUES: usize = 1 << 18;
const MOST_IFACES: usize = 4096;
const COMPONENTS_WITHOUT_QUEUES: &[&str] = &[
    "self", "tcp", "sysv", "posix", "cma", "knem", "xpmem", "cuda_cpy", "cuda_ipc", "gdr_copy", "rocm_cpy", "rocm_ipc",
    "ze_cpy",
];

/// One interface's queues, sorted. One that is known to be unreadable comes with the reason.
pub struct Listed {
    pub dir: String,
    pub queues: Vec<(Name, Option<Fault>)>,
}

#[derive(Default)]
pub struct Lister {
    workers: HashSet<String>,
    /// The interfaces that had queues at the last listing.
    with_queues: HashSet<String>,
}

/// The fault of one queue, unless the error is the whole tree's.
pub fn fault_of(error: io::Error) -> io::Result<Fault> {
    match Errno::from_io_error(&error) {
        Some(Errno::NOTCONN | Errno::CONNABORTED) | None => Err(error),
        Some(Errno::FBIG) => Err(too_many_queues()),
        Some(Errno::NOENT | Errno::STALE) => Ok(Fault::Vanished),
        Some(errno) => Ok(Fault::Os(errno.raw_os_error() as u16)),
    }
}

fn too_many_queues() -> io::Error {
    io::Error::other(format!("its UCX VFS is beyond the limit of {MOST_QUEUES} queues on {MOST_IFACES} interfaces"))
}

impl Lister {
    /// How many workers the last listing showed, with or without queues.
    pub fn worker_count(&self) -> usize {
        self.workers.len()
    }

    /// Also says whether a worker has gone since the last listing.
    pub fn list(&mut self, tree: &mut dyn Tree) -> io::Result<(Vec<Listed>, bool)> {
        let names = match tree.list(Path::new("uct/worker")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match tree.list(Path::new(""))?.is_empty() {
                true => return Err(error),
                false => Vec::new(),
            },
            names => names?,
        };
        let present: HashSet<_> = names.iter().map(|name| text(name).0).collect();
        let churning = !self.workers.is_subset(&present);
        let known = std::mem::replace(&mut self.workers, present);
        let mut found = Vec::new();
        let mut queues = 0;
        for name in &names {
            let (name, bad) = text(name);
            // Reading a worker as it is destroyed can crash its process, and short-lived ones are next.
            if churning && !known.contains(&name) {
                continue;
            }
            let dir = format!("uct/worker/{name}");
            let ifaces =
                match bad.map_or_else(|| attempt(tree.list(&Path::new(&dir).join("iface"))), |bad| Ok(Err(bad)))? {
                    Ok(ifaces) => ifaces,
                    Err(Fault::Vanished) => continue,
                    Err(fault) => {
                        found.push(Listed { dir, queues: vec![(Name::Other("".into()), Some(fault))] });
                        continue;
                    }
                };
            for (name, bad) in ifaces.iter().map(|name| text(name)) {
                let dir = format!("{dir}/iface/{name}");
                if !self.with_queues.contains(&dir) && is_without_queues(tree, &dir) {
                    continue;
                }
                let iface = list_iface(tree, dir, bad)?;
                queues += iface.queues.len();
                found.push(iface);
                if queues > MOST_QUEUES || found.len() > MOST_IFACES {
                    return Err(too_many_queues());
                }
            }
        }
        found.retain(|iface| !iface.queues.is_empty());
        found.sort_by(|a, b| a.dir.cmp(&b.dir));
        self.with_queues = found.iter().map(|iface| iface.dir.clone()).collect();
        Ok((found, churning))
    }
}

/// Listing an interface makes UCX query it and build its files, which is wasted on one that can have no queue.
fn is_without_queues(tree: &mut dyn Tree, iface: &str) -> bool {
    // The link ends in `COMPONENT/memory_domain/DEVICE`.
    let target = tree.link(&Path::new(iface).join("memory_domain")).unwrap_or_default();
    let component = target.iter().rev().nth(2).and_then(OsStr::to_str);
    component.is_some_and(|component| COMPONENTS_WITHOUT_QUEUES.contains(&component))
}

fn attempt<T>(outcome: io::Result<T>) -> io::Result<Result<T, Fault>> {
    outcome.map(Ok).or_else(|error| fault_of(error).map(Err))
}

fn list_iface(tree: &mut dyn Tree, dir: String, bad: Option<Fault>) -> io::Result<Listed> {
    let path = Path::new(&dir);
    let mut queues = Vec::new();
    let mut add = |below: &str, listed: Result<Vec<_>, Fault>| match listed {
        Ok(mut listed) => queues.append(&mut listed),
        Err(Fault::Vanished) => {}
        Err(fault) => queues.push((Name::Other(below.into()), Some(fault))),
    };
    // Only a listing of the interface itself makes UCX show its new endpoints.
    match bad.map_or_else(|| attempt(tree.list(path)), |bad| Ok(Err(bad)))? {
        Err(fault) => add("", Err(fault)),
        Ok(entries) => {
            let has = |name| entries.iter().any(|entry| entry == name);
            if has("ep") {
                add("ep", attempt(queues_in(tree, path, "ep"))?);
            }
            // From 1.19 the pools hold settings, and links to only some of the DCIs.
            if has("dci") {
                add("dci", attempt(queues_in(tree, path, "dci"))?);
            } else if has("dci_pool") {
                let dcis = pooled_dcis(tree, &path.join("dci_pool"));
                add(
                    "dci_pool",
                    attempt(dcis.map(|dcis| dcis.iter().map(|dci| queue_name("dci_pool", dci.as_os_str())).collect()))?,
                );
            }
        }
    }
    queues.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    queues.dedup_by(|a, b| a.0 == b.0);
    Ok(Listed { dir, queues })
}

/// A later UCX has no `dci` until its first DCI is made, and then its pools hold only directories of settings.
fn pooled_dcis(tree: &mut dyn Tree, pools: &Path) -> io::Result<Vec<PathBuf>> {
    let mut dcis = tree.grandchildren(pools)?;
    dcis.retain(|dci| !dci.ends_with("config"));
    Ok(dcis)
}

fn queues_in(tree: &mut dyn Tree, iface: &Path, below: &str) -> io::Result<Vec<(Name, Option<Fault>)>> {
    let mut queues = Vec::new();
    tree.list_many(&iface.join(below), &mut |name| queues.push(queue_name(below, name)))?;
    Ok(queues)
}

/// Only where the address prints back as the very same name.
pub fn address(name: &[u8]) -> Option<u64> {
    let digits = name.strip_prefix(b"0x").filter(|digits| matches!(digits.len(), 1..=16) && digits[0] != b'0')?;
    digits.iter().try_fold(0, |address, &digit| match digit {
        b'0'..=b'9' => Some(address << 4 | u64::from(digit - b'0')),
        b'a'..=b'f' => Some(address << 4 | u64::from(digit - b'a' + 10)),
        _ => None,
    })
}

fn queue_name(below: &str, name: &OsStr) -> (Name, Option<Fault>) {
    match address(name.as_bytes()).filter(|_| below == "ep") {
        Some(address) => (Name::Endpoint(address), None),
        None => {
            let (name, bad) = text(name);
            (Name::Other(format!("{below}/{name}").into()), bad)
        }
    }
}

fn text(name: &OsStr) -> (String, Option<Fault>) {
    name.to_str().map_or_else(
        || (name.as_bytes().escape_ascii().to_string(), Some(Fault::BadName)),
        |name| (name.to_owned(), None),
    )
}

/// The device that an interface is on.
pub fn device(tree: &mut dyn Tree, iface: &str) -> Option<String> {
    let target = tree.link(&Path::new(iface).join("memory_domain")).ok()?;
    let name = target.file_name()?.to_str()?;
    // A device that is opened twice has the second one's address added.
    Some(name.rsplit_once("_0x").map_or(name, |(device, _)| device).chars().take(64).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_an_address_only_if_that_prints_back_as_the_name() {
        for value in [1, 0x55d0_9abc_def0, u64::MAX] {
            assert_eq!(address(format!("{value:#x}").as_bytes()), Some(value));
        }
        for name in ["", "0x", "0x0", "0x01", "0xA0", "0X10", "10", "0x+1", "0x1g", "0x10000000000000000"] {
            assert_eq!(address(name.as_bytes()), None, "{name}");
        }
    }
}
