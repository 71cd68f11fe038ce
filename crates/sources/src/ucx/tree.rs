//! Where a tree comes from: a mount, a plain directory or the bridge.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

/// Paths are relative to the tree's root, with no leading slash. Any call may block for good.
/// What does not exist is `ENOENT`; a tree whose server has gone is `ENOTCONN`.
pub trait Tree: Send {
    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>>;
    /// Fills `into` from the start of the file, and says how far.
    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize>;
    fn link(&mut self, link: &Path) -> io::Result<PathBuf>;

    /// `list`, for a directory that may hold thousands.
    fn list_many(&mut self, dir: &Path, each: &mut dyn FnMut(&OsStr)) -> io::Result<()> {
        self.list(dir)?.iter().for_each(|name| each(name));
        Ok(())
    }

    /// The directories two levels below `dir`, relative to it. Links and files are left out.
    fn grandchildren(&mut self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for child in self.list(dir)? {
            let names = self.list(&dir.join(&child)).unwrap_or_default();
            found.extend(names.into_iter().map(|name| Path::new(&child).join(name)));
        }
        found.retain(|path| self.link(&dir.join(path)).is_err() && self.list(&dir.join(path)).is_ok());
        Ok(found)
    }

    /// The cheapest request that the tree's server has to answer.
    fn ping(&mut self) -> io::Result<()> {
        self.list(Path::new("")).map(drop)
    }

    /// Makes the next listing of an interface (`uct/worker/W/iface/I`) look for new queues, as UCX forgets one
    /// that is made during a listing. Says whether that could be done: only the bridge can do it.
    fn mark_dirty(&mut self, _iface: &Path) -> io::Result<bool> {
        Ok(false)
    }
}
