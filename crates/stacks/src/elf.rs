//! One program or library: its unwind tables, symbols and lines.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::ensure;
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, NativeEndian, UnwindSection};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

use model::report::position::{Frame, MOST_FRAMES};

const LARGEST_FILE: u64 = 16 << 30;

pub type Slice<'a> = EndianSlice<'a, NativeEndian>;

pub struct Elf {
    bytes: Box<dyn Deref<Target = [u8]>>,
    file: Option<File>,
    segments: Vec<Part>,
    eh_frame: Option<Part>,
    eh_frame_hdr: Option<Part>,
    functions: RefCell<HashMap<u64, Option<String>>>,
    debug_info: OnceCell<Option<addr2line::Loader>>,
}

/// A segment or a section.
struct Part {
    address: u64,
    in_file: Range<u64>,
}

/// How to find the caller of one function.
pub struct UnwindInfo<'a> {
    pub section: EhFrame<Slice<'a>>,
    pub bases: BaseAddresses,
    pub entry: FrameDescriptionEntry<Slice<'a>>,
}

impl Part {
    fn new(address: u64, (offset, size): (u64, u64)) -> Self {
        Self { address, in_file: offset..offset.saturating_add(size) }
    }
}

impl Elf {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let metadata = path.metadata()?;
        ensure!(metadata.is_file() && metadata.len() <= LARGEST_FILE, "not a file within the limit");
        let file = File::open(path)?;
        #[allow(unsafe_code)]
        // SAFETY: only its owner can change the file under the mapping, and this process runs as a user who could
        // as well kill it. Its parent expects it to crash, and trusts nothing that it says.
        let bytes = unsafe { memmap2::Mmap::map(&file)? };
        Self::parse(Box::new(bytes), Some(file))
    }

    pub fn in_memory(bytes: Vec<u8>) -> anyhow::Result<Self> {
        Self::parse(Box::new(bytes), None)
    }

    fn parse(bytes: Box<dyn Deref<Target = [u8]>>, file: Option<File>) -> anyhow::Result<Self> {
        let object = object::File::parse(&**bytes)?;
        let section =
            |name| object.section_by_name(name).and_then(|it| Some(Part::new(it.address(), it.file_range()?)));
        let segments = object.segments().map(|segment| Part::new(segment.address(), segment.file_range())).collect();
        let (eh_frame, eh_frame_hdr) = (section(".eh_frame"), section(".eh_frame_hdr"));
        let (functions, debug_info) = Default::default();
        Ok(Self { bytes, file, segments, eh_frame, eh_frame_hdr, functions, debug_info })
    }

    fn bytes_of(&self, part: &Part) -> Option<&[u8]> {
        self.bytes.get(part.in_file.start as usize..part.in_file.end as usize)
    }

    /// The address that its tables have for an offset in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.in_file.contains(&offset))?;
        segment.address.checked_add(offset - segment.in_file.start)
    }

    /// From the address to the end of its segment.
    pub fn code_at(&self, address: u64) -> Option<&[u8]> {
        self.segments.iter().find_map(|segment| {
            let rest = self.bytes_of(segment)?.get(address.checked_sub(segment.address)? as usize..)?;
            (!rest.is_empty()).then_some(rest)
        })
    }

    pub fn unwind_info(&self, address: u64) -> Option<UnwindInfo<'_>> {
        let (frames, index) = (self.eh_frame.as_ref()?, self.eh_frame_hdr.as_ref()?);
        let bases = BaseAddresses::default().set_eh_frame(frames.address).set_eh_frame_hdr(index.address);
        let section = EhFrame::new(self.bytes_of(frames)?, NativeEndian);
        let index = EhFrameHdr::new(self.bytes_of(index)?, NativeEndian).parse(&bases, size_of::<u64>() as u8).ok()?;
        let entry = index.table()?.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset).ok()?;
        Some(UnwindInfo { section, bases, entry })
    }

    /// The name of the symbol that covers the address.
    pub fn function(&self, address: u64) -> Option<String> {
        self.functions.borrow_mut().entry(address).or_insert_with(|| self.search_symbols(address)).clone()
    }

    fn search_symbols(&self, address: u64) -> Option<String> {
        let object = object::File::parse(&**self.bytes).ok()?;
        let covering = object.symbols().chain(object.dynamic_symbols()).filter(|symbol| {
            address.checked_sub(symbol.address()).is_some_and(|offset| offset < symbol.size())
                && symbol.kind() == SymbolKind::Text
        });
        // Of a function's aliases, the one that programs call: `MPI_Recv` and not `PMPI_Recv`, `open` and not `__open64`.
        let preference = |name: &&str| (!name.starts_with("MPI_"), name.starts_with('_'), name.len());
        covering.filter_map(|symbol| symbol.name().ok()).min_by_key(preference).map(readable)
    }

    /// The function at the address with its line, after any that are inlined into it. Empty without debug information.
    pub fn lines(&self, address: u64) -> Vec<Frame> {
        let load = || addr2line::Loader::new(format!("/proc/self/fd/{}", self.file.as_ref()?.as_raw_fd())).ok();
        let found = self.debug_info.get_or_init(load).as_ref().and_then(|loader| loader.find_frames(address).ok());
        let Some(mut found) = found else { return Vec::new() };
        let frame = |found: addr2line::Frame<_>| {
            let named = found.function.and_then(|function| Some(readable(&function.raw_name().ok()?)));
            let line = found.location.and_then(|place| Some(file_and_line(place.file?, place.line?)));
            Some(Frame { function: named.or_else(|| self.function(address))?, line })
        };
        std::iter::from_fn(|| found.next().ok()?).take(MOST_FRAMES).filter_map(frame).collect()
    }
}

/// `solver.c:88`, without the directory.
pub fn file_and_line(path: &str, line: u32) -> String {
    format!("{}:{line}", path.rsplit('/').next().unwrap_or_default())
}

/// Demangled, and without its parameters or its version.
fn readable(symbol: &str) -> String {
    let symbol = symbol.split('@').next().unwrap_or_default();
    let name = addr2line::demangle_auto(symbol.into(), None).replace("(anonymous namespace)::", "");
    let parameters = name.match_indices('(').find(|(at, _)| !name[..*at].ends_with("operator"));
    name[..parameters.map_or(name.len(), |(at, _)| at)].to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_as_the_source_has_them() {
        assert_eq!(readable("_ZN4c10d4Work4waitEi"), "c10d::Work::wait");
        assert_eq!(readable("_ZN12_GLOBAL__N_16SolverclEv"), "Solver::operator()");
        assert_eq!(readable("open@@GLIBC_2.2.5"), "open");
    }

    fn own_libc() -> Vec<u8> {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        std::fs::read(
            maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap(),
        )
        .unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(17), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn damage_to_a_file_causes_no_panic(damage in prop::collection::vec((0..4096usize, any::<u8>()), 1..40)) {
            let mut bytes = own_libc();
            // The headers are at the start, and the table of sections is at the end.
            for (at, value) in damage {
                let at = if at % 2 == 0 { at / 4 } else { bytes.len() - at };
                bytes[at] = value;
            }
            if let Ok(elf) = Elf::in_memory(bytes) {
                let address = elf.address_of(0x80000).unwrap_or(0x80000);
                prop_assert!(elf.unwind_info(address).is_none_or(|info| info.entry.contains(address)));
                let _ = (elf.function(address), elf.code_at(address));
            }
        }
    }
}
