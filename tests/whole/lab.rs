//! The lab's short rounds. `tests/lab/run full` has the rest.

use std::process::Command;

use crate::support::QPWATCH;

#[test]
#[ignore = "needs root, QEMU and the lab that tests/run sets up"]
fn real_stalls_on_soft_roce_get_their_verdicts() {
    let run = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/run");
    let output = Command::new(run).arg("short").env("QPWATCH", QPWATCH).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("\nok "), "{said}");
}
