//! Splits a stack into the call that a thread is inside, and the program's frames above it.

use crate::call_names;
use crate::mappings::{Mappings, Place};
use model::report::position::{Frame, MOST_FRAMES};
use model::report::{CallKind, Position};
use node::calls::sample::SystemCall;
use node::libraries::Kind;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Communication,
    Gpu,
    /// The C library, and the runtimes of languages and of OpenMP.
    System,
    Program,
}

pub struct NativeFrame {
    place: Place,
    function: Option<String>,
    role: Role,
}

impl NativeFrame {
    pub fn all(addresses: &[u64], mappings: &mut Mappings) -> Vec<Self> {
        let mut frames: Vec<_> = addresses.iter().map_while(|address| mappings.at(*address)).map(Self::new).collect();
        for at in 1..frames.len() {
            if frames[at].role == Role::Program && frames[at].wraps(&frames[at - 1]) {
                frames[at].role = frames[at - 1].role;
            }
        }
        frames
    }

    /// A profiler's `open` or `MPI_Recv`, which calls the real one, is part of that call.
    fn wraps(&self, called: &Self) -> bool {
        let plain = |name: &str| call_names::mpi_name(name).unwrap_or_else(|| name.trim_end_matches("64").to_owned());
        self.function.is_some() && plain(self.function()) == plain(called.function())
    }

    fn new(place: Place) -> Self {
        let function = place.in_file.as_ref().and_then(|(elf, address)| elf.function(*address));
        let name = function.as_deref().unwrap_or_default();
        let role = match place.library.kind {
            Kind::Ucx | Kind::Messaging => Role::Communication,
            Kind::Gpu => Role::Gpu,
            Kind::Neutral | Kind::Barrier => Role::System,
            _ if call_names::is_of_torch_distributed(name) => Role::Communication,
            _ if call_names::is_of_static_cuda(name) => Role::Gpu,
            _ if name == "_start" || place.library.name.as_deref() == Some("libgfortran") => Role::System,
            Kind::Application => Role::Program,
        };
        Self { place, function, role }
    }

    pub fn function(&self) -> &str {
        self.function.as_deref().unwrap_or_default()
    }

    fn without_line(&self) -> Frame {
        let offset = self.place.in_file.as_ref().map_or(String::new(), |(_, address)| format!("+{address:#x}"));
        let function = self.function.clone().unwrap_or_else(|| format!("{}{offset}", self.place.file_name));
        Frame { function, line: None }
    }

    /// More than one where functions were inlined.
    pub fn with_lines(&self) -> Vec<Frame> {
        let frames = self.place.in_file.as_ref().map(|(elf, address)| elf.lines(*address));
        frames.filter(|frames| !frames.is_empty()).unwrap_or_else(|| vec![self.without_line()])
    }
}

/// The index of the outermost frame in a communication library or a GPU runtime.
fn library_entry(frames: &[NativeFrame]) -> Option<usize> {
    frames.iter().rposition(|frame| matches!(frame.role, Role::Communication | Role::Gpu))
}

pub fn program_frames(frames: &[NativeFrame]) -> impl Iterator<Item = &NativeFrame> {
    let above_call = &frames[library_entry(frames).map_or(0, |entry| entry + 1)..];
    above_call.iter().filter(|frame| frame.role == Role::Program).take(MOST_FRAMES)
}

/// Also gives the index of the frame that made the call.
pub fn of(frames: &[NativeFrame], system_call: Option<SystemCall>) -> (Position, Option<usize>) {
    let in_system = frames.iter().take_while(|frame| frame.role == Role::System).count();
    let entry = library_entry(frames).or(system_call.and(in_system.checked_sub(1)));
    let inside = &frames[..entry.map_or(0, |entry| entry + 1)];
    let mut library_functions = inside.iter().rev().filter(|frame| frame.role == Role::Communication);
    let mpi_name = library_functions.find_map(|frame| call_names::mpi_name(frame.function.as_ref()?));
    let call = mpi_name.or_else(|| inside.last()?.function.clone());
    let is_in_gpu_runtime = inside.iter().any(|frame| frame.role == Role::Gpu);
    let is_sleep = system_call == Some(SystemCall::Timer) || call.as_ref().is_some_and(|call| call.contains("sleep"));
    let kind = match inside.last().map(|frame| frame.role) {
        Some(Role::Gpu) if call_names::waits_for_gpu(call.as_deref()) => CallKind::Gpu,
        Some(Role::Gpu) => CallKind::Running,
        Some(Role::Communication) => match call_names::kind_of_communication(call.as_deref()) {
            CallKind::Communication if is_in_gpu_runtime => CallKind::Gpu,
            kind => kind,
        },
        _ if system_call.is_none() => CallKind::Running,
        _ if is_sleep => CallKind::Sleep,
        _ => CallKind::Wait,
    };
    let library = inside.last().and_then(|frame| frame.place.library.name.clone());
    let program = program_frames(frames).map(NativeFrame::without_line).collect();
    (Position { kind, call, library, frames: program }, entry.map(|entry| entry + 1))
}
