//! Processes that do not answer, and readers that their users kill or stop.

use std::collections::BTreeSet;
use std::process::Command;

use procfs::process::Process;
use rustix::process::Signal;
use serde_json::Value;

use crate::check::look::{check_of, list, process};
use crate::scale::ample;
use crate::support::daemon::Daemon;
use crate::support::node::{Node, USERS, children, isolated};
use crate::support::{signal, wait_for};

fn readers(daemon: &Daemon) -> impl Iterator<Item = Process> {
    children(daemon.pid()).into_iter().filter_map(|pid| Process::new(pid as i32).ok())
}

/// The newest live reader with this user's ids.
pub fn reader_of(daemon: &Daemon, uid: u32) -> Option<Process> {
    readers(daemon).filter(|reader| reader.is_alive() && reader.status().is_ok_and(|it| it.ruid == uid)).last()
}

/// The processes, threads and descriptors of the daemon and its readers.
fn footprint(daemon: &Daemon) -> [usize; 3] {
    let all: Vec<_> = readers(daemon).chain(Process::new(daemon.pid() as i32)).collect();
    let threads = all.iter().filter_map(|process| process.stat().ok()).map(|stat| stat.num_threads as usize);
    [all.len(), threads.sum(), all.iter().filter_map(|process| process.fd_count().ok()).sum()]
}

#[track_caller]
fn wait_for_event(daemon: &Daemon, kind: &str, pid: u32) -> Value {
    let find = || daemon.events().into_iter().find(|event| event["event"] == kind && event["pid"] == pid);
    wait_for(&format!("{kind} of process {pid}"), find)
}

fn wait_until_idle(daemon: &Daemon, qps: u32) {
    wait_for("every QP to be read", || (daemon.dump()["counts"]["idle"] == qps).then_some(()));
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn silent_processes_delay_no_verdict_and_are_watched_again_once_they_answer() {
    isolated(|| {
        let node = Node::with("--ranks 3").user(USERS[0]).start();
        let daemon = ample().start();
        wait_until_idle(&daemon, 12);
        node.stop(0);
        node.tell("wedge 1");
        for rank in [0, 1] {
            wait_for_event(&daemon, "unresponsive", node.pid(rank));
            assert_eq!(process(&daemon.dump(), node.pid(rank))["visibility"], "unresponsive");
        }
        node.stall(2, 0);
        wait_for_event(&daemon, "stuck", node.pid(2));

        node.resume(0);
        node.tell("release 1");
        for rank in [0, 1] {
            wait_for_event(&daemon, "responsive", node.pid(rank));
            node.stall(rank, 1);
        }
        for rank in [0, 1] {
            wait_for_event(&daemon, "stuck", node.pid(rank));
        }
        assert_eq!(daemon.events().iter().filter(|event| event["event"] == "unresponsive").count(), 2);
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn wedged_processes_make_nothing_pile_up() {
    isolated(|| {
        let wedged = Node::with("--ranks 12").user(USERS[0]).start();
        let neighbour = Node::with("--ranks 1").user(USERS[0]).start();
        let daemon = ample().args(["--interval", "0.1", "--stuck-after", "1"]).start();
        wait_until_idle(&daemon, 52);
        wedged.tell("wedge");
        for &pid in wedged.pids() {
            wait_for_event(&daemon, "unresponsive", pid);
        }
        let before = footprint(&daemon);
        // The neighbour's stalls are the clock: each takes ten rounds or more.
        for qp in 0..4 {
            neighbour.stall(0, qp);
            wait_for("the neighbour's stall", || (daemon.dump()["counts"]["stuck"] == qp + 1).then_some(()));
        }
        let after = footprint(&daemon);
        // Less than one more for each wedged rank, which leaves room for a look that is under way.
        assert!(after[0] <= before[0] && (1..3).all(|at| after[at] < before[at] + 12), "{before:?}, then {after:?}");
    });
}

#[test]
#[ignore = "needs FUSE"]
fn a_shell_gets_the_output_of_check_while_a_read_is_beyond_killing() {
    let node = Node::start("stall");
    node.tell("wedge 1");
    let check = check_of(&node);
    let mut shell = Command::new("timeout");
    // Descriptor 3 is the same pipe, as a caller's lock or log would be.
    shell.args(["90", "sh", "-c", r#"said=$("$@" 2>&1 3>&1); echo "$? $said""#, "sh"]);
    let output = shell.arg(check.get_program()).args(check.get_args()).output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"2 "), "{output:?}");
    assert_eq!(node.status(1)["holding"], true);
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn the_daemon_stops_and_restarts_while_a_read_is_beyond_killing() {
    isolated(|| {
        let node = Node::with("").user(USERS[0]).start();
        let mut daemon = ample().start();
        wait_until_idle(&daemon, 8);
        node.tell("wedge 0");
        node.wait_until_holding(0);
        assert!(daemon.stop().success());
        daemon.restart();
        daemon.restart();
        node.stall(1, 0);
        wait_for_event(&daemon, "stuck", node.pid(1));
        wait_for_event(&daemon, "unresponsive", node.pid(0));
        assert_eq!(node.status(0)["holding"], true);
    });
}

fn a_reader_is_replaced_after(blow: Signal) {
    isolated(|| {
        let node = Node::with("").user(USERS[0]).start();
        let other = Node::with("").user(USERS[1]).start();
        let daemon = ample().start();
        wait_until_idle(&daemon, 16);
        let (struck, spared) = (reader_of(&daemon, USERS[0]).unwrap(), reader_of(&daemon, USERS[1]).unwrap());
        signal(struck.pid as u32, blow);
        node.stall(0, 0);
        other.stall(0, 0);
        wait_for_event(&daemon, "stuck", other.pid(0));
        wait_for_event(&daemon, "stuck", node.pid(0));
        assert_ne!(reader_of(&daemon, USERS[0]).unwrap().pid, struck.pid);
        assert_eq!(reader_of(&daemon, USERS[1]).unwrap().pid, spared.pid);
        wait_for("the old reader to be reaped", || struck.stat().is_err().then_some(()));
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_killed_reader_is_replaced() {
    a_reader_is_replaced_after(Signal::KILL);
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_stopped_reader_is_replaced() {
    a_reader_is_replaced_after(Signal::STOP);
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_reader_that_is_killed_again_and_again_comes_back_ever_later_and_is_no_all_clear() {
    isolated(|| {
        let node = Node::with("").user(USERS[0]).start();
        let daemon = ample().start();
        wait_until_idle(&daemon, 8);
        let (mut births, mut blind) = (BTreeSet::new(), false);
        wait_for("four readers", || {
            if let Some(stat) = reader_of(&daemon, USERS[0]).and_then(|reader| reader.stat().ok()) {
                births.insert(stat.starttime);
                signal(stat.pid as u32, Signal::KILL);
            }
            let report = daemon.dump();
            let unseen = |it: &Value| it["pid"] == node.pid(0) && it["visibility"] != "observed";
            blind |= report["status"] == "unknown" && list(&report, "processes").any(unseen);
            (births.len() == 4).then_some(())
        });
        // Load can only lengthen the pause, so this holds on any machine.
        let births: Vec<_> = births.into_iter().collect();
        assert!(blind && births[3] - births[2] > procfs::ticks_per_second(), "{blind} {births:?}");
    });
}
