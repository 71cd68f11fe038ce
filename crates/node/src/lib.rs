//! The node: its processes, mounts, ports and the kernel's QPs. These calls can block, so readers make them.

pub mod activity;
pub mod calls;
pub mod discovery;
pub mod exits;
pub mod kernel_log;
pub mod libraries;
pub mod mountinfo;
pub mod netlink;
mod perf;
pub mod ports;
pub mod proc;
mod sysfs;
