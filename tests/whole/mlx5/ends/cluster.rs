//! A real Slurm on the adapter's nodes, with the shipped hooks and a daemon on each.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::fates::{NODES, wait_for_line};
use crate::mlx5::support::adapter::{SHIM, program};
use crate::slurm::cluster::{sh, shell};
use crate::support::node::{USERS, for_all_users};
use crate::support::{QPWATCH, Running, json, scratch, wait_for};

pub const OWNER: u32 = USERS[0];

pub struct Cluster {
    _daemons: Running,
    lab: TempDir,
}

pub struct Job {
    pub id: String,
    pub dir: PathBuf,
}

impl Cluster {
    pub fn start(config: &str) -> Self {
        let lab = scratch();
        fs::create_dir(lab.path().join("bin")).unwrap();
        for_all_users(QPWATCH, &lab.path().join("bin"));
        program("allreduce", &lab.path().join("bin"));
        sh(0, &format!("cp -r '{}/packaging' {}", env!("CARGO_MANIFEST_DIR"), lab.path().display()));
        fs::write(lab.path().join("slurm.sh"), include_str!("slurm.sh")).unwrap();
        fs::write(lab.path().join("qpwatch.toml"), config).unwrap();
        let daemons = Running::start(Command::new("sh").arg(lab.path().join("slurm.sh")).arg(lab.path()));
        wait_for("the controller", || lab.path().join("ready").exists().then_some(()));
        wait_for("the nodes", || (sh(0, "sinfo -h -o '%D %T'") == format!("{NODES} idle")).then_some(()));
        Self { _daemons: daemons, lab }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.lab.path().join(name)
    }

    fn dump(&self, node: u32) -> Value {
        let socket = self.path(&format!("node{node}/run/qpwatch/qpwatch.sock"));
        json(&mut shell(0, &format!("qpwatch dump --json --socket {}", socket.display()))).1
    }

    /// Starts `allreduce` with one rank on each node, behind the shell commands `before`. Returns once every daemon
    /// has seen it communicate.
    pub fn submit(&self, before: &str) -> Job {
        let dir = tempfile::tempdir_in(self.path("out")).unwrap().keep();
        std::os::unix::fs::chown(&dir, Some(OWNER), Some(OWNER)).unwrap();
        fs::write(dir.join("rank"), format!("{before}\nexec qpwatch run allreduce\n")).unwrap();
        let variables = format!("HOME={0} TMPDIR={0} LD_PRELOAD={SHIM}", dir.display());
        let mpirun = "mpirun.openmpi --bind-to none -npernode 1 --mca pml ucx --mca osc ucx --mca btl self sh rank";
        let line =
            format!("cd {} && {variables} sbatch --parsable -N{NODES} -o output --wrap '{mpirun}'", dir.display());
        let id = sh(OWNER, &line);
        wait_for_line(&dir, "reducing");
        for node in 1..=NODES {
            let communicates = |job: &Value| job["job"] == id && job["state"] == "communicating";
            wait_for("its traffic", || self.dump(node)["jobs"].as_array()?.iter().any(communicates).then_some(()));
        }
        Job { id, dir }
    }

    /// The first picture in a summary can be of a rank that has yet to publish its queues.
    pub fn wait_for_summaries_of_its_traffic(&self, job: &Job) {
        for node in 1..=NODES {
            let file = self.path(&format!("node{node}/lib/qpwatch/jobs/{}/node{node}.{OWNER}.json", job.id));
            let has_traffic = |summary: &Value| summary["jobs"][0]["state"] == "communicating";
            wait_for("its summary", || serde_json::from_slice(&fs::read(&file).ok()?).ok().filter(has_traffic));
        }
    }

    pub fn pid_on(&self, node: u32) -> u64 {
        self.dump(node)["processes"][0]["pid"].as_u64().unwrap()
    }
}

impl Job {
    pub fn wait_for_its_end(&self) {
        wait_for("the epilogs", || sh(0, &format!("squeue -h -j {}", self.id)).is_empty().then_some(()));
    }

    /// As its owner gets it, in JSON and in words.
    pub fn verdict(&self, config: Option<&Path>) -> (Value, String) {
        let config = config.map_or(String::new(), |file| format!("--config {}", file.display()));
        let line = format!("qpwatch job {} {config}", self.id);
        let text = String::from_utf8(shell(OWNER, &line).output().unwrap().stdout).unwrap();
        (json(&mut shell(OWNER, &format!("{line} --json"))).1, text)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = shell(0, "tail -n 12 slurmctld.log */*.log out/*/output; squeue -t all")
                .current_dir(&self.lab)
                .status();
        }
    }
}
