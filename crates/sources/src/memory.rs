//! A process's memory, through `/proc/PID/mem`. Unlike `process_vm_readv`, that leaves the pages which it shares with
//! a forked child shared.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use model::units::Pid;
use procfs::FromBufRead;
use procfs::process::{MMapPath, MemoryMap, MemoryMaps};
use sys::live_thread;

/// Four times what the kernel's default limit on mappings gives.
const LONGEST_MAPS: u64 = 32 << 20;

/// The bits of a page's entry in `pagemap`.
const IS_PRESENT: u64 = 1 << 63;
const IS_SHARED_OR_OF_A_FILE: u64 = 1 << 61;

pub struct Memory {
    thread: Pid,
    contents: File,
}

impl Memory {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let thread = live_thread(pid);
        Ok(Self { thread, contents: File::open(format!("/proc/{thread}/mem"))? })
    }

    /// The id under which `/proc` shows the process.
    pub fn thread(&self) -> Pid {
        self.thread
    }

    /// Fills `into` as far as the memory is mapped, and gives that part.
    pub fn read_into<'a>(&self, address: u64, into: &'a mut [u8]) -> &'a [u8] {
        let length = self.contents.read_at(into, address).unwrap_or(0);
        &into[..length]
    }

    /// Fewer bytes where a mapping ends.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let length = self.read_into(address, &mut bytes).len();
        bytes.truncate(length);
        bytes
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read_into(address, &mut bytes).len() == N).then_some(bytes)
    }

    pub fn pointer(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_ne_bytes)
    }

    pub fn mappings(&self) -> io::Result<Vec<MemoryMap>> {
        let mut text = Vec::new();
        File::open(format!("/proc/{}/maps", self.thread))?.take(LONGEST_MAPS).read_to_end(&mut text)?;
        Ok(MemoryMaps::from_buf_read(String::from_utf8_lossy(&text).as_bytes()).map_err(io::Error::other)?.0)
    }

    /// The parts of `range` that are in resident, private, anonymous pages. To read any other would fault it in.
    pub fn resident(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let page_size = rustix::param::page_size() as u64;
        let pages = range.start / page_size..range.end.div_ceil(page_size);
        let mut entries = vec![0; 8 * (pages.end - pages.start) as usize];
        let length = File::open(format!("/proc/{}/pagemap", self.thread))?.read_at(&mut entries, 8 * pages.start)?;
        let mut parts: Vec<Range<u64>> = Vec::new();
        for (page, entry) in pages.zip(words(&entries[..length])) {
            if entry & (IS_PRESENT | IS_SHARED_OR_OF_A_FILE) != IS_PRESENT {
                continue;
            }
            let part = (page * page_size).max(range.start)..((page + 1) * page_size).min(range.end);
            match parts.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => parts.push(part),
            }
        }
        Ok(parts)
    }
}

/// The name of the mapping's file, without its directory.
pub fn file_name(mapping: &MemoryMap) -> Option<&str> {
    let MMapPath::Path(path) = &mapping.pathname else { return None };
    path.file_name()?.to_str()
}

pub fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word))
}

/// The fields of a C structure that has been copied. `None` lies beyond the copy.
pub trait Fields {
    fn array_at<const N: usize>(&self, offset: usize) -> Option<[u8; N]>;

    fn u32_at(&self, offset: usize) -> Option<u32> {
        self.array_at(offset).map(u32::from_ne_bytes)
    }

    fn u64_at(&self, offset: usize) -> Option<u64> {
        self.array_at(offset).map(u64::from_ne_bytes)
    }

    /// The text in an array of `N` characters.
    fn text_at<const N: usize>(&self, offset: usize) -> Option<String> {
        Some(std::ffi::CStr::from_bytes_until_nul(&self.array_at::<N>(offset)?).ok()?.to_str().ok()?.to_owned())
    }
}

impl Fields for [u8] {
    fn array_at<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.get(offset..)?.first_chunk().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_were_written_are_resident() {
        // So large that the allocator maps it afresh, and leaves its pages alone.
        let mut heap = vec![0_u8; 256 << 20];
        heap[100 << 20] = 1;
        let start = std::hint::black_box(&heap).as_ptr() as u64;
        let memory = Memory::open(Pid(std::process::id())).unwrap();
        let resident = memory.resident(start + (8 << 20)..start + (248 << 20)).unwrap();
        let [part] = &resident[..] else { panic!("{resident:x?}") };
        assert!(part.contains(&(start + (100 << 20))) && part.end - part.start <= 2 << 20, "{part:x?}");
        assert_eq!(memory.array(start + (100 << 20)), Some([1, 0]));
        assert_eq!((memory.array::<1>(0), memory.array::<8>(u64::MAX - 3)), (None, None));
    }
}
