//! A tree in the file system: a FUSE mount, or a plain directory.

use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, RawDir, open};
use rustix::io::Errno;

use super::listing::MOST_QUEUES;
use super::tree::Tree;

/// Holds nothing open between calls, so that it never keeps a mount busy.
pub struct Files {
    root: PathBuf,
    mounted: bool,
    /// Without `O_DIRECT`, FUSE cuts a value that has just grown to its old length.
    direct: bool,
}

impl Files {
    pub fn new(root: PathBuf, mounted: bool) -> Self {
        Self { root, mounted, direct: mounted }
    }

    /// By name alone: UCX gives no entry's type, and asking for it would cost a request each.
    fn entries(&self, dir: &Path, buffer: &mut [MaybeUninit<u8>], each: &mut dyn FnMut(&OsStr)) -> io::Result<()> {
        // Other directory readers take `ENOENT` for the end, which would show a closed endpoint as one without files.
        let mut entries = RawDir::new(open(self.root.join(dir), READING | OFlags::DIRECTORY, Mode::empty())?, buffer);
        let mut count = 0;
        while let Some(entry) = entries.next() {
            match entry?.file_name().to_bytes() {
                b"." | b".." => continue,
                _ if count == MOST_QUEUES => return Err(Errno::FBIG.into()),
                name => each(OsStr::from_bytes(name)),
            }
            count += 1;
        }
        Ok(())
    }
}

/// Recent kernels have FUSE fill this in one round trip. Older ones take one for each page.
const LONG_LISTING: usize = 48 << 10;

/// No link is followed, and a FIFO in a plain directory does not hold the reader.
const READING: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

impl Tree for Files {
    /// UCX does not refresh plain files, so it can forget nothing in them.
    fn mark_dirty(&mut self, _iface: &Path) -> io::Result<bool> {
        Ok(!self.mounted)
    }

    fn list(&mut self, dir: &Path) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        self.entries(dir, &mut [MaybeUninit::uninit(); 4096], &mut |name| names.push(name.to_owned()))?;
        Ok(names)
    }

    fn list_many(&mut self, dir: &Path, each: &mut dyn FnMut(&OsStr)) -> io::Result<()> {
        self.entries(dir, &mut Box::new_uninit_slice(LONG_LISTING), each)
    }

    fn read(&mut self, file: &Path, into: &mut [u8]) -> io::Result<usize> {
        let flags = if self.direct { READING | OFlags::DIRECT } else { READING };
        match open(self.root.join(file), flags, Mode::empty()).and_then(|file| rustix::io::read(file, &mut *into)) {
            Err(Errno::INVAL) if self.direct => {
                self.direct = false;
                self.read(file, into)
            }
            read => Ok(read?),
        }
    }

    fn link(&mut self, link: &Path) -> io::Result<PathBuf> {
        std::fs::read_link(self.root.join(link))
    }

    fn grandchildren(&mut self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let top = self.root.join(dir);
        let mut found = Vec::new();
        for entry in
            walkdir::WalkDir::new(&top).follow_root_links(false).min_depth(2).max_depth(2).into_iter().take(MOST_QUEUES)
        {
            let entry = entry?;
            if entry.file_type().is_dir() {
                found.extend(entry.path().strip_prefix(&top).map(Path::to_owned));
            }
        }
        Ok(found)
    }

    fn ping(&mut self) -> io::Result<()> {
        match rustix::fs::statfs(&self.root) {
            Ok(_) | Err(Errno::NOSYS) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_directory_that_opens_but_has_gone_is_not_listed_as_empty() {
        let dir = tempfile::tempdir().unwrap();
        // The descriptor keeps it within reach, as the kernel's cache keeps an endpoint that UCX has destroyed.
        let held = std::fs::File::open(&dir).unwrap();
        let mut tree = Files::new(format!("/proc/self/fd/{}", held.as_raw_fd()).into(), false);
        assert!(tree.list(Path::new(".")).unwrap().is_empty());
        dir.close().unwrap();
        assert_eq!(tree.list(Path::new(".")).map_err(|error| error.kind()), Err(io::ErrorKind::NotFound));
    }
}
