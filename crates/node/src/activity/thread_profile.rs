//! Watches a process's threads for a while, and samples those that run.

use std::time::{Duration, Instant};

use super::cache::Code;
use super::sample_counts::SampleCounts;
use super::sampler::Sampler;
use crate::libraries::Library;
use crate::proc::{self, Task, Usage};
use model::units::Pid;

pub const MAX_THREADS: usize = 1024;
/// Each takes a descriptor and two pages. The other threads get their turn in a later step.
const MAX_SAMPLERS: usize = 64;

/// The first step finds the threads that nap, and the second is the last unless samples are few.
const STEPS: [Duration; 6] = [Duration::from_millis(40), Duration::from_millis(160), STEP, STEP, STEP, STEP];
const STEP: Duration = Duration::from_millis(200);
/// Not a round number, so that it keeps time with no loop.
const LONGEST_PERIOD: Duration = Duration::from_micros(1999);
const SHORTEST_PERIOD: Duration = Duration::from_micros(10);
const SLOW_TURN: Duration = Duration::from_micros(150);

/// Threads that serve a library, and run or wait whatever the program does. Ours and `fuse` run when we read.
fn is_helper(name: &str) -> bool {
    let of_cuda = name.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(['-', '0']));
    of_cuda || matches!(name, "async" | "fuse" | "qpwatch-bridge")
}

pub struct Thread {
    pub task: Task,
    pub name: String,
    /// At the last look.
    pub state: char,
    pub first_state: char,
    pub counts: SampleCounts,
    /// Timer ticks while it was sampled, those that found it in the kernel included.
    pub ticks: u32,
    /// Why it could not be sampled.
    pub refusal: Option<std::io::Error>,
    usage: Usage,
    /// What it used in the last step.
    lately: Usage,
    /// The CPU time of its average turn, in the step in which that was least.
    shortest_turn: Duration,
    /// Set when it is first seen to run.
    start: Option<Start>,
    /// Whether it wants the CPU most of the time, however little it gets.
    pub busy: bool,
    sampler: Option<Sampler>,
}

struct Start {
    at: Instant,
    cpu: Duration,
    naps: u64,
}

pub struct ThreadProfile {
    pub threads: Vec<Thread>,
    pub helpers: Vec<Task>,
    /// There are more threads than the limit.
    pub cut_off: bool,
}

impl ThreadProfile {
    pub fn new(pid: Pid) -> std::io::Result<Self> {
        let tids = proc::numbered(format!("/proc/{pid}/task"), MAX_THREADS + 1)?;
        let mut profile = Self { threads: Vec::new(), helpers: Vec::new(), cut_off: tids.len() > MAX_THREADS };
        for task in tids.into_iter().take(MAX_THREADS).map(|tid| Task { pid, tid }) {
            match task.stat() {
                Some(stat) if !task.is_main() && is_helper(&stat.command) => profile.helpers.push(task),
                Some(stat) if stat.state != 'Z' => profile.threads.extend(Thread::new(task, stat)),
                _ => {}
            }
        }
        Ok(profile)
    }

    pub fn run(&mut self, code: &mut Code) {
        let mut last_step = Duration::ZERO;
        for (number, step) in STEPS.into_iter().enumerate() {
            // Once one thread is known to poll UCX, it no longer matters whether a napping one does.
            let polling =
                self.threads.iter().any(|thread| thread.polls() && thread.counts.top(Library::is_ucx).is_some());
            let wanted = |thread: &Thread| thread.runs() && !thread.counts.is_settled() && (thread.busy || !polling);
            let mut room = MAX_SAMPLERS;
            for thread in &mut self.threads {
                // Before the second step `busy` is not known, and a sampler that is there costs little.
                if room > 0 && (wanted(thread) || number < 2 && thread.runs()) {
                    thread.sample(thread.period(last_step, if number < 2 { 100 } else { 400 }));
                    room -= usize::from(thread.sampler.is_some());
                } else {
                    thread.sampler = None;
                }
            }
            if number >= 2 && room == MAX_SAMPLERS {
                break;
            }
            let began = Instant::now();
            std::thread::sleep(step);
            self.threads.retain_mut(|thread| thread.look(code, number > 0).is_some());
            last_step = began.elapsed();
        }
        self.threads.iter_mut().for_each(|thread| thread.sampler = None);
    }
}

impl Thread {
    fn new(task: Task, stat: proc::Stat) -> Option<Self> {
        Some(Self {
            task,
            name: stat.command,
            state: stat.state,
            first_state: stat.state,
            counts: SampleCounts::default(),
            ticks: 0,
            refusal: None,
            usage: task.usage()?,
            lately: Usage::default(),
            shortest_turn: Duration::MAX,
            start: None,
            busy: false,
            sampler: None,
        })
    }

    /// Whether it ran in the last step, or is waiting to.
    pub fn runs(&self) -> bool {
        self.state == 'R' || self.lately != Usage::default()
    }

    pub fn polls(&self) -> bool {
        self.counts.polls(self.busy)
    }

    /// The period that gives about so many ticks in a step, however small the thread's share of the CPU.
    fn period(&self, last_step: Duration, ticks: u32) -> Duration {
        let cpu = self.lately.cpu;
        if self.lately == Usage::default() {
            return LONGEST_PERIOD;
        }
        // Where even a short turn takes long, the CPU is emulated. Ticks are slow there too, and must not crowd it out.
        let floor = if self.shortest_turn > SLOW_TURN {
            self.shortest_turn.min(LONGEST_PERIOD / 2) / 4
        } else {
            SHORTEST_PERIOD
        };
        (cpu.mul_f64(STEP.div_duration_f64(last_step)) / ticks).max(floor).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
    }

    fn sample(&mut self, period: Duration) {
        self.start.get_or_insert_with(|| Start { at: Instant::now(), cpu: self.usage.cpu, naps: self.task.naps() });
        let fits = |old: &&mut Sampler| old.period <= period * 3 && period <= old.period * 3;
        if self.sampler.as_mut().filter(fits).is_none_or(|old| old.resume().is_err()) {
            (self.sampler, self.refusal) = match Sampler::attach(self.task.tid, period) {
                Ok(sampler) => (Some(sampler), None),
                // A thread that is ending is no sign that perf is forbidden.
                Err(error) => (None, Some(error).filter(|error| error.raw_os_error() != Some(libc::ESRCH))),
            };
        }
    }

    /// `None` if the thread has ended.
    fn look(&mut self, code: &mut Code, closely: bool) -> Option<()> {
        let usage = self.task.usage()?;
        self.lately = Usage {
            cpu: usage.cpu.saturating_sub(self.usage.cpu),
            turns: usage.turns.saturating_sub(self.usage.turns),
        };
        self.usage = usage;
        if self.lately.turns > 0 {
            self.shortest_turn = self.shortest_turn.min(self.lately.cpu.div_f64(self.lately.turns as f64));
        }
        if let Some(sampler) = &mut self.sampler {
            self.ticks += self.lately.cpu.div_duration_f64(sampler.period) as u32;
            for address in sampler.addresses() {
                code.at(address).inspect(|library| self.counts.add(library));
            }
        }
        if closely && self.runs() {
            self.state = self.task.state()?;
            self.busy = self.start.as_ref().is_some_and(|start| self.is_busy_since(start));
        }
        Some(())
    }

    /// On a crowded node a busy thread gets little CPU, but it still seldom gives it up.
    fn is_busy_since(&self, start: &Start) -> bool {
        let cpu = self.usage.cpu.saturating_sub(start.cpu);
        let share = cpu.div_duration_f64(start.at.elapsed());
        share >= 0.6
            || match self.task.naps().saturating_sub(start.naps) {
                0 => self.state == 'R',
                naps => share >= 0.03 && cpu.div_f64(naps as f64) >= Duration::from_millis(2),
            }
    }
}
