//! The history's files. Every call here can block for as long as the disk does.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

use super::log::Piece;

/// The version of the layout and the format. Each line also carries its `schema`.
const ENDING: &str = ".v1.jsonl";
const PAGE: u64 = 128 << 10;
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Clone)]
pub struct Disk(pub PathBuf);

/// What earlier runs left.
pub struct Opened {
    pub lock: File,
    /// Numbers and lengths, oldest first.
    pub files: Vec<(u64, u64)>,
    /// The newest file ends in half a line.
    pub torn: bool,
}

impl Disk {
    fn path(&self, file: u64) -> PathBuf {
        self.0.join(format!("{file:013}{ENDING}"))
    }

    /// The events are every user's, so only the daemon may enter.
    fn make(&self) -> io::Result<()> {
        self.0
            .parent()
            .map_or(Ok(()), |state_dir| fs::DirBuilder::new().recursive(true).mode(0o755).create(state_dir))?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    pub fn open(&self) -> io::Result<Opened> {
        self.make()?;
        let lock = for_writing().open(self.0.join("lock"))?;
        // Any other failure means a file system without locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another daemon uses this state directory"));
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.strip_suffix(ENDING)?.parse::<u64>().ok());
            if let Some(number) = number.filter(|number| *number < 1 << 60 && entry.path() == self.path(*number)) {
                files.push((number, entry.metadata()?.len()));
            }
        }
        files.sort_unstable();
        let torn = files.last().is_some_and(|&(file, length)| {
            length > 0 && !self.read(file, length - 1, 1).is_ok_and(|last| last == b"\n")
        });
        Ok(Opened { lock, files, torn })
    }

    /// Writes at a fixed offset, so that another try repairs a write that stopped halfway.
    pub fn write(&self, piece: &Piece) -> io::Result<()> {
        let open = || for_writing().open(self.path(piece.file));
        let file = open().or_else(|_| self.make().and_then(|()| open()))?;
        file.write_all_at(&piece.lines, piece.offset)?;
        if piece.offset > 0 {
            // Should the file have been emptied under us, the hole must not swallow the new line.
            file.write_all_at(b"\n", piece.offset - 1)?;
        }
        Ok(())
    }

    pub fn remove(&self, file: u64) -> io::Result<()> {
        match fs::remove_file(self.path(file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// About a page of the `length` bytes at `offset`, up to the end of a line.
    pub fn read(&self, file: u64, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut file = File::open(self.path(file))?;
        file.seek(SeekFrom::Start(offset))?;
        let mut input = BufReader::new(file.take(length));
        let mut page = Vec::new();
        input.by_ref().take(PAGE).read_to_end(&mut page)?;
        input.take(LONGEST_LINE).read_until(b'\n', &mut page)?;
        if page.is_empty() { Err(io::Error::other("a file was cut short")) } else { Ok(page) }
    }
}

fn for_writing() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}
