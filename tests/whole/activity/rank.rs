//! Small real processes that poll, compute, sleep and so on. The unit tests of `node::activity` use them too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub const JOB: &str = "9912";

const PROGRAMS: [(&str, &str, &[&str]); 3] = [
    ("rank", include_str!("../../data/activity/rank.c"), &["-O1", "-pthread", "-lucp", "-ldl"]),
    ("standin", include_str!("../../data/activity/standin.c"), &["-O0", "-pthread", "-shared", "-fPIC"]),
    ("forbid", include_str!("../../data/activity/forbid.c"), &[]),
];

/// One of the programs in `tests/data/activity`, built once for each version of them where any user can run it.
pub fn program(name: &str) -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut version = DefaultHasher::new();
        PROGRAMS.hash(&mut version);
        let built = std::env::temp_dir().join(format!("qpwatch-test-ranks-{:x}", version.finish()));
        if !built.exists() {
            let draft = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap();
            for (name, source, flags) in PROGRAMS {
                std::fs::write(draft.path().join("source.c"), source).unwrap();
                let cc = Command::new("cc").args(["source.c", "-o", name]).args(flags).current_dir(&draft).status();
                assert!(cc.unwrap().success(), "cannot build {name}");
            }
            // Another test run may have been quicker.
            let _ = std::fs::rename(&draft, &built);
        }
        built
    });
    BUILT.join(name)
}

/// Killed when dropped.
pub struct Rank(Child);

impl Rank {
    /// `behaviours` are the arguments of `rank.c`, one for each thread.
    pub fn doing(behaviours: &str) -> Self {
        Self::start(Command::new(program("rank")).args(behaviours.split(' ')))
    }

    /// With the stand-in library loaded under this file name, which is deleted once it is.
    pub fn with_library(file: &str, behaviours: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let library = dir.path().join(file);
        std::fs::copy(program("standin"), &library).unwrap();
        let mut command = Command::new(program("rank"));
        command.envs(["libcuda", "libhsa"].iter().any(|gpu| file.starts_with(gpu)).then_some(("HELPERS", "1")));
        Self::start(command.arg(library).args(behaviours.split(' ')))
    }

    /// Runs the command as a rank of the job, and returns once it has printed a line.
    pub fn start(command: &mut Command) -> Self {
        let mut rank = Self(command.env("SLURM_JOB_ID", JOB).stdout(Stdio::piped()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(rank.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "{command:?} did not start");
        rank
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Makes its main thread's `wchan` read `0`, as on many kernels before 5.16. The caller has its own mount namespace.
    pub fn hide_wchan(&self) {
        let script = r#"zero=$(mktemp); printf 0 >"$zero"; mount --bind "$zero" "/proc/$1/task/$1/wchan"; rm "$zero""#;
        assert!(Command::new("sh").args(["-ec", script, "sh", &self.pid().to_string()]).status().unwrap().success());
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The program, to be run where perf events are forbidden.
pub fn without_perf(command: impl AsRef<Path>) -> Command {
    let mut wrapper = Command::new(program("forbid"));
    wrapper.arg(command.as_ref());
    wrapper
}
