//! The code that a thread was started to run, which tells a library's own threads from the program's.

use std::sync::Arc;

use crate::libraries::{CodeMap, Kind, Library};
use crate::proc::Task;

/// From the robust list's head to past the start routine, in glibc's thread descriptor.
const DESCRIPTOR_BYTES: usize = 1024;

pub fn library_of(task: Task, map: &CodeMap) -> Option<Arc<Library>> {
    let descriptor = task.peek(robust_list(task).filter(|_| !task.is_main())?, DESCRIPTOR_BYTES);
    let mut libraries = descriptor.as_chunks().0.iter().filter_map(|word| map.at(u64::from_ne_bytes(*word)));
    libraries.find(|library| library.kind != Kind::Neutral).cloned()
}

fn robust_list(task: Task) -> Option<u64> {
    let (mut head, mut length) = (0usize, 0usize);
    #[allow(unsafe_code)]
    // SAFETY: the kernel writes one word to each of the two variables.
    let failed = unsafe { libc::syscall(libc::SYS_get_robust_list, task.tid, &raw mut head, &raw mut length) } != 0;
    (!failed && head != 0).then_some(head as u64)
}
