//! A thread's registers and the top of its stack, taken without stopping it.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use perf_event::SampleFlag;
use perf_event::data::Record;
use perf_event::events::Software;
use serde::{Deserialize, Serialize};

use crate::perf;
use crate::proc::Task;

/// By their numbers in DWARF for x86-64.
pub type Registers = [Option<u64>; 17];
pub const FRAME_POINTER: usize = 6;
pub const STACK_POINTER: usize = 7;
pub const PROGRAM_COUNTER: usize = 16;

/// Perf's bits for the general registers and the program counter, and DWARF's number for each in that order.
pub const PERF_REGISTERS: u64 = 0xff_01ff;
const DWARF_NUMBERS: [usize; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];

const STACK_BYTES: usize = 32 << 10;
const RING_BYTES: usize = 2 * STACK_BYTES;
/// Of the thread's CPU time. Not a round number, so that it keeps time with no loop.
const PERIOD: Duration = Duration::from_micros(97);
/// On a crowded node a thread can wait long for its turn.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub tid: u32,
    /// The kernel shows only the stack pointer and the program counter of a thread that does not run.
    pub registers: Registers,
    /// From the stack pointer up.
    #[serde(with = "serde_bytes")]
    pub stack: Vec<u8>,
    pub system_call: Option<SystemCall>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SystemCall {
    /// Only time can end it.
    Timer,
    Other,
}

/// The error has the reason and the remedy.
pub fn take(task: Task) -> Result<Sample, String> {
    let (begun, mut ring) = (Instant::now(), None);
    while begun.elapsed() < LONGEST_WAIT {
        match task.read("syscall") {
            Ok(line) => {
                // Its stack belongs to this call only if it is still in it afterwards.
                let is_unchanged = |_: &Sample| task.read("syscall").is_ok_and(|again| again == line);
                if let Some(sample) = at_rest(task, &line).filter(is_unchanged) {
                    return Ok(sample);
                }
            }
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err("it has exited".into()),
            Err(_) if task.state() == Some('R') => {}
            Err(_) => {
                let remedy = "run qpwatch as root, or `sysctl kernel.yama.ptrace_scope=0`";
                return Err(format!("the stack of a sleeping thread may not be read: {remedy}"));
            }
        }
        let ring = match &mut ring {
            Some(ring) => ring,
            None => ring.insert(open_ring(task).map_err(|error| super::refusal(&error))?),
        };
        std::thread::sleep(Duration::from_millis(1));
        if let Some(sample) = running(task, ring) {
            return Ok(sample);
        }
    }
    Err("a thread gave no sample: it runs in the kernel, or the node is overloaded".into())
}

/// The line is `running`, or else the call's number, its arguments, the stack pointer and the program counter.
/// A thread that was stopped outside any call has the number -1, and no arguments.
fn at_rest(task: Task, line: &str) -> Option<Sample> {
    let (number, rest) = line.split_once(' ')?;
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let words: Vec<_> = rest.split_whitespace().map_while(hex).collect();
    let (arguments, &[stack_pointer, program_counter]) = words.split_last_chunk()?;
    let mut registers = Registers::default();
    (registers[STACK_POINTER], registers[PROGRAM_COUNTER]) = (Some(stack_pointer), Some(program_counter));
    let system_call = match (number.parse().ok()?, arguments) {
        (..0, _) => None,
        (libc::SYS_nanosleep | libc::SYS_clock_nanosleep, _) | (libc::SYS_pselect6, [0, ..]) => Some(SystemCall::Timer),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_select, [0, ..]) | (libc::SYS_poll, [_, 0, ..]) => Some(SystemCall::Timer),
        _ => Some(SystemCall::Other),
    };
    Some(Sample { tid: task.tid, registers, stack: task.peek(stack_pointer, STACK_BYTES), system_call })
}

fn open_ring(task: Task) -> std::io::Result<perf_event::Sampler> {
    let mut builder = perf::on_thread(Software::CPU_CLOCK, task.tid);
    builder.sample(SampleFlag::REGS_USER | SampleFlag::STACK_USER).sample_period(PERIOD.as_nanos() as u64);
    let ring = builder.sample_regs_user(PERF_REGISTERS).sample_stack_user(STACK_BYTES as u32).build()?;
    let ring = ring.sampled(RING_BYTES)?;
    perf::allow(&ring, 1)?;
    Ok(ring)
}

fn running(task: Task, ring: &mut perf_event::Sampler) -> Option<Sample> {
    let record = ring.next_record()?;
    let Record::Sample(sample) = record.parse_record().ok()? else { return None };
    let registers = registers_of(&sample)?;
    Some(Sample { tid: task.tid, registers, stack: sample.stack_user()?.to_vec(), system_call: None })
}

pub fn registers_of(sample: &perf_event::data::Sample) -> Option<Registers> {
    let mut registers = Registers::default();
    for (number, value) in DWARF_NUMBERS.into_iter().zip(sample.regs_user()?.regs.iter()) {
        registers[number] = Some(*value);
    }
    Some(registers)
}
