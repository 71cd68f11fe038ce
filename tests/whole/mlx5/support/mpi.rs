//! Open MPI, with one rank on each of several nodes. It finds the adapter by itself, with no variable of UCX's set.

use std::process::Command;

use tempfile::TempDir;

use super::adapter::{SHIM, program};
use crate::support::QPWATCH;

/// Runs one of `tests/softmlx5/programs` under `qpwatch run`, as job 77.
pub fn mpirun(nodes: u32, name: &str, home: &TempDir) -> Command {
    let mut command = launcher(nodes, home);
    command.args(["env", "PBS_JOBID=77", QPWATCH, "run"]).arg(program(name, home.path()));
    command
}

/// With the ranks' command still to be added.
pub fn launcher(nodes: u32, home: &TempDir) -> Command {
    let hosts: Vec<_> = (1..=nodes).map(|node| format!("node{node}")).collect();
    let mut command = Command::new("mpirun.openmpi");
    command.current_dir(home).env("LD_PRELOAD", SHIM).env("XDG_CACHE_HOME", home.path()).env("TMPDIR", home.path());
    command.args(["--allow-run-as-root", "--bind-to", "none", "--host", &hosts.join(",")]);
    command.args(["--mca", "plm_rsh_agent", "on-node --shell", "--mca", "plm_rsh_no_tree_spawn", "1"]);
    // Debian's settings turn UCX off, and leave on transports that would open the adapter too.
    command.args(["--mca", "pml", "ucx", "--mca", "osc", "ucx", "--mca", "btl", "self"]);
    command
}
