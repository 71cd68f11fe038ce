//! Builds and starts the adapter, sets its faults, and asks it for the truth.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::daemon::json_lines;
use crate::support::node::for_all_users;
use crate::support::wait_for;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/softmlx5");
const BUILD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/softmlx5");
pub const SHIM: &str = "/dev/softmlx5/bin/libsoftmlx5.so";

/// Set in a test that runs below `with-adapter`.
const INSIDE: &str = "QPWATCH_TEST_ON_ADAPTER";

/// Runs the calling test again on a node that has an adapter, where `body` is called. Whatever is left ends with the
/// test. Make this the test's only statement.
pub fn with_adapter(body: impl FnOnce()) {
    run_below_with_adapter(&[], body);
}

/// The same on a login host, beside nodes that are numbered from 1.
pub fn with_nodes(count: u32, body: impl FnOnce()) {
    run_below_with_adapter(&["--nodes", &count.to_string()], body);
}

fn run_below_with_adapter(options: &[&str], body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(Path::new(SOURCE).join("with-adapter"));
    command.env("SOFTMLX5_BUILD", build()).env(INSIDE, "1").args(options);
    // Only the jobs get the shim, and qpwatch runs as it does anywhere.
    command.args(["env", "-u", "LD_PRELOAD"]).arg(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &test, "--nocapture", "--include-ignored"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{said}");
    assert!(output.status.success() && said.contains("ok. 1 passed"), "the test failed on the adapter");
}

/// Brings the adapter and its programs up to date, and gives their directory.
pub fn build() -> &'static Path {
    fs::create_dir_all(BUILD).unwrap();
    let lock = File::create(Path::new(BUILD).join("lock")).unwrap();
    lock.lock().unwrap();
    let mut make = Command::new("make");
    make.args(["-s", "-C", SOURCE, "adapter", "programs", "CFLAGS=-O2 -Werror"]).arg(format!("OUT={BUILD}"));
    assert!(make.status().unwrap().success(), "{make:?}");
    Path::new(BUILD)
}

/// A copy in `dir` of one of `tests/softmlx5/programs`.
pub fn program(name: &str, dir: &Path) -> PathBuf {
    let copy = dir.join(name);
    if copy.exists() { copy } else { for_all_users(Path::new(BUILD).join(name), dir) }
}

/// A command on one of the nodes of [`with_nodes`], or on this host.
pub fn command_on(node: Option<u32>, program: impl AsRef<OsStr>) -> Command {
    let Some(node) = node else { return Command::new(program) };
    let mut command = Command::new("on-node");
    command.arg(format!("node{node}")).arg(program);
    command
}

/// The truth about a QP.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Qp {
    pub node: u32,
    pub pid: u32,
    /// As qpwatch writes it.
    #[serde(rename = "qp")]
    pub number: String,
    pub transport: String,
    pub state: String,
    pub peer_node: u32,
    pub requests: u64,
    pub completions: u64,
    pub last_completed: u16,
    /// Blocks that are posted and not sent.
    pub queued: u32,
    /// Requests among those that ask for a completion.
    pub signalled: u32,
    pub wait: String,
}

impl Qp {
    /// Whether it is an RC QP or a DCI, which qpwatch knows by number.
    pub fn is_reliable_sender(&self) -> bool {
        self.transport == "rc" || self.transport == "dci"
    }
}

/// Runs a control command such as `hold pid 12`, and gives the QPs that it met.
pub fn control(command: &str) -> Vec<Qp> {
    let lines = json_lines(Command::new("softmlx5").args(command.split(' ')));
    lines.into_iter().map(|line| serde_json::from_value(line).unwrap()).collect()
}

/// Waits until a fault has left a QP of `scope`, such as `pid 12`, owing a completion.
#[track_caller]
pub fn wait_for_owing_qp(scope: &str) -> Qp {
    wait_for("a signalled request to wait in the adapter", || {
        control(&format!("list {scope}")).into_iter().find(|qp| qp.is_reliable_sender() && qp.signalled > 0)
    })
}

/// Waits until no request of any QP waits in the adapter.
#[track_caller]
pub fn wait_until_all_is_sent() {
    wait_for("the adapter to send everything", || control("list").iter().all(|qp| qp.queued == 0).then_some(()));
}

/// A counter of a node's port, such as `counters/port_xmit_packets`, as that node sees it.
pub fn counter(node: u32, name: &str) -> u64 {
    let file = format!("/sys/class/infiniband/mlx5_0/ports/1/{name}");
    let output = command_on(Some(node), "cat").arg(file).output().unwrap();
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}
