//! Entries in a real journald, which each test starts in namespaces of its own.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::{finds, of_kind, sh, watch};
use crate::support::daemon::json_lines;
use crate::support::node::{Node, isolated};
use crate::support::{Running, signal, wait_for};

fn journald() -> Running {
    sh(r"mount -t tmpfs -o mode=755 run /run
        mkdir -p /run/systemd/journald.conf.d /run/log/journal
        printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' >/run/systemd/journald.conf.d/test.conf
        if [ -e /etc/machine-id ]; then systemd-id128 new >/run/id; mount --bind /run/id /etc/machine-id; fi");
    let journald = Running::start(&mut Command::new("/lib/systemd/systemd-journald"));
    wait_for("journald", || Path::new("/run/systemd/journal/socket").exists().then_some(()));
    journald
}

fn entries(matches: &[&str]) -> Vec<Value> {
    json_lines(Command::new("journalctl").args(["-qD/run/log/journal", "-ojson", "-tqpwatch"]).args(matches))
}

#[test]
#[ignore = "needs root, FUSE and systemd-journald"]
fn a_stall_and_its_recovery_are_found_in_the_journal_by_qp_number() {
    isolated(|| {
        let (_journald, node) = (journald(), Node::start("--job 77"));
        let daemon = watch(&node);
        let number = format!("QPWATCH_QP={}", node.stall(1, 2).qp_num);
        let stuck = wait_for("the stall's entry", || entries(&[&number]).pop());
        let fields = ["EVENT", "PID", "JOB", "RANK", "DEVICE", "CAUSE"].map(|name| &stuck[format!("QPWATCH_{name}")]);
        assert_eq!(fields, ["stuck", &node.pid(1).to_string(), "77", "1", "mlx5_0", "unknown"]);
        assert_eq!((&stuck["PRIORITY"], &stuck["MESSAGE"]), (&"3".into(), &daemon.wait_for_event("stuck")["message"]));

        node.recover(1, 2);
        wait_for("the recovery's entry", || entries(&[&number, "QPWATCH_EVENT=recovered"]).pop());
        assert_eq!(daemon.stderr(), "");

        sh(concat!(
            "mkdir -p /run/catalog; cp '",
            env!("CARGO_MANIFEST_DIR"),
            "/packaging/journal/qpwatch.catalog' /run/catalog
            mount --bind /run/catalog /usr/lib/systemd/catalog; mount -t tmpfs database /var/lib
            journalctl --update-catalog
            journalctl -xD /run/log/journal QPWATCH_EVENT=stuck | grep -q 'Subject: A queue pair of process [0-9]* is stuck'"
        ));
    });
}

#[test]
#[ignore = "needs root, FUSE and systemd-journald"]
fn a_storm_is_a_few_entries_and_a_count_while_the_socket_has_it_all() {
    isolated(|| {
        let (_journald, node) = (journald(), Node::start("--qps 100"));
        let mut daemon = watch(&node);
        node.tell("stall all");
        wait_for("every stall", || (daemon.dump()["counts"]["stuck"] == 200).then_some(()));
        assert_eq!(of_kind(&daemon, "stuck").len(), 200);
        daemon.stop();
        for pid in node.pids() {
            let count = |entry: &Value| entry["QPWATCH_COUNT"].as_str().map_or(1, |count| count.parse().unwrap());
            let entries = wait_for("entries that count every stall", || {
                Some(entries(&["QPWATCH_EVENT=stuck", &format!("QPWATCH_PID={pid}")]))
                    .filter(|entries| entries.iter().map(count).sum::<u32>() == 100)
            });
            assert!(entries.len() <= 8, "{entries:?}");
        }
    });
}

#[test]
#[ignore = "needs root, FUSE and systemd-journald"]
fn a_blocked_journal_is_reported_and_gets_its_entries_later() {
    isolated(|| {
        // A new network namespace queues only this many datagrams, whatever the machine's setting.
        sh("echo 2 >/proc/sys/net/unix/max_dgram_qlen");
        let (journald, node) = (journald(), Node::start("--mode plain"));
        let daemon = watch(&node);
        signal(journald.pid(), Signal::STOP);
        node.tell("stall all");
        wait_for("the trouble", || finds(&daemon, "is blocked").then_some(()));
        node.recover(0, 0);
        daemon.wait_for_event("recovered");

        signal(journald.pid(), Signal::CONT);
        wait_for("the held entries", || entries(&["QPWATCH_EVENT=recovered"]).pop());
        assert_eq!(entries(&["QPWATCH_EVENT=stuck"]).len(), 8);
        wait_for("the trouble to end", || (!finds(&daemon, "is blocked")).then_some(()));
    });
}
