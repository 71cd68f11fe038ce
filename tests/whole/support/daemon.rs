//! A real daemon with a socket, a state directory and a configuration of its own.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{QPWATCH, Running, json, scratch, signal, wait_for};

/// How to start a daemon. It looks every 0.2 s and calls 2 s a stall, unless told otherwise.
#[derive(Clone, Default)]
pub struct Setup {
    args: Vec<OsString>,
    wrapper: Vec<OsString>,
    config: String,
    uid: Option<u32>,
}

impl Setup {
    pub fn new() -> Self {
        Self::default()
    }

    /// Looks only in this parent of `<pid>` trees.
    pub fn watch(self, dir: impl AsRef<Path>) -> Self {
        self.args([OsStr::new("-p"), dir.as_ref().as_os_str()])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn config(mut self, toml: &str) -> Self {
        self.config = toml.into();
        self
    }

    /// Starts the daemon through another command, such as `nsenter`.
    pub fn wrap(mut self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.wrapper.extend(command.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn user(mut self, uid: u32) -> Self {
        self.uid = Some(uid);
        self
    }

    /// Returns once the daemon has said that it is ready.
    pub fn start(self) -> Daemon {
        let dir = scratch();
        let at = |name| dir.path().join(name);
        std::os::unix::fs::chown(&dir, self.uid, self.uid).unwrap();
        fs::write(at("qpwatch.toml"), &self.config).unwrap();
        fs::create_dir_all(at("sys/class/infiniband")).unwrap();
        let manager = UnixDatagram::bind(at("notify")).unwrap();
        manager.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        fs::set_permissions(at("notify"), Permissions::from_mode(0o666)).unwrap();
        let (socket, state_dir, config_file) = (at("qpwatch.sock"), at("state"), at("qpwatch.toml"));
        let mut daemon = Daemon { running: None, pid: 0, socket, state_dir, config_file, manager, setup: self, dir };
        daemon.restart();
        daemon
    }

    fn sets(&self, flag: &str) -> bool {
        let key = flag.trim_start_matches('-').replace('-', "_");
        self.args.iter().any(|arg| arg == flag) || self.config.split([' ', '\n', '=', '.']).any(|word| word == key)
    }
}

pub struct Daemon {
    running: Option<Running>,
    pid: u32,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub config_file: PathBuf,
    manager: UnixDatagram,
    setup: Setup,
    pub dir: TempDir,
}

impl Daemon {
    /// Kills the daemon with SIGKILL if it still runs, and starts it again on the same files.
    pub fn restart(&mut self) {
        if let Some(mut running) = self.running.take()
            && running.0.try_wait().unwrap().is_none()
        {
            signal(self.pid, Signal::KILL);
            running.0.wait().unwrap();
        }
        let mut words = self.setup.wrapper.clone();
        words.push(if self.setup.uid.is_some() { self.public_binary().into() } else { QPWATCH.into() });
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg("daemon").arg("--config").arg(&self.config_file).args(&self.setup.args);
        command.arg("--socket").arg(&self.socket);
        let sysfs = self.dir.path().join("sys");
        for (flag, value) in [
            ("--state-dir", self.state_dir.as_os_str()),
            ("--sysfs", sysfs.as_os_str()),
            ("--interval", "0.2".as_ref()),
            ("--stuck-after", "2".as_ref()),
        ] {
            if !self.setup.sets(flag) {
                command.arg(flag).arg(value);
            }
        }
        if let Some(uid) = self.setup.uid {
            command.uid(uid).gid(uid);
        }
        let log = File::options().create(true).append(true).open(self.dir.path().join("stderr")).unwrap();
        command.env("NOTIFY_SOCKET", self.dir.path().join("notify")).stdin(Stdio::null()).stderr(log);
        let mut running = Running::start(&mut command);
        wait_for("the daemon to be ready", || {
            assert_eq!(running.0.try_wait().unwrap(), None, "the daemon ended: {}", self.stderr());
            std::iter::from_fn(|| self.notification()).find(|said| said.contains("READY=1"))
        });
        self.running = Some(running);
        self.pid = rustix::net::sockopt::socket_peercred(self.connect()).unwrap().pid.as_raw_pid() as u32;
    }

    /// The daemon's own pid, not its wrapper's.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends SIGTERM and waits for the end.
    pub fn stop(&mut self) -> ExitStatus {
        signal(self.pid, Signal::TERM);
        let running = self.running.as_mut().unwrap();
        wait_for("the daemon to stop", || running.0.try_wait().unwrap())
    }

    /// The next message for the service manager, if one is waiting.
    pub fn notification(&self) -> Option<String> {
        let mut message = [0; 4096];
        let length = self.manager.recv(&mut message).ok()?;
        Some(String::from_utf8_lossy(&message[..length]).into_owned())
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.dir.path().join("stderr")).unwrap()
    }

    /// The binary where every user can run it, which the build directory need not be.
    pub fn public_binary(&self) -> PathBuf {
        let path = self.dir.path().join("qpwatch");
        if !path.exists() && fs::hard_link(QPWATCH, &path).is_err() {
            // In another process, so that no child of a parallel test inherits the file open for writing.
            assert!(Command::new("cp").arg(QPWATCH).arg(&path).status().unwrap().success());
        }
        path
    }

    /// `qpwatch COMMAND --socket ...`
    pub fn client(&self, command: &str) -> Command {
        let mut client = super::qpwatch();
        client.args(command.split(' ')).arg("--socket").arg(&self.socket);
        client
    }

    pub fn client_as(&self, uid: u32, command: &str) -> Command {
        let mut client = Command::new(self.public_binary());
        client.args(command.split(' ')).arg("--socket").arg(&self.socket).uid(uid).gid(uid).current_dir("/");
        client
    }

    pub fn dump(&self) -> Value {
        json(&mut self.client("dump --json")).1
    }

    pub fn dump_all(&self) -> Value {
        json(&mut self.client("dump --json -a")).1
    }

    pub fn events(&self) -> Vec<Value> {
        json_lines(&mut self.client("events --json"))
    }

    /// The first event of this kind.
    #[track_caller]
    pub fn wait_for_event(&self, kind: &str) -> Value {
        wait_for(&format!("a {kind} event"), || self.events().into_iter().find(|event| event["event"] == kind))
    }

    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        stream
    }

    /// Sends a line through the socket, and gives the first line of the answer.
    pub fn ask(&self, request: impl std::fmt::Display) -> Value {
        let mut stream = self.connect();
        stream.write_all(format!("{request}\n").as_bytes()).unwrap();
        serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
    }
}

/// Runs a command that must succeed, and gives the JSON objects that it printed.
pub fn json_lines(command: &mut Command) -> Vec<Value> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}
