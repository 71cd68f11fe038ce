//! Several nodes, each with its own adapter, processes and daemon.

use std::process::{Command, Stdio};

use super::support::adapter::{SHIM, command_on, control, counter, wait_for_owing_qp, with_nodes};
use super::support::job::{Job, Transport};
use super::support::mpi::mpirun;
use super::support::watcher::Watcher;
use crate::support::ucx::Ucx;
use crate::support::{scratch, wait_for};

const TIMEOUTS: &str = "hw_counters/local_ack_timeout_err";

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn messages_of_every_size_arrive_intact_between_nodes_on_each_transport() {
    with_nodes(3, || {
        let home = scratch();
        for transport in [Transport::Rc, Transport::Dc, Transport::Ud] {
            let before = counter(3, "counters/port_rcv_data");
            let output = mpirun(3, "alltoall", &home).env("UCX_TLS", transport.selection()).output().unwrap();
            assert_eq!(output.stdout, b"38 all-to-alls among 3 ranks arrived intact\n", "{transport:?}: {output:?}");
            // Each of two peers sends it nearly 2 MiB twice, and the counter is in words of 4 bytes.
            wait_for("the data to be counted", || {
                (counter(3, "counters/port_rcv_data") > before + 2_000_000).then_some(())
            });
        }
    });
}

/// These go through libmlx5's own send and poll code, as NCCL does, and sleep on completion events.
#[test]
#[ignore = "needs root and ibverbs-utils"]
fn plain_verbs_programs_exchange_messages_between_nodes() {
    with_nodes(2, || {
        for program in ["ibv_rc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"] {
            let pingpong = |node| {
                let mut command = command_on(Some(node), program);
                command.env("LD_PRELOAD", SHIM).args(["--events", "--chk", "--iters=100"]).stdout(Stdio::piped());
                command
            };
            let server = pingpong(1).spawn().unwrap();
            let listens = || !command_on(Some(1), "ss").arg("-Hltn").output().unwrap().stdout.is_empty();
            wait_for("the server to listen", || listens().then_some(()));
            let client = pingpong(2).arg("node1").output().unwrap();
            assert!(client.status.success(), "{client:?}");
            let server = server.wait_with_output().unwrap();
            let said = String::from_utf8_lossy(&server.stdout);
            assert!(said.contains("remote address: LID 0x0002") && said.contains("100 iters"), "{said}");
            assert!(!said.contains("invalid data"), "{said}");
        }
    });
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_fault_of_one_node_shows_only_at_those_that_send_to_it() {
    with_nodes(3, || {
        for node in 1..=3 {
            let lid = command_on(Some(node), "cat").arg("/sys/class/infiniband/mlx5_0/ports/1/lid").output().unwrap();
            assert_eq!(lid.stdout, format!("0x{node}\n").as_bytes());
        }
        // Retries are frequent enough to show soon, and last for 17 s.
        let job = Job::new(Ucx::Debian, Transport::Rc).env(("UCX_RC_TIMEOUT", "2s"));
        let watchers = [1, 2, 3].map(|node| Watcher::on_node(node, ""));
        let [mut first, mut second, mut third] = [1, 2, 3].map(|node| job.start(Some(node), "peer"));
        first.connect(&mut third);
        second.connect(&mut first);
        let numbers = |node| control(&format!("list node {node}")).into_iter().map(|qp| qp.number).collect::<Vec<_>>();
        assert!(numbers(2).iter().any(|number| numbers(3).contains(number)), "each node numbers its QPs by itself");

        for (peer, watcher) in [&mut first, &mut second].into_iter().zip(&watchers) {
            peer.tell("stream");
            watcher.wait_for_qp(peer.pid, "active");
        }
        for (peer, watcher) in [&first, &second, &third].into_iter().zip(&watchers) {
            let seen = wait_for("its rank", || Some(watcher.list("processes")).filter(|list| !list.is_empty()));
            assert!(seen.len() == 1 && seen[0]["pid"] == peer.pid, "{seen:?}");
        }

        first.stream_into_fault(&mut third, "drop node 3");
        let stalled = wait_for_owing_qp("node 1");
        assert_eq!((stalled.peer_node, &*stalled.state), (3, "rts"));
        let stuck = watchers[0].wait_for_event("stuck", 0);
        assert!(stuck["host"] == "node1" && stuck["qp_num"] == *stalled.number, "{stuck}");
        wait_for("node 1 to retry", || (counter(1, TIMEOUTS) > 0).then_some(()));
        assert_eq!([counter(2, TIMEOUTS), counter(3, TIMEOUTS)], [0, 0]);

        control("restore node 3");
        watchers[0].wait_for_event("recovered", 0);
        for healthy in &watchers[1..] {
            assert_eq!(healthy.event_kinds(), [""; 0]);
        }
    });
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn the_adapter_refuses_a_command_that_names_nothing_or_too_much() {
    with_nodes(2, || {
        for (command, cause) in [
            ("drop", "usage"),
            ("drop node two", "usage"),
            ("drop node 3", "there is no node 3"),
            ("hold pid 1", "pid 1 has no device open"),
            ("hold qp 0x100", "name a node"),
            ("hold node 1 qp 0x100", "there is no QP 0x100"),
        ] {
            let output = Command::new("softmlx5").args(command.split(' ')).output().unwrap();
            assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        }
    });
}
