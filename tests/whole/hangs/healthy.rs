//! Healthy jobs that could be taken for hung.

use super::launch::{HEALTHY, Mpi, healthy};
use super::{ADAPTER, on};
use crate::support::node::isolated;
use crate::support::{QPWATCH, wait_for};

fn is_not_hung(name: &str) {
    isolated(|| {
        let ((_, conditions), job) = (HEALTHY.iter().find(|job| job.0 == name).unwrap(), healthy(name));
        // A phase that only polls for the whole interval shows nothing either way.
        let verdict = wait_for("evidence", || Some(job.verdict()).filter(|verdict| verdict["condition"] != "unknown"));
        assert!(conditions.iter().any(|condition| verdict["condition"] == *condition), "{verdict}");
        assert_eq!((&verdict["hung"], &verdict["ranks"]), (&false.into(), &2.into()), "{verdict}");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_tight_allreduce_loop_is_not_hung() {
    is_not_hung("allreduce_loop");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_long_serial_phase_is_not_hung() {
    is_not_hung("serial_phase");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_wait_for_a_working_child_is_not_hung() {
    is_not_hung("working_child");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_wait_for_a_thread_that_computes_is_not_hung() {
    is_not_hung("computing_thread");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_wait_for_a_thread_that_communicates_is_not_hung() {
    is_not_hung("communicating_thread");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_checkpoint_through_mpi_io_is_not_hung() {
    is_not_hung("checkpoint");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn one_large_transfer_through_memory_is_not_hung() {
    is_not_hung("large_transfer");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn one_large_transfer_over_tcp_is_not_hung() {
    is_not_hung("large_transfer over tcp");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_master_that_polls_while_its_workers_compute_is_not_hung() {
    is_not_hung("polling_master");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn lammps_is_not_hung() {
    is_not_hung("lammps");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn hpcc_is_not_hung() {
    is_not_hung("hpcc");
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_job_that_shares_memory_beside_its_idle_adapter_is_ok() {
    on(Mpi::Open, ADAPTER, 2, |mut launch| {
        launch.command.env("UCX_TLS", "posix,rc_x,self").args([QPWATCH, "run"]);
        let verdict = launch.case("allreduce_loop").verdict();
        assert_eq!([&verdict["status"], &verdict["state"]], ["ok", "communicating"], "{verdict}");
    });
}
