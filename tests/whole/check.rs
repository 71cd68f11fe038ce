//! Tests of `check`: its verdicts on simulated nodes, and its flags.

mod bad_input;
mod cases;
mod legacy;
pub mod look;

use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use self::look::{check, check_for, check_of, list, look, process, qp, stuck, text};
use crate::support::node::Node;
use crate::support::{Running, qpwatch, scratch, wait_for};

/// Each interface has an idle QP, one that rests behind unsignalled sends, a stream and a stall.
const STATES: [&str; 4] = ["idle", "idle", "active", "stuck"];

fn every_layout_gets_the_true_verdicts(mode: &str) {
    let parent = scratch();
    let layouts = [
        (12, true),
        (13, false),
        (14, false),
        (15, true),
        (18, false),
        (18, true),
        (19, false),
        (22, true),
        (23, false),
    ];
    let nodes = layouts.map(|(minor, assertions)| {
        let build = if assertions { "--assertions" } else { "" };
        let flags = format!("--mode {mode} --ranks 1 --ucx 1.{minor} {build} --transports rc_mlx5,dc_mlx5,rc_verbs,ud");
        let node = Node::with(&flags).parent(parent.path()).start();
        for first in [0, 4, 8, 12] {
            node.tell(&format!("stream 0:{}", first + 2));
            node.stall(0, first + 3);
        }
        (minor, node)
    });
    // A stall on rc_verbs needs samples a twelfth of the interval apart. A busy machine can give that only to a long one.
    let (code, report) = look(check_for(12).arg("-p").arg(parent.path()));
    let mut shown = 0;
    for (minor, node) in &nodes {
        for truth in node.qps("qps").iter().filter(|truth| truth.transport != "ud" || *minor >= 14) {
            let seen = qp(&report, truth);
            // Plain files move only when the simulator gets the CPU, so a stream may be caught in a pause.
            let paused = mode == "plain" && truth.qp % 4 == 2 && seen["state"] == "suspect";
            let state = if paused { "suspect" } else { STATES[truth.qp % 4] };
            let number = if truth.transport == "ud" { json!(null) } else { json!(truth.qp_num) };
            let expected = json!([state, truth.transport, number, "mlx5_0", node.pid(0)]);
            let fields = ["state", "transport", "qp_num", "device", "pid"].map(|field| &seen[field]);
            assert_eq!(json!(fields), expected, "UCX 1.{minor}: {seen}");
            shown += 1;
        }
    }
    let made = list(&report, "qps").filter(|qp| qp["qp_num"] != "0xffffff");
    assert_eq!((code, made.count(), &report["complete"]), (2, shown, &json!(true)), "{}", report["findings"]);
}

#[test]
#[ignore = "needs FUSE"]
fn every_layout_gets_the_true_verdicts_through_fuse() {
    every_layout_gets_the_true_verdicts("fuse");
}

#[test]
fn every_layout_gets_the_true_verdicts_from_plain_files() {
    every_layout_gets_the_true_verdicts("plain");
}

#[test]
#[ignore = "needs FUSE"]
fn saturated_streams_are_healthy() {
    let node = Node::start("--traffic saturated --transports rc_mlx5,dc_mlx5,rc_verbs,ud");
    let (code, report) = look(&mut check_of(&node));
    assert_eq!((code, &report["counts"]["active"]), (0, &json!(32)), "{report}");
}

#[test]
#[ignore = "needs FUSE"]
fn keepalives_do_not_hide_a_stall() {
    let node = Node::start("--ranks 1 --qps 2");
    let stalled = node.stall(0, 0);
    let (code, report) = std::thread::scope(|scope| {
        let check = scope.spawn(|| look(&mut check_of(&node)));
        wait_for("the check", || node.tell("keepalive").pop().filter(|_| check.is_finished()));
        check.join().unwrap()
    });
    assert_eq!((code, stuck(&report)), (2, vec![(node.pid(0), &*stalled.qp_num)]), "{report}");
}

#[test]
#[ignore = "needs FUSE"]
fn a_stall_that_ends_during_the_look_is_not_stuck() {
    let node = Node::start("stall --ranks 1 --qps 1");
    let mut check =
        Running::start(qpwatch().args(["check", "-i", "5", "-p"]).arg(node.parent()).stdout(Stdio::piped()));
    wait_for("the first sample", || (node.status(0)["touched"].to_string().contains("available")).then_some(()));
    node.recover(0, 0);
    let mut printed = String::new();
    check.0.stdout.take().unwrap().read_to_string(&mut printed).unwrap();
    assert_eq!(check.0.wait().unwrap().code(), Some(0), "{printed}");
}

#[test]
#[ignore = "needs FUSE"]
fn adapters_that_share_a_number_are_told_apart() {
    let node = Node::start("--ranks 1 --qps 1 --devices mlx5_0,mlx5_1");
    let (healthy, stalled) = (node.qp(0, 0), node.stall(0, 1));
    assert_eq!(healthy.qp_num, stalled.qp_num);
    let (_, report) = look(&mut check_of(&node));
    let seen = [&healthy, &stalled].map(|truth| [&qp(&report, truth)["device"], &qp(&report, truth)["state"]]);
    assert_eq!(json!(seen), json!([["mlx5_0", "idle"], ["mlx5_1", "stuck"]]));
    assert_ne!(qp(&report, &healthy)["id"], qp(&report, &stalled)["id"]);
}

#[test]
#[ignore = "needs FUSE"]
fn only_troubled_qps_are_listed_unless_all_are_asked_for() {
    let node = Node::start("stall");
    let (code, report) = crate::support::json(check_of(&node).arg("--json"));
    let counts = json!({"idle": 0, "active": 7, "suspect": 0, "stuck": 1, "unpolled": 0, "unknown": 0});
    assert_eq!((code, &report["counts"], list(&report, "qps").count()), (2, &counts, 1));
    assert_eq!(json!([&report["schema"], &report["status"], &report["complete"]]), json!([1, "critical", true]));
    assert!(report["qps"][0]["stalled_s"].as_f64().unwrap() >= 1.9, "{report}");
}

#[test]
#[ignore = "needs FUSE"]
fn people_read_the_verdict_first_and_then_whose_qp_it_is() {
    let node = Node::with("--job 9912").named("lmp").start();
    let (stalled, healthy) = (node.stall(1, 2), node.qp(1, 3));
    let (code, printed) = text(&mut check_of(&node));
    let first = printed.lines().next().unwrap().to_lowercase();
    assert!(code == 2 && first.contains("critical") && first.contains("stuck"), "{printed}");
    let facts = [&stalled.qp_num, &node.pid(1).to_string(), "9912", "lmp", "mlx5_0"];
    assert!(facts.iter().all(|fact| printed.contains(fact)) && !printed.contains(&healthy.qp_num), "{printed}");
}

#[test]
#[ignore = "needs FUSE"]
fn a_job_is_judged_apart_from_its_neighbour() {
    let healthy = Node::start("streaming --job 1");
    let sick = Node::with("stall --job 2").parent(healthy.parent()).start();
    let codes = std::thread::scope(|scope| {
        let checks = ["1", "2", "3"].map(|job| scope.spawn(|| look(check_of(&sick).args(["--job", job])).0));
        checks.map(|check| check.join().unwrap())
    });
    assert_eq!(codes, [0, 2, 3]);
}

#[test]
#[ignore = "needs FUSE"]
fn a_missing_directory_is_unknown_and_hides_no_stall() {
    let node = Node::start("stall");
    let missing = node.parent().join("nowhere");
    let (code, printed) = text(check().arg("-p").arg(&missing));
    assert!(code == 3 && printed.lines().next().unwrap().contains("nowhere"), "{printed}");
    let (code, report) = look(check_of(&node).arg("-p").arg(&missing));
    assert_eq!((code, &report["complete"]), (2, &json!(false)));
}

#[test]
#[ignore = "needs FUSE"]
fn a_directory_named_twice_counts_once() {
    let node = Node::start("stall");
    let (_, report) = look(check_of(&node).arg("-p").arg(node.parent().join(".")));
    assert_eq!((list(&report, "qps").count(), &process(&report, node.pid(1))["rank"]), (8, &json!(1)));
}

#[test]
fn a_node_without_ucx_is_ok() {
    let empty = scratch();
    let (code, report) = look(check().arg("-p").arg(empty.path()));
    assert_eq!((code, &report["complete"], &report["processes"]), (0, &json!(true), &json!([])));
}

#[test]
fn bad_flags_are_named_and_exit_with_3() {
    for (flags, named) in [
        ("--frobnicate", "--frobnicate"),
        ("-i soon", "soon"),
        ("-i=-1", "-1"),
        ("-i nan", "nan"),
        ("-i 1e30", "1e30"),
        ("-p", "-p"),
        ("--json --legacy", "--legacy"),
        ("--config /nonexistent.toml", "/nonexistent.toml"),
        ("stray", "stray"),
    ] {
        let output = qpwatch().arg("check").args(flags.split(' ')).output().unwrap();
        assert!(output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains(named), "{output:?}");
        // With --legacy the exit codes are those of UCX's script.
        assert!(output.status.code() == Some(3) || flags.contains("--legacy"), "{flags}: {output:?}");
    }
}
