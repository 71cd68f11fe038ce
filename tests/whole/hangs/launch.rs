//! Starts the real parallel jobs of `tests/data/hangs`, and asks about them. The benchmark uses this too.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Running, json, qpwatch, scratch, wait_for};

pub const ID: &str = "77";
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/hangs");
/// Debian's, which has the packages.
const PYTHON: &str = "/usr/bin/python3";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mpi {
    Open,
    Mpich,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Memory,
    Tcp,
    /// The software adapter, through the shim at this path.
    Adapter(&'static str),
}

/// A job that is yet to start.
pub struct Launch {
    pub command: Command,
    pub home: TempDir,
    mpi: Mpi,
    ranks: u32,
}

/// `cases.c:27`, for the line of this file that has `/* comment */`.
pub fn line(file: &str, comment: &str) -> String {
    let text = fs::read_to_string(source(file)).unwrap();
    format!("{file}:{}", 1 + text.lines().position(|line| line.contains(&format!("/* {comment} */"))).unwrap())
}

pub fn source(file: &str) -> PathBuf {
    Path::new(SOURCES).join(file)
}

impl Launch {
    pub fn new(mpi: Mpi, transport: Transport, ranks: u32) -> Self {
        let mut command = Command::new(if mpi == Mpi::Open { "mpirun.openmpi" } else { "mpirun.mpich" });
        let flags = match (mpi, transport) {
            (Mpi::Open, Transport::Memory) => "--mca pml ob1 --mca btl self,vader",
            (Mpi::Open, Transport::Tcp) => "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
            (Mpi::Open, Transport::Adapter(_)) => "--mca pml ucx --mca osc ucx --mca btl self",
            (Mpi::Mpich, Transport::Memory) => "-hosts localhost",
            (Mpi::Mpich, _) => "-hosts localhost -genv MPIR_CVAR_NOLOCAL 1",
        };
        let open = (mpi == Mpi::Open).then_some(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        command.args(open.into_iter().flatten()).args(flags.split(' ')).args(["-n", &ranks.to_string()]);
        match transport {
            Transport::Memory => command.env("UCX_TLS", "posix,self"),
            Transport::Tcp => command.env("UCX_TLS", "tcp,self").env("UCX_NET_DEVICES", "lo"),
            Transport::Adapter(shim) => command.env("UCX_TLS", "rc_x,self").env("LD_PRELOAD", shim),
        };
        Self { command, home: scratch(), mpi, ranks }
    }

    /// One of the cases in `cases.c`.
    pub fn case(mut self, name: &str) -> Job {
        self.build("cases.c", "-O2 -g").command.args(["./program", name]);
        self.start()
    }

    /// Makes `./program` of a source file.
    pub fn build(&mut self, file: &str, flags: &str) -> &mut Self {
        let compiler = match file.rsplit('.').next() {
            Some("cpp") => "mpicxx",
            Some("f90") => "mpif90",
            _ => "mpicc",
        };
        let mut build = Command::new(format!("{compiler}.{}", if self.mpi == Mpi::Open { "openmpi" } else { "mpich" }));
        build.arg(source(file)).args(flags.split(' ')).args(["-pthread", "-o", "program"]).current_dir(&self.home);
        assert!(build.status().unwrap().success(), "{build:?}");
        self
    }

    pub fn python(mut self, file: &str) -> Job {
        self.command.arg(PYTHON).arg(source(file));
        self.start()
    }

    pub fn torchrun(ranks: u32, file: &str) -> Job {
        let mut command = Command::new(PYTHON);
        command.args(["-m", "torch.distributed.run", "--master_addr=127.0.0.1", "--redirects=1", "--tee=1"]);
        command.arg(format!("--nproc_per_node={ranks}")).arg(source(file)).env("GLOO_SOCKET_IFNAME", "lo");
        Self { command, home: scratch(), mpi: Mpi::Open, ranks }.start()
    }

    /// Returns once every rank has said that it is ready.
    pub fn start(self) -> Job {
        let ranks = self.ranks;
        let job = self.spawn();
        wait_for("the ranks to start", || (0..ranks).all(|rank| job.pid(rank).is_some()).then_some(()));
        job
    }

    pub fn spawn(mut self) -> Job {
        let home = self.home;
        fs::write(home.path().join("qpwatch.toml"), "job.scheduler = 'none'").unwrap();
        let output = File::create(home.path().join("output")).unwrap();
        self.command.env("PBS_JOBID", ID).env("TMPDIR", home.path()).env("XDG_CACHE_HOME", home.path());
        self.command.current_dir(&home).stdin(Stdio::null()).stderr(output.try_clone().unwrap()).stdout(output);
        Job { launcher: Running::start(&mut self.command), home, ranks: self.ranks }
    }
}

/// If a test fails, this prints the job's output.
pub struct Job {
    launcher: Running,
    pub home: TempDir,
    pub ranks: u32,
}

impl Job {
    pub fn output(&self) -> String {
        fs::read_to_string(self.home.path().join("output")).unwrap()
    }

    pub fn pid(&self, rank: u32) -> Option<u32> {
        self.output().split_once(&format!("ready {rank} "))?.1.split_once('\n')?.0.trim().parse().ok()
    }

    /// Adds to a command that runs qpwatch: its arguments, and a configuration without a scheduler.
    pub fn ask_with(&self, mut qpwatch: Command, arguments: &str) -> Command {
        qpwatch.args(arguments.split(' ')).arg("--config=qpwatch.toml").current_dir(&self.home);
        qpwatch
    }

    pub fn ask(&self, arguments: &str) -> Command {
        self.ask_with(qpwatch(), arguments)
    }

    /// That of `qpwatch job` without a daemon.
    pub fn verdict(&self) -> Value {
        json(&mut self.ask(&format!("job {ID} --json -i 2 --socket none"))).1
    }

    /// The first verdict with this `condition`. The ranks may still be on their way to where they hang.
    #[track_caller]
    pub fn wait_for(&self, condition: &str) -> Value {
        let is_wanted = |verdict: &Value| verdict["condition"] == condition;
        wait_for(condition, || Some(self.verdict()).inspect(|verdict| println!("{verdict}")).filter(is_wanted))
    }

    /// Asks the launcher to end its ranks, as they are in process groups of their own.
    pub fn end(&mut self) {
        if self.launcher.0.try_wait().unwrap().is_none() {
            crate::support::signal(self.launcher.pid(), rustix::process::Signal::TERM);
        }
        wait_for("the job to end", || self.launcher.0.try_wait().unwrap());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("the job printed:\n{}", self.output());
        }
    }
}

/// Healthy jobs that could be taken for hung, each with the conditions that are right for it.
pub const HEALTHY: [(&str, &[&str]); 11] = [
    ("allreduce_loop", &["ok"]),
    ("serial_phase", &["waits-for-rank", "ok"]),
    ("working_child", &["waits-for-rank", "ok"]),
    ("computing_thread", &["waits-for-rank", "ok"]),
    ("communicating_thread", &["ok"]),
    ("checkpoint", &["ok"]),
    ("large_transfer", &["ok", "waits-for-rank"]),
    ("large_transfer over tcp", &["livelock", "ok"]),
    ("polling_master", &["ok"]),
    ("lammps", &["ok"]),
    ("hpcc", &["ok", "waits-for-rank"]),
];

pub fn healthy(name: &str) -> Job {
    let mut launch = Launch::new(Mpi::Open, Transport::Memory, 2);
    match name {
        "large_transfer over tcp" => return Launch::new(Mpi::Open, Transport::Tcp, 2).case("large_transfer"),
        "working_child" | "polling_master" => return Launch::new(Mpi::Mpich, Transport::Memory, 2).case(name),
        "lammps" => _ = launch.command.args(["lmp", "-in"]).arg(source("melt.lammps")),
        "hpcc" => {
            // Debian's example, with a larger problem and a grid of two ranks.
            let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").unwrap();
            let changed = |line: &str| match line.split_whitespace().nth(1) {
                Some("Ns") => "6000 Ns\n".into(),
                Some("Ps") => "1 Ps\n".into(),
                _ => format!("{line}\n"),
            };
            fs::write(launch.home.path().join("hpccinf.txt"), example.lines().map(changed).collect::<String>())
                .unwrap();
            launch.command.arg("hpcc");
        }
        case => return launch.case(case),
    }
    let job = launch.spawn();
    wait_for("its ranks", || (job.verdict()["ranks"] == job.ranks).then_some(()));
    job
}
