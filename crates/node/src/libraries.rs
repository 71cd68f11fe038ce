//! The libraries that a process has mapped, and what running in each one says.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use model::readings::is_ucx;
use model::units::Pid;
use sys::live_thread;

/// Of a process's `maps`: four times what the kernel's default limit on mappings gives.
const MAX_MAPS_BYTES: u64 = 32 << 20;
const MAX_CODE_RANGES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// UCX's protocols and transports, which run only to communicate.
    Ucx,
    /// Other communication code. Some of it serves a computing thread too, as a clock or a memory hook.
    Messaging,
    Gpu,
    /// An OpenMP runtime, whose threads spin while they have nothing to do.
    Barrier,
    /// Serves any caller, and so says nothing.
    Neutral,
    /// The program, and any library that is not known.
    Application,
}

/// By name. An entry also covers its modules: `libuct` stands for `libuct_ib`.
const KNOWN: &[(Kind, &str)] = &[
    (Kind::Ucx, "libucp libuct"),
    (
        Kind::Messaging,
        "libucs libucc libhcoll libsharp libibverbs librdmacm libmlx4 libmlx5 librxe libsiw libefa libirdma \
         libbnxt_re libhfi1verbs libcxgb4 libqedr libhns liberdma libmana libmpi libmpich libmpicxx libmpifort \
         liboshmem libopen mca libmca_common libfabric libmlx libverbs librxm libpsm2 libpsm3 libnccl librccl libccl \
         libnvshmem libpmix libpmi libpmi2 libgloo",
    ),
    (Kind::Gpu, "libcuda libcudart libamdhip64 libhsa libhsakmt libze"),
    (Kind::Barrier, "libgomp libomp libiomp5 libnvomp"),
    (
        Kind::Neutral,
        "[vdso] [vsyscall] ld libc libpthread librt libdl libgcc_s libstdc++ libc++ libatomic libnuma libevent \
         libucm libfuse3 libqpwatch",
    ),
];

#[derive(Debug, PartialEq)]
pub struct Library {
    /// Without version or hash: `libucp`. `None` for the program itself and for generated code.
    pub name: Option<String>,
    pub kind: Kind,
}

impl Library {
    /// Wheels rename a library to `libucs-14c218c5.so.0.0.0`, and an upgrade leaves it `(deleted)`.
    pub fn at(path: &str) -> Self {
        let file = path.trim_end_matches(" (deleted)").rsplit(['/', ':']).next().unwrap_or_default();
        // `qpwatch run` puts a hash before the name of its copy of the bridge.
        let file = file.find("libqpwatch_bridge").map_or(file, |start| &file[start..]);
        let name = file.split(['.', '-']).next().unwrap_or_default();
        if !file.contains(".so") && !file.starts_with('[') {
            return Self { name: None, kind: Kind::Application };
        }
        let covers =
            |known| name.strip_prefix(known).is_some_and(|rest: &str| rest.is_empty() || rest.starts_with('_'));
        let kind =
            KNOWN.iter().find(|(_, names)| names.split(' ').any(covers)).map_or(Kind::Application, |known| known.0);
        Self { name: Some(name.chars().take(64).collect()), kind }
    }

    pub fn is_ucx(&self) -> bool {
        self.name.as_deref().is_some_and(is_ucx)
    }

    pub fn is_mpi(&self) -> bool {
        self.name.as_deref().is_some_and(|name| matches!(name.split('_').next(), Some("libmpi" | "libmpich")))
    }

    pub fn communicates(&self) -> bool {
        matches!(self.kind, Kind::Ucx | Kind::Messaging)
    }
}

/// Where a process has code.
#[derive(Debug, Default)]
pub struct CodeMap(Vec<(Range<u64>, Arc<Library>)>);

impl CodeMap {
    pub fn read(pid: Pid) -> std::io::Result<Self> {
        Self::parse(File::open(format!("/proc/{}/maps", live_thread(pid)))?)
    }

    fn parse(maps: impl Read) -> std::io::Result<Self> {
        let mut maps = BufReader::with_capacity(32 << 10, maps.take(MAX_MAPS_BYTES));
        let (mut ranges, mut line, mut nameless) = (Vec::new(), Vec::new(), 0);
        while ranges.len() < MAX_CODE_RANGES && maps.read_until(b'\n', &mut line)? > 0 {
            if let Some((range, library)) = code_range(&line) {
                // A compiler at run time can make ranges without end, and the libraries come after them.
                nameless += usize::from(library.name.is_none());
                if library.name.is_some() || nameless < MAX_CODE_RANGES / 2 {
                    ranges.push((range, Arc::new(library)));
                }
            }
            line.clear();
        }
        Ok(Self(ranges))
    }

    pub fn at(&self, address: u64) -> Option<&Arc<Library>> {
        let (range, library) = self.0.get(self.0.partition_point(|(range, _)| range.end <= address))?;
        range.contains(&address).then_some(library)
    }

    pub fn has(&self, test: impl Fn(&Library) -> bool) -> bool {
        self.0.iter().any(|(_, library)| test(library))
    }
}

/// A line is `start-end permissions offset device inode path`.
fn code_range(line: &[u8]) -> Option<(Range<u64>, Library)> {
    line.split(|byte| *byte == b' ').nth(1).filter(|permissions| permissions.contains(&b'x'))?;
    let line = String::from_utf8_lossy(line);
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    Some((range, Library::at(fields.nth(4).unwrap_or_default().trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_through_versions_hashes_and_deletion() {
        for (path, name, kind) in [
            ("/usr/lib/libucp.so.0.0.0", "libucp", Kind::Ucx),
            ("/usr/lib/ucx/libuct_ib_mlx5.so.0", "libuct_ib_mlx5", Kind::Ucx),
            ("/my env/nixl.libs/libucs-14c218c5.so.0.0.0", "libucs", Kind::Messaging),
            ("/usr/lib/libuct.so.0 (deleted)", "libuct", Kind::Ucx),
            ("/memfd:libucp.so (deleted)", "libucp", Kind::Ucx),
            ("/usr/lib/libibverbs/librxe-rdmav34.so", "librxe", Kind::Messaging),
            ("/usr/lib/libopen-pal.so.40", "libopen", Kind::Messaging),
            ("/usr/lib/openmpi/mca_pml_ucx.so", "mca_pml_ucx", Kind::Messaging),
            ("/opt/rocm/libhsa-runtime64.so.1", "libhsa", Kind::Gpu),
            ("/usr/lib/libze_intel_gpu.so.1", "libze_intel_gpu", Kind::Gpu),
            ("/tmp/51bbceb5-libqpwatch_bridge.so", "libqpwatch_bridge", Kind::Neutral),
            ("/lib64/libc-2.28.so", "libc", Kind::Neutral),
            ("[vdso]", "[vdso]", Kind::Neutral),
            ("/usr/lib/libopenblas.so.0", "libopenblas", Kind::Application),
            ("/usr/lib/libucsim.so", "libucsim", Kind::Application),
            ("/usr/lib/libzeromq.so", "libzeromq", Kind::Application),
        ] {
            assert_eq!(Library::at(path), Library { name: Some(name.into()), kind }, "{path}");
        }
        assert_eq!(Library::at("/opt/libucs/bin/mca").kind, Kind::Application);
    }

    #[test]
    fn only_code_counts_and_each_address_finds_its_library() {
        let maps = b"1000-2000 r-xp 00000000 08:01 11    /home/\xff/solver\n\
                     3000-4000 r--p 00000000 08:01 12    /usr/lib/libucs.so.0\n\
                     5000-6000 r-xp 00001000 08:01 13    /usr/lib/libcuda.so.1\n\
                     6000-7000 rwxp 00000000 00:00 0 \n";
        let map = CodeMap::parse(&maps[..]).unwrap();
        let kinds =
            [0xfff, 0x1000, 0x3000, 0x5fff, 0x6000, 0x7000].map(|address| map.at(address).map(|found| found.kind));
        assert_eq!(kinds, [None, Some(Kind::Application), None, Some(Kind::Gpu), Some(Kind::Application), None]);
        assert!(!map.has(Library::is_ucx));
    }
}
