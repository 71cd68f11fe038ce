//! The README's first command.

use std::process::Command;

use crate::support::node::fake_vfs;

#[test]
fn the_demo_shows_a_stall_and_its_recovery_with_and_without_fuse() {
    for mode in ["fuse", "plain"] {
        let mut demo = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/demo"));
        let output = demo.args(["--mode", mode]).env("QPWATCH_BIN", fake_vfs().parent().unwrap()).output().unwrap();
        let shown = String::from_utf8_lossy(&output.stdout);
        let is_shown = |text| shown.contains(text);
        assert!(
            output.status.success()
                && ["1 QP stuck", "job 9912, rank 1", "Points at  nowhere yet", "moves again"]
                    .into_iter()
                    .all(is_shown),
            "{output:?}"
        );
    }
}
