//! An Open MPI job that reduces small messages across nodes, each with a daemon on its default times.
//! Each of its QPs has one send in flight at most, which on RC is seldom signalled.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;

use super::support::adapter::{Qp, control, with_nodes};
use super::support::job::LONG_RETRIES;
use super::support::mpi::mpirun;
use super::support::watcher::{DEFAULT_TIMES, TWICE_STUCK_AFTER, Watcher};
use crate::support::{Running, scratch, wait_for};

const NODES: u32 = 2;

/// Returns once each node's daemon has seen the job run well.
fn start(mpirun: &mut Command) -> (Running, Vec<Watcher>) {
    let watchers: Vec<_> = (1..=NODES).map(|node| Watcher::on_node(node, DEFAULT_TIMES)).collect();
    let mut job = Running::start(mpirun.stdout(Stdio::piped()));
    let mut lines = BufReader::new(job.0.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "reducing"), "the job did not start");
    for watcher in &watchers {
        watcher.wait_for_job("communicating");
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
        assert_eq!(watcher.event_kinds(), [""; 0]);
    }
    (job, watchers)
}

/// Cuts off the last node, and gives a QP that then retries.
fn drop_packets() -> Qp {
    control(&format!("drop node {NODES}"));
    let retrying = wait_for("a QP to retry", || control("list").into_iter().find(|qp| qp.wait == "no-ack"));
    assert_eq!(retrying.transport, "rc");
    retrying
}

fn wait_for_event_of(watcher: &Watcher, qp: &Qp) -> Value {
    wait_for(&format!("an event for {qp:?}"), || {
        watcher.daemon.events().into_iter().find(|event| event["qp_num"] == *qp.number)
    })
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn an_allreduce_whose_packets_are_dropped_raises_a_warning_before_quiet_after() {
    with_nodes(NODES, || {
        let home = scratch();
        let (_job, watchers) = start(mpirun(NODES, "allreduce", &home).envs([LONG_RETRIES]));
        let dropped_at = Instant::now();
        let retrying = drop_packets();
        let watcher = &watchers[retrying.node as usize - 1];

        let event = wait_for_event_of(watcher, &retrying);
        println!("{} after {:.1?}: {}", event["event"], dropped_at.elapsed(), event["message"]);
        let is_signalled = control(&format!("list node {} qp {}", retrying.node, retrying.number))[0].signalled > 0;
        let (kind, status) = if is_signalled { ("stuck", "critical") } else { ("unconfirmed", "warning") };
        assert_eq!(event["event"], kind, "{event}");
        assert_eq!(event["job"], "77");
        watcher.wait_for_status(status);

        control("restore all");
        assert_eq!(watcher.wait_for_event("recovered", 0)["id"], event["id"]);
        watcher.wait_for_status("ok");
    });
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn an_allreduce_that_dies_of_dropped_packets_is_lost() {
    with_nodes(NODES, || {
        let home = scratch();
        let (mut job, watchers) = start(&mut mpirun(NODES, "allreduce", &home));
        let retrying = drop_packets();
        assert!(!wait_for("the job to die", || job.0.try_wait().unwrap()).success());

        let event = wait_for_event_of(&watchers[retrying.node as usize - 1], &retrying);
        println!("{}: {}", event["event"], event["message"]);
        assert_eq!([&event["event"], &event["job"]], ["lost", "77"], "{event}");
    });
}
