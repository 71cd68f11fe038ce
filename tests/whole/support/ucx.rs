//! Real builds of UCX, which the scripts in `tests/setup` provide.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};

use serde_json::Value;

use super::node::{USERS, for_all_users};
use super::{Running, wait_for};

/// Where the setup scripts keep what they fetch and build.
pub fn cache() -> PathBuf {
    std::env::var_os("QPWATCH_TEST_CACHE").map_or("/var/cache/qpwatch-tests".into(), PathBuf::from)
}

#[derive(Clone, Copy, Debug)]
pub enum Ucx {
    /// Debian's source, built with the FUSE module and `ucx_vfs`.
    Fuse,
    /// The same with the mlx5 transports and with assertions, which add `hw_ci`.
    Assertions,
    /// That again, with AddressSanitizer in the code that publishes the tree, and without the FUSE module.
    Sanitized,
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
            Self::Assertions | Self::Sanitized => "ucx-mlx5",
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

    /// What `LD_LIBRARY_PATH` must be for a program that was linked with Debian's UCX to use this one.
    pub fn library_dir(self) -> PathBuf {
        match self {
            Self::Sanitized => self.prefix().join("asan/lib"),
            _ => self.prefix().join("lib"),
        }
    }

    /// Its libucp, for `dlopen`.
    pub fn libucp(self) -> PathBuf {
        match self {
            Self::Debian => "libucp.so.0".into(),
            Self::Fuse | Self::Assertions | Self::Sanitized | Self::Conda => self.library_dir().join("libucp.so.0"),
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
    let mut make = Command::new("make");
    make.args(["-s", "-C", programs]).arg(format!("OUT={}", dir.display())).arg(dir.join(name));
    assert!(make.status().unwrap().success(), "{make:?}");
    dir.join(name)
}

/// An ordinary user, with a home and copies of the programs that they can run.
pub struct User {
    pub home: tempfile::TempDir,
    pub qpwatch: PathBuf,
    pub loader: PathBuf,
}

impl User {
    pub const UID: u32 = USERS[0];

    pub fn new() -> Self {
        let home = super::scratch();
        std::os::unix::fs::chown(&home, Some(Self::UID), Some(Self::UID)).unwrap();
        Self { qpwatch: for_all_users(super::QPWATCH, home.path()), loader: compile("loader", home.path()), home }
    }

    /// A command of theirs, whose UCX needs no RDMA device.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.uid(Self::UID).gid(Self::UID).current_dir(&self.home).env_clear().env("HOME", self.home.path());
        command.env("PATH", "/usr/bin").env("UCX_TLS", "tcp,posix,self").env("UCX_NET_DEVICES", "lo");
        command.env("UCX_LOG_LEVEL", "error");
        command
    }

    /// `qpwatch run`, with the command still to be added.
    pub fn run(&self) -> Command {
        let mut command = self.command(&self.qpwatch);
        command.arg("run");
        command
    }

    /// The words that make `tests/lab/programs/loader.c` load a UCX and take these steps.
    pub fn loading(&self, ucx: Ucx, steps: &str) -> Vec<OsString> {
        let load = [self.loader.clone().into(), "load".into(), ucx.libucp().into()];
        load.into_iter().chain(steps.split(' ').map(OsString::from)).collect()
    }

    /// Starts their `ucx_vfs`. Its socket and mounts have fixed names in `/tmp`, so this is for an
    /// isolated test that has called [`private_tmp`].
    pub fn ucx_vfs(&self) -> Running {
        let daemon = Running::start(self.command(Ucx::Fuse.program("ucx_vfs")).arg("-f"));
        wait_for("ucx_vfs's socket", || glob::glob("/tmp/ucx-vfs-*.sock").unwrap().next()).unwrap();
        daemon
    }
}

/// Gives an isolated test an empty `/tmp`, and a user whose home is there.
pub fn private_tmp() -> User {
    let fresh = super::scratch();
    let mount = |words: &[&str], from: &Path| {
        assert!(Command::new("mount").args(words).arg(from).status().unwrap().success(), "mount {words:?}");
    };
    mount(&["-t", "tmpfs", "tmp"], fresh.path());
    // What the tests need may itself lie in /tmp.
    let binaries = Path::new(super::QPWATCH).parent().unwrap();
    for needed in [cache(), env!("CARGO_MANIFEST_DIR").into(), env!("CARGO_TARGET_TMPDIR").into(), binaries.into()] {
        if let Ok(inside) = needed.strip_prefix("/tmp") {
            mount(&["--mkdir", "--bind", needed.to_str().unwrap()], &fresh.path().join(inside));
        }
    }
    let old = std::fs::File::open(fresh.path().parent().unwrap()).unwrap();
    mount(&["--move", fresh.path().to_str().unwrap()], Path::new("/tmp"));
    rustix::fs::unlinkat(old, fresh.path().file_name().unwrap(), rustix::fs::AtFlags::REMOVEDIR).unwrap();
    User::new()
}

/// A loader that stops at each of its `wait` steps.
pub struct Loader {
    pub running: Running,
    /// As the loader itself sees it.
    pub pid: u32,
    said: Lines<BufReader<ChildStdout>>,
}

impl Loader {
    pub fn start(command: &mut Command) -> Self {
        let mut running = Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let said = BufReader::new(running.0.stdout.take().unwrap()).lines();
        let mut loader = Self { running, pid: 0, said };
        loader.arrive();
        loader
    }

    fn arrive(&mut self) {
        let line = self.said.next().expect("the loader ended early").unwrap();
        self.pid = line.parse().unwrap_or_else(|_| panic!("the loader said {line:?}"));
    }

    /// Lets it go on to its next `wait`.
    pub fn advance(&mut self) {
        writeln!(self.running.0.stdin.as_ref().unwrap()).unwrap();
        self.arrive();
    }

    /// Lets it run to its end.
    pub fn finish(&mut self) -> ExitStatus {
        drop(self.running.0.stdin.take());
        wait_for("the loader's exit", || self.running.0.try_wait().unwrap())
    }
}

/// A report's entry for a process.
pub fn process(report: &Value, pid: u32) -> Option<&Value> {
    report["processes"].as_array()?.iter().find(|process| process["pid"] == pid)
}

pub fn threads(pid: u32) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("comm")).ok()).collect()
}

pub fn has_bridge(pid: u32) -> bool {
    threads(pid).iter().any(|name| name == "qpwatch-bridge\n")
}
