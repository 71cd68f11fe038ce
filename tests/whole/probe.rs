//! `probe`, against sockets and stand-in programs.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{json, qpwatch, scratch, wait_for};

/// The exit code and the first outcome of a configuration with one probe.
fn probe(keys: &str) -> (i32, Value) {
    let dir = scratch();
    fs::write(dir.path().join("probe.toml"), format!("[[probe]]\nname = 'p'\n{keys}")).unwrap();
    let (code, answer) = json(qpwatch().args(["probe", "--json", "--config", "probe.toml"]).current_dir(&dir));
    (code, answer["probes"][0].clone())
}

#[track_caller]
fn assert_ends((code, outcome): (i32, Value), wanted: i32, detail: &str) {
    assert!(code == wanted && outcome["passed"] == (code == 0), "{code} {outcome}");
    assert!(outcome["detail"].as_str().unwrap().contains(detail), "{outcome}");
}

fn wait_until_dead(pid_file: &Path) {
    for pid in fs::read_to_string(pid_file).unwrap().lines() {
        let lives = || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
        wait_for("the probe's program to be killed", || (!lives()).then_some(()));
    }
}

/// A port that is ours and refuses connections.
fn closed_port() -> (rustix::fd::OwnedFd, u16) {
    use rustix::net::{AddressFamily, SocketAddrV4, SocketType, bind, getsockname, socket};
    let held = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&held, &SocketAddrV4::new([127, 0, 0, 1].into(), 0)).unwrap();
    let port = SocketAddrV4::try_from(getsockname(&held).unwrap()).unwrap().port();
    (held, port)
}

#[test]
fn a_tcp_probe_passes_only_where_something_listens() {
    let (listener, closed) = (TcpListener::bind("127.0.0.1:0").unwrap(), closed_port());
    assert_ends(probe(&format!("tcp = '{}'", listener.local_addr().unwrap())), 0, "answers");
    assert_ends(probe(&format!("tcp = '127.0.0.1:{}'", closed.1)), 1, "refused");
}

#[test]
fn a_command_must_succeed_and_print_what_is_expected_without_a_shell() {
    assert_ends(probe("command = ['echo', '$HOME; x']\nexpect = '$HOME; x'"), 0, "printed");
    assert_ends(
        probe("command = ['echo', 'sick']\nexpect = 'well'"),
        1,
        "without printing \"well\"; its last line: sick",
    );
    assert_ends(probe("command = ['sh', '-c', 'echo well; exit 4']\nexpect = 'well'"), 1, "exit status: 4");
    assert_ends(probe("command = ['/no/such/program']"), 1, "cannot run");
}

#[test]
fn the_deadline_kills_the_whole_process_group() {
    let dir = scratch();
    let pids = dir.path().join("pids");
    let keys = format!("timeout = 3\ncommand = ['sh', '-c', 'sleep 600 & echo $! >{}; wait']", pids.display());
    assert_ends(probe(&keys), 1, "killed at the deadline");
    wait_until_dead(&pids);
}

#[test]
fn ctrl_c_ends_the_programs_too() {
    let dir = scratch();
    let keys =
        "[[probe]]\nname = 'p'\ntimeout = 600\ncommand = ['sh', '-c', 'echo $$ >draft; mv draft pid; sleep 600']";
    fs::write(dir.path().join("probe.toml"), keys).unwrap();
    let probe = crate::support::Running::start(qpwatch().args(["probe", "--config", "probe.toml"]).current_dir(&dir));
    wait_for("the program", || dir.path().join("pid").exists().then_some(()));
    crate::support::signal(probe.pid(), rustix::process::Signal::INT);
    wait_until_dead(&dir.path().join("pid"));
}

#[test]
fn a_server_runs_for_as_long_as_its_client_needs() {
    let server =
        "timeout = 60\nserver = ['sh', '-c', 'mkfifo pipe; echo up; seq 100000 >&2 && echo hello >pipe; sleep 600']";
    let client = "client = ['sh', '-c', 'until test -p pipe; do sleep 0.1; done; cat pipe']";
    assert_ends(probe(&format!("{server}\nserver_expect = 'up'\n{client}\nexpect = 'hello'")), 0, "together");
    assert_ends(probe(&format!("{server}\n{client}\nexpect = 'goodbye'")), 1, "client: sh ended");
    assert_ends(probe("server = ['false']\nclient = ['sleep', '600']"), 1, "server: false ended");
}

#[test]
fn nothing_to_run_is_not_a_pass() {
    for (name, why) in [
        (None, "declares no [[probe]]"),
        (Some("fac"), "there is no probe \"fac\""),
        (Some("--nope"), "unexpected argument"),
    ] {
        let output = qpwatch().args(["probe", "--config", "/dev/null"]).args(name).output().unwrap();
        assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(why), "{output:?}");
    }
}

/// Runs `probe fca` on stand-ins that print these texts and, like the real `reduce_test`, never exit.
fn fca(port: u16, [finder, server, client]: [&str; 3], timeout: &str) -> String {
    let dir = scratch();
    let script = format!(
        r#"mkdir bin; touch pids
        printf '%s\n' '#!/bin/sh' 'echo "{finder}"' >bin/fca_find_fmm
        printf '%s\n' '#!/bin/sh' 'echo $$ >>pids' 'case "${{LD_LIBRARY_PATH%%:*}} $*" in' \
            '"FCA/lib -s --rank 0 --comm-size 2") echo "{server}" ;;' \
            '"FCA/lib -c 127.0.0.9 --rank 1 --comm-size 2") echo "{client}" >&2 ;;' 'esac' 'exec sleep 600' >bin/reduce_test
        chmod +x bin/*; ln -s . FCA"#
    );
    assert!(Command::new("sh").args(["-ec", &script]).current_dir(&dir).status().unwrap().success());
    let mut probe = qpwatch();
    probe.args(["probe", "fca", "--config=/dev/null", "--fca-dir=FCA", "--ip=127.0.0.9", "--timeout", timeout]);
    let output = probe.arg(format!("--port={port}")).current_dir(&dir).output().unwrap();
    wait_until_dead(&dir.path().join("pids"));
    let line = String::from_utf8(output.stdout).unwrap().replace(&format!(":{port}"), ":PORT");
    format!("{} {line}", output.status.code().unwrap())
}

#[test]
fn fca_names_the_step_and_the_known_failure() {
    const FOUND: &str = "FMM replied from lid 3";
    const GOT: &str = "Got communicator";
    let (listener, closed) = (TcpListener::bind("127.0.0.1:0").unwrap(), closed_port());
    let port = listener.local_addr().unwrap().port();
    let lines = [
        fca(port, [FOUND, "warn: old firmware; Got communicator", GOT], "60"),
        fca(closed.1, [FOUND, GOT, GOT], "60"),
        fca(port, ["Failed to find FMM", GOT, GOT], "60"),
        fca(port, [FOUND, GOT, "COMM_NEW failed"], "60"),
        fca(port, [FOUND, "Resending exhausted", GOT], "60"),
    ];
    insta::assert_snapshot!(lines.concat());
    let chatter = fca(port, [FOUND, GOT, "any output at all"], "3");
    assert!(chatter.starts_with("1 FAIL") && chatter.contains("deadline without printing"), "{chatter}");
}
