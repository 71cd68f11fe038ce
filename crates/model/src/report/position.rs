//! Where a rank is: the call that it is inside, and the program's frames above that.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CallKind;

/// The innermost frames are kept, and each name is cut to this many characters.
pub const MOST_FRAMES: usize = 32;
const LONGEST_NAME: usize = 120;

/// Names and lines, never values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Position {
    pub kind: CallKind,
    /// The function by which it entered its communication library or the kernel, such as `MPI_Recv`.
    pub call: Option<String>,
    /// The library of that function.
    pub library: Option<String>,
    /// The program's own frames, innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Frame {
    /// Without a symbol, the file and the offset in it: `lmp+0x1a2b`.
    pub function: String,
    /// Such as `solver.c:88`.
    pub line: Option<String>,
}

impl Position {
    /// The program's innermost frame: its line, or else its function.
    pub fn site(&self) -> Option<&str> {
        self.frames.first().map(|frame| frame.line.as_deref().unwrap_or(&frame.function))
    }

    /// The call's name, or its library's where it has none.
    pub fn call_name(&self) -> Option<&str> {
        self.call.as_deref().or(self.library.as_deref())
    }

    pub fn within_limits(mut self) -> Self {
        self.frames.truncate(MOST_FRAMES);
        let of_frames = self.frames.iter_mut().flat_map(|frame| frame.line.iter_mut().chain([&mut frame.function]));
        for name in self.call.iter_mut().chain(&mut self.library).chain(of_frames) {
            name.truncate(name.floor_char_boundary(LONGEST_NAME));
        }
        self
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.line {
            Some(line) => write!(f, "{} ({line})", self.function),
            None => f.write_str(&self.function),
        }
    }
}

impl CallKind {
    /// Whether a return from such a call shows that the job moves.
    pub fn return_is_progress(self) -> bool {
        matches!(self, Self::Communication | Self::Gpu)
    }

    pub fn communicates(self) -> bool {
        matches!(self, Self::Communication | Self::Poll)
    }
}
