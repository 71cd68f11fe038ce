//! The rule for reports that say where the ranks are.

use serde_json::{Value, json};

use super::{node, suspects, try_merge, verdict};
use crate::print;
use crate::rule::Condition;
use model::report::Status;

/// A node of four places in a job of eight ranks, each of which has been in its call for six minutes.
fn in_calls(number: u32, calls: &[&str]) -> Value {
    let mut report = node(number, "waiting", 360.0, &vec!["polling"; calls.len()]);
    let position = |call: &&str| {
        let (kind, line) = match *call {
            "MPI_Allreduce" => ("communication", "solver.c:88"),
            "MPI_Recv" => ("communication", "halo.c:27"),
            "sleep" => ("sleep", "retry.c:9"),
            "cuStreamSynchronize" => ("gpu", "kernel.c:5"),
            _ => ("wait", "input.c:3"),
        };
        let frames = json!([{"function": "exchange", "line": line}, {"function": "step", "line": "solver.c:120"},
            {"function": "main", "line": "main.c:14"}]);
        json!({"kind": kind, "call": call, "frames": frames})
    };
    let job = report["jobs"][0].as_object_mut().unwrap();
    let more = json!({"limit_s": 300, "basis": "calls", "size": 8, "local_size": 4,
        "positions": calls.iter().map(position).collect::<Vec<_>>()});
    job.extend(more.as_object().unwrap().clone());
    for (place, rank) in report["processes"].as_array_mut().unwrap().iter_mut().enumerate() {
        (rank["rank"], rank["position"], rank["waited_s"]) =
            (json!((number - 1) * 4 + place as u32), json!(place), json!(360));
    }
    report
}

fn reducing(number: u32) -> Value {
    in_calls(number, &["MPI_Allreduce"; 4])
}

fn with_one_in(call: &str) -> Value {
    in_calls(2, &["MPI_Allreduce", call, "MPI_Allreduce", "MPI_Allreduce"])
}

#[test]
fn the_stacks_of_all_nodes_merge_and_the_small_group_is_the_suspect() {
    let found = verdict(&[reducing(1), with_one_in("MPI_Recv")]);
    assert_eq!((found.certain, suspects(&found)), (true, vec![("n2", Some(5))]));
    insta::assert_snapshot!(print::verdict(&found, false) + "\n" + &print::verdict(&found, true));
}

#[test]
fn a_hang_is_not_certain_if_anything_outside_could_end_it_or_was_not_seen() {
    let changed = |pointer: &str, field: &str, value: Value| {
        let mut report = reducing(2);
        report.pointer_mut(pointer).unwrap()[field] = value;
        report
    };
    for other in [
        with_one_in("read"),
        with_one_in("cuStreamSynchronize"),
        changed("/processes/1", "traced", json!(true)),
        changed("/processes/1", "activity", json!("stopped")),
        changed("/processes/1", "keep", json!(true)),
        changed(
            "",
            "others",
            json!([{"pid": 9, "uid": 1001, "job": "9912", "command": "gzip", "works": true, "keep": false}]),
        ),
        changed("/jobs/0", "basis", json!("silence")),
        changed("/jobs/0", "basis", json!("calls-only")),
    ] {
        let found = verdict(&[reducing(1), other]);
        assert_eq!((found.hung, found.certain), (true, false), "{found:?}");
    }
    let beside_a_silent_node = try_merge(&[reducing(1)], "n[1-2]", None).unwrap();
    assert_eq!((beside_a_silent_node.hung, beside_a_silent_node.certain), (true, false));
}

#[test]
fn one_node_alone_cannot_call_a_larger_job_hung() {
    let found = verdict(&[reducing(1)]);
    assert_eq!((found.condition, found.complete, suspects(&found)), (Condition::HeldUp, false, vec![]));
    assert!(found.notes[0].starts_with("4 of its 8 ranks are on no node that was asked"));
}

#[test]
fn a_rank_that_no_node_shows_has_gone() {
    let found = verdict(&[reducing(1), in_calls(2, &["MPI_Allreduce"; 3])]);
    assert_eq!((found.certain, suspects(&found)), (true, vec![("n2", Some(7))]));
}

#[test]
fn a_rank_that_sleeps_or_works_on_another_node_is_a_warning_with_its_line() {
    let mut works = with_one_in("system");
    (works["jobs"][0]["state"], works["processes"][1]["works"]) = (json!("working"), json!(true));
    for (other, place) in [(with_one_in("sleep"), "sleep at retry.c:9"), (works, "system at input.c:3")] {
        let found = verdict(&[reducing(1), other]);
        assert_eq!((found.condition, suspects(&found)), (Condition::WaitsForRank, vec![("n2", Some(5))]));
        assert!(found.suspects[0].reason.contains(place), "{found:?}");
    }
}

#[test]
fn a_wait_with_no_earlier_progress_is_unknown_and_one_after_progress_is_ok() {
    let mut young = node(1, "waiting", 20.0, &["polling"]);
    young["jobs"][0]["limit_s"] = json!(300);
    let found = verdict(std::slice::from_ref(&young));
    assert_eq!((found.status, found.complete), (Status::Unknown, false));
    assert!(found.notes[0].ends_with("a hang takes 5 min"), "{found:?}");
    young["jobs"][0]["progress_s"] = json!(20);
    assert_eq!(verdict(&[young]).status, Status::Ok);
}

#[test]
fn a_stored_summary_whose_silence_never_ended_is_hung_unless_the_job_moved_again() {
    let hung = |state| {
        let mut summary = node(1, state, 4.0, &["polling"]);
        let silence = json!({"kind": "quiet", "since": "2026-03-01T11:00:00Z", "stalled_s": 3600});
        summary["summary"] = json!({"version": 1, "uid": 1001, "job": "9912", "run": 0, "watched_s": 900,
            "started": "2026-03-01T10:00:00Z", "stalls": [silence], "stalls_omitted": 0});
        verdict(&[summary]).hung
    };
    assert_eq!(["waiting", "communicating"].map(hung), [true, false]);
}
