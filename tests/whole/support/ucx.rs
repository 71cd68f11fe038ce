//! Real builds of UCX, which the scripts in `tests/setup` provide.

use std::path::{Path, PathBuf};

/// Where the setup scripts keep what they fetch and build.
pub fn cache() -> PathBuf {
    std::env::var_os("QPWATCH_TEST_CACHE").map_or("/var/cache/qpwatch-tests".into(), PathBuf::from)
}

#[derive(Clone, Copy, Debug)]
pub enum Ucx {
    /// Debian's source, built with the FUSE module. The only one that has `ucx_vfs`.
    Fuse,
    Debian,
    Conda,
    /// The renamed libraries inside the `nixl` wheel. It has no programs.
    Wheel,
}

/// Makes `ucx_perftest` talk to itself through shared memory, for good, on a whole core.
pub const PERFTEST_LOOP: [&str; 6] = ["-l", "-f", "-t", "tag_lat", "-n", "100000000000"];

impl Ucx {
    fn prefix(self) -> PathBuf {
        let name = match self {
            Self::Debian => return "/usr".into(),
            Self::Fuse => "ucx",
            Self::Conda => "ucx-conda",
            Self::Wheel => "ucx-wheel",
        };
        let prefix = cache().join(name);
        assert!(prefix.join(".complete").exists(), "{prefix:?} is missing: run tests/setup/{name}.sh");
        prefix
    }

    /// `ucx_perftest`, `ucx_info` or `ucx_vfs`.
    pub fn program(self, name: &str) -> PathBuf {
        self.prefix().join("bin").join(name)
    }

    /// Its libucp, for `dlopen`.
    pub fn libucp(self) -> PathBuf {
        match self {
            Self::Debian => "libucp.so.0".into(),
            Self::Fuse | Self::Conda => self.prefix().join("lib/libucp.so.0"),
            Self::Wheel => {
                let pattern = self.prefix().join("*.libs/libucp-*");
                glob::glob(pattern.to_str().unwrap()).unwrap().next().unwrap().unwrap()
            }
        }
    }
}

/// Compiles one of `tests/lab/programs` into `dir`.
pub fn compile(name: &str, dir: &Path) -> PathBuf {
    let programs = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/programs");
    let mut make = std::process::Command::new("make");
    make.args(["-s", "-C", programs]).arg(format!("OUT={}", dir.display())).arg(dir.join(name));
    assert!(make.status().unwrap().success(), "{make:?}");
    dir.join(name)
}
