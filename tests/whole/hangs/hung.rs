//! The usual hangs, each on another MPI and transport.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::launch::{Job, Launch, Mpi, Transport};
use super::{ADAPTER, in_cases, on, place_of, printed};
use crate::support::signal;

const PAIRS: [(Mpi, Transport); 6] = [
    (Mpi::Open, Transport::Memory),
    (Mpi::Mpich, Transport::Tcp),
    (Mpi::Open, ADAPTER),
    (Mpi::Open, Transport::Tcp),
    (Mpi::Mpich, ADAPTER),
    (Mpi::Mpich, Transport::Memory),
];

/// `QPWATCH_TEST_ROTATION` from 0 to 5 takes every case through every pair.
fn on_pair(number: usize, body: impl FnOnce(Launch)) {
    let rotation: usize = std::env::var("QPWATCH_TEST_ROTATION").map_or(0, |text| text.parse().unwrap());
    let (mpi, transport) = PAIRS[(number + rotation) % PAIRS.len()];
    on(mpi, transport, 3, body);
}

#[track_caller]
fn hung(job: &Job, certain: bool, first_suspect: Value) -> Value {
    let verdict = job.wait_for("hung");
    let found = json!([verdict["status"], verdict["hung"], verdict["certain"], verdict["suspects"][0]["rank"]]);
    assert_eq!(found, json!(["critical", true, certain, first_suspect]));
    verdict
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_mismatched_receive_names_its_rank_and_does_not_blame_the_fabric() {
    on_pair(0, |launch| {
        let job = launch.case("mismatched_receive");
        let verdict = hung(&job, true, 1.into());
        assert_eq!(place_of(&verdict, 1), in_cases("MPI_Recv", "receive"));
        assert_eq!(place_of(&verdict, 0), in_cases("MPI_Allreduce", "reduce"));
        assert_eq!(verdict["groups"][0]["members"], json!([0, 2]));

        let text = printed(&mut job.ask("job -i 3 --socket none"));
        let row = text.lines().find(|line| line.ends_with("<- look here first")).unwrap_or_else(|| panic!("{text}"));
        assert!(row.contains("MPI_Recv") && row.contains("mismatched_receive < main"), "{text}");
        assert!(text.starts_with("CRITICAL: job 77 has been hung for") && !text.contains("fabric"), "{text}");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn ranks_that_all_send_first_are_one_group_with_no_suspect() {
    on_pair(1, |launch| {
        let verdict = hung(&launch.case("all_send_first"), true, Value::Null);
        assert_eq!((place_of(&verdict, 0), &verdict["groups"][0]["ranks"]), (in_cases("MPI_Send", "send"), &3.into()));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_skipped_collective_names_the_rank_that_went_on() {
    on_pair(2, |launch| {
        let verdict = hung(&launch.case("skipped_collective"), true, 1.into());
        assert_eq!(place_of(&verdict, 1), in_cases("MPI_Barrier", "barrier"));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_rank_that_opens_a_fifo_is_in_that_call_and_no_other() {
    on_pair(3, |launch| {
        assert!(Command::new("mkfifo").arg("fifo").current_dir(&launch.home).status().unwrap().success());
        let verdict = hung(&launch.case("open_file"), false, 1.into());
        assert_eq!(place_of(&verdict, 1), in_cases("open", "open"));
        assert_eq!(verdict["groups"].as_array().unwrap().len(), 2);
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_stopped_rank_is_named_and_a_job_that_is_stopped_whole_is_suspended() {
    on_pair(4, |launch| {
        let job = launch.case("allreduce_loop");
        signal(job.pid(1).unwrap(), Signal::STOP);
        let verdict = hung(&job, false, 1.into());
        assert_eq!(place_of(&verdict, 0), in_cases("MPI_Allreduce", "reduce"));

        [0, 2].into_iter().for_each(|rank| signal(job.pid(rank).unwrap(), Signal::STOP));
        assert_eq!(job.wait_for("suspended")["hung"], false);
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_dead_rank_is_named() {
    on_pair(5, |mut launch| {
        // The launcher sees only the wrapper script, which lives on.
        launch.command.args(["sh", "-c", r#""$@"; sleep 1000"#, "sh"]);
        let job = launch.case("dead_rank");
        std::fs::write(job.home.path().join("die"), "").unwrap();
        let verdict = hung(&job, true, 1.into());
        assert_eq!(place_of(&verdict, 0), in_cases("MPI_Allreduce", "reduce"));
        assert_eq!(json!([verdict["size"], verdict["ranks"]]), json!([3, 2]));
    });
}
