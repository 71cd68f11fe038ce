//! How a job ended, from summaries as nodes leave them.

use serde_json::{Value, json};

use super::{evidence, node, settings, suspects, verdict};
use crate::end::EndKind;
use crate::evidence::Evidence;
use crate::record::{Allocation, Outcome, Record, Stage};
use crate::{merge, print};
use model::report::Status;

/// A node with one rank, which ended so many seconds after 11:59:00 with a signal, an exit code, or neither.
fn ended(number: u32, second: f64, how: Value) -> Value {
    let mut summary = node(number, "communicating", 0.0, &["polling"]);
    let (signal, code) = (how.as_str(), how.as_u64());
    let end = json!({"pid": 4000 + number * 10, "rank": number * 10, "at": format!("2026-03-01T11:59:{second:06.3}Z"),
        "precision_s": if how.is_null() { 2.0 } else { 0.01 }, "signal": signal, "exit_code": code});
    summary["summary"] = json!({"version": 1, "uid": 1001, "job": "9912", "run": 0, "started": "2026-03-01T11:00:00Z",
        "ended": "2026-03-01T12:00:00Z", "last_seen": "2026-03-01T11:58:50Z", "watched_s": 3600, "stalls": [],
        "stalls_omitted": 0, "ends": [end]});
    summary["ports"] = json!([{"device": "mlx5_2", "port": 1, "lid": number}]);
    summary
}

fn with_lost_qp(mut summary: Value, since: u32, peer: Option<u32>) -> Value {
    summary["summary"]["stalls"] = json!([{"kind": "lost", "outcome": "lost", "pid": summary["processes"][0]["pid"],
        "rank": summary["processes"][0]["rank"], "qp_num": "0x1a", "device": "mlx5_2", "stalled_s": 8,
        "since": format!("2026-03-01T11:59:{since:02}Z"), "cause": "retransmitting", "peer_lid": peer}]);
    summary
}

fn end_of(ends: &[(f64, Value)]) -> (EndKind, Option<u32>, Status) {
    let found =
        verdict(&(1..).zip(ends).map(|(number, (at, how))| ended(number, *at, how.clone())).collect::<Vec<_>>());
    let end = found.end.unwrap();
    (end.kind, end.rank, found.status)
}

#[test]
fn the_first_abnormal_end_counts_and_those_that_the_clocks_cannot_rank_name_no_rank() {
    use EndKind::*;
    use Status::{Ok, Warning};
    let (term, kill) = (json!("SIGTERM"), json!("SIGKILL"));
    assert_eq!(end_of(&[(10.0, json!(0)), (11.0, json!(0))]), (Normal, None, Ok));
    assert_eq!(end_of(&[(11.0, term.clone()), (10.0, json!(3)), (5.0, json!(0))]), (Exit, Some(20), Warning));
    assert_eq!(end_of(&[(11.0, kill.clone()), (10.0, kill.clone())]), (Signal, Some(20), Warning));
    assert_eq!(end_of(&[(10.0, kill.clone()), (10.1, json!("SIGSEGV"))]), (Signal, Some(20), Warning));
    assert_eq!(end_of(&[(10.0, json!(1)), (10.1, json!(1)), (12.0, term.clone())]), (Exit, None, Warning));
    assert_eq!(end_of(&[(10.0, term), (10.1, json!(1)), (13.0, kill.clone())]), (Cancelled, None, Ok));
    assert_eq!(end_of(&[(10.0, kill.clone()), (10.1, kill)]), (Cancelled, None, Ok));
    assert_eq!(end_of(&[(10.0, Value::Null), (11.0, Value::Null)]), (Unknown, None, Status::Unknown));
    assert_eq!(end_of(&[(10.0, Value::Null), (15.0, Value::Null)]), (Unknown, Some(10), Status::Unknown));
}

#[test]
fn ranks_that_were_asked_to_end_show_no_cancellation_while_another_may_have_died_unseen() {
    let unknown = (EndKind::Unknown, None, Status::Unknown);
    assert_eq!(end_of(&[(10.0, Value::Null), (11.0, json!("SIGTERM"))]), unknown);
    let mut one_of_two = ended(1, 10.0, json!("SIGTERM"));
    (one_of_two["jobs"][0]["size"], one_of_two["jobs"][0]["local_size"]) = (json!(2), json!(2));
    let found = verdict(&[one_of_two]);
    assert_eq!((found.end.unwrap().kind, found.status), (EndKind::Unknown, Status::Unknown));
}

#[test]
fn a_gap_among_the_ranks_of_a_job_that_ended_before_it_was_judged_is_never_ok() {
    let mut summary = ended(1, 10.0, json!(0));
    summary["jobs"] = json!([]);
    let found = verdict(&[summary]);
    assert!(found.status == Status::Unknown && found.notes[0].starts_with("10 of its ranks are in no summary"));
}

#[test]
fn the_schedulers_word_tells_a_cancellation_that_the_ranks_exit_codes_do_not() {
    let kind = |outcome| {
        let allocations = vec![Allocation { id: "9912".into(), offset: None, hosts: vec!["n1".into(), "n2".into()] }];
        let (id, user) = ("9912".into(), "1001".into());
        let record = Record { id, alias: None, user, gid: None, stage: Stage::Ended, outcome, run: 0, allocations };
        let nodes = [ended(1, 10.0, json!(1)), ended(2, 15.0, json!(1))];
        merge(Evidence { scheduled: vec![record], uid: Some(1001), ..evidence(&nodes) }, &settings())
            .unwrap()
            .end
            .unwrap()
            .kind
    };
    assert_eq!([Some(Outcome::Cancelled), Some(Outcome::ByItself)].map(kind), [EndKind::Cancelled, EndKind::Exit]);
}

#[test]
fn a_rank_that_aborts_after_its_qp_stalled_died_of_the_network_and_its_peer_comes_first() {
    let nodes = |peer| {
        let lost = |summary| with_lost_qp(summary, 2, peer);
        [
            lost(ended(1, 10.0, json!("SIGABRT"))),
            lost(ended(2, 11.0, json!("SIGTERM"))),
            ended(3, 11.0, json!("SIGTERM")),
        ]
    };
    let found = verdict(&nodes(Some(3)));
    assert_eq!(suspects(&found), [("n3", None), ("n1", Some(10))]);
    insta::assert_snapshot!(print::verdict(&found, false) + "\n" + &print::verdict(&verdict(&nodes(None)), false));
}

#[test]
fn a_crash_blames_no_node_for_the_stalls_that_follow_it_or_for_a_port_with_errors() {
    let mut nodes = [ended(1, 10.0, json!("SIGSEGV")), with_lost_qp(ended(2, 18.0, json!("SIGABRT")), 10, Some(1))];
    nodes[1]["ports"][0]["faults"] = json!(["errors"]);
    let found = verdict(&nodes);
    assert_eq!((suspects(&found), found.status, found.stalls.len()), (vec![("n1", Some(10))], Status::Warning, 0));
}

#[test]
fn a_slow_link_is_named_and_a_summary_of_another_run_or_without_an_end_is_never_ok() {
    let changed = |change: &dyn Fn(&mut Value)| {
        let mut nodes = [ended(1, 10.0, json!(0)), ended(2, 10.0, json!(0))];
        change(&mut nodes[1]);
        let found = verdict(&nodes);
        (found.status, found.notes.first().cloned().unwrap_or_default())
    };
    let slow =
        changed(&|node| node["ports"] = json!([{"device": "mlx5_2", "port": 1, "faults": ["slow"], "rate_gbps": 25}]));
    assert_eq!(slow, (Status::Warning, "n2: port mlx5_2:1 is slow, at 25 Gb/s".into()));
    let (status, note) = changed(&|node| node["time"] = json!("2026-03-01T10:00:00Z"));
    assert!(
        status == Status::Unknown
            && note.starts_with("n2's summary of job 9912 from 2026-03-01T10:00:00Z is of another run")
    );
    let (status, note) = changed(&|node| node["summary"]["ends"] = json!([]));
    assert!(status == Status::Unknown && note.starts_with("not every rank was seen to end"));
}
