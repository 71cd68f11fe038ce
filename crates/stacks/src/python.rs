//! A Python program's own frames, read from the interpreter's memory while it runs.

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

use crate::elf::file_and_line;
use crate::position::NativeFrame;
use model::report::position::Frame;
use model::report::{CallKind, Position};
use node::proc::Task;

const AFTER_SCRIPT: &str = "the script's end";

/// The native position, with Python's frames in place of the interpreter's. `None` if the thread has none.
pub fn position(task: Task, frames: &[NativeFrame], native: &Position) -> Option<Position> {
    let has_frame = |start: &str| frames.iter().any(|frame| frame.function().starts_with(start));
    if has_frame("_PyEval_") {
        return in_script(task, native);
    }
    // mpi4py calls `MPI_Finalize` as the interpreter exits, after an exception too.
    let has_ended = ["Py_Finalize", "Py_RunMain", "Py_Exit"].into_iter().any(has_frame);
    has_ended.then(|| Position { frames: vec![Frame { function: AFTER_SCRIPT.into(), line: None }], ..native.clone() })
}

fn in_script(task: Task, native: &Position) -> Option<Position> {
    let config = Config { blocking: LockingStrategy::NonBlocking, collect_thread_names: false, ..Config::default() };
    let mut threads = PythonSpy::new(task.pid.0 as i32, &config).ok()?.get_stack_traces().ok()?;
    // Before 3.11, and in another pid namespace, the ids do not match. The oldest thread comes last.
    let by_id = threads.iter().position(|thread| thread.os_thread_id == Some(task.tid.into()));
    let frames = threads.swap_remove(by_id.or(threads.len().checked_sub(1).filter(|_| task.is_main()))?).frames;

    // A program that is installed as a package has only such frames.
    let site = frames.iter().position(|frame| !is_installed(frame)).unwrap_or(0);
    let has_own_frames = !is_installed(frames.get(site)?);
    let is_mpi = native.call.as_deref().is_some_and(|call| call.starts_with("MPI_"));
    let called = frames[..site].iter().rfind(|frame| !is_wrapper(frame));
    let called = called.filter(|_| !is_mpi && native.kind != CallKind::Running);
    let program = frames[site..].iter().filter(|frame| !has_own_frames || !is_installed(frame));
    let frame = |frame: &py_spy::Frame| Frame {
        function: frame.name.clone(),
        line: Some(file_and_line(&frame.filename, frame.line.unsigned_abs())),
    };
    Some(Position {
        call: called.map(qualified_name).or(native.call.clone()),
        frames: program.map(frame).collect(),
        ..native.clone()
    })
}

/// Whether it is of the standard library or of a package.
fn is_installed(frame: &py_spy::Frame) -> bool {
    ["/lib/python", "/lib64/python", "-packages/", "<frozen "].iter().any(|part| frame.filename.contains(part))
}

/// PyTorch logs its collectives through a decorator.
fn is_wrapper(frame: &py_spy::Frame) -> bool {
    frame.name.ends_with("wrapper")
}

/// `queue.Queue.get`.
fn qualified_name(frame: &py_spy::Frame) -> String {
    let mut parts = frame.filename.trim_end_matches(".py").rsplit('/');
    format!("{}.{}", parts.find(|part| *part != "__init__").unwrap_or_default(), frame.name)
}
