//! What real UCX does to its endpoints and its tree, played by the simulator. `mlx5` has the same on real UCX.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::check::look::{check_of, list, look, process, stuck};
use crate::scale::ample;
use crate::support::daemon::{Daemon, Setup};
use crate::support::node::{Node, children, isolated};
use crate::support::{scratch, signal, wait_for};

fn wait_for_count(daemon: &Daemon, state: &str, count: u64) -> Value {
    wait_for(&format!("{count} {state} QPs"), || Some(daemon.dump()).filter(|report| report["counts"][state] == count))
}

fn opens(node: &Node, qp: usize) -> u64 {
    node.tell(&format!("qps 0:{qp}"))[0]["qps"][0]["opens"].as_u64().unwrap()
}

/// The kinds of the events of QPs and jobs. A starved machine can add that a process was slow to answer.
fn verdicts(daemon: &Daemon) -> Vec<String> {
    let kinds = daemon.events().into_iter().map(|event| event["event"].as_str().unwrap().to_owned());
    kinds.filter(|kind| !kind.ends_with("responsive")).collect()
}

#[test]
#[ignore = "needs FUSE"]
fn the_files_of_a_freed_endpoint_are_never_opened() {
    let node = Node::start("--ranks 1 --transports rc_mlx5,ud");
    node.tell("free 0:0");
    node.tell("free 0:4");
    let stalled = node.stall(0, 1);
    let (_, report) = look(&mut check_of(&node));
    assert_eq!((stuck(&report), list(&report, "qps").count()), (vec![(node.pid(0), &*stalled.qp_num)], 6), "{report}");
    assert_eq!([opens(&node, 0), opens(&node, 4)], [0, 0]);
}

#[test]
#[ignore = "needs FUSE"]
fn an_endpoint_that_was_seen_closed_is_not_opened_again_even_without_its_memory() {
    for direct in [true, false] {
        let node = Node::start("--ranks 1 --transports ud");
        let config = format!("watch.direct = {direct}\nwatch.cpu_budget = 100");
        let daemon = Setup::new().watch(node.parent()).config(&config).start();
        wait_for_count(&daemon, "idle", 4);
        node.tell("linger 0:0");
        wait_for_count(&daemon, "idle", 3);
        let before = opens(&node, 0);
        node.tell("free 0:0");
        let stalled = node.stall(0, 1);
        assert_eq!(daemon.wait_for_event("stuck")["path"], stalled.path);
        assert_eq!((opens(&node, 0), &daemon.dump()["counts"]["stuck"]), (before, &json!(1)), "direct {direct}");
    }
}

#[test]
#[ignore = "needs FUSE"]
fn files_are_opened_only_to_learn_the_layout_and_to_confirm_a_stall() {
    let node = Node::start("--ranks 1 --qps 100 --transports rc_mlx5,rc_verbs");
    let daemon = ample().watch(node.parent()).start();
    wait_for_count(&daemon, "idle", 200);
    assert!(list(&daemon.dump_all(), "qps").all(|qp| qp["qp_num"].is_string()));
    // The stalls are the clock.
    for qp in 0..3 {
        node.stall(0, 50 + qp);
        wait_for_count(&daemon, "stuck", 1 + qp as u64);
    }
    let all = node.tell("qps 0").remove(0);
    let opened = list(&all, "qps").filter(|qp| qp["opens"] != 0).count();
    assert!(opened <= 20, "the files of {opened} endpoints were opened");
}

#[test]
#[ignore = "needs FUSE"]
fn an_interface_that_can_have_no_queue_is_not_listed() {
    let node = Node::start("--ranks 1 --workers 3");
    assert_eq!(look(&mut check_of(&node)).0, 0);
    let touched = &node.status(0)["touched"];
    assert_eq!(touched["uct/worker/*/iface/*"], touched["uct/worker/*/iface/*/ep"], "{touched}");
}

#[test]
fn requests_for_credits_are_no_traffic_however_many_there_are() {
    let node = Node::start("streaming --ranks 1 --transports dc_mlx5 --mode auto");
    let daemon = ample().watch(node.parent()).args(["--quiet-after", "3"]).start();
    wait_for("traffic", || (daemon.dump()["jobs"][0]["state"] == "communicating").then_some(()));
    node.tell("idle");
    let job = wait_for("the job's traffic to end", || {
        (0..20).for_each(|_| _ = node.tell("request-credits"));
        Some(daemon.dump()["jobs"][0].clone()).filter(|job| job["silent_s"].as_f64() > Some(3.0))
    });
    assert_ne!(job["state"], "communicating");
}

#[test]
fn a_qp_that_fails_is_gone_and_has_not_recovered() {
    let node = Node::start("--ranks 1 --mode auto");
    let daemon = ample().watch(node.parent()).start();
    node.stall(0, 0);
    daemon.wait_for_event("stuck");
    node.tell("fail 0:0");
    wait_for_count(&daemon, "stuck", 0);
    node.tell("close 0:0");
    wait_for_count(&daemon, "unknown", 0);
    assert_eq!(verdicts(&daemon), ["stuck", "gone"]);
}

#[test]
#[ignore = "needs FUSE"]
fn a_mount_that_may_have_left_out_a_new_qp_is_not_complete() {
    let node = Node::start("--ranks 1");
    let daemon = ample().watch(node.parent()).start();
    assert_eq!(wait_for_count(&daemon, "idle", 4)["complete"], true);
    let unlisted = node.qps("add-unlisted 0").remove(0);
    let report = wait_for_count(&daemon, "idle", 5);
    assert_eq!(json!([report["status"], report["complete"]]), json!(["ok", false]), "{report}");
    assert_eq!(list(&process(&report, node.pid(0))["coverage"], "unlisted").count(), 1);
    node.tell("add 0");
    assert_eq!(daemon.wait_for_event("stuck")["path"], unlisted.path);
}

#[test]
fn coverage_names_the_dci_that_an_old_ucx_does_not_publish() {
    for (version, unlisted) in [("1.13", 1), ("1.22", 0)] {
        let node = Node::start(&format!("--ranks 1 --transports dc_mlx5 --mode plain --ucx {version}"));
        let (_, report) = look(&mut check_of(&node));
        assert_eq!(list(&process(&report, node.pid(0))["coverage"], "unlisted").count(), unlisted, "{report}");
    }
}

#[test]
fn a_recent_dc_interface_that_has_made_no_dci_yet_has_no_queue() {
    let node = Node::start("--ranks 1 --qps 0 --transports dc_mlx5 --mode plain");
    let (code, report) = look(&mut check_of(&node));
    assert_eq!((code, &report["qps"]), (0, &json!([])), "{report}");
}

#[test]
fn time_in_which_the_daemon_was_stopped_does_not_count() {
    let node = Node::start("--ranks 1 --mode auto");
    let stuck_after = ["--stuck-after", "8"];
    let (stopped, running) = (ample().args(stuck_after), ample().args(stuck_after));
    let (stopped, running) = (stopped.watch(node.parent()).start(), running.watch(node.parent()).start());
    node.stall(0, 0);
    wait_for("a suspect", || stopped.dump()["qps"][0]["stalled_s"].as_f64());
    signal(stopped.pid(), Signal::STOP);
    let stuck_at = running.wait_for_event("stuck");
    signal(stopped.pid(), Signal::CONT);
    let time = |event: &Value| event["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    // Load can only make the later event later still.
    let delay = time(&stopped.wait_for_event("stuck")).duration_since(time(&stuck_at));
    assert!(delay.as_secs() >= 2, "{delay:?}");
}

#[test]
#[ignore = "needs root, to choose a pid"]
fn a_new_rank_with_the_pid_of_one_that_has_just_ended_is_watched() {
    isolated(|| {
        let parent = scratch();
        let start = |scenario| Node::with(&format!("{scenario} --single --mode plain")).parent(parent.path()).start();
        let first = start("idle");
        let pid = first.pid(0);
        let daemon = ample().watch(&parent).start();
        wait_for_count(&daemon, "idle", 4);
        // With the daemon held still, the old rank's end and the new one's start fall between two of its looks.
        let watchers = [vec![daemon.pid()], children(daemon.pid())].concat();
        watchers.iter().for_each(|&watcher| signal(watcher, Signal::STOP));
        drop(first);
        std::fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
        let second = start("stall");
        assert_eq!(second.pid(0), pid);
        watchers.iter().rev().for_each(|&watcher| signal(watcher, Signal::CONT));
        assert_eq!(daemon.wait_for_event("stuck")["pid"], pid);
        assert_eq!(process(&daemon.dump(), pid)["visibility"], "observed");
    });
}

#[test]
fn an_interface_with_too_many_queues_is_refused_with_the_limit() {
    let node = Node::start("--ranks 1 --qps 1 --mode plain");
    let endpoint = std::path::PathBuf::from(node.qp(0, 0).path);
    // Links to one file are the cheapest entries to make, and a file can have only so many.
    for number in 0..1 << 18 {
        let target = endpoint.join(["qp_num", "bb_max", "sig_pi", "sw_pi", "qstart"][number % 5]);
        std::fs::hard_link(target, endpoint.with_file_name(format!("{:#x}", number + 1))).unwrap();
    }
    // On a busy machine so long a listing can outlast a check, and count as no answer until it ends.
    let daemon = Setup::new().watch(node.parent()).start();
    let report = wait_for("the refusal", || {
        let report = daemon.dump();
        report["processes"][0]["reason"].as_str()?.contains("limit of 262144").then_some(report)
    });
    assert_eq!(json!([report["status"], process(&report, node.pid(0))["visibility"]]), json!(["unknown", "denied"]));
}
