//! A job of an ordinary user on the adapter, and the `peer` processes that a test steers.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};

use super::adapter::{Qp, SHIM, command_on, control, program};
use crate::support::node::ucx_mounts;
use crate::support::ucx::{Ucx, User, private_tmp};
use crate::support::{Running, wait_for};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Rc,
    Dc,
    Ud,
}

impl Transport {
    /// As qpwatch reports it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rc => "rc_mlx5",
            Self::Dc => "dc_mlx5",
            Self::Ud => "ud",
        }
    }

    /// The value of `UCX_TLS`. RC needs UD for its wire-up.
    pub fn selection(self) -> &'static str {
        match self {
            Self::Rc => "rc_mlx5,ud_mlx5",
            Self::Dc => "dc_mlx5",
            Self::Ud => "ud_mlx5",
        }
    }
}

/// Makes a QP retry for 34 s before it fails, where UCX's default gives 8.6 s. DC takes it too.
pub const LONG_RETRIES: (&str, &str) = ("UCX_RC_TIMEOUT", "4s");

/// Job 77. Its trees are read through UCX's own FUSE module if the build has one, and else through the bridge.
pub struct Job {
    ucx_vfs: Option<Running>,
    pub user: User,
    variables: Vec<String>,
}

impl Job {
    pub fn new(ucx: Ucx, transport: Transport) -> Self {
        let has_fuse = matches!(ucx, Ucx::Assertions);
        let user = if has_fuse { private_tmp() } else { User::new() };
        let job = Self { ucx_vfs: has_fuse.then(|| user.ucx_vfs()), variables: Vec::new(), user };
        let home = job.user.home.path().display().to_string();
        job.env(("HOME", &home))
            .env(("LD_PRELOAD", SHIM))
            .env(("LD_LIBRARY_PATH", ucx.library_dir().to_str().unwrap()))
            .env(("UCX_TLS", transport.selection()))
            .env(("UCX_HANDLE_ERRORS", "none"))
            .env(("UCX_WARN_UNUSED_ENV_VARS", "n"))
            .env(("SLURM_JOB_ID", "77"))
    }

    pub fn env(mut self, (name, value): (&str, &str)) -> Self {
        self.variables.push(format!("{name}={value}"));
        self
    }

    /// The value of `coverage.source` for its processes.
    pub fn source(&self) -> &'static str {
        if self.ucx_vfs.is_some() { "mount" } else { "bridge" }
    }

    /// One of `tests/softmlx5/programs` with its arguments. More variables may come before it, as for `env`.
    pub fn command(&self, node: Option<u32>, words: &str) -> Command {
        let mut words = words.split(' ').peekable();
        let mut command = command_on(node, "setpriv");
        let id = User::UID.to_string();
        command.current_dir(&self.user.home).args(["--reuid", &id, "--regid", &id, "--clear-groups", "env", "-i"]);
        command.args(&self.variables).args(std::iter::from_fn(|| words.next_if(|word| word.contains('='))));
        if self.ucx_vfs.is_none() {
            command.arg(&self.user.qpwatch).arg("run");
        }
        command.arg(program(words.next().unwrap(), self.user.home.path())).args(words);
        command
    }

    /// Starts `peer`, as in `peer --spin`.
    pub fn start(&self, node: Option<u32>, words: &str) -> Peer {
        let mut running = Running::start(self.command(node, words).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let answers = BufReader::new(running.0.stdout.take().unwrap()).lines();
        let mut peer = Peer { running, answers, pid: 0 };
        peer.read_status();
        if self.ucx_vfs.is_some() {
            wait_for("its mount", || ucx_mounts().into_iter().find(|mount| mount.ends_with(peer.pid.to_string())));
        }
        peer
    }

    /// A sender, and a receiver to which it is connected.
    pub fn pair(&self) -> (Peer, Peer) {
        let (mut sender, mut receiver) = (self.start(None, "peer"), self.start(None, "peer"));
        sender.connect(&mut receiver);
        (sender, receiver)
    }
}

/// `tests/softmlx5/programs/peer.c`, which lists the commands.
pub struct Peer {
    running: Running,
    answers: Lines<BufReader<ChildStdout>>,
    /// As its node sees it.
    pub pid: u32,
}

#[derive(Debug)]
pub struct Status {
    pub sent: u32,
    pub received: u32,
    pub pending_sends: u32,
    pub errors: u32,
}

impl Peer {
    /// Gives it commands, one a line. It does not poll between them.
    #[track_caller]
    pub fn tell(&mut self, commands: &str) -> Status {
        self.running.0.stdin.as_ref().unwrap().write_all(format!("{commands}\n").as_bytes()).unwrap();
        for _ in commands.lines().skip(1) {
            self.read_status();
        }
        self.read_status()
    }

    #[track_caller]
    fn read_status(&mut self) -> Status {
        loop {
            let line = self.answers.next().expect("the peer has ended").unwrap();
            let numbers: Result<Vec<u32>, _> = line.split(' ').map(str::parse).collect();
            if let Ok(&[pid, sent, received, pending_sends, errors]) = numbers.as_deref() {
                self.pid = pid;
                return Status { sent, received, pending_sends, errors };
            }
            // UCX logs to standard output.
            println!("{line}");
        }
    }

    /// Makes an endpoint, and waits until its first message has arrived.
    #[track_caller]
    pub fn connect(&mut self, to: &mut Self) {
        let before = to.tell("address address").received;
        self.tell("connect address");
        wait_for("the first message", || (to.tell("status").received > before).then_some(()));
        wait_for("the wire-up", || (self.tell("status").pending_sends == 0).then_some(()));
    }

    /// Makes a streaming sender start afresh into the fault that `command` sets. A sender that is far ahead of its
    /// receiver has too few flow-control credits left to reach a signalled send once packets are lost.
    #[track_caller]
    pub fn stream_into_fault(&mut self, receiver: &mut Self, command: &str) {
        let sent = self.tell("wait").sent;
        wait_for("the receiver to catch up", || (receiver.tell("status").received >= sent).then_some(()));
        wait_for("the credits to be granted", || {
            let is_sending = |qp: &Qp| qp.queued > 0 && qp.wait == "none";
            (!control("list").iter().any(is_sending)).then_some(())
        });
        control(command);
        self.tell("stream");
    }

    /// For a control command, on a host that is not one of several nodes.
    pub fn scope(&self) -> String {
        format!("pid {}", self.pid)
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.running.0.try_wait().unwrap()
    }
}
