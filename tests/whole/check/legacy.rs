//! `check --legacy` and the link named `check_qps.sh`, which stand in for UCX's script.

use std::process::Command;

use super::look::{check_of, text};
use crate::support::node::{Node, Qp};
use crate::support::{QPWATCH, scratch};

/// The script's line for a QP that stands still, from the files of a build with assertions.
fn line(qp: &Qp) -> String {
    let [pi, ci] = ["prev_sw_pi", "hw_ci"].map(|file| std::fs::read_to_string(format!("{}/{file}", qp.path)).unwrap());
    let verdict = if qp.owed { format!("stuck (path={})", qp.path) } else { "ok".into() };
    format!("qp={}: pi={} ci={2} initial_ci={2} - {verdict}", qp.qp_num, pi.trim(), ci.trim())
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

fn run_link(arguments: &[&str]) -> (i32, String) {
    let directory = scratch();
    let link = directory.path().join("check_qps.sh");
    std::os::unix::fs::symlink(QPWATCH, &link).unwrap();
    text(Command::new(link).args(arguments))
}

#[test]
#[ignore = "needs FUSE"]
fn a_release_build_gets_the_line_that_only_assertions_give_the_script() {
    // The same seed gives both the same counters.
    let (release, debug) = (Node::start("--ucx 1.13"), Node::start("--ucx 1.13 --assertions"));
    let (stalled, twin) = (release.stall(1, 1), debug.stall(1, 1));
    let expected = line(&twin).replace(&twin.path, &stalled.path) + "\n";
    assert_eq!(text(check_of(&release).arg("--legacy")), (0, expected));
}

#[test]
#[ignore = "needs FUSE"]
fn the_link_takes_the_scripts_flags_and_calls_unsignalled_sends_ok() {
    let node = Node::start("--assertions --transports rc_mlx5,dc_mlx5");
    node.stall(0, 6);
    let (code, printed) = run_link(&["-a", "-i", "2", "-p", node.parent().to_str().unwrap()]);
    let expected = node.qps("qps").iter().map(line).collect();
    assert_eq!((code, sorted(printed.lines().map(String::from).collect())), (0, sorted(expected)));
}

#[test]
#[ignore = "needs FUSE"]
fn a_healthy_node_prints_nothing() {
    let node = Node::start("streaming --assertions");
    assert_eq!(run_link(&["-i2", "-p", node.parent().to_str().unwrap()]), (0, String::new()));
}

#[test]
fn a_bad_flag_exits_with_1_as_the_script_does() {
    assert_eq!(run_link(&["-x"]).0, 1);
}
