//! What all of qpwatch's perf events share.

use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use perf_event::events::{Event, Software};
use perf_event::{Builder, Counter};

const PERF_EVENT_IOC_REFRESH: u32 = 0x2402;

/// An event that is off, and that sees only one thread's time in user space. Thread 0 is the caller.
pub fn on_thread(event: impl Event, tid: u32) -> Builder<'static> {
    // With the node's first event and after its last, the kernel patches itself, which interrupts every core.
    // One idle event that stays open spares the job that.
    static IDLE_EVENT: OnceLock<Option<Counter>> = OnceLock::new();
    IDLE_EVENT.get_or_init(|| Builder::new(Software::DUMMY).build().ok());

    let mut builder = Builder::new(event);
    builder.observe_pid(tid as i32).exclude_kernel(true).exclude_hv(true).enabled(false);
    builder
}

/// Lets the event fire this many more times. The kernel then turns it off, so a stopped reader costs the job nothing.
pub fn allow(event: &impl AsRawFd, times: usize) -> std::io::Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: this request takes a number, not a pointer.
    let outcome = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_REFRESH as _, times) };
    if outcome < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Why perf refused, and what would mend it.
pub fn refusal(error: &std::io::Error) -> (String, &'static str) {
    let paranoia = crate::proc::read("/proc/sys/kernel/perf_event_paranoid").ok();
    let paranoia = paranoia.and_then(|level| level.trim().parse::<i32>().ok());
    match (error.raw_os_error(), paranoia) {
        (Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM), _) => {
            (format!("no perf event could be opened ({error})"), "raise the limits of open files and locked memory")
        }
        (_, None) => ("this kernel has no perf events".into(), "use a kernel with CONFIG_PERF_EVENTS"),
        (Some(libc::EACCES), Some(level @ 3..)) => (
            format!("perf events are forbidden (kernel.perf_event_paranoid is {level})"),
            "run qpwatch as root, or `sysctl kernel.perf_event_paranoid=2`",
        ),
        _ => (
            format!("perf events are forbidden ({error})"),
            "run qpwatch as root, and allow perf_event_open in its container or seccomp filter",
        ),
    }
}
