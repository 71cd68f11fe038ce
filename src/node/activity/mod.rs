//! What a process is doing, seen without stopping or tracing it. `docs/activity.md` has the rules.

mod asleep;
mod descriptors;
mod file_wait;
mod frozen;
mod io;
mod memory;
mod pulse;
mod sampler;
mod stack;
mod survey;
mod tally;
#[cfg(test)]
mod tests;
mod verdict;

use std::io::ErrorKind;

pub use self::frozen::is_frozen;
use self::io::Totals;
use self::memory::Memory;
pub use self::sampler::try_perf;
use self::survey::Survey;
use crate::report::Activity;
use crate::units::Pid;
use crate::watch::readings::ActivityReading;

/// Watches the process for 200 ms, and for up to a second while a thread that runs has given few samples.
pub fn observe(pid: Pid) -> ActivityReading {
    // A tracer such as strace stops its process only for moments.
    let held_throughout = |look| {
        std::thread::sleep(std::time::Duration::from_millis(look));
        is_frozen(pid)
    };
    if let Some(holder) = frozen::holder(pid).filter(|_| (1..6).all(held_throughout)) {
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
    let mut survey = Survey::new(pid)?;
    let mut memory = Memory::recall(pid, survey.threads.first().ok_or(ErrorKind::NotFound)?.task)?;
    let before = memory.io.filter(Totals::is_recent).or_else(|| Totals::read(pid, &survey.helpers));
    survey.run(&mut memory.code);
    memory.io = Totals::read(pid, &survey.helpers);
    let rate = memory.io.zip(before).and_then(|(now, before)| now.rate_since(&before));
    let reading = verdict::judge(pid, &survey, &memory.code.map, rate);
    memory.keep(pid);
    Ok(reading)
}

fn unknown(detail: String) -> ActivityReading {
    ActivityReading { activity: Activity::Unknown, works: false, gpu: false, library: None, detail }
}
