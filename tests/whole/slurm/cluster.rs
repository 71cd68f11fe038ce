//! A real two-node Slurm with a daemon on each node, inside `isolated`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::cluster_cgroup::Cgroup;
use crate::hook::set_port;
use crate::support::node::{fake_vfs, for_all_users};
use crate::support::{QPWATCH, Running, json, wait_for};

pub const LAB: &str = "/run/lab";

/// A line for slurm.conf: Slurm tracks a step's processes by cgroup, as most sites do, and waits for every one to end.
pub const CGROUP: &str = "ProctrackType=proctrack/cgroup\n";

/// The fields are dropped in this order: a cgroup can be removed only after its processes have ended.
pub struct Cluster {
    _daemons: Running,
    _cgroup: Option<Cgroup>,
}

/// Runs a shell command line as a user, and gives what it printed.
#[track_caller]
pub fn sh(uid: u32, line: &str) -> String {
    let output = shell(uid, line).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn shell(uid: u32, line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).env_clear().env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    shell.uid(uid).gid(uid).current_dir("/");
    shell
}

impl Cluster {
    /// `config` follows the `[hook]` heading of qpwatch's configuration, and `slurm` goes into slurm.conf.
    pub fn start(config: &str, slurm: &str) -> Self {
        Self::start_with(include_str!("../../../packaging/slurm/slurm.conf"), config, slurm)
    }

    /// The daemons run, and Slurm knows nothing of them.
    pub fn without_hooks() -> Self {
        Self::start_with("", "", "")
    }

    /// Lays what the package has for `/usr/lib` and `/usr/share` out under `package` in the lab.
    pub fn build_package(&self) {
        let line = "set -e; mkdir -p package/lib/qpwatch package/share; cp -r packaging package/share/qpwatch
            cc -shared -fPIC -Wall -Wextra -Werror -o package/lib/qpwatch/spank_qpwatch.so packaging/bridge/spank.c
            cp packaging/bridge/spank.conf package/lib/qpwatch
            qpwatch generate bridge package/lib/qpwatch/libqpwatch_bridge.so";
        sh(0, &format!("cd {LAB}; {line}"));
    }

    fn start_with(snippet: &str, config: &str, slurm: &str) -> Self {
        sh(0, "mount -t tmpfs -o mode=755 run /run && mkdir -p /run/lab/bin && mkdir -m 1777 /run/lab/out");
        sh(0, &format!("cp -r '{}/packaging' {LAB}", env!("CARGO_MANIFEST_DIR")));
        let lab = Path::new(LAB);
        for program in [Path::new(QPWATCH), fake_vfs()] {
            for_all_users(program, &lab.join("bin"));
        }
        let watch = "[watch]\ninterval = 0.2\nstuck_after = 2\nquiet_after = 3\n[daemon]\nsysfs = '/var/lib/sys'";
        fs::write(lab.join("qpwatch.toml"), format!("{watch}\n[hook]\n{config}\n")).unwrap();
        fs::write(lab.join("snippet.conf"), snippet).unwrap();
        fs::write(lab.join("slurm.conf"), slurm).unwrap();
        fs::write(lab.join("cluster.sh"), include_str!("cluster.sh")).unwrap();
        for node in ["n1", "n2"] {
            Self::set_port(node, "4: ACTIVE");
        }
        let cgroup = slurm.contains(CGROUP.trim()).then(Cgroup::create);
        let daemons = Running::start(&mut shell(0, "exec sh /run/lab/cluster.sh"));
        let cluster = Self { _daemons: daemons, _cgroup: cgroup };
        wait_for("the controller", || lab.join("ready").exists().then_some(()));
        for node in ["n1", "n2"] {
            cluster.wait_for_node(node, "idle none");
            wait_for("the daemon", || UnixStream::connect(Self::socket(node)).ok());
        }
        cluster
    }

    pub fn set_port(node: &str, state: &str) {
        set_port(&Path::new(LAB).join(node).join("lib/sys"), "state", state);
    }

    pub fn install(&self, name: &str, script: &str) {
        let path = Path::new(LAB).join("bin").join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    fn socket(node: &str) -> String {
        format!("{LAB}/{node}/run/qpwatch.sock")
    }

    pub fn daemon_pid(&self, node: &str) -> u32 {
        let stream = UnixStream::connect(Self::socket(node)).unwrap();
        rustix::net::sockopt::socket_peercred(stream).unwrap().pid.as_raw_pid() as u32
    }

    /// Runs a shell command line on a node, as root.
    pub fn on(&self, node: &str, line: &str) -> String {
        sh(0, &format!("nsenter -m -p -u -t {} {line}", self.daemon_pid(node)))
    }

    pub fn dump(&self, node: &str) -> Value {
        json(&mut shell(0, &format!("qpwatch dump --json --socket {}", Self::socket(node)))).1
    }

    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(Path::new(LAB).join(name)).unwrap_or_default()
    }

    /// What both daemons have logged.
    pub fn journal(&self) -> String {
        self.log("n1/daemon.log") + &self.log("n2/daemon.log")
    }

    #[track_caller]
    pub fn wait_for_journal(&self, text: &str) {
        wait_for(text, || self.journal().contains(text).then_some(()));
    }

    /// The node's state and reason.
    pub fn node(&self, node: &str) -> String {
        sh(0, &format!("sinfo -h -N -n {node} -o '%T %E'"))
    }

    #[track_caller]
    pub fn wait_for_node(&self, node: &str, wanted: &str) {
        wait_for(&format!("{node} to be {wanted}"), || (self.node(node) == wanted).then_some(()));
    }

    /// Submits a batch job, and gives its id.
    pub fn submit(&self, uid: u32, options: &str, line: &str) -> String {
        sh(uid, &format!("sbatch --parsable -o {LAB}/out/%j.log {options} --wrap '{line}'"))
    }

    /// Cancels a job, with all of its components or array tasks, and waits until their epilogs have run.
    pub fn cancel(&self, job: &str) {
        sh(0, &format!("scancel {job}"));
        wait_for("the job to end", || {
            let states = sh(0, &format!("squeue -h -t all -j {job} -o %T"));
            states.lines().all(|state| ["CANCELLED", "COMPLETED", "FAILED"].contains(&state)).then_some(())
        });
    }

    /// Waits for a process of which `wanted` holds.
    #[track_caller]
    pub fn wait_for_process(&self, node: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        wait_for("the process", || self.dump(node)["processes"].as_array()?.iter().find(|it| wanted(it)).cloned())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = shell(0, "tail -n 15 /run/lab/slurm*.log /run/lab/*/*.log; sinfo -NR; squeue -t all; for n in n1 n2; do qpwatch dump --json --socket /run/lab/$n/run/qpwatch.sock; done").status();
        }
    }
}
