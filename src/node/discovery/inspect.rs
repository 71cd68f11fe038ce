//! What `/proc` says of one process.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Ids;
use super::labels::Labels;
use crate::node::libraries::{CodeMap, Library};
use crate::node::proc::Stat;
use crate::units::Pid;

const LARGEST_ENVIRONMENT: u64 = 8 << 20;
const MOST_DESCRIPTORS: usize = 4096;

/// Whether no thread of the process has its memory any more. Freeing a large one's takes seconds, and its
/// tree stays mounted and silent until that is done.
pub fn is_exiting(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut stats = threads.filter_map(|thread| Stat::read(Pid(thread.file_name().to_str()?.parse().ok()?))).peekable();
    stats.peek().is_some() && stats.all(|stat| stat.size.0 == 0)
}

/// Who a process is and where it lives. None of this can block.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub ids: Ids,
    /// Its pid in each namespace that it is in, ours first.
    pub pids: Vec<u32>,
    pub mount_namespace: Option<u64>,
    pub user_namespace: Option<u64>,
}

impl Identity {
    pub fn read(pid: impl std::fmt::Display) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |key| -> Vec<u32> {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
            line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
        };
        let namespace = |kind| fs::metadata(format!("/proc/{pid}/ns/{kind}")).ok().map(|namespace| namespace.ino());
        Some(Self {
            ids: Ids { uid: *numbers("Uid:").first()?, gid: *numbers("Gid:").first()? },
            pids: numbers("NSpid:"),
            mount_namespace: namespace("mnt"),
            user_namespace: namespace("user"),
        })
    }
}

/// What takes the process's memory lock to read, and so can block for good.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// `None` where its mappings are closed to us.
    pub ucx: Option<bool>,
    pub other_rdma: bool,
    pub bridge_loaded: bool,
    pub bridge: bool,
    pub devices: Vec<String>,
    /// Read only for a process that may be reported.
    pub labels: Option<Labels>,
}

impl Details {
    pub fn read(pid: Pid, sysfs: &Path, labelled: bool) -> Self {
        let code = CodeMap::read(pid).ok();
        let has = |names: &[&str]| {
            code.as_ref().is_some_and(|code| {
                code.has(|library| library.name.as_deref().is_some_and(|name| names.contains(&name)))
            })
        };
        let ucx = code.as_ref().map(|code| code.has(Library::is_ucx));
        let bridge_loaded = has(&["libqpwatch_bridge"]);
        let devices = devices(pid, sysfs);
        let labelled = labelled || ucx == Some(true) || !devices.is_empty();
        Self {
            ucx,
            other_rdma: has(&["libnccl", "librccl"]),
            bridge_loaded,
            bridge: ucx != Some(false) && crate::bridge::listens(pid),
            devices,
            labels: labelled.then(|| {
                Labels::of(
                    &environment(pid).unwrap_or_default(),
                    &fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default(),
                )
            }),
        }
    }

    pub fn uses_rdma(&self) -> bool {
        self.ucx == Some(true) || self.bridge || !self.devices.is_empty()
    }
}

fn environment(pid: Pid) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(format!("/proc/{pid}/environ"))?.take(LARGEST_ENVIRONMENT).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The RDMA devices that it has open.
fn devices(pid: Pid, sysfs: &Path) -> Vec<String> {
    if !sysfs.join("class/infiniband").exists() && !Path::new("/dev/infiniband").exists() {
        return Vec::new();
    }
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(MOST_DESCRIPTORS);
    let files = descriptors.filter_map(|entry| {
        Some(fs::read_link(entry.path()).ok()?.to_str()?.strip_prefix("/dev/infiniband/")?.to_owned())
    });
    let open: BTreeSet<_> = files.filter(|file| file.starts_with("uverbs") && !file.contains('/')).collect();
    let name = |file: String| {
        fs::read_to_string(sysfs.join("class/infiniband_verbs").join(&file).join("ibdev"))
            .map_or(file, |name| name.trim().to_owned())
    };
    open.into_iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_exiting_only_once_it_has_let_go_of_its_memory() {
        let mut cat = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let pid = Pid(cat.id());
        assert!(!is_exiting(pid));
        drop(cat.stdin.take());
        let exit = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&cat)), exit).unwrap();
        assert!(is_exiting(pid));
        cat.wait().unwrap();
    }
}
