//! Whether one thread's call has returned.
//!
//! A hardware breakpoint on the return address counts one hit and turns itself off. It sends no signal, and writes
//! nothing into the process.

use std::sync::LazyLock;

use perf_event::Counter;
use perf_event::events::Breakpoint;

use super::{ReturnAddress, Unwound};
use crate::perf;
use crate::proc::{Task, Usage};
use model::report::CallKind;

pub struct ReturnWatch {
    pub task: Task,
    pub kind: CallKind,
    target: Option<ReturnAddress>,
    /// Without one, there is only the knowledge that a thread which has not run is where it was.
    breakpoint: Result<Counter, String>,
    usage: Option<Usage>,
    has_returned_before: bool,
}

impl ReturnWatch {
    pub fn start(task: Task, call: &Unwound) -> Self {
        let breakpoint = match call.returns_to {
            Some(target) => try_breakpoints().and_then(|()| arm(task.tid, target.address)),
            None => Err("the caller of its call cannot be found".into()),
        };
        let (kind, target) = (call.position.kind, call.returns_to);
        Self { task, kind, target, breakpoint, usage: task.usage(), has_returned_before: false }
    }

    pub fn is_for(&self, task: Task, call: &Unwound) -> bool {
        (self.task.tid, self.kind, self.target) == (task.tid, call.position.kind, call.returns_to)
    }

    /// Whether the call has returned since this was last asked. The same address is then watched again.
    pub fn has_returned(&mut self) -> Result<bool, String> {
        let usage = self.task.usage();
        let hits = match &mut self.breakpoint {
            Ok(breakpoint) => breakpoint.read().map_err(|error| super::refusal(&error))?,
            Err(_) if usage == self.usage => return Ok(false),
            Err(why) => return Err(why.clone()),
        };
        let has_left = !self.has_returned_before && (usage.is_none() || self.is_frame_gone());
        if hits > 0 {
            // The old one must give up its debug register first.
            self.breakpoint = Err(String::new());
            self.breakpoint = arm(self.task.tid, self.target.map_or(0, |target| target.address));
        }
        self.has_returned_before |= hits > 0 || has_left;
        Ok(hits > 0 || has_left)
    }

    /// An exception or a `longjmp` leaves a call without passing its return address.
    fn is_frame_gone(&self) -> bool {
        self.target.is_some_and(|target| self.task.peek_word(target.stored_at).is_some_and(|it| it != target.address))
    }

    pub fn may_be_copying(&self) -> bool {
        self.kind.communicates() && !self.has_returned_before && self.task.state() == Some('R')
    }
}

fn arm(tid: u32, address: u64) -> Result<Counter, String> {
    let open = || {
        let breakpoint = perf::on_thread(Breakpoint::execute(address), tid).sample_period(1).build()?;
        perf::allow(&breakpoint, 1).map(|()| breakpoint)
    };
    open().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOSPC) => "a thread has no free debug register: detach its debugger".into(),
        _ => super::refusal(&error),
    })
}

/// Some hypervisors accept a breakpoint and never fire it, which would make every call look as if it hung.
pub fn try_breakpoints() -> Result<(), String> {
    #[inline(never)]
    fn probe() {
        std::hint::black_box(());
    }
    static FIRES: LazyLock<Result<(), String>> = LazyLock::new(|| {
        if !cfg!(target_arch = "x86_64") {
            return Err(super::ONLY_X86.into());
        }
        let probe = std::hint::black_box(probe as fn());
        let mut breakpoint = arm(0, probe as usize as u64)?;
        probe();
        match breakpoint.read() {
            Ok(1..) => Ok(()),
            _ => Err("hardware breakpoints do not fire here: have the hypervisor pass the debug registers on".into()),
        }
    });
    FIRES.clone()
}
