//! From each thread's samples and state to one activity for the process.

use std::sync::Arc;

use super::descriptors::Descriptors;
use super::thread_profile::{MAX_THREADS, Thread, ThreadProfile};
use super::{asleep, origin};
use crate::libraries::{CodeMap, Kind, Library};
use crate::perf;
use model::readings::ActivityReading;
use model::report::Activity;
use model::units::Pid;
use sys::live_thread;

/// A thread with this many ticks and hardly a sample works inside the kernel.
const TICKS_IN_KERNEL: u32 = 1000;

/// Of these, the greatest that any thread shows is the process's activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doing {
    Sleeping,
    /// The kernel does not show which.
    AsleepOrBlocked,
    Blocked,
    Gpu,
    Computing,
    Io,
    /// It may be polling, so no lesser answer is safe.
    Undecided,
    Polling,
}

/// What one thread shows.
pub struct Sign {
    pub doing: Doing,
    pub library: Option<Arc<Library>>,
    /// Follows the thread's name.
    pub words: String,
    pub works: bool,
    pub gpu: bool,
}

impl Sign {
    pub fn new(doing: Doing, library: Option<Arc<Library>>, words: impl Into<String>) -> Self {
        let (works, gpu) = (matches!(doing, Doing::Computing | Doing::Io), doing == Doing::Gpu);
        Self { doing, library, words: words.into(), works, gpu }
    }
}

/// What the process's counters have shown since an earlier moment.
#[derive(Default)]
pub struct Growth {
    /// In bytes a second, if it moves file data.
    pub io_rate: Option<f64>,
    pub children_work: bool,
}

pub fn judge(pid: Pid, profile: &ThreadProfile, map: &CodeMap, growth: Growth) -> ActivityReading {
    let Growth { io_rate, children_work } = growth;
    let mut descriptors = Descriptors::new(live_thread(pid));
    // Where only one thread runs, the I/O is that thread's, and explains it without any sample.
    let explained = io_rate.is_some() && profile.threads.iter().filter(|thread| thread.runs()).count() == 1;
    let mut signs = Vec::new();
    for thread in &profile.threads {
        let awake = awake(thread, map, explained);
        let at_rest = match thread.state {
            _ if thread.busy => None,
            'D' | 'I' if thread.first_state == thread.state => Some(asleep::blocked(thread.task)),
            _ => Some(asleep::sign(thread.task, map, &mut descriptors)),
        };
        signs.extend(awake.into_iter().chain(at_rest).map(|sign| (Some(thread), sign)));
    }
    let moves = |rate: f64| Sign::new(Doing::Io, None, format!("reads or writes {:.1} MB/s", rate / 1e6));
    signs.extend(io_rate.map(|rate| (None, moves(rate))));
    signs.extend(children_work.then(|| (None, Sign::new(Doing::Computing, None, "has a child that works"))));
    if profile.cut_off {
        signs.push((
            None,
            Sign::new(Doing::Undecided, None, format!("has more than the limit of {MAX_THREADS} threads")),
        ));
    }

    let rank = |(thread, sign): &&(Option<&Thread>, Sign)| {
        let in_ucx = sign.doing == Doing::Polling && sign.library.as_ref().is_some_and(|library| library.is_ucx());
        (sign.doing, in_ucx, thread.is_some_and(|thread| thread.task.is_main()))
    };
    let Some((thread, sign)) = signs.iter().max_by_key(rank) else { return super::unknown("it has exited".into()) };
    let subject = match thread {
        Some(thread) if !thread.task.is_main() => format!("thread {} ({})", thread.task.tid, thread.name),
        Some(_) => "its main thread".into(),
        None => "it".into(),
    };
    let activity = match sign.doing {
        Doing::Sleeping => Activity::Sleeping,
        Doing::Blocked => Activity::Blocked,
        Doing::Gpu => Activity::Gpu,
        Doing::Computing => Activity::Computing,
        Doing::Io => Activity::Io,
        Doing::Undecided | Doing::AsleepOrBlocked => Activity::Unknown,
        Doing::Polling => Activity::Polling,
    };
    let working: Vec<_> = signs.iter().filter(|(_, sign)| sign.works).collect();
    let is_in_kernel = |(thread, _): &&(Option<&Thread>, Sign)| thread.is_some_and(runs_mostly_in_kernel);
    ActivityReading {
        works: !working.is_empty(),
        works_only_in_kernel: !working.is_empty() && working.iter().all(is_in_kernel),
        spins: working.iter().any(|(_, sign)| sign.doing == Doing::Polling),
        gpu: signs.iter().any(|(_, sign)| sign.gpu),
        library: sign.library.as_ref().and_then(|library| library.name.clone()),
        ..ActivityReading::new(activity, format!("{subject} {}", sign.words))
    }
}

/// Ticks that find a thread in the kernel give no sample.
fn runs_mostly_in_kernel(thread: &Thread) -> bool {
    let is_seen_in_program = thread.counts.top(|library| library.kind == Kind::Application).is_some();
    !is_seen_in_program && thread.counts.total() * 10 < thread.ticks * 7
}

/// What the thread does while it has the CPU, if that matters.
fn awake(thread: &Thread, map: &CodeMap, explained: bool) -> Option<Sign> {
    let counts = &thread.counts;
    let in_gpu = |library: &Library| library.kind == Kind::Gpu;
    if thread.polls() {
        let library = counts.top(Library::is_ucx).or(counts.top(Library::communicates));
        let manner = if thread.busy { "polls" } else { "polls between naps" };
        let words = format!("{manner}: {} in communication libraries", counts.share(Library::communicates));
        let (works, gpu) = (thread.busy && counts.mostly_works(), counts.is_mostly(Kind::Gpu));
        return Some(Sign { works, gpu, ..Sign::new(Doing::Polling, library, words) });
    }
    if counts.is_mostly(Kind::Gpu) {
        let is_its_own = origin::library_of(thread.task, map).is_some_and(|origin| in_gpu(&origin));
        let words = format!("spins in a GPU runtime: {}", counts.share(in_gpu));
        return (thread.busy && !is_its_own).then(|| Sign::new(Doing::Gpu, counts.top(in_gpu), words));
    }
    let seen = counts.rules_out_polling() || thread.ticks >= TICKS_IN_KERNEL;
    if !seen && thread.runs() && !explained {
        let could_wait = map.has(|library| library.communicates() || in_gpu(library));
        let words = match &thread.refusal {
            _ if !could_wait => None,
            Some(error) => Some(perf::refusal(error)).map(|(reason, remedy)| format!("runs, but {reason}: {remedy}")),
            None => thread.busy.then(|| "gave too few samples to tell: is the node overloaded?".into()),
        };
        if let Some(words) = words {
            return Some(Sign::new(Doing::Undecided, None, words));
        }
    }
    if !thread.busy {
        return None;
    }
    if counts.is_mostly(Kind::Barrier) {
        return Some(Sign::new(Doing::Sleeping, counts.top(|code| code.kind == Kind::Barrier), "idles at a barrier"));
    }
    let words = format!("computes: {} in communication libraries", counts.share(Library::communicates));
    Some(Sign::new(Doing::Computing, counts.top(|library| library.kind == Kind::Application), words))
}
