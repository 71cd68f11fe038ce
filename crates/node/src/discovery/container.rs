//! Whether qpwatch itself runs in a container that hides the node's processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use model::report::Finding;

/// The kernel gives the host's pid namespace this inode, `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// A blind spot if the node has RDMA devices, and processes that use them may be out of sight.
pub fn blind_spot(sysfs: &Path) -> Option<Finding> {
    let is_contained = fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE);
    (is_contained && has_real_devices(sysfs)).then(|| {
        Finding::blind_spot(
            "qpwatch runs in a container with its own pid namespace, and cannot see the node's other processes".into(),
            "run it on the host, or share the host's pids (`hostPID: true`, `docker run --pid=host`)",
        )
    })
}

/// An imitated sysfs belongs to a simulated node, all of whose processes are in the namespace.
fn has_real_devices(sysfs: &Path) -> bool {
    let devices = sysfs.join("class/infiniband");
    let is_kernels = nix::sys::statfs::statfs(&devices)
        .is_ok_and(|filesystem| filesystem.filesystem_type() == nix::sys::statfs::SYSFS_MAGIC);
    is_kernels && fs::read_dir(&devices).is_ok_and(|mut entries| entries.next().is_some())
}
