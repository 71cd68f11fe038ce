//! Running `check`, and reading a report.

use std::process::Command;

use serde_json::Value;

use crate::support::node::{Node, Qp};
use crate::support::{json, qpwatch};

/// `qpwatch check` on the whole node, for long enough that a loaded machine still takes several samples.
pub fn check() -> Command {
    check_for(2)
}

pub fn check_for(seconds: u32) -> Command {
    let mut command = qpwatch();
    command.args(["check", "-i", &seconds.to_string(), "--sysfs", env!("CARGO_TARGET_TMPDIR")]);
    command
}

pub fn check_of(node: &Node) -> Command {
    let mut command = check();
    command.arg("-p").arg(node.parent());
    command
}

/// The exit code, and the report with every QP.
pub fn look(command: &mut Command) -> (i32, Value) {
    json(command.args(["--json", "-a"]))
}

/// The exit code, and what was printed for people.
pub fn text(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

pub fn list<'a>(report: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    report[name].as_array().unwrap().iter()
}

#[track_caller]
pub fn qp<'a>(report: &'a Value, truth: &Qp) -> &'a Value {
    let found = list(report, "qps").find(|qp| qp["path"] == truth.path);
    found.unwrap_or_else(|| panic!("{truth:?} is not in {report}"))
}

#[track_caller]
pub fn process(report: &Value, pid: u32) -> &Value {
    let found = list(report, "processes").find(|process| process["pid"] == pid);
    found.unwrap_or_else(|| panic!("process {pid} is not in {report}"))
}

/// The pid and the number of each stuck QP, in order.
pub fn stuck(report: &Value) -> Vec<(u32, &str)> {
    let stuck = list(report, "qps").filter(|qp| qp["state"] == "stuck");
    let mut stuck: Vec<_> =
        stuck.map(|qp| (qp["pid"].as_u64().unwrap() as u32, qp["qp_num"].as_str().unwrap())).collect();
    stuck.sort();
    stuck
}

pub fn has_text(value: &Value) -> bool {
    value.as_str().is_some_and(|text| !text.is_empty())
}
