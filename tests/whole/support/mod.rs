//! What the tests share: the binaries, child processes that end with the test, and waiting.

pub mod daemon;
pub mod manual;
pub mod node;
pub mod ucx;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

pub const QPWATCH: &str = env!("CARGO_BIN_EXE_qpwatch");

pub fn qpwatch() -> Command {
    Command::new(QPWATCH)
}

/// Runs a command to its end, and gives its exit code and the JSON that it printed.
pub fn json(command: &mut Command) -> (i32, serde_json::Value) {
    let output = command.output().unwrap();
    let value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{command:?}: {error}: {output:?}"));
    (output.status.code().unwrap(), value)
}

/// A temporary directory that other users may enter.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("qpwatch-test").permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap()
}

/// Asks until there is an answer. The deadline only ends a test that has failed.
#[track_caller]
pub fn wait_for<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// A child in its own process group, all of which is killed when the test ends.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.process_group(0).spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
