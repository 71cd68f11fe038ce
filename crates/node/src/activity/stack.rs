//! Who called a sleeping thread's system call, from the code addresses on its stack. Nothing else of it is kept.

use std::io::IoSliceMut;
use std::sync::Arc;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use crate::libraries::{CodeMap, Kind, Library};
use crate::proc::Task;

const NEAR_BYTES: usize = 2048;
const WHOLE_BYTES: usize = 16 << 10;
/// From the robust list's head to past the start routine, in glibc's thread descriptor.
const DESCRIPTOR_BYTES: usize = 1024;

/// At most `length` bytes: a read stops where the mapping ends.
pub fn peek(task: Task, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let remote = [RemoteIoVec { base: address as usize, len: length }];
    let read =
        process_vm_readv(nix::unistd::Pid::from_raw(task.tid as i32), &mut [IoSliceMut::new(&mut bytes)], &remote);
    bytes.truncate(read.unwrap_or(0));
    bytes
}

fn code_in(task: Task, map: &CodeMap, address: u64, length: usize) -> Vec<Arc<Library>> {
    let bytes = peek(task, address, length);
    let libraries = bytes.as_chunks().0.iter().filter_map(|word| map.at(u64::from_ne_bytes(*word)));
    libraries.filter(|library| library.kind != Kind::Neutral).cloned().collect()
}

/// The nearest callers outside neutral code, nearest first. An address left by an earlier call can be among them.
pub fn callers(task: Task, map: &CodeMap, stack_pointer: u64) -> Vec<Arc<Library>> {
    code_in(task, map, stack_pointer, NEAR_BYTES)
}

/// The code that the thread was started to run, which tells a library's own threads from the program's.
pub fn origin(task: Task, map: &CodeMap, stack_pointer: Option<u64>) -> Option<Arc<Library>> {
    let descriptor = robust_list(task).filter(|_| !task.is_main())?;
    code_in(task, map, descriptor, DESCRIPTOR_BYTES).into_iter().next().or_else(|| {
        // C++ starts every thread in its own library. The descriptor lies just above the outermost frame.
        let depth = usize::try_from(descriptor.checked_sub(stack_pointer?)?).ok()?;
        code_in(task, map, stack_pointer?, depth.min(WHOLE_BYTES)).pop()
    })
}

fn robust_list(task: Task) -> Option<u64> {
    let (mut head, mut length) = (0usize, 0usize);
    #[allow(unsafe_code)]
    // SAFETY: the kernel writes one word to each of the two variables.
    let failed = unsafe { libc::syscall(libc::SYS_get_robust_list, task.tid, &raw mut head, &raw mut length) } != 0;
    (!failed && head != 0).then_some(head as u64)
}
