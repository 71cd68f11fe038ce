//! The daemon from start to stop, with `dump` and `events`.

mod history;
mod journal;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::daemon::{Daemon, Setup};
use crate::support::node::Node;
use crate::support::{Running, json, qpwatch, scratch, wait_for};

/// Runs a shell script that must succeed.
pub fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Without the usual CPU budget, within which a debug build needs minutes for a thousand QPs.
pub fn watch(node: &Node) -> Daemon {
    Setup::new().watch(node.parent()).config("watch.cpu_budget = 100").start()
}

fn of_kind(daemon: &Daemon, kind: &str) -> Vec<Value> {
    daemon.events().into_iter().filter(|event| event["event"] == kind).collect()
}

/// Whether the report has a finding with these words.
pub fn finds(daemon: &Daemon, words: &str) -> bool {
    daemon.dump()["findings"].to_string().contains(words)
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_stall_and_its_recovery_reach_dump_a_follower_and_standard_error() {
    crate::support::node::isolated(|| {
        sh("mount -t tmpfs no-journal /run");
        let node = Node::start("--job 77");
        let mut daemon = watch(&node);
        let (code, report) = json(&mut daemon.client("dump --json"));
        assert_eq!((code, &report["counts"]["idle"]), (0, &8.into()), "{report}");
        let mut follow = daemon.client("events --follow --json --job 77");
        let mut follower = Running::start(follow.stdout(Stdio::piped()).stderr(Stdio::null()));
        let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
        let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();

        let qp = node.stall(1, 2);
        let stuck = next();
        assert_eq!([&stuck["event"], &stuck["qp_num"], &stuck["job"]], ["stuck", &qp.qp_num, "77"]);
        let (code, report) = json(&mut daemon.client("dump --json"));
        assert_eq!((code, &report["qps"][0]["id"]), (2, &stuck["id"]));
        let for_people = String::from_utf8(daemon.client("events").output().unwrap().stdout).unwrap();
        assert!(for_people.contains(" job 77 stuck: ") && for_people.contains(&qp.qp_num), "{for_people}");
        assert!(daemon.client("events --json --job 78").output().unwrap().stdout.is_empty());

        node.recover(1, 2);
        let recovered = next();
        assert_eq!((&recovered["event"], &recovered["id"]), (&"recovered".into(), &stuck["id"]));
        assert_eq!(json(&mut daemon.client("dump --json")).0, 0);

        assert!(daemon.stop().success() && !daemon.socket.exists());
        assert!(daemon.stderr().contains(&for_people), "{}", daemon.stderr());
        assert_eq!(follower.0.wait().unwrap().code(), Some(3));
    });
}

#[test]
#[ignore = "needs FUSE"]
fn a_report_of_many_pages_lists_each_qp_once() {
    let node = Node::start("--ranks 3 --qps 170");
    let daemon = watch(&node);
    wait_for("every QP to be read", || (daemon.dump()["counts"]["idle"] == 510).then_some(()));
    let report = daemon.dump_all();
    let ids: Vec<_> = report["qps"].as_array().unwrap().iter().map(|qp| qp["id"].as_str().unwrap()).collect();
    assert_eq!((ids.len(), ids.iter().collect::<std::collections::BTreeSet<_>>().len()), (510, 510));
}

#[test]
#[ignore = "needs FUSE"]
fn the_daemon_stops_and_starts_again_while_a_read_is_beyond_killing() {
    let node = Node::start("");
    node.tell("wedge 0");
    let mut daemon = watch(&node);
    node.wait_until_holding(0);
    assert!(daemon.stop().success());
    daemon.restart();
    node.stall(1, 0);
    assert_eq!(daemon.wait_for_event("stuck")["pid"], node.pid(1));
}

#[test]
fn without_a_daemon_clients_exit_3_and_say_how_to_start_one() {
    let dir = scratch();
    for command in [&["dump", "--json"][..], &["events"]] {
        let output = qpwatch().args(command).arg("--socket").arg(dir.path().join("none")).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(3), 0));
        let said = String::from_utf8_lossy(&output.stderr).replace(dir.path().to_str().unwrap(), "DIR");
        insta::allow_duplicates! {
            insta::assert_snapshot!(said, @r"
            qpwatch: no daemon answers at DIR/none (No such file or directory (os error 2))
              Start one with `systemctl start qpwatch` or `qpwatch daemon`, or look once with `qpwatch check`.
            ");
        }
    }
}

#[test]
fn a_bad_argument_is_echoed_as_text() {
    let forged = "7\x1b[2J\nforged line";
    for words in [&["job", forged][..], &["events", &format!("--{forged}")], &[forged]] {
        let output = qpwatch().args(words).env("CLICOLOR_FORCE", "1").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains(r"\nforged line") && !said.contains("\nforged") && !said.contains("\x1b[2J"), "{said}");
    }
}
