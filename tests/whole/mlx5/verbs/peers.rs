//! The node at a QP's other end, in jobs on several nodes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use super::programs::{Job, RdmaCore};
use crate::mlx5::support::adapter::{control, with_nodes};
use crate::mlx5::support::job::{self, LONG_RETRIES, Transport};
use crate::mlx5::support::mpi::mpirun;
use crate::mlx5::support::watcher::Watcher;
use crate::support::ucx::Ucx;
use crate::support::{Running, json, qpwatch, scratch, wait_for};

const NODES: u32 = 4;

fn watch_all_nodes() -> Vec<Watcher> {
    (1..=NODES).map(|node| Watcher::on_node(node, "interval = 0.5\nstuck_after = 4")).collect()
}

/// The first verdict, as JSON and as text, that passes the test.
fn wait_for_verdict(watchers: &[Watcher], test: impl Fn(&Value) -> bool) -> (Value, String) {
    let dir = scratch();
    let job = || {
        let mut command = qpwatch();
        command.args(["job", "77", "--from"]).arg(dir.path());
        command
    };
    let verdict = wait_for("the verdict", || {
        for (at, watcher) in watchers.iter().enumerate() {
            std::fs::write(dir.path().join(at.to_string()), watcher.daemon.dump().to_string()).unwrap();
        }
        Some(json(job().arg("--json")).1).filter(&test)
    });
    let text = String::from_utf8(job().output().unwrap().stdout).unwrap();
    println!("{text}");
    (verdict, text)
}

/// Each of these nodes must have reported a stall, since they do so at different moments.
fn assert_node_3_is_blamed(watchers: &[Watcher], with_stalls: &[&str]) {
    let has_stall = |verdict: &Value, host| verdict["stalls"].as_array().unwrap().iter().any(|it| it["host"] == host);
    let (verdict, text) = wait_for_verdict(watchers, |it| with_stalls.iter().all(|host| has_stall(it, *host)));
    assert_eq!(verdict["suspects"][0]["host"], "node3");
    assert!(verdict["suspects"][0]["reason"].as_str().unwrap().starts_with("port mlx5_0:1 cannot be reached"));
    let stall = verdict["stalls"].as_array().unwrap().iter().find(|stall| stall["peer_host"] == "node3").unwrap();
    assert_eq!([&stall["peer_rank"], &stall["peer_lid"]], [2, 3]);
    assert!(text.contains(" reach node"), "{text}");
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn the_node_that_drops_an_allreduces_packets_is_the_first_suspect() {
    with_nodes(NODES, || {
        let (home, watchers) = (scratch(), watch_all_nodes());
        let mut command = mpirun(NODES, "allreduce", &home);
        let mut job = Running::start(command.envs([LONG_RETRIES, ("QPWATCH_PEERS", "1")]).stdout(Stdio::piped()));
        let mut lines = BufReader::new(job.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line == "reducing"));
        watchers.iter().for_each(|watcher| watcher.wait_for_job("communicating"));

        std::fs::write(home.path().join("pause"), "").unwrap();
        assert!(lines.any(|line| line == "paused"));
        control("drop node 3");
        std::fs::remove_file(home.path().join("pause")).unwrap();
        assert_node_3_is_blamed(&watchers, &["node1", "node3", "node4"]);
    });
}

#[test]
#[ignore = "needs root, rdma-core and NCCL"]
fn the_node_that_drops_a_rings_packets_is_the_first_suspect() {
    with_nodes(NODES, || {
        let (job, watchers) = (Job::new(RdmaCore::Conda), watch_all_nodes());
        let ring = job.ring(NODES, true);
        watchers.iter().for_each(|watcher| watcher.wait_for_job("communicating"));
        ring.between_steps(|| _ = control("drop node 3"));
        assert_node_3_is_blamed(&watchers, &["node3", "node4"]);
    });
}

#[test]
#[ignore = "needs root, rdma-core and NCCL"]
fn the_rank_of_a_ring_that_never_sends_is_the_first_suspect() {
    with_nodes(NODES, || {
        let (job, watchers) = (Job::new(RdmaCore::Debian), watch_all_nodes());
        let ring = job.ring(NODES, true);
        watchers.iter().for_each(|watcher| watcher.wait_for_job("communicating"));
        ring.mute(1);
        let (verdict, _) = wait_for_verdict(&watchers, |verdict| verdict["suspects"][0].is_object());
        let first = &verdict["suspects"][0];
        assert_eq!((&first["host"], &first["rank"], &verdict["hung"]), (&"node2".into(), &1.into(), &false.into()));
        assert!(first["reason"].as_str().unwrap().contains("is waited for"), "{first}");
    });
}

#[test]
#[ignore = "needs root and UCX"]
fn a_stuck_dci_shows_its_peer_with_nothing_wrapped() {
    with_nodes(2, || {
        let (watcher, job) = (Watcher::on_node(1, ""), job::Job::new(Ucx::Debian, Transport::Dc));
        let (mut sender, mut receiver) = (job.start(Some(1), "peer"), job.start(Some(2), "peer"));
        sender.connect(&mut receiver);
        sender.stream_into_fault(&mut receiver, "hold node 1");
        let event = watcher.wait_for_event("stuck", 0);
        let target = control("list node 2").into_iter().find(|qp| qp.transport == "dct").unwrap();
        assert_eq!((&event["peer_lid"], &event["peer_qp_num"]), (&2.into(), &target.number.into()));
    });
}
