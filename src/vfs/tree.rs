//! Where a tree comes from: a mount, a plain directory or the bridge.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

/// Paths are relative to the tree's root, with no leading slash. Any call may block for good.
/// What does not exist is `ENOENT`; a tree whose server has gone is `ENOTCONN`.
pub trait Tree: Send {
    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>>;
    /// Fills `into` from the start of the file, and says how far.
    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize>;
    fn link(&mut self, link: &Path) -> io::Result<PathBuf>;
}
