//! The README's first command.

use std::process::Command;

use crate::support::node::fake_vfs;

fn shows_a_stall_and_its_recovery(mode: &str) {
    let mut demo = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/demo"));
    let output = demo.args(["--mode", mode]).env("QPWATCH_BIN", fake_vfs().parent().unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let shown = String::from_utf8_lossy(&output.stdout);
    for text in ["1 QP stuck", "job 9912, rank 1", "Points at  nowhere yet", "moves again"] {
        assert!(shown.contains(text), "{text:?} is not in:\n{shown}");
    }
}

#[test]
fn the_demo_shows_a_stall_and_its_recovery_without_fuse() {
    shows_a_stall_and_its_recovery("plain");
}

#[test]
#[ignore = "needs FUSE"]
fn the_demo_shows_a_stall_and_its_recovery_through_fuse() {
    shows_a_stall_and_its_recovery("fuse");
}
