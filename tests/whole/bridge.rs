//! `qpwatch run` and the bridge, on real builds of UCX.

mod inside;
mod watch;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::support::node::isolated;
use crate::support::ucx::{Loader, PERFTEST_LOOP, Ucx, User, has_bridge, private_tmp, process};
use crate::support::{Running, json, qpwatch, scratch, wait_for};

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

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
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
fn a_rootless_container_and_an_undumpable_process_are_observed() {
    isolated(|| {
        let user = User::new();
        let container = ["unshare", "-Urpfm", "--mount-proc"];
        let contained = Loader::start(user.run().args(container).args(user.loading(Ucx::Debian, "worker wait")));
        assert_eq!(contained.pid, 1);
        let closed = Loader::start(user.run().args(user.loading(Ucx::Debian, "worker undumpable wait")));
        let pids = [crate::support::node::children(contained.running.pid())[0], closed.pid];
        pids.into_iter().for_each(await_bridge);
        assert_observed(qpwatch(), &pids);
    });
}

#[test]
fn a_bridge_in_another_network_namespace_is_a_blind_spot_with_its_remedy() {
    isolated(|| {
        let user = User::new();
        let mut run = user.run();
        run.env("UCX_TLS", "posix,self").env_remove("UCX_NET_DEVICES").args(["unshare", "-Urn"]);
        let loader = Loader::start(run.args(user.loading(Ucx::Debian, "worker thread wait")));
        await_bridge(loader.pid);
        let (code, report) = json(qpwatch().args(["check", "-i", "1", "--json"]));
        let process = process(&report, loader.pid).unwrap();
        assert_eq!((code, process["visibility"].as_str()), (3, Some("denied")), "{report}");
        assert!(process["reason"].as_str().unwrap().contains("run --watch"), "{process}");
    });
}

#[test]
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
fn the_bridge_is_added_once_and_after_other_preloads() {
    let user = User::new();
    let mut nested = user.run();
    nested.env("LD_PRELOAD", "libm.so.6").arg(&user.qpwatch).args(["run", "printenv", "LD_PRELOAD"]);
    let list = stdout(&mut nested);
    let [first, bridge] = list.trim().split(':').collect::<Vec<_>>()[..] else { panic!("{list}") };
    assert_eq!(first, "libm.so.6");
    assert!(bridge.starts_with(user.home.path().join(".cache/qpwatch").to_str().unwrap()), "{bridge}");
}

#[test]
fn the_library_is_never_taken_from_where_others_can_write_or_where_it_is_damaged() {
    let user = User::new();
    let preload = || stdout(user.run().env("TMPDIR", user.home.path()).args(["printenv", "LD_PRELOAD"]));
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
fn the_library_asks_for_nothing_newer_than_glibc_2_28() {
    let library = stdout(User::new().run().args(["sh", "-c", r#"objdump -p "$LD_PRELOAD""#]));
    let versions = library.split("GLIBC_2.").skip(1);
    let newest = versions.map(|rest| rest.split(['.', '\n']).next().unwrap().parse::<u32>().unwrap()).max();
    assert!(newest.unwrap() <= 28 && library.contains("libpthread.so.0"), "{library}");
}

#[test]
fn the_task_prolog_adds_the_bridge_and_its_binds_once() {
    let dir = scratch();
    let library = dir.path().join("bridge.so").display().to_string();
    let prolog = |environment: &[(&str, &str)]| {
        let mut prolog = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/bridge/task-prolog"));
        stdout(prolog.env_clear().env("QPWATCH_BRIDGE", &library).envs(environment.iter().copied()))
    };
    assert_eq!(prolog(&[]), "", "a node without the library");
    fs::write(&library, "").unwrap();
    assert_eq!(
        prolog(&[("APPTAINER_BIND", "/data"), ("APPTAINERENV_LD_PRELOAD", &library)]),
        format!("export LD_PRELOAD={library}\nexport APPTAINER_BIND=/data,{library}\n")
    );
    assert_eq!(["1", "True"].map(|value| prolog(&[("QPWATCH_DISABLE", value)])), ["", ""]);
}
