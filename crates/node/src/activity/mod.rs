//! What a process is doing, seen without stopping or tracing it. `docs/activity.md` has the rules.

mod asleep;
mod cache;
mod descriptors;
mod file_wait;
mod frozen;
mod io;
mod proc_fd_cache;
mod sample_counts;
mod sampler;
mod stack;
#[cfg(test)]
mod tests;
mod thread_profile;
mod verdict;

use std::io::ErrorKind;

use self::cache::CacheEntry;
pub use self::frozen::is_frozen;
use self::io::Totals;
pub use self::sampler::try_perf;
use self::thread_profile::ThreadProfile;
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
        return ActivityReading { activity: Activity::Stopped, ..unknown(format!("it is {holder}")) };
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
    ActivityReading { activity: Activity::Blocked, ..unknown("its files in /proc do not answer".into()) }
}

fn watch(pid: Pid) -> std::io::Result<ActivityReading> {
    let mut profile = ThreadProfile::new(pid)?;
    let mut cached = CacheEntry::take(pid, profile.threads.first().ok_or(ErrorKind::NotFound)?.task)?;
    let before = cached.io.filter(Totals::is_recent).or_else(|| Totals::read(pid, &profile.helpers));
    profile.run(&mut cached.code);
    cached.io = Totals::read(pid, &profile.helpers);
    let rate = cached.io.zip(before).and_then(|(now, before)| now.rate_since(&before));
    let reading = verdict::judge(pid, &profile, &cached.code.map, rate);
    cached.keep(pid);
    Ok(reading)
}

fn unknown(detail: String) -> ActivityReading {
    ActivityReading { activity: Activity::Unknown, works: false, gpu: false, library: None, detail }
}
