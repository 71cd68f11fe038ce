//! Tests of direct sampling, its fallbacks and coverage. How fast it all is belongs to `cargo bench`.

use std::fs;

use serde_json::{Value, json};

use crate::check::look::{check_of, has_text, list, look, process, stuck};
use crate::support::daemon::{Daemon, Setup};
use crate::support::node::{Node, USERS, isolated};
use crate::support::wait_for;

/// A debug build on a loaded machine gets little done on 1% of a core.
pub fn ample() -> Setup {
    Setup::new().config("watch.cpu_budget = 100")
}

/// Waits until every QP has been read and every process is read by this method.
fn settled(daemon: &Daemon, qps: u64, method: &str) -> Value {
    wait_for(&format!("{qps} QPs to be read by the method {method}"), || {
        let report = daemon.dump();
        let healthy = ["idle", "active"].iter().filter_map(|state| report["counts"][state].as_u64()).sum::<u64>();
        let in_use = list(&report, "processes").all(|process| process["coverage"]["method"] == method);
        (healthy == qps && in_use).then_some(report)
    })
}

/// The events of QPs. A starved machine can add that a process was slow to answer.
fn verdicts(daemon: &Daemon) -> Vec<Value> {
    daemon.events().into_iter().filter(|event| has_text(&event["path"])).collect()
}

fn a_stall_and_its_end_are_reported(node: &Node, daemon: &Daemon, qp: usize) {
    let stalled = node.stall(0, qp);
    assert_eq!(daemon.wait_for_event("stuck")["path"], stalled.path);
    node.recover(0, qp);
    assert_eq!(daemon.wait_for_event("recovered")["path"], stalled.path);
    assert_eq!(verdicts(daemon).len(), 2, "{:?}", daemon.events());
}

/// How many times the rank's files have been opened.
fn opens(node: &Node, file: &str) -> u64 {
    node.status(0)["touched"][format!("uct/worker/*/iface/*/ep/*/{file}")].as_u64().unwrap_or(0)
}

#[test]
#[ignore = "needs FUSE"]
fn memory_is_read_in_every_layout_and_shows_each_transports_stall() {
    let parent = crate::support::scratch();
    let nodes =
        ["--ucx 1.13", "--ucx 1.16 --assertions --traffic streaming", "--ucx 1.22 --traffic streaming"].map(|flags| {
            Node::with(&format!("{flags} --ranks 1 --qps 10 --transports rc_mlx5,rc_verbs,ud"))
                .parent(parent.path())
                .start()
        });
    let daemon = ample().watch(parent.path()).start();
    settled(&daemon, 80, "direct");
    let stalls = nodes.iter().zip([&[3, 13][..], &[4, 14, 24], &[5, 15, 25]]);
    let mut expected: Vec<_> = stalls.flat_map(|(node, qps)| qps.iter().map(|&qp| node.stall(0, qp).path)).collect();
    let mut events =
        wait_for("every stall", || Some(verdicts(&daemon)).filter(|events| events.len() >= expected.len()));
    expected.sort();
    events.sort_by_key(|event| event["path"].to_string());
    assert_eq!(json!(events.iter().map(|event| &event["path"]).collect::<Vec<_>>()), json!(expected));
    assert!(list(&daemon.dump(), "processes").all(|process| process["coverage"]["method"] == "direct"));
}

#[test]
#[ignore = "needs FUSE"]
fn one_stall_among_many_streams_is_found_in_memory_and_confirmed_in_the_files() {
    let node = Node::start("streaming --ranks 1 --qps 1000");
    let daemon = ample().watch(node.parent()).start();
    settled(&daemon, 1000, "direct");
    let before = opens(&node, "available");
    a_stall_and_its_end_are_reported(&node, &daemon, 777);
    let read = opens(&node, "available") - before;
    assert!((1..1000).contains(&read), "{read} QPs were read through their files");
}

fn the_files_take_over(node: &Node, daemon: &Daemon, cause: &str) {
    wait_for("the reason", || {
        let report = settled(daemon, 8, "vfs");
        process(&report, node.pid(0))["coverage"]["reason"].as_str().filter(|it| it.contains(cause)).map(String::from)
    });
    a_stall_and_its_end_are_reported(node, daemon, 3);
    let coverage = process(&daemon.dump(), node.pid(0))["coverage"].clone();
    // Which file disagrees first can differ from one try to the next.
    assert!(coverage["method"] == "vfs" && coverage["reason"].as_str().unwrap().contains(cause), "{coverage}");
}

#[test]
#[ignore = "needs FUSE"]
fn names_that_are_not_addresses_are_read_through_the_files() {
    let node = Node::start("streaming --opaque-names");
    let daemon = ample().watch(node.parent()).start();
    the_files_take_over(&node, &daemon, "disagrees");
    assert!(process(&daemon.dump(), node.pid(1))["coverage"]["reason"].as_str().unwrap().contains("not addresses"));
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn closed_memory_is_read_through_the_files() {
    isolated(|| {
        let node = Node::with("streaming --closed-memory").user(USERS[0]).start();
        the_files_take_over(&node, &ample().start(), "memory");
    });
}

#[test]
#[ignore = "needs FUSE"]
fn a_site_can_turn_direct_sampling_off() {
    let node = Node::start("streaming");
    the_files_take_over(
        &node,
        &Setup::new().watch(node.parent()).config("watch.direct = false\nwatch.cpu_budget = 100").start(),
        "direct",
    );
}

#[test]
#[ignore = "needs FUSE"]
fn the_bytes_of_a_closed_endpoint_are_no_stall() {
    let node = Node::start("streaming --ranks 1 --qps 50");
    let daemon = ample().watch(node.parent()).start();
    settled(&daemon, 50, "direct");
    // It was streaming, so what it leaves on the heap owes a completion for ever.
    node.tell("close 0:7");
    settled(&daemon, 49, "direct");
    let stalled = node.stall(0, 8);
    daemon.wait_for_event("stuck");
    assert_eq!(stuck(&daemon.dump()), [(node.pid(0), &*stalled.qp_num)]);
    assert_eq!(daemon.events().iter().filter(|event| event["event"] == "stuck").count(), 1);
}

#[test]
#[ignore = "needs FUSE"]
fn a_stall_that_only_memory_shows_is_no_stall_and_the_files_take_over() {
    let node = Node::start("streaming --ranks 1");
    let daemon = ample().watch(node.parent()).start();
    settled(&daemon, 4, "direct");
    // With the name kept and the object gone, memory stands still and the files go on.
    node.tell("relocate 0:2");
    wait_for("the reason", || has_text(&process(&daemon.dump(), node.pid(0))["coverage"]["reason"]).then_some(()));
    let moved = node.stall(0, 2);
    assert_eq!(daemon.wait_for_event("stuck")["path"], moved.path);
    assert_eq!(verdicts(&daemon).len(), 1);
}

#[test]
#[ignore = "needs FUSE"]
fn a_qp_that_stalls_as_it_is_created_is_found() {
    let node = Node::start("--qps 100");
    let daemon = ample().watch(node.parent()).start();
    settled(&daemon, 200, "direct");
    let stalled = node.qps("add-stalled 1").remove(0);
    assert_eq!(daemon.wait_for_event("stuck")["path"], stalled.path);
}

#[test]
#[ignore = "needs FUSE"]
fn qps_that_were_never_examined_are_not_counted_as_idle() {
    let node = Node::start("--ranks 1 --qps 3000");
    let daemon = Setup::new().watch(node.parent()).config("watch.direct = false\nwatch.cpu_budget = 0.1").start();
    let report = wait_for("the listing", || Some(daemon.dump()).filter(|report| report["counts"]["unknown"] != 0));
    let read = opens(&node, "available").max(opens(&node, "prev_sw_pi"));
    let (counts, coverage) = (&report["counts"], &process(&report, node.pid(0))["coverage"]);
    let idle = counts["idle"].as_u64().unwrap();
    assert!(idle <= read && counts["unknown"] == 3000 - idle && report["complete"] == false, "{read}: {counts}");
    assert_eq!(coverage["unexamined"], counts["unknown"]);
}

#[test]
#[ignore = "needs FUSE"]
fn the_oldest_look_ages_while_a_process_cannot_be_read() {
    let node = Node::start("--ranks 1");
    let daemon = Setup::new().watch(node.parent()).config("watch.direct = false\nwatch.cpu_budget = 100").start();
    let age = |report: &Value| process(report, node.pid(0))["coverage"]["oldest_look_s"].as_f64().unwrap();
    let first = age(&settled(&daemon, 4, "vfs"));
    node.tell("wedge");
    wait_for("the look to age", || (age(&daemon.dump()) > first + 3.0).then_some(()));
    node.tell("release");
    wait_for("a fresh look", || (age(&daemon.dump()) < first + 2.0).then_some(()));
}

#[test]
#[ignore = "needs FUSE"]
fn check_reads_every_qp_whatever_the_budget() {
    let node = Node::start("--ranks 2 --qps 300");
    let stalled = node.stall(1, 299);
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "[watch]\ndirect = false\ncpu_budget = 0.1\n").unwrap();
    let (_, report) = look(check_of(&node).arg("--config").arg(config.path()));
    assert_eq!(stuck(&report), [(node.pid(1), &*stalled.qp_num)]);
    assert!(report["complete"] == true && report["counts"]["idle"] == 599, "{}", report["counts"]);
}
