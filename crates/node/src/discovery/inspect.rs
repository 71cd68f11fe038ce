//! What `/proc` says of one process.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Ids;
use super::labels::{Environment, JobSize, Labels};
use super::slurm_cgroup;
use crate::libraries::{CodeMap, Kind, Library};
use crate::proc::{Stat, has_bridge_thread, numbered};
use model::units::Pid;
use sys::live_thread;

const LARGEST_ENVIRONMENT: u64 = 8 << 20;
const MOST_DESCRIPTORS: usize = 4096;

/// Whether no thread of the process has its memory any more. Freeing a large one's takes seconds, and its
/// tree stays mounted and silent until that is done.
pub fn is_exiting(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut stats = threads.filter_map(|thread| Stat::read(Pid(thread.file_name().to_str()?.parse().ok()?))).peekable();
    stats.peek().is_some() && stats.all(|stat| !stat.has_memory())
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
        let thread = pid.to_string().parse().map_or(pid.to_string(), |pid| live_thread(Pid(pid)).to_string());
        let namespace = |kind| fs::metadata(format!("/proc/{thread}/ns/{kind}")).ok().map(|namespace| namespace.ino());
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
    pub mpi: bool,
    pub torch: bool,
    pub gpu_runtime: bool,
    pub bridge_loaded: bool,
    pub bridge: bool,
    pub devices: Vec<String>,
    /// It may have QPs that libibverbs drives, on a device whose provider can be read.
    pub verbs: bool,
    /// It is a forked copy of its parent, and has opened no device itself.
    pub only_inherits: bool,
    /// Read only for a process that may be reported.
    pub labels: Option<Labels>,
}

impl Details {
    /// `None` if the process exited or executed another program meanwhile. Its environment then reads as empty,
    /// which would put it in another job.
    pub fn read(pid: Pid, sysfs: &Path, job_variables: &[String], labelled: bool) -> Option<Self> {
        // Once the main thread has exited, its files in /proc are empty.
        let thread = live_thread(pid);
        let image = || Stat::read(thread).filter(Stat::has_memory).map(|stat| stat.image);
        let before = image()?;
        let details = Self::read_through(thread, pid, sysfs, job_variables, labelled);
        (image() == Some(before)).then_some(details)
    }

    fn read_through(thread: Pid, pid: Pid, sysfs: &Path, job_variables: &[String], labelled: bool) -> Self {
        let code = CodeMap::read(pid).ok();
        let has = |names: &[&str]| {
            code.as_ref().is_some_and(|code| {
                code.has(|library| library.name.as_deref().is_some_and(|name| names.contains(&name)))
            })
        };
        let ucx = code.as_ref().map(|code| code.has(Library::is_ucx));
        let bridge_loaded = has(&["libqpwatch_bridge"]);
        let open = open_devices(thread, sysfs);
        let devices = device_names(&open, sysfs);
        let bridge = ucx != Some(false) && has_bridge_thread(pid);
        // The bridge starts with UCX. Until then, whatever opened a device is another library, such as NCCL.
        let only_links_ucx = bridge_loaded && !bridge && !devices.is_empty() && !has(&["libuct_ib"]);
        let ucx = ucx.map(|is_mapped| is_mapped && !only_links_ucx);
        let mpi = code.as_ref().is_some_and(|code| code.has(Library::is_mpi));
        let torch = has(&["libtorch_cpu"]);
        let labelled = labelled || ucx == Some(true) || !devices.is_empty() || mpi || torch;
        let other_rdma = has(&["libnccl", "librccl"]);
        let is_all_ucx = ucx.is_none() || has(&["libuct_ib"]) && !other_rdma;
        Self {
            verbs: !is_all_ucx && has(&["libibverbs"]) && devices.iter().any(|name| has_known_provider(name, sysfs)),
            ucx,
            mpi,
            torch,
            gpu_runtime: code.as_ref().is_some_and(|code| code.has(|library| library.kind == Kind::Gpu)),
            other_rdma,
            bridge_loaded,
            bridge,
            devices,
            only_inherits: labelled && only_inherits(pid, thread, &open),
            labels: labelled.then(|| labels_of(thread, sysfs, job_variables)),
        }
    }

    /// The size of the parallel job that it may be a rank of. A rank's helpers inherit all that this goes by.
    pub fn job_size(&self) -> Option<JobSize> {
        let labels = self.labels.as_ref().filter(|labels| labels.rank.is_some())?;
        let size = labels.torch_size.filter(|_| self.torch).or(labels.mpi_size.filter(|_| self.mpi));
        size.filter(|size| size.all > 1)
    }

    pub fn may_be_reported(&self) -> bool {
        self.uses_rdma() || self.job_size().is_some()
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

pub(super) fn labels_of(thread: Pid, sysfs: &Path, job_variables: &[String]) -> Labels {
    let cgroups = fs::read_to_string(format!("/proc/{thread}/cgroup")).unwrap_or_default();
    let environment = environment(thread).unwrap_or_default();
    Labels::of(&Environment(&environment), slurm_cgroup::job_of(&cgroups, sysfs), job_variables)
}

/// A descriptor of an RDMA device.
struct OpenDevice {
    descriptor: u32,
    /// Its name in `/dev/infiniband`.
    file: String,
}

fn open_devices(thread: Pid, sysfs: &Path) -> Vec<OpenDevice> {
    if !sysfs.join("class/infiniband").exists() && !Path::new("/dev/infiniband").exists() {
        return Vec::new();
    }
    let descriptors = numbered(format!("/proc/{thread}/fd"), MOST_DESCRIPTORS).unwrap_or_default();
    let open = |descriptor| Some(OpenDevice { descriptor, file: device_file(thread, descriptor)? });
    descriptors.into_iter().filter_map(open).collect()
}

fn device_file(thread: Pid, descriptor: u32) -> Option<String> {
    let target = fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()?;
    let file = target.to_str()?.strip_prefix("/dev/infiniband/")?;
    (file.starts_with("uverbs") && !file.contains('/')).then(|| file.to_owned())
}

fn device_names(open: &[OpenDevice], sysfs: &Path) -> Vec<String> {
    let files: BTreeSet<_> = open.iter().map(|device| &device.file).collect();
    let name = |file: &String| {
        let name = fs::read_to_string(sysfs.join("class/infiniband_verbs").join(file).join("ibdev"));
        name.map_or_else(|_| file.clone(), |name| name.trim().to_owned())
    };
    files.into_iter().map(name).collect()
}

/// Whether it is an mlx5 device, or a software one on top of a network interface.
fn has_known_provider(device: &str, sysfs: &Path) -> bool {
    let dir = sysfs.join("class/infiniband").join(device);
    let driver = fs::read_link(dir.join("device/driver")).unwrap_or_default();
    driver.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"mlx5_core"))
        || dir.join("parent").exists()
}

fn only_inherits(pid: Pid, thread: Pid, open: &[OpenDevice]) -> bool {
    let Some(stat) = Stat::read(pid).filter(Stat::is_fork) else { return false };
    let parent = live_thread(Pid(stat.parent));
    open.iter().all(|device| {
        // Where the kernel will not compare them, the same device under the same number was most likely inherited.
        is_same_open_file(thread, parent, device.descriptor)
            .unwrap_or_else(|_| device_file(parent, device.descriptor).as_ref() == Some(&device.file))
    })
}

/// Whether a descriptor of two processes goes back to one call of `open`.
#[allow(unsafe_code)]
fn is_same_open_file(one: Pid, other: Pid, descriptor: u32) -> io::Result<bool> {
    const KCMP_FILE: libc::c_long = 0;

    let [one, other, descriptor] = [one.0, other.0, descriptor].map(|number| number as libc::c_long);
    // SAFETY: with KCMP_FILE, kcmp takes only numbers, and touches no memory of ours.
    match unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_FILE, descriptor, descriptor) } {
        -1 => Err(io::Error::last_os_error()),
        order => Ok(order == 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_has_let_go_of_its_memory_is_exiting_and_has_no_details() {
        let mut cat = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let pid = Pid(cat.id());
        let details = || Details::read(pid, Path::new("/nonexistent"), &[], true);
        assert!(!is_exiting(pid));
        drop(cat.stdin.take());
        let exit = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&cat)), exit).unwrap();
        assert!(is_exiting(pid));
        assert_eq!(details(), None);
        cat.wait().unwrap();
    }
}
