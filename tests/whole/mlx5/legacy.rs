//! `check --legacy` on UCX's own mount, against the lines that UCX's `check_qps.sh` prints for the same tree.

use std::collections::BTreeMap;
use std::process::Command;

use super::support::adapter::{control, wait_for_owing_qp, with_adapter};
use super::support::job::{Job, Transport};
use crate::support::ucx::{Ucx, User};
use crate::support::wait_for;

fn sorted_lines(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap();
    let mut lines: Vec<_> = String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// What the script prints with `-a` for a tree that holds still. It calls a QP stuck if `hw_ci` is behind.
fn lines_of_the_script(user: &User) -> Vec<String> {
    let list_and_read = "ls /tmp/ucx/*/uct/worker/*/iface/*/ >/dev/null
        grep -sH . /tmp/ucx/*/uct/worker/*/iface/*/{ep,dci_pool/*}/*/{qp_num,prev_sw_pi,hw_ci}";
    let files = sorted_lines(user.command("bash").args(["-c", list_and_read]));
    let values: BTreeMap<_, _> = files.iter().map(|line| line.rsplit_once(':').unwrap()).collect();
    let mut lines = Vec::new();
    for path in values.keys().filter_map(|file| file.strip_suffix("/hw_ci")) {
        let [number, pi, ci] = ["qp_num", "prev_sw_pi", "hw_ci"].map(|name| values[&*format!("{path}/{name}")]);
        let verdict = if pi == ci { "ok".to_owned() } else { format!("stuck (path={path})") };
        lines.push(format!("qp=0x{number}: pi={pi} ci={ci} initial_ci={ci} - {verdict}"));
    }
    lines.sort();
    lines
}

/// The same, but for the script's false alarms: the QPs for which the adapter holds no signalled send.
fn without_false_alarms(lines: &[String]) -> Vec<String> {
    let truth = control("list");
    let correct = |line: &String| {
        let qp = truth.iter().find(|qp| line.starts_with(&format!("qp={}:", qp.number))).unwrap();
        if qp.signalled > 0 { line.clone() } else { format!("{} - ok", line.split_once(" - ").unwrap().0) }
    };
    lines.iter().map(correct).collect()
}

fn count_stuck(lines: &[String]) -> usize {
    lines.iter().filter(|line| line.contains(" - stuck ")).count()
}

/// Gives the script's lines once the tree holds still, having checked qpwatch's against them.
fn compare(user: &User) -> Vec<String> {
    let legacy = |flags: &[&str]| {
        sorted_lines(user.command(&user.qpwatch).args(["check", "--legacy", "-p", "/tmp/ucx", "-i", "2"]).args(flags))
    };
    let (script, all, only_stuck) = wait_for("the tree to hold still", || {
        let before = lines_of_the_script(user);
        let (all, only_stuck) = (legacy(&["-a"]), legacy(&[]));
        (lines_of_the_script(user) == before).then_some((before, all, only_stuck))
    });
    let mut expected = without_false_alarms(&script);
    assert!(!expected.is_empty());
    assert_eq!(all, expected);
    expected.retain(|line| line.contains(" - stuck "));
    assert_eq!(only_stuck, expected);
    script
}

fn idle_and_frozen(transport: Transport) {
    let job = Job::new(Ucx::Assertions, transport);
    let (mut sender, _receiver) = job.pair();
    sender.tell("send 100");
    let false_alarms = count_stuck(&compare(&job.user));
    assert_eq!(false_alarms > 0, transport == Transport::Rc, "only RC leaves sends unsignalled");

    control(&format!("hold {}", sender.scope()));
    sender.tell("send 100");
    let stalled = wait_for_owing_qp(&sender.scope());
    let script = compare(&job.user);
    let is_the_stall = |line: &String| line.starts_with(&format!("qp={}:", stalled.number)) && line.contains("stuck");
    assert!(script.iter().any(is_the_stall), "{script:?}");
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn legacy_prints_the_scripts_lines_for_rc_without_its_false_alarms() {
    with_adapter(|| idle_and_frozen(Transport::Rc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn legacy_prints_the_scripts_lines_for_dc() {
    with_adapter(|| idle_and_frozen(Transport::Dc));
}
