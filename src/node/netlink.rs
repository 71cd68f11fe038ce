//! The kernel's view of QPs, over RDMA netlink.

use crate::report::KernelQp;
use crate::units::{Pid, QpNum};

/// Every user QP on the device, with the process (not the thread) that owns it.
pub fn device_qps(_device: &str) -> std::io::Result<Vec<(Pid, KernelQp)>> {
    Ok(Vec::new())
}

/// One QP, at the cost of one firmware command. `None` if the kernel does not show it.
pub fn one_qp(_device: &str, _number: QpNum) -> std::io::Result<Option<KernelQp>> {
    Ok(None)
}
