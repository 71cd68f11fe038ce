//! Which call a rank is inside, and whether it returns. `docs/stacks.md` has the method.
//!
//! This half samples threads and sets breakpoints, which can take privileges. An [`Unwinder`] does the half that
//! reads the job's files, as the job's user.

mod copying;
mod return_watch;
pub mod sample;

use serde::{Deserialize, Serialize};

use self::return_watch::ReturnWatch;
pub use self::return_watch::try_breakpoints;
use self::sample::Sample;
use crate::perf;
use crate::proc::{self, Task};
use model::readings::{CallReading, CallSign};
use model::report::{CallKind, Position};
use model::units::Pid;

/// Of a deeper stack, the outer frames are left out.
pub const DEEPEST_STACK: usize = 512;
const MOST_THREADS: usize = 64;
const MOST_WATCHES: usize = 8;
/// A rank that is between calls, or in one that returns at once, is sampled up to so many times.
const MOST_ROUNDS: usize = 6;
const ONLY_X86: &str = "stacks are read only on x86-64";

/// What a thread's stack shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unwound {
    /// Without lines.
    pub position: Position,
    /// Where each frame is in the code, innermost first.
    pub addresses: Vec<u64>,
    pub returns_to: Option<ReturnAddress>,
}

impl Unwound {
    pub fn within_limits(mut self) -> Self {
        self.addresses.truncate(DEEPEST_STACK);
        self.addresses.shrink_to_fit();
        Self { position: self.position.within_limits(), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReturnAddress {
    pub address: u64,
    /// Its place on the stack.
    pub stored_at: u64,
}

/// An error has the reason, and the remedy if there is one.
pub trait Unwinder {
    /// Gives one result for each sample.
    fn unwind(&mut self, samples: Vec<Sample>) -> Result<Vec<Unwound>, String>;
    fn add_lines(&mut self, task: Task, unwound: &Unwound) -> Result<Position, String>;
}

/// A rank whose calls are being watched.
pub struct WatchedRank {
    /// The thread that stands for the rank, and its stack.
    task: Task,
    unwound: Unwound,
    watches: Vec<ReturnWatch>,
}

/// Finds the calls that the rank's threads are inside, and begins to watch them.
pub fn locate(pid: Pid, unwinder: &mut impl Unwinder) -> Result<(WatchedRank, CallReading), String> {
    let mut rank = WatchedRank::start(calls_of(pid, unwinder)?);
    let mut sign = CallSign::NoCall;
    for _ in 1..MOST_ROUNDS {
        // A call may have returned before its breakpoint was set, so it has to be seen again afterwards.
        let calls = calls_of(pid, unwinder)?;
        sign = match rank.returns() {
            CallSign::NoReturn if !rank.watches_all_of(&calls) => CallSign::NoCall,
            sign => sign,
        };
        match sign {
            CallSign::Returned(kind) if kind.return_is_progress() => break,
            CallSign::NoReturn | CallSign::Unwatched(_) if rank.watches_all_of(&calls) => break,
            _ if calls[0].1.position.kind == CallKind::Running && !rank.watches.is_empty() => {}
            _ => {
                rank.watches.clear();
                (rank, sign) = (WatchedRank::start(calls), CallSign::NoCall);
            }
        }
    }
    let reading = CallReading { is_new: true, position: Some(rank.unwound.position.clone()), sign };
    Ok((rank, reading))
}

impl WatchedRank {
    /// `calls` is not empty, and its first stands for the rank.
    fn start(calls: Vec<(Task, Unwound)>) -> Self {
        let watches = watchable(&calls).map(|(task, call)| ReturnWatch::start(*task, call)).collect();
        let (task, unwound) = calls[0].clone();
        Self { task, unwound, watches }
    }

    fn watches_all_of(&self, calls: &[(Task, Unwound)]) -> bool {
        let mut pairs = self.watches.iter().zip(watchable(calls));
        self.watches.len() == watchable(calls).count() && pairs.all(|(watch, (task, call))| watch.is_for(*task, call))
    }

    fn returns(&mut self) -> CallSign {
        let outcomes: Vec<_> = self.watches.iter_mut().map(|watch| (watch.kind, watch.has_returned())).collect();
        let returned = outcomes.iter().filter(|(_, outcome)| *outcome == Ok(true)).map(|(kind, _)| *kind).min();
        match (returned, outcomes.into_iter().find_map(|(_, outcome)| outcome.err())) {
            (Some(kind), _) => CallSign::Returned(kind),
            (None, Some(why)) => CallSign::Unwatched(why),
            (None, None) if self.watches.is_empty() => CallSign::NoCall,
            (None, None) => CallSign::NoReturn,
        }
    }

    pub fn check(&mut self, with_lines: bool, unwinder: &mut impl Unwinder) -> CallReading {
        let is_copying = |watch: &ReturnWatch| watch.may_be_copying() && copying::is_copying(watch.task);
        let sign = match self.returns() {
            CallSign::NoReturn if self.watches.iter().any(is_copying) => CallSign::Copying,
            sign => sign,
        };
        let has_moved_on = matches!(sign, CallSign::Returned(kind) if kind.return_is_progress());
        // A damaged file costs the lines, and not the names.
        let position = (with_lines && !has_moved_on)
            .then(|| unwinder.add_lines(self.task, &self.unwound).unwrap_or_else(|_| self.unwound.position.clone()));
        CallReading { is_new: false, position, sign }
    }
}

fn watchable(calls: &[(Task, Unwound)]) -> impl Iterator<Item = &(Task, Unwound)> {
    calls.iter().filter(|(_, call)| call.position.kind != CallKind::Running).take(MOST_WATCHES)
}

/// The threads that say where the rank is. The first stands for it.
fn calls_of(pid: Pid, unwinder: &mut impl Unwinder) -> Result<Vec<(Task, Unwound)>, String> {
    if !cfg!(target_arch = "x86_64") {
        return Err(ONLY_X86.into());
    }
    let main = Task { pid, tid: sys::live_thread(pid).0 };
    let mut samples = vec![sample::take(main)?];
    let others = proc::numbered(format!("/proc/{pid}/task"), MOST_THREADS).unwrap_or_default();
    let others = others.into_iter().filter(|tid| *tid != main.tid).map(|tid| Task { pid, tid });
    samples.extend(others.filter(|task| task.state() != Some('Z')).filter_map(|task| sample::take(task).ok()));
    let tasks: Vec<_> = samples.iter().map(|sample| Task { pid, tid: sample.tid }).collect();
    let mut threads = tasks.into_iter().zip(unwinder.unwind(samples)?);
    let main = threads.next().ok_or("its stack could not be unwound")?;
    let mut calls: Vec<_> = threads.filter(|(_, call)| is_call_of_program(&call.position)).collect();
    // A main thread that waits may wait for the others, and they then say where the rank is.
    let waits = main.1.position.kind == CallKind::Wait;
    calls.retain(|(_, call)| waits || call.position.kind.return_is_progress());
    calls.sort_by_key(|(_, call)| call.position.kind);
    calls.insert(if waits { calls.len() } else { 0 }, main);
    Ok(calls)
}

/// Libraries keep threads of their own, which wait or poll whatever the program does.
fn is_call_of_program(position: &Position) -> bool {
    let is_mpi = position.call.as_deref().is_some_and(|call| call.starts_with("MPI_"));
    !position.frames.is_empty() && (is_mpi || matches!(position.kind, CallKind::Gpu | CallKind::Sleep))
}

fn refusal(error: &std::io::Error) -> String {
    if error.raw_os_error() == Some(libc::ESRCH) {
        return "it has exited".into();
    }
    let (reason, remedy) = perf::refusal(error);
    format!("{reason}: {remedy}")
}
