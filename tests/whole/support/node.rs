//! A simulated node: starts `fake-vfs` and steers it. `docs/development/simulator.md` lists the flags and the commands.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{QPWATCH, Running, scratch, wait_for};

/// Uids that every Debian system has, as `fusermount3` wants a name. Each has a group of the same number.
pub const USERS: [u32; 3] = [1, 2, 65534];

/// Set in a test that runs in namespaces of its own.
const ISOLATED: &str = "QPWATCH_TEST_ISOLATED";

/// The simulator's binary. Cargo builds only this package's binaries for its tests, so this asks for it.
pub fn fake_vfs() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        if !is_isolated() {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args(["build", "--quiet", "--offline", "--bin", "fake-vfs"]).current_dir(env!("CARGO_MANIFEST_DIR"));
            let output = cargo.args((!cfg!(debug_assertions)).then_some("--release")).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        Path::new(QPWATCH).with_file_name("fake-vfs")
    });
    &PATH
}

pub fn is_isolated() -> bool {
    std::env::var_os(ISOLATED).is_some()
}

/// Runs the calling test again in mount, pid and network namespaces of its own, where `body` is called.
///
/// The whole node is then the test's: it has only its own processes and UCX mounts, loopback is up, every user may
/// use FUSE, and whatever is left ends with the test. Make this the test's only statement.
pub fn isolated(body: impl FnOnce()) {
    if is_isolated() {
        furnish_namespaces();
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output = again_in_namespaces().args(["--exact", &test, "--nocapture", "--include-ignored"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("ok. 1 passed"), "{said}");
}

/// This program, below a shell that is the namespace's first process and reaps its orphans.
pub fn again_in_namespaces() -> Command {
    fake_vfs();
    let mut command = Command::new("unshare");
    command.args(["-mpfn", "--mount-proc", "--kill-child", "sh", "-c", r#""$@"; exit $?"#, "sh"]);
    command.arg(std::env::current_exe().unwrap()).env(ISOLATED, "1");
    command
}

pub fn furnish_namespaces() {
    for mount in ucx_mounts() {
        let _ = unmount(&mount, UnmountFlags::DETACH);
    }
    let script = r#"ip link set lo up && mount -t tmpfs devices "$1" && mknod -m 666 "$1/fuse" c 10 229 &&
        mount --bind "$1/fuse" /dev/fuse && umount -l "$1""#;
    assert!(Command::new("sh").args(["-c", script, "sh"]).arg(scratch().path()).status().unwrap().success());
}

pub fn ucx_mounts() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap();
    let table = String::from_utf8_lossy(&table);
    let lines = table.lines().filter(|line| line.contains(" - fuse.ucx_vfs "));
    lines.map(|line| line.split(' ').nth(4).unwrap().into()).collect()
}

/// A copy of a program that other users can run, wherever the build directory is.
pub fn for_all_users(program: impl AsRef<Path>, directory: &Path) -> PathBuf {
    let copy = directory.join(program.as_ref().file_name().unwrap());
    // Written by another process, since a file that a forking thread has open for writing cannot be executed.
    assert!(Command::new("install").arg("-m755").arg(program.as_ref()).arg(&copy).status().unwrap().success());
    copy
}

#[derive(Default)]
pub struct NodeBuilder {
    args: Vec<String>,
    env: Vec<(String, String)>,
    user: Option<u32>,
    parent: Option<PathBuf>,
    namespaces: Option<&'static str>,
    name: Option<String>,
}

impl NodeBuilder {
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs the ranks as one of `USERS`. They can mount only inside `isolated`.
    pub fn user(self, uid: u32) -> Self {
        Self { user: Some(uid), ..self }
    }

    /// Puts the trees beside another node's.
    pub fn parent(self, parent: &Path) -> Self {
        Self { parent: Some(parent.into()), ..self }
    }

    /// The ranks' command name.
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Keeps the mounts in a mount namespace of the node's own, as a job's private `/tmp` does.
    pub fn private_mounts(self) -> Self {
        Self { namespaces: Some("-m"), ..self }
    }

    /// The same with a pid namespace too. `Node::pid` still gives the pid that the test sees.
    pub fn container(self) -> Self {
        Self { namespaces: Some("-mpf --mount-proc"), ..self }
    }

    /// Returns once every tree is in place.
    pub fn start(self) -> Node {
        let home = scratch();
        let parent = self.parent.unwrap_or_else(|| home.path().join("ucx"));
        if std::fs::create_dir(&parent).is_ok() {
            std::fs::set_permissions(&parent, PermissionsExt::from_mode(0o1777)).unwrap();
        }
        let mut program = fake_vfs().to_owned();
        if self.user.is_some() || self.name.is_some() {
            let copy = for_all_users(program, home.path());
            program = copy.with_file_name(self.name.as_deref().unwrap_or("fake-vfs"));
            std::fs::rename(copy, &program).unwrap();
        }
        let unshare = self.namespaces.map(|flags| format!("unshare {flags}"));
        let setpriv = self.user.map(|uid| format!("setpriv --reuid {uid} --regid {uid} --clear-groups"));
        let wrappers = [unshare, setpriv].into_iter().flatten().collect::<Vec<_>>().join(" ");
        let mut words = wrappers.split_whitespace().map(OsStr::new).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(self.args).arg("-p").arg(&parent).envs(self.env).current_dir("/");
        let mut process = Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut output = BufReader::new(process.0.stdout.take().unwrap());
        let ready = receive(&mut output);
        let mut pids: Vec<_> = ready["ranks"].as_array().unwrap().iter().map(|it| number(&it["pid"]) as u32).collect();
        if self.namespaces.is_some_and(|flags| flags.contains("proc")) {
            pids = children(children(process.pid())[0]);
        }
        let pipes = Mutex::new((process.0.stdin.take().unwrap(), output));
        Node { pipes, process, pids, parent, _home: home }
    }
}

pub struct Node {
    pipes: Mutex<(std::process::ChildStdin, BufReader<std::process::ChildStdout>)>,
    process: Running,
    pids: Vec<u32>,
    parent: PathBuf,
    _home: tempfile::TempDir,
}

/// The truth about one QP. `qp_num` and `path` are as qpwatch reports them.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Qp {
    /// Its number in commands.
    pub qp: usize,
    pub qp_num: String,
    pub transport: String,
    pub path: String,
    pub owed: bool,
}

impl Node {
    /// A node from the arguments of `fake-vfs`, such as `"stall --ranks 4 --mode plain"`. It is mounted unless they
    /// name a mode. Unless they say otherwise it has 2 ranks of 4 idle `rc_mlx5` QPs on `mlx5_0`, in job 1000.
    pub fn with(args: &str) -> NodeBuilder {
        let mode = if args.contains("--mode") { "" } else { "--mode fuse" };
        NodeBuilder { args: shlex::split(&format!("{args} {mode}")).unwrap(), ..NodeBuilder::default() }
    }

    pub fn start(args: &str) -> Self {
        Self::with(args).start()
    }

    /// What `-p` takes.
    pub fn parent(&self) -> &Path {
        &self.parent
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.pids[rank]
    }

    pub fn pids(&self) -> &[u32] {
        &self.pids
    }

    /// Sends a command such as `stall 0:1`, and gives each rank's answer once it has taken effect.
    /// A rank that is stopped answers only when it is continued.
    #[track_caller]
    pub fn tell(&self, command: &str) -> Vec<Value> {
        let (input, output) = &mut *self.pipes.lock().unwrap();
        writeln!(input, "{command}").unwrap();
        let answer = receive(output);
        answer["ranks"].as_array().unwrap_or_else(|| panic!("{command}: {answer}")).clone()
    }

    /// Stalls a QP, and says which it is.
    pub fn stall(&self, rank: usize, qp: usize) -> Qp {
        self.tell(&format!("stall {rank}:{qp}"));
        self.qp(rank, qp)
    }

    pub fn recover(&self, rank: usize, qp: usize) {
        self.tell(&format!("recover {rank}:{qp}"));
    }

    pub fn qp(&self, rank: usize, qp: usize) -> Qp {
        self.qps(&format!("qps {rank}:{qp}")).remove(0)
    }

    /// The QPs in the answer to `qps`, `add`, `add-stalled` or `churn`.
    pub fn qps(&self, command: &str) -> Vec<Qp> {
        let lists = self.tell(command).into_iter().map(|mut rank| rank["qps"].take());
        lists.flat_map(|list| serde_json::from_value::<Vec<Qp>>(list).unwrap()).collect()
    }

    /// The FUSE requests that a rank has taken so far.
    pub fn requests(&self, rank: usize) -> u64 {
        number(&self.status(rank)["requests"])
    }

    pub fn status(&self, rank: usize) -> Value {
        self.tell(&format!("status {rank}")).remove(0)
    }

    /// Waits until a rank that was told to `wedge` holds somebody's request, which no signal can then end.
    pub fn wait_until_holding(&self, rank: usize) {
        wait_for("the wedged rank to take a request", || (self.status(rank)["holding"] == true).then_some(()));
    }

    /// Sends a rank SIGSTOP, and waits until all its threads stand still.
    pub fn stop(&self, rank: usize) {
        super::signal(self.pid(rank), Signal::STOP);
        wait_for("the rank to stop", || {
            let mut threads = procfs::process::Process::new(self.pid(rank) as i32).unwrap().tasks().unwrap().flatten();
            threads.all(|thread| thread.stat().is_ok_and(|stat| stat.state == 'T')).then_some(())
        });
    }

    pub fn resume(&self, rank: usize) {
        super::signal(self.pid(rank), Signal::CONT);
    }

    /// Ends a rank, and waits until it and its tree are gone.
    pub fn exit(&self, rank: usize) {
        self.tell(&format!("exit {rank}"));
        wait_for("the rank to exit", || (!Path::new(&format!("/proc/{}", self.pid(rank))).exists()).then_some(()));
    }

    /// Kills the ranks together with the process that would unmount their trees, which leaves those stale.
    pub fn crash(&mut self) {
        rustix::process::kill_process_group(Pid::from_child(&self.process.0), Signal::KILL).unwrap();
        for pid in &self.pids {
            let threads = || std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
            wait_for("the rank to die", || (threads() <= 1).then_some(()));
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.process.0), Signal::KILL);
        for pid in &self.pids {
            let tree = self.parent.join(pid.to_string());
            let _ = unmount(&tree, UnmountFlags::DETACH);
            let _ = std::fs::remove_dir_all(tree);
        }
    }
}

#[track_caller]
fn receive(output: &mut impl BufRead) -> Value {
    serde_json::from_str(&output.lines().next().expect("fake-vfs has ended").unwrap()).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// A process's children, oldest first.
pub fn children(pid: u32) -> Vec<u32> {
    let all = procfs::process::all_processes().unwrap().flatten().filter_map(|process| process.stat().ok());
    let mut children: Vec<_> = all.filter(|stat| stat.ppid == pid as i32).collect();
    children.sort_by_key(|stat| (stat.starttime, stat.pid));
    children.iter().map(|stat| stat.pid as u32).collect()
}
