//! `qpwatch run` and the bridge, on real builds of UCX.

mod churn;
mod client;
mod containers;
mod inside;
mod peers;
mod races;
mod unchanged;
mod watch;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::node::isolated;
use crate::support::ucx::{Loader, PERFTEST_LOOP, Ucx, User, has_bridge, private_tmp, process};
use crate::support::{Running, json, qpwatch, scratch, wait_for};

/// Two listening sockets, and the file of one.
const BRIDGE_DESCRIPTORS: usize = 3;
/// The bridge stays above this under the usual limit of 1,024 open files, or a higher one.
const HIGH_DESCRIPTOR: u32 = 990;

fn descriptors(pid: u32) -> Vec<u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

fn await_bridge(pid: u32) {
    wait_for("the bridge's thread", || has_bridge(pid).then_some(()));
}

#[track_caller]
fn assert_observed(mut qpwatch: Command, pids: &[u32]) {
    let (code, report) = json(qpwatch.args(["check", "-i", "1", "--json"]));
    for &pid in pids {
        let process = process(&report, pid).unwrap_or_else(|| panic!("{pid} is not in {report}"));
        assert!(process["visibility"] == "observed" && process["coverage"]["source"] == "bridge", "{process}");
    }
    assert_eq!(code, 0, "{report}");
}

/// Builds one of `tests/data/bridge`.
fn compile(source: &str, flags: &[&str], program: &Path) -> PathBuf {
    let source = format!("{}/tests/data/bridge/{source}.c", env!("CARGO_MANIFEST_DIR"));
    stdout(Command::new("cc").args(["-O1", "-pthread", "-o"]).arg(program).arg(source).args(flags));
    program.into()
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs root, FUSE and UCX"]
fn every_build_is_observed_for_an_ordinary_user_with_no_fuse() {
    isolated(|| {
        let user = private_tmp();
        // This node is the test's own.
        fs::set_permissions("/dev/fuse", Permissions::from_mode(0o000)).unwrap();
        let late = [Ucx::Debian, Ucx::Conda, Ucx::Wheel, Ucx::Fuse]
            .map(|ucx| Loader::start(user.run().args(user.loading(ucx, "worker wait"))));
        let linked = [Ucx::Debian, Ucx::Conda].map(|ucx| {
            let mut perftest = user.run();
            perftest.arg("nice").arg(ucx.program("ucx_perftest")).args(PERFTEST_LOOP);
            Running::start(perftest.stdout(std::process::Stdio::null()))
        });
        let pids: Vec<_> = late.iter().map(|loader| loader.pid).chain(linked.iter().map(Running::pid)).collect();
        pids.iter().copied().for_each(await_bridge);
        assert_observed(user.command(&user.qpwatch), &pids);
        assert_observed(qpwatch(), &pids);
    });
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn run_ends_as_its_command_does() {
    let user = User::new();
    let status = |words: &[&str]| user.run().args(words).output().unwrap().status;
    assert!(status(&["unshare", "-Ur", "true"]).success());
    assert_eq!(status(&["--", "sh", "-c", "exit 42"]).code(), Some(42));
    assert_eq!(status(&["sh", "-c", "kill -TERM $$"]).signal(), Some(15));
    assert_eq!(status(&["no-such-program"]).code(), Some(127));
    assert_eq!(status(&["/etc/passwd"]).code(), Some(126));
    assert_eq!(status(&[]).code(), Some(3));
    assert_eq!(stdout(user.run().args(["echo", "--watch", "-h"])), "--watch -h\n");
}

#[test]
#[ignore = "needs root and UCX"]
fn the_bridge_is_added_once_and_after_other_preloads() {
    let user = User::new();
    let mut nested = user.run();
    nested.env("TMPDIR", user.home.path());
    nested.env("LD_PRELOAD", "libm.so.6").arg(&user.qpwatch).args(["run", "printenv", "LD_PRELOAD"]);
    let list = stdout(&mut nested);
    let [first, bridge] = list.trim().split(':').collect::<Vec<_>>()[..] else { panic!("{list}") };
    assert_eq!(first, "libm.so.6");
    assert!(bridge.starts_with(user.home.path().to_str().unwrap()), "{bridge}");
}

#[test]
#[ignore = "needs root and UCX"]
fn the_library_is_never_taken_from_where_others_can_write_or_where_it_is_damaged() {
    let user = User::new();
    let preload = || stdout(user.run().env("TMPDIR", user.home.path()).args(["printenv", "LD_PRELOAD"]));
    fs::create_dir(user.home.path().join(".cache")).unwrap();
    std::os::unix::fs::chown(user.home.path().join(".cache"), Some(User::UID), None).unwrap();
    let first = preload();
    let cache = user.home.path().join(".cache/qpwatch");
    fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
    let second = preload();
    assert!(second.contains("/qpwatch-bridge-"), "{second}");
    fs::set_permissions(&cache, Permissions::from_mode(0o700)).unwrap();
    assert_eq!(preload(), first);
    fs::write(first.trim(), "cut short").unwrap();
    assert_eq!(preload(), second);
}

#[test]
fn a_command_that_may_start_tasks_on_other_nodes_gets_the_library_from_the_home() {
    let home = scratch();
    fs::set_permissions(&home, Permissions::from_mode(0o700)).unwrap();
    let preload = |program: &str, variables: &[(&str, &str)]| {
        let mut run = qpwatch();
        run.env_clear().env("HOME", home.path()).envs(variables.iter().copied()).arg("run");
        stdout(run.arg(home.path().join(program)))
    };
    for name in ["srun", "app"] {
        let script = home.path().join("script");
        fs::write(&script, "#!/bin/sh\necho $LD_PRELOAD\n").unwrap();
        stdout(Command::new("install").arg(script).arg(home.path().join(name)));
    }
    let in_home = |list: String| Path::new(&list).starts_with(&home);
    assert!(in_home(preload("srun", &[])) && in_home(preload("app", &[("SLURM_JOB_NUM_NODES", "2")])));
    assert!(!in_home(preload("app", &[("SLURM_JOB_NUM_NODES", "2"), ("SLURM_STEP_ID", "0")])));
}

#[test]
#[ignore = "needs root and binutils"]
fn the_library_asks_for_nothing_newer_than_glibc_2_17() {
    let library = stdout(User::new().run().args(["sh", "-c", r#"objdump -p "$LD_PRELOAD""#]));
    let versions = library.split("GLIBC_2.").skip(1);
    let newest = versions.map(|rest| rest.split(['.', '\n']).next().unwrap().parse::<u32>().unwrap()).max();
    assert!(newest.unwrap() <= 17 && library.contains("libpthread.so.0"), "{library}");
}

#[test]
#[ignore = "needs a C compiler whose warnings the project knows"]
fn the_bridge_compiles_without_a_warning() {
    let sources = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/bridge/*.c")).unwrap().flatten();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared", "-o"]);
    let dir = scratch();
    stdout(compiler.arg(dir.path().join("bridge.so")).args(sources));
}
