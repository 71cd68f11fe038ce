//! Starts verbs programs as job 77 of an ordinary user.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Stdio};

use crate::mlx5::support::adapter::{SHIM, command_on, program};
use crate::support::node::for_all_users;
use crate::support::ucx::{Ucx, User, cache};
use crate::support::{Running, wait_for};

/// Their private structures differ.
#[derive(Clone, Copy, Debug)]
pub enum RdmaCore {
    Debian,
    /// It comes with conda-forge's UCX.
    Conda,
}

pub struct Job {
    pub user: User,
    rdma_core: RdmaCore,
}

impl Job {
    pub fn new(rdma_core: RdmaCore) -> Self {
        Self { user: User::new(), rdma_core }
    }

    /// Variables may come before the program, as for `env`.
    pub fn command(&self, node: Option<u32>) -> Command {
        let (mut command, id) = (command_on(node, "setpriv"), User::UID.to_string());
        command.current_dir(&self.user.home).args(["--reuid", &id, "--regid", &id, "--clear-groups", "env", "-i"]);
        command.args(["PATH=/usr/bin", "SLURM_JOB_ID=77", &format!("LD_PRELOAD={SHIM}")]);
        command.arg(format!("HOME={}", self.user.home.path().display()));
        if let RdmaCore::Conda = self.rdma_core {
            command.arg(format!("LD_LIBRARY_PATH={}", Ucx::Conda.library_dir().display()));
        }
        command
    }

    /// `tests/softmlx5/programs/verbs.c`, once it is ready.
    pub fn verbs(&self, arguments: &str) -> Verbs {
        let mut command = self.command(None);
        command.arg(program("verbs", self.user.home.path())).args(arguments.split(' ')).stdout(Stdio::piped());
        let mut running = Running::start(&mut command);
        let lines = BufReader::new(running.0.stdout.take().unwrap()).lines();
        let mut verbs = Verbs { _running: running, lines, pid: 0 };
        verbs.wait_until_ready();
        verbs
    }

    /// The client and the server of a tool that takes its server's address last, and has it listen on port 18515.
    pub fn client_and_server(&self, line: &str) -> [Running; 2] {
        let start = |more: &[&str]| Running::start(self.command(None).args(line.split(' ')).args(more));
        let server = start(&[]);
        let listens = || !Command::new("ss").args(["-Hltn", "sport = 18515"]).output().unwrap().stdout.is_empty();
        wait_for("the server to listen", || listens().then_some(()));
        [start(&["127.0.0.1"]), server]
    }

    /// `tests/softmlx5/programs/nccl_ring.py`, once it passes messages. With `on_nodes`, rank 0 is on node 1 and so on,
    /// and the bridge learns the peers.
    pub fn ring(&self, size: u32, on_nodes: bool) -> Ring {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/softmlx5/programs/nccl_ring.py");
        let script = for_all_users(script, self.user.home.path());
        let start = |rank: u32| {
            let mut command = self.command(on_nodes.then_some(rank + 1));
            // Each retry takes 4 s, and there are eight.
            command.args(["NCCL_IB_TIMEOUT=20", &format!("SLURM_PROCID={rank}")]);
            // With a recent libmlx5, NCCL would ask about this through an ioctl that the adapter lacks.
            command.arg("NCCL_IB_DATA_DIRECT=0");
            match on_nodes {
                true => command.args(["NCCL_SOCKET_IFNAME=eth0", "QPWATCH_PEERS=1"]).arg(&self.user.qpwatch).arg("run"),
                false => command.arg("NCCL_SOCKET_IFNAME=lo"),
            };
            command.arg("python3").arg(&script).arg(cache().join("nccl")).args([rank.to_string(), size.to_string()]);
            Running::start(&mut command)
        };
        let ring = Ring { ranks: (0..size).map(start).collect(), dir: self.user.home.path().to_owned() };
        wait_for("the ring to pass messages", || ring.steps().all(|step| step > 1).then_some(()));
        ring
    }
}

pub struct Verbs {
    _running: Running,
    lines: Lines<BufReader<ChildStdout>>,
    pub pid: u32,
}

impl Verbs {
    pub fn wait_until_ready(&mut self) {
        let line = self.lines.next().expect("the program has ended").unwrap();
        self.pid = line.strip_prefix("ready ").unwrap().parse().unwrap();
    }
}

pub struct Ring {
    pub ranks: Vec<Running>,
    dir: PathBuf,
}

impl Ring {
    fn steps(&self) -> impl Iterator<Item = u64> {
        let step = |rank| fs::read_to_string(self.dir.join(format!("step-{rank}"))).ok()?.parse().ok();
        (0..self.ranks.len()).map(move |rank| step(rank).unwrap_or(0))
    }

    /// Calls `action` while all ranks are between two steps.
    pub fn between_steps(&self, action: impl FnOnce()) {
        let limit = self.steps().max().unwrap() + 200;
        fs::write(self.dir.join("limit"), limit.to_string()).unwrap();
        wait_for("the ranks to pause", || self.steps().all(|step| step == limit).then_some(()));
        action();
        fs::remove_file(self.dir.join("limit")).unwrap();
    }

    pub fn mute(&self, rank: u32) {
        fs::write(self.dir.join(format!("mute-{rank}")), "").unwrap();
    }
}
