//! The merge, from reports as nodes print them to the verdict as people read it.

mod calls;
mod ends;
mod peers;

use serde_json::{Value, json};

use super::evidence::Evidence;
use super::verdict::Verdict;
use super::{Settings, merge, print};
use model::report::Status;
use model::units::Span;

fn settings() -> Settings {
    Settings { quiet_after: Span::secs(300), accept: Vec::new() }
}

/// A node of job 9912 with one rank for each activity, numbered from ten times the node's number.
fn node(number: u32, state: &str, quiet_s: f64, activities: &[&str]) -> Value {
    let rank = |(place, activity): (usize, &&str)| {
        let (rank, library) = (number * 10 + place as u32, (*activity == "polling").then_some("libucp"));
        json!({"pid": 4000 + rank, "uid": 1001, "job": "9912", "rank": rank, "visibility": "observed",
               "activity": activity, "library": library})
    };
    json!({"schema": 1, "host": format!("n{number}"), "time": "2026-03-01T12:00:00Z", "status": "ok", "complete": true,
           "jobs": [{"job": "9912", "uid": 1001, "state": state, "quiet_s": quiet_s, "quiet": quiet_s >= 300.0}],
           "processes": activities.iter().enumerate().map(rank).collect::<Vec<_>>()})
}

fn waiting(number: u32) -> Value {
    node(number, "waiting", 600.0, &["polling"; 4])
}

fn stuck(mut node: Value, stalled_s: f64, cause: &str) -> Value {
    node["qps"] = json!([{"id": "1-0", "path": "/", "pid": node["processes"][0]["pid"],
                          "qp_num": "0x1a2b", "device": "mlx5_0", "state": "stuck",
                          "stalled_s": stalled_s, "cause": cause}]);
    node
}

fn try_merge(nodes: &[Value], hosts: &str, uid: Option<u32>) -> anyhow::Result<Verdict> {
    let hosts = super::hostlist::expand(hosts)?;
    merge(Evidence { hosts, uid, ..evidence(nodes) }, &settings())
}

fn evidence(nodes: &[Value]) -> Evidence {
    let reports = nodes.iter().map(|node| serde_json::from_value(node.clone()).unwrap()).collect();
    Evidence { reports, is_saved: true, ..Evidence::default() }
}

fn verdict_on(id: &str, nodes: &[Value]) -> Verdict {
    merge(Evidence { id: Some(id.into()), ..evidence(nodes) }, &settings()).unwrap()
}

/// The node with other fields in place of its job's id.
fn relabel(node: Value, fields: &str) -> Value {
    serde_json::from_str(&node.to_string().replace(r#""job":"9912""#, fields)).unwrap()
}

fn verdict(nodes: &[Value]) -> Verdict {
    try_merge(nodes, "", None).unwrap()
}

fn suspects(verdict: &Verdict) -> Vec<(&str, Option<u32>)> {
    verdict.suspects.iter().map(|suspect| (suspect.host.as_str(), suspect.rank)).collect()
}

#[test]
fn a_hung_job_names_its_odd_ranks_and_silent_nodes_likeliest_first() {
    let odd = node(3, "waiting", 600.0, &["polling", "sleeping", "polling", "polling"]);
    let nodes = [stuck(waiting(1), 900.0, "retransmitting"), waiting(2), odd, node(4, "suspended", 0.0, &["stopped"])];
    insta::assert_snapshot!(print::verdict(&try_merge(&nodes, "n[1-5]", None).unwrap(), false));
}

#[test]
fn a_stall_alone_points_nowhere_and_a_dead_link_points_at_its_node() {
    let victim = stuck(waiting(1), 90.0, "retransmitting");
    let alone = verdict(&[victim.clone(), waiting(2)]);
    assert_eq!((alone.status, suspects(&alone)), (Status::Critical, vec![]));
    assert_eq!(suspects(&verdict(&[victim, stuck(waiting(2), 20.0, "link-down")])), [("n2", None)]);
}

#[test]
fn a_fault_of_a_device_that_the_job_does_not_use_is_not_its_concern() {
    let mut busy = node(1, "communicating", 0.0, &["polling"]);
    busy["ports"] = json!([{"device": "mlx5_1", "port": 1, "faults": ["down"]}]);
    assert_eq!(suspects(&verdict(std::slice::from_ref(&busy))), [("n1", None)]);
    busy["processes"][0]["devices"] = json!(["mlx5_0"]);
    assert_eq!(verdict(&[busy]).status, Status::Ok);
}

#[test]
fn a_nodes_warning_about_this_job_is_the_jobs() {
    let mut warned = node(1, "waiting", 20.0, &["polling"]);
    warned["findings"] = json!([{"status": "warning", "blind": false, "text": "1 QP in the error state"}]);
    let merged = verdict(&[warned]);
    assert_eq!((merged.status, merged.notes), (Status::Warning, vec!["n1: 1 QP in the error state".into()]));

    let mut brief = stuck(node(1, "waiting", 5.0, &["unknown"]), 5.0, "unknown");
    (brief["qps"][0]["state"], brief["qps"][0]["unconfirmed"]) = (json!("suspect"), json!(true));
    assert_eq!(verdict(&[brief]).status, Status::Warning);
}

#[test]
fn a_lone_computing_rank_is_named_but_is_no_hang() {
    let found = verdict(&[waiting(1), node(2, "working", 0.0, &["polling", "computing"])]);
    assert_eq!((found.hung, found.status, suspects(&found)), (false, Status::Warning, vec![("n2", Some(21))]));
}

#[test]
fn of_two_ranks_the_one_that_does_not_poll_is_the_suspect() {
    let found = verdict(&[node(1, "waiting", 600.0, &["sleeping", "polling"])]);
    assert_eq!((found.hung, suspects(&found)), (true, vec![("n1", Some(10))]));
}

#[test]
fn a_blocked_rank_does_not_prevent_the_verdict() {
    let found = verdict(&[waiting(1), node(2, "unknown", 0.0, &["blocked"])]);
    assert_eq!((found.hung, suspects(&found)), (true, vec![("n2", Some(20))]));
}

#[test]
fn a_node_that_may_be_about_to_go_on_prevents_the_verdict() {
    let mut on_gpu = node(2, "waiting", 600.0, &["gpu"]);
    on_gpu["jobs"][0]["quiet"] = false.into();
    for other in [on_gpu, node(2, "waiting", 3.0, &["polling"]), node(2, "unknown", 0.0, &["unknown"])] {
        let found = verdict(&[waiting(1), other]);
        assert_eq!((found.hung, found.status), (false, Status::Warning));
    }
}

#[test]
fn healthy_and_suspended_jobs_have_no_suspects() {
    for (state, activities) in [
        ("communicating", ["polling", "polling", "polling", "sleeping"]),
        ("working", ["computing", "computing", "computing", "polling"]),
        ("suspended", ["stopped"; 4]),
    ] {
        let found = verdict(&[node(1, state, 0.0, &activities), node(2, state, 0.0, &activities)]);
        assert_eq!((found.status, found.complete, suspects(&found)), (Status::Ok, true, vec![]), "{state}");
    }
}

#[test]
fn a_silent_node_is_never_assumed_well() {
    let found = try_merge(&[node(1, "communicating", 0.0, &["polling"])], "n[1-2]", None).unwrap();
    assert_eq!((found.status, found.complete, suspects(&found)), (Status::Unknown, false, vec![("n2", None)]));
}

#[test]
fn two_users_with_one_id_are_two_jobs() {
    let forged = stuck(waiting(2), 90.0, "link-down").to_string().replace("1001", "666");
    let nodes = [node(1, "communicating", 0.0, &["polling"]), serde_json::from_str(&forged).unwrap()];
    assert!(try_merge(&nodes, "", None).unwrap_err().to_string().contains("9912 of uid 666, 9912 of uid 1001"));
    assert_eq!(try_merge(&nodes, "", Some(1001)).unwrap().status, Status::Ok);
}

#[test]
fn without_a_scheduler_each_nodes_launcher_is_part_of_one_job() {
    let launched = |number: u32| relabel(waiting(number), &format!(r#""launcher":{number}"#));
    let found = verdict(&[launched(1), launched(2)]);
    assert_eq!((found.hung, found.ranks), (true, 8));
}

#[test]
fn ten_thousand_nodes_in_trouble_fit_one_screen() {
    let nodes: Vec<_> =
        (0..10_000).map(|number| stuck(node(number, "waiting", 600.0, &["blocked"]), 9.0, "unknown")).collect();
    let found = verdict(&nodes);
    assert_eq!((found.stuck, found.stalls.len(), found.stalls_omitted), (10_000, 1000, 9000));
    assert!(print::verdict(&found, false).lines().count() <= 24);
}

#[test]
fn a_task_that_works_hides_none_that_hangs() {
    let busy = relabel(node(1, "communicating", 0.0, &["polling"]), r#""job":"7","job_alias":"7_2""#);
    let hung = relabel(node(2, "waiting", 600.0, &["polling", "stopped"]), r#""job":"8","job_alias":"7_1""#);
    let nodes = [busy, hung];
    insta::assert_snapshot!(print::verdict(&verdict_on("7", &nodes), false));
    assert_eq!((verdict(&nodes).hung, verdict(&nodes).job), (true, Some("7".into())));
    assert!(print::verdict(&verdict_on("7_2", &nodes), false).starts_with("OK: job 7_2 is communicating"));
    assert!(print::verdict(&verdict_on("8", &nodes), false).starts_with("CRITICAL: job 8 has been hung"));
}

#[test]
fn the_arrays_of_lsf_and_pbs_are_covered_too() {
    for (array, server) in [("7", ""), ("7[]", ".head")] {
        let task = |node, index| relabel(node, &format!(r#""job":"7[{index}]{server}""#));
        let nodes = [task(node(1, "communicating", 0.0, &["polling"]), 1), task(waiting(2), 2)];
        assert_eq!(verdict_on(array, &nodes).status, Status::Critical);
        assert_eq!(verdict_on("7[1]", &nodes).status, Status::Ok);
    }
}

#[test]
fn a_node_that_could_not_search_for_the_job_is_not_taken_to_be_free_of_it() {
    let empty = |text: &str| {
        json!({"schema": 1, "host": "n2", "time": "2026-03-01T12:00:00Z", "status": "unknown", "processes": [],
               "findings": [{"status": "unknown", "blind": true, "text": text}]})
    };
    let beside = |text| verdict(&[node(1, "communicating", 0.0, &["polling"]), empty(text)]);
    assert_eq!(beside("job 9912 has no rank here").status, Status::Ok);
    let found = beside("the node has not been searched yet");
    assert_eq!(found.status, Status::Unknown);
    assert!(found.notes[0].starts_with("the node has not been searched yet on 1 node, such as n2"), "{found:?}");
}

#[test]
fn full_host_names_match_the_short_ones_in_reports() {
    let nodes = [1, 2].map(|number| node(number, "communicating", 0.0, &["polling"]));
    assert_eq!(try_merge(&nodes, "n[1-3].example.org", None).unwrap().silent, ["n3.example.org"]);
    assert_eq!(try_merge(&nodes, "n1.east,n1.west", None).unwrap().silent, ["n1.east", "n1.west"]);
}

#[test]
fn of_a_requeued_job_only_the_last_run_counts_and_its_missing_node_is_silent() {
    let summary = |number, nodes, run, hour: u32| {
        let (mut summary, end) = (waiting(number), format!("2026-03-01T{hour}:30:00Z"));
        summary["summary"] = json!({"version": 1, "uid": 1001, "job": "9912", "run": run, "nodes": nodes, "ended": end,
            "started": format!("2026-03-01T{hour}:00:00Z"), "watched_s": 900, "stalls": [], "stalls_omitted": 0});
        summary["time"] = end.into();
        summary
    };
    let first = [1, 2, 3].map(|number| summary(number, "n[1-3]", 0, 10));
    let found = verdict(&[&first[..], &[summary(2, "n[2-4]", 1, 11), summary(4, "n[2-4]", 0, 11)]].concat());
    assert_eq!((found.nodes, found.watched, found.silent), (2, Some(0.5), vec!["n3".to_owned()]));
}
