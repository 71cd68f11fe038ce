//! Walks a stack from frame to frame, by the tables in `.eh_frame`.

use gimli::{CfaRule, EvaluationResult, Location, Register, RegisterRule, UnwindContext, UnwindExpression, Value};

use crate::elf::{Elf, UnwindInfo};
use crate::frame_pointer;
use crate::mappings::Mappings;
use node::calls::DEEPEST_STACK;
use node::calls::sample::{FRAME_POINTER, PROGRAM_COUNTER, Registers, STACK_POINTER, Sample};
use node::proc::Task;

const MOST_OPERATIONS: u32 = 256;
/// The registers that a function must keep for its caller, on x86-64.
const CALLEE_SAVED: [usize; 6] = [3, FRAME_POINTER, 12, 13, 14, 15];

pub struct Step {
    /// Within the frame's present instruction. For a caller, that is one byte before the return address.
    pub address: u64,
    /// Where on the stack that return address is.
    pub stored_at: Option<u64>,
}

/// Innermost first. It ends early where there are no tables, and never guesses.
pub fn walk(task: Task, sample: &Sample, mappings: &mut Mappings) -> Vec<Step> {
    let (memory, mut registers) = (Memory { task, sample }, sample.registers);
    let mut next = registers[PROGRAM_COUNTER].map(|address| Step { address, stored_at: None });
    let (mut steps, mut context) = (Vec::new(), UnwindContext::new());
    while let Some(step) = next.take().filter(|_| steps.len() < DEEPEST_STACK) {
        let Some(place) = mappings.at(step.address) else { break };
        steps.push(step);
        let Some((elf, address)) = place.in_file else { break };
        let Some((caller, stored_at)) = caller(&elf, address, registers, &memory, &mut context) else { break };
        next = caller[PROGRAM_COUNTER].and_then(|to| Some(Step { address: to.checked_sub(1)?, stored_at }));
        registers = caller;
    }
    steps
}

struct Memory<'a> {
    task: Task,
    sample: &'a Sample,
}

impl Memory<'_> {
    /// Beyond the sample lie the outer frames, which hold still while the call lasts.
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.sample.registers[STACK_POINTER]?) as usize;
        let sampled = self.sample.stack.get(offset..).and_then(<[u8]>::first_chunk);
        sampled.copied().map(u64::from_ne_bytes).or_else(|| self.task.peek_word(address))
    }
}

/// The caller's registers, and where its program counter was stored.
fn caller(
    elf: &Elf,
    address: u64,
    mut registers: Registers,
    memory: &Memory,
    context: &mut UnwindContext<usize>,
) -> Option<(Registers, Option<u64>)> {
    let info = elf.unwind_info(address)?;
    let row = info.entry.unwind_info_for_address(&info.section, &info.bases, context, address).ok()?;
    let value = |registers: &Registers, register: Register| *registers.get(usize::from(register.0))?;
    let frame_address = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            if usize::from(register.0) == FRAME_POINTER && registers[FRAME_POINTER].is_none() {
                let offsets = row.registers().filter_map(|(_, rule)| match rule {
                    RegisterRule::Offset(offset) => Some(offset.unsigned_abs()),
                    _ => None,
                });
                let reserved = frame_pointer::reserved_bytes(elf.code_at(info.entry.initial_address())?)?;
                let frame_address = registers[STACK_POINTER]?.checked_add(reserved)?.checked_add(offsets.max()?)?;
                registers[FRAME_POINTER] = frame_address.checked_sub_signed(*offset);
            }
            value(&registers, *register)?.checked_add_signed(*offset)?
        }
        CfaRule::Expression(expression) => evaluate(&info, expression, None, &registers, memory)?,
    };

    let mut caller = Registers::default();
    CALLEE_SAVED.into_iter().for_each(|register| caller[register] = registers[register]);
    caller[STACK_POINTER] = Some(frame_address);
    let mut return_address_at = None;
    for (register, rule) in row.registers().filter(|(register, _)| usize::from(register.0) <= PROGRAM_COUNTER) {
        let stored_at = match rule {
            RegisterRule::Offset(offset) => frame_address.checked_add_signed(*offset),
            RegisterRule::Expression(expression) => {
                evaluate(&info, expression, Some(frame_address), &registers, memory)
            }
            _ => None,
        };
        caller[usize::from(register.0)] = match rule {
            RegisterRule::SameValue => value(&registers, *register),
            RegisterRule::Register(other) => value(&registers, *other),
            _ => stored_at.and_then(|address| memory.word(address)),
        };
        if usize::from(register.0) == PROGRAM_COUNTER {
            return_address_at = stored_at;
        }
    }
    Some((caller, return_address_at))
}

/// Signal handlers, PLT entries and frames with a realigned stack have such rules.
fn evaluate(
    info: &UnwindInfo,
    expression: &UnwindExpression<usize>,
    frame_address: Option<u64>,
    registers: &Registers,
    memory: &Memory,
) -> Option<u64> {
    let mut evaluation = expression.get(&info.section).ok()?.evaluation(info.entry.cie().encoding());
    evaluation.set_max_iterations(MOST_OPERATIONS);
    frame_address.inspect(|address| evaluation.set_initial_value(*address));
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, .. } => {
                evaluation.resume_with_memory(Value::Generic(memory.word(address)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic((*registers.get(usize::from(register.0))?)?))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
