//! The worked cases of `tests/data/mlx5-cases.tsv`, as trees whose counters hold still.

use std::collections::HashMap;

use super::look::{check_of, look, qp};
use crate::support::node::Node;

fn every_case_gets_the_verdict_that_its_counters_allow(with_hw_ci: bool) {
    let mut rows = include_str!("../../data/mlx5-cases.tsv").lines().map(|line| line.split('\t'));
    let columns = rows.next().unwrap();
    let cases: Vec<HashMap<_, _>> = rows.map(|row| columns.clone().zip(row).collect()).collect();
    let node = Node::start(&format!(
        "--mode plain --opaque-names --ranks 1 --transports rc_mlx5,dc_mlx5 --qps {}",
        cases.len()
    ));
    let qps = node.qps("qps");
    let truth = |index: usize| &qps[if cases[index]["kind"] == "dc" { cases.len() + index } else { index }];
    for (index, case) in cases.iter().enumerate() {
        let files = ["prev_sw_pi", "sig_pi", "bb_max", "available", "unsignaled"];
        for file in files.into_iter().chain(with_hw_ci.then_some("hw_ci")) {
            std::fs::write(format!("{}/{file}", truth(index).path), format!("{}\n", case[file])).unwrap();
        }
    }
    let (_, report) = look(&mut check_of(&node));
    assert_eq!(cases.len(), 35);
    for (index, case) in cases.iter().enumerate() {
        let state = match case["owed"] {
            "yes" => "stuck",
            "no" => "idle",
            _ => "unknown",
        };
        let seen = qp(&report, truth(index));
        let indices = ["pi", "ci"].map(|field| seen[field].to_string());
        assert_eq!(
            (seen["state"].as_str().unwrap(), &*indices[0], &*indices[1]),
            (state, case["prev_sw_pi"], case["hw_ci"]),
            "{}",
            case["name"]
        );
    }
}

#[test]
fn every_case_is_judged_right_on_a_release_build() {
    every_case_gets_the_verdict_that_its_counters_allow(false);
}

#[test]
fn every_case_is_judged_right_on_a_build_with_assertions() {
    every_case_gets_the_verdict_that_its_counters_allow(true);
}

#[test]
fn an_undecidable_qp_leaves_the_status_alone_and_the_report_incomplete() {
    let node = Node::start("--mode plain --opaque-names --ranks 1 --qps 1");
    let path = node.qp(0, 0).path;
    for (file, value) in [("prev_sw_pi", 4), ("sig_pi", 0), ("available", 1011), ("unsignaled", 3)] {
        std::fs::write(format!("{path}/{file}"), format!("{value}\n")).unwrap();
    }
    let (code, report) = look(&mut check_of(&node));
    assert!(code == 0 && report["complete"] == false && report["counts"]["unknown"] == 1, "{report}");
}
