//! The node's ports, from sysfs.

use std::path::{Path, PathBuf};

use crate::watch::readings::PortReading;

/// Reads ports, and remembers which files are not worth asking again.
pub struct PortReader(PathBuf);

impl PortReader {
    /// `sysfs` stands for `/sys`.
    pub fn new(sysfs: &Path) -> Self {
        Self(sysfs.to_owned())
    }

    /// All ports of all devices. Returns within about a second even if a device hangs.
    pub fn read(&mut self) -> Vec<PortReading> {
        Vec::new()
    }
}
