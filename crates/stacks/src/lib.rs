//! From a thread's sample to its position: unwinding, symbols, lines and Python's frames.
//!
//! This reads a job's own files, which may be damaged or hostile. So it runs as the job's user, in a process that may
//! crash or be killed.

mod call_names;
mod elf;
mod frame_pointer;
mod mappings;
mod position;
mod python;
mod unwind;

use self::mappings::{ElfCache, Mappings};
use self::position::NativeFrame;
use model::report::Position;
use model::units::Pid;
use node::calls::sample::Sample;
use node::calls::{ReturnAddress, Unwound};
use node::proc::Task;

/// Keeps the files that it has opened, since a job's ranks all have the same.
#[derive(Default)]
pub struct Stacks {
    files: ElfCache,
}

impl Stacks {
    pub fn unwind(&mut self, pid: Pid, samples: &[Sample]) -> anyhow::Result<Vec<Unwound>> {
        let mut mappings = Mappings::read(pid, &mut self.files)?;
        let unwind = |sample: &Sample| {
            let steps = unwind::walk(Task { pid, tid: sample.tid }, sample, &mut mappings);
            let addresses: Vec<_> = steps.iter().map(|step| step.address).collect();
            let frames = NativeFrame::all(&addresses, &mut mappings);
            let (position, caller) = position::of(&frames, sample.system_call);
            let returns_to = caller.and_then(|caller| {
                let step = steps.get(caller)?;
                Some(ReturnAddress { address: step.address + 1, stored_at: step.stored_at? })
            });
            Unwound { position: position.within_limits(), addresses, returns_to }
        };
        Ok(samples.iter().map(unwind).collect())
    }

    pub fn add_lines(&mut self, task: Task, unwound: Unwound) -> anyhow::Result<Position> {
        let mut mappings = Mappings::read(task.pid, &mut self.files)?;
        let frames = NativeFrame::all(&unwound.addresses, &mut mappings);
        let position = python::position(task, &frames, &unwound.position).unwrap_or_else(|| {
            let frames = position::program_frames(&frames).flat_map(NativeFrame::with_lines).collect();
            Position { frames, ..unwound.position }
        });
        Ok(position.within_limits())
    }
}
