//! Which node the peers of stalled QPs and of pending receives point at.

use serde_json::{Value, json};

use super::{node, suspects, verdict};
use crate::print;
use model::report::Status;

/// A waiting node with one rank, whose LID is its number.
fn with_lid(number: u32) -> Value {
    let mut report = node(number, "waiting", 20.0, &["polling"]);
    report["ports"] = json!([{"device": "mlx5_2", "port": 1, "lid": number, "gids": [format!("fe80::{number}")]}]);
    report["processes"][0]["coverage"] = json!({"source": "verbs", "method": "direct", "unexamined": 0});
    report
}

fn stalled(number: u32, state: &str, peers: &[u32]) -> Value {
    let mut report = with_lid(number);
    let qp = |peer: &u32| {
        json!({"id": "1-0", "path": "/", "pid": report["processes"][0]["pid"], "qp_num": format!("{peer:#x}"),
            "device": "mlx5_2", "state": state, "unconfirmed": state == "suspect", "stalled_s": 20,
            "cause": "retransmitting", "peer_lid": peer, "peer_qp_num": format!("{number:#x}")})
    };
    report["qps"] = peers.iter().map(qp).collect();
    report
}

fn stuck(number: u32, peers: &[u32]) -> Value {
    stalled(number, "stuck", peers)
}

/// Its port retries, and these QPs sent last.
fn suspected(number: u32, peers: &[u32], retries: u64) -> Value {
    let mut report = stalled(number, "suspect", peers);
    report["ports"][0]["recent_retries"] = json!(retries);
    report
}

fn waiting_for(number: u32, peer: u32) -> Value {
    let mut report = with_lid(number);
    report["processes"][0]["waits_for"] = json!([{"peer_lid": peer}]);
    report
}

fn blamed(nodes: &[Value]) -> String {
    verdict(nodes).suspects.iter().map(|suspect| suspect.host.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn stalls_from_several_nodes_name_the_port_that_they_point_at() {
    let found = verdict(&[stuck(1, &[3]), stuck(2, &[3]), with_lid(3), with_lid(4)]);
    let stall = &found.stalls[0];
    assert_eq!((stall.peer_host.as_deref(), stall.peer_rank), (Some("n3"), Some(30)));
    insta::assert_snapshot!(print::verdict(&found, false));
}

#[test]
fn the_node_that_accounts_for_the_most_stalls_is_named_and_equal_ones_are_named_together() {
    assert_eq!(blamed(&[with_lid(1), stuck(2, &[3]), stuck(3, &[4]), with_lid(4)]), "n3", "a ring");
    assert_eq!(blamed(&[stuck(1, &[2, 3]), with_lid(2), with_lid(3)]), "n1", "it reaches nobody");
    assert_eq!(blamed(&[stuck(1, &[2]), with_lid(2), with_lid(3)]), "n2 n1", "one path has two ends");
    let pairs = [stuck(1, &[2]), with_lid(2), stuck(3, &[4]), with_lid(4)];
    assert_eq!(blamed(&pairs), "", "no one node accounts for both");

    let all = |number, retries| {
        suspected(number, &[1, 2, 3, 4].map(|it| if it == number { it % 4 + 1 } else { it }), retries)
    };
    assert_eq!(blamed(&[all(1, 3), all(2, 3), with_lid(3), all(4, 3)]), "n3", "all others retry");
    assert_eq!(blamed(&[all(1, 3), all(2, 4), all(3, 9), all(4, 3)]), "n3", "it retries for three QPs");
    assert_eq!(blamed(&[all(1, 3), all(2, 4), all(3, 3), all(4, 3)]), "");
}

#[test]
fn an_address_that_two_nodes_have_names_neither_unless_a_gid_does() {
    let mut twin = with_lid(4);
    twin["ports"][0]["lid"] = json!(3);
    let mut nodes = [stuck(1, &[3]), with_lid(3), twin];
    let found = verdict(&nodes);
    assert!(found.suspects.is_empty() && print::verdict(&found, false).contains("rank 10 on n1 cannot reach LID 3\n"));
    nodes[0]["qps"][0]["peer_gid"] = json!("fe80::4");
    assert_eq!(verdict(&nodes).stalls[0].peer_host.as_deref(), Some("n4"));
}

#[test]
fn a_stopped_rank_on_the_node_comes_before_its_port_and_a_busy_receiver_blames_no_path() {
    let mut stopped = with_lid(3);
    stopped["processes"][0]["activity"] = json!("stopped");
    assert_eq!(suspects(&verdict(&[stuck(1, &[3]), stuck(2, &[3]), stopped])), [("n3", Some(30)), ("n3", None)]);

    let mut nodes = [stuck(1, &[3]), stuck(2, &[3]), with_lid(3)];
    nodes[..2].iter_mut().for_each(|node| node["qps"][0]["cause"] = json!("receiver-not-ready"));
    assert_eq!(blamed(&nodes), "");
}

#[test]
fn pending_receives_lead_to_the_node_that_waits_for_nobody_and_leave_the_status_alone() {
    let chain = [waiting_for(1, 4), with_lid(2), waiting_for(3, 2), waiting_for(4, 3)];
    let found = verdict(&chain);
    assert_eq!((suspects(&found), found.hung, found.status), (vec![("n2", Some(20))], false, Status::Ok));

    let changed = |at: usize, node: Value| {
        let mut nodes = chain.clone();
        nodes[at] = node;
        blamed(&nodes)
    };
    assert_eq!(changed(1, waiting_for(2, 1)), "", "a circle");
    assert_eq!(changed(1, waiting_for(2, 99)), "", "it waits for an unknown address");
    assert_eq!(changed(0, stuck(1, &[99])), "", "packets are lost");
    assert_eq!(changed(0, node(1, "communicating", 0.0, &["polling"])), "");
}
