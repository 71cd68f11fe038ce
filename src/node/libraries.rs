//! The libraries that a process has mapped.

use crate::units::Pid;

/// Whether the process has UCX mapped, under whatever file name.
pub fn runs_ucx(pid: Pid) -> std::io::Result<bool> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/maps"))?).contains("/libucs"))
}
