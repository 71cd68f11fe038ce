//! Jobs that get nowhere, and are not hung by the rule.

use serde_json::json;

use super::launch::{Mpi, Transport};
use super::{ADAPTER, group_of, in_cases, on, place_of};
use crate::support::node::Node;
use crate::support::{QPWATCH, wait_for};

#[test]
#[ignore = "needs root, MPI and perf events"]
fn an_endless_loop_is_a_warning_that_names_its_function() {
    on(Mpi::Mpich, Transport::Memory, 2, |launch| {
        let verdict = launch.case("serial_phase").wait_for("waits-for-rank");
        assert_eq!(json!([verdict["status"], verdict["suspects"][0]["rank"]]), json!(["warning", 1]));
        assert!(verdict["suspects"][0]["reason"].as_str().unwrap().starts_with("computes in converge at cases.c:"));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_wait_for_a_rank_in_its_own_sleep_names_the_line_also_without_optimisation() {
    on(Mpi::Open, Transport::Memory, 2, |mut launch| {
        launch.build("cases.c", "-O0 -g").command.args(["./program", "own_sleep"]);
        let verdict = launch.start().wait_for("waits-for-rank");
        assert_eq!((place_of(&verdict, 1), &verdict["suspects"][0]["rank"]), (in_cases("sleep", "sleep"), &1.into()));
        assert!(group_of(&verdict, 1)["stack"][2].as_str().unwrap().starts_with("main ("), "{verdict}");
    });
}

#[test]
#[ignore = "needs root, FUSE, MPI and perf events"]
fn a_wait_for_storage_names_the_rank_and_its_line() {
    on(Mpi::Open, Transport::Memory, 2, |launch| {
        let server = Node::start("--mode fuse");
        server.stop(0);
        let file = server.parent().join(format!("{}/uct", server.pid(0)));
        std::os::unix::fs::symlink(file, launch.home.path().join("fifo")).unwrap();
        let verdict = launch.case("open_file").wait_for("waits-for-storage");
        assert_eq!(json!([verdict["status"], verdict["suspects"][0]["rank"]]), json!(["warning", 1]));
        assert_eq!(place_of(&verdict, 1), in_cases("open", "open"));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn retries_for_a_window_lock_are_a_livelock_that_names_the_sender() {
    on(Mpi::Open, ADAPTER, 3, |mut launch| {
        launch.command.args([QPWATCH, "run"]);
        let verdict = launch.case("window_lock").wait_for("livelock");
        let found = json!([verdict["status"], verdict["suspects"][0]["rank"], group_of(&verdict, 2)["call"]]);
        assert_eq!(found, json!(["warning", 2, "MPI_Win_lock"]));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn idle_workers_that_spin_between_tests_are_a_livelock() {
    on(Mpi::Mpich, ADAPTER, 2, |mut launch| {
        launch.command.args([QPWATCH, "run"]);
        assert_eq!(launch.case("idle_workers").wait_for("livelock")["status"], "warning");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_job_that_waits_for_good_is_never_ok_without_perf_and_the_verdict_says_what_is_missing() {
    on(Mpi::Open, Transport::Memory, 2, |launch| {
        let job = launch.case("mismatched_receive");
        let verdict = wait_for("the job", || {
            let qpwatch = crate::activity::rank::without_perf(QPWATCH);
            let (_, verdict) = crate::support::json(&mut job.ask_with(qpwatch, "job --json -i 2 --socket none"));
            (verdict["ranks"] == 2).then_some(verdict)
        });
        assert_eq!(json!([verdict["status"], verdict["complete"]]), json!(["unknown", false]), "{verdict}");
        assert!(verdict["notes"][0].as_str().unwrap().contains("allow perf_event_open"), "{verdict}");
    });
}
