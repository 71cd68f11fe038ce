//! What a process is doing, seen without stopping or tracing it. `docs/activity.md` has the rules.

mod asleep;
mod cache;
mod children;
mod descriptors;
mod file_wait;
mod frozen;
mod io;
mod origin;
mod proc_fd_cache;
mod sample_counts;
mod sampler;
mod tcp;
#[cfg(test)]
mod tests;
mod thread_profile;
mod verdict;

use std::io::ErrorKind;

use self::cache::CacheEntry;
pub use self::children::set_reported;
pub use self::frozen::is_frozen;
use self::io::Totals;
pub use self::sampler::try_perf;
use self::tcp::TcpTotals;
use self::thread_profile::ThreadProfile;
use self::verdict::Growth;
use crate::proc::{self, Task};
use model::readings::ActivityReading;
use model::report::Activity;
use model::units::Pid;

/// Watches the process for 200 ms, and for up to a second while a thread that runs has given few samples.
pub fn observe(pid: Pid) -> ActivityReading {
    // A tracer such as strace stops its process only for moments.
    let held_throughout = |look| {
        std::thread::sleep(std::time::Duration::from_millis(look));
        is_frozen(pid)
    };
    if let Some(holder) = frozen::freeze_reason(pid).filter(|_| (1..6).all(held_throughout)) {
        return ActivityReading::new(Activity::Stopped, format!("it is {holder}"));
    }
    watch(pid).unwrap_or_else(|error| {
        unknown(match error.kind() {
            ErrorKind::PermissionDenied => "its memory map may not be read: run qpwatch as root".into(),
            ErrorKind::NotFound => "it has exited".into(),
            _ => format!("/proc/{pid} cannot be read: {error}"),
        })
    })
}

/// Stands in for a reading that does not come back.
pub fn unanswered() -> ActivityReading {
    ActivityReading::new(Activity::Blocked, "its files in /proc do not answer".into())
}

fn watch(pid: Pid) -> std::io::Result<ActivityReading> {
    let mut profile = ThreadProfile::new(pid)?;
    let mut cached = CacheEntry::take(pid, profile.threads.first().ok_or(ErrorKind::NotFound)?.task)?;
    let before = cached.io.filter(Totals::is_recent).or_else(|| Totals::read(pid, &profile.helpers));
    let tcp_before = cached.tcp.take().unwrap_or_else(|| TcpTotals::read(pid));
    profile.run(&mut cached.code);
    cached.io = Totals::read(pid, &profile.helpers);
    let growth = cached.io.zip(before).map(|(now, before)| Growth {
        io_rate: now.rate_since(&before),
        children_work: now.have_children_worked_since(&before),
    });
    let reading = ActivityReading {
        moves_tcp: cached.tcp.insert(TcpTotals::read(pid)).has_moved_since(&tcp_before),
        traced: is_traced(pid),
        ..verdict::judge(pid, &profile, &cached.code.map, growth.unwrap_or_default())
    };
    cached.keep(pid);
    Ok(reading)
}

fn is_traced(pid: Pid) -> bool {
    Task::main(pid).read("status").is_ok_and(|status| proc::number(&status, "TracerPid:") > Some(0))
}

fn unknown(detail: String) -> ActivityReading {
    ActivityReading::new(Activity::Unknown, detail)
}
