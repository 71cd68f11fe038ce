//! Stored events, through crashes and on disks that fail.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::{finds, of_kind, sh, watch};
use crate::support::daemon::{Daemon, Setup};
use crate::support::node::{Node, isolated};
use crate::support::{scratch, wait_for};

fn files(daemon: &Daemon) -> Vec<PathBuf> {
    glob::glob(&format!("{}/events/*.v1.jsonl", daemon.state_dir.display())).unwrap().flatten().collect()
}

fn append(file: &PathBuf, text: &str) {
    fs::File::options().append(true).open(file).unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
#[ignore = "needs FUSE"]
fn every_event_that_was_shown_survives_kill_9_in_a_storm() {
    let node = Node::start("--qps 100");
    let mut daemon = watch(&node);
    node.tell("stall all");
    let shown = wait_for("events", || Some(daemon.events()).filter(|events| !events.is_empty()));
    daemon.restart();
    assert!(daemon.events().starts_with(&shown));
    assert_eq!(fs::metadata(daemon.state_dir.join("events")).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn torn_and_damaged_records_are_reported_and_cost_no_other_event() {
    let node = Node::start("--mode plain");
    let mut daemon = watch(&node);
    node.stall(0, 0);
    let stuck = daemon.wait_for_event("stuck");
    daemon.stop();
    append(&files(&daemon)[0], &format!("\0\0junk\n{stuck}\n{{\"schema\":1,\"ti"));
    daemon.restart();
    wait_for("the stall to be found again", || (of_kind(&daemon, "stuck").len() == 3).then_some(()));
    daemon.restart();
    let troubles: Vec<_> = of_kind(&daemon, "trouble").iter().map(|event| event["message"].to_string()).collect();
    assert!(matches!(&troubles[..], [a, b] if a.contains("damaged") && b.contains("torn")), "{troubles:?}");
}

#[test]
fn the_oldest_files_go_when_the_history_is_full() {
    let node = Node::start("--mode plain");
    let mut daemon = Setup::new().watch(node.parent()).config("daemon.history_mib = 1").start();
    node.stall(0, 0);
    let line = format!("{}\n", daemon.wait_for_event("stuck"));
    daemon.stop();
    let old: Vec<_> = (1..=8).map(|n| daemon.state_dir.join(format!("events/{n:013}.v1.jsonl"))).collect();
    old.iter().for_each(|file| fs::write(file, line.repeat(300_000 / line.len())).unwrap());
    daemon.restart();
    wait_for("old files to go", || (files(&daemon)[0] == old[5]).then_some(()));
    assert!(of_kind(&daemon, "stuck").len() > 3 * (300_000 / line.len()));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_full_disk_is_reported_and_its_events_are_saved_once_there_is_room() {
    isolated(|| {
        let (node, disk) = (Node::start("--mode plain"), scratch());
        let path = disk.path().to_str().unwrap();
        sh(&format!("mount -t tmpfs -o size=1m disk {path}; fallocate -l 1MiB {path}/ballast"));
        let mut daemon = Setup::new().watch(node.parent()).args(["--state-dir", path]).start();
        node.stall(0, 0);
        let stuck = daemon.wait_for_event("stuck");
        assert!(finds(&daemon, "events are kept only in memory") && finds(&daemon, "No space left"));

        fs::remove_file(disk.path().join("ballast")).unwrap();
        wait_for("the trouble to end", || (!finds(&daemon, "only in memory")).then_some(()));
        daemon.restart();
        assert_eq!(daemon.wait_for_event("stuck"), stuck);
        assert!(of_kind(&daemon, "trouble").iter().any(|event| event.to_string().contains("only in memory")));
        sh(&format!("umount -l {path}"));
    });
}

#[test]
fn a_disk_that_hangs_stops_neither_the_watching_nor_the_stop() {
    let (node, disk) = (Node::start("--mode plain"), scratch());
    let path = disk.path().to_str().unwrap();
    // Opening a pipe that nobody reads blocks as a dead disk does.
    sh(&format!("mkdir {path}/events; mkfifo {path}/events/lock"));
    let mut daemon = Setup::new().watch(node.parent()).args(["--state-dir", path]).start();
    node.stall(0, 0);
    daemon.wait_for_event("stuck");
    assert!(finds(&daemon, "the disk does not answer"));
    assert!(daemon.stop().success());
}
