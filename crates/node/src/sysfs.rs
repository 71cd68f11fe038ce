//! Which RDMA devices sysfs lists, and at which PCI addresses. Nothing here asks an adapter's firmware.

use std::path::{Path, PathBuf};

const MAX_DEVICES: usize = 256;

/// Drivers whose every function is an RDMA adapter.
pub const DRIVERS: &[&str] = &["mlx5_core", "mlx4_core", "hfi1", "ib_qib", "efa"];

/// The names of the node's RDMA devices.
pub fn devices(sysfs: &Path) -> Vec<String> {
    let mut names = entries(&sysfs.join("class/infiniband"));
    names.truncate(MAX_DEVICES);
    names
}

/// Whether it has the form of `0000:17:00.0`.
pub fn is_address(name: &str) -> bool {
    let parts: Vec<_> = name.split([':', '.']).collect();
    parts.len() == 4 && parts.iter().all(|part| u32::from_str_radix(part, 16).is_ok())
}

pub fn link_name(link: &Path) -> Option<String> {
    Some(std::fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}

pub fn parent_of(sysfs: &Path, device: &str) -> PathBuf {
    sysfs.join("class/infiniband").join(device).join("device")
}

pub fn address_of(sysfs: &Path, device: &str) -> Option<String> {
    link_name(&parent_of(sysfs, device)).filter(|name| is_address(name))
}

/// The names in a directory, sorted.
pub fn entries(dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map_while(Result::ok);
    let mut names: Vec<_> = entries.take(4096).filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
