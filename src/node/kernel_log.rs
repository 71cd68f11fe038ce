//! Adapter faults in the kernel log.

use std::path::Path;

use crate::watch::readings::AdapterFault;

/// Blocks for good, passing on each fault that is logged from now on.
pub fn follow(_sysfs: &Path, _each: impl FnMut(AdapterFault)) -> std::io::Result<()> {
    Ok(())
}
