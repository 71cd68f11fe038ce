//! The demo for root.

use std::path::Path;
use std::process::Command;

use super::support::adapter::{Qp, build};
use crate::support::QPWATCH;

#[test]
#[ignore = "needs root and ucx_perftest"]
fn the_demo_shows_a_real_perftest_stall_and_recover() {
    let mut demo = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/demo-mlx5"));
    demo.env("QPWATCH_BIN", Path::new(QPWATCH).parent().unwrap()).env("SOFTMLX5_BUILD", build());
    let output = demo.output().unwrap();
    let shown = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{shown}{}", String::from_utf8_lossy(&output.stderr));

    let mut waiting = shown.lines().filter_map(|line| serde_json::from_str::<Qp>(line).ok());
    let stalled = waiting.find(|qp| qp.signalled > 0).unwrap_or_else(|| panic!("{shown}"));
    let name = format!("QP {} on mlx5_0 of ucx_perftest", stalled.number);
    for text in ["CRITICAL", &format!("stuck: {name}"), &format!("recovered: {name}")] {
        assert!(shown.contains(text), "{text:?} is not in:\n{shown}");
    }
}
