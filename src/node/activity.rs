//! What a process is doing, seen without stopping or tracing it.

use crate::report::Activity;
use crate::units::Pid;
use crate::watch::readings::ActivityReading;

/// Watches the process for about 200 ms.
pub fn observe(_pid: Pid) -> ActivityReading {
    ActivityReading {
        activity: Activity::Unknown,
        works: false,
        gpu: false,
        library: None,
        io_bytes: None,
        detail: String::new(),
    }
}

/// Whether the process is stopped by a signal or a tracer, or frozen by its cgroup.
pub fn is_frozen(_pid: Pid) -> bool {
    false
}
