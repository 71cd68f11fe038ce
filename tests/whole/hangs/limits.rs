//! Programs that give less than all their names and lines.

use std::process::Command;

use super::launch::{Launch, Mpi, Transport};
use super::{group_of, in_cases, on, place_of};

fn change_program(launch: &Launch, script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(&launch.home).status().unwrap().success());
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_stripped_program_gives_the_call_and_an_offset() {
    on(Mpi::Open, Transport::Memory, 2, |mut launch| {
        launch.build("cases.c", "-O2 -s").command.args(["./program", "mismatched_receive"]);
        let verdict = launch.start().wait_for("hung");
        assert!(place_of(&verdict, 1).starts_with("MPI_Recv at program+0x"), "{verdict}");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn damaged_debug_information_and_a_deleted_program_still_give_names() {
    on(Mpi::Open, Transport::Memory, 2, |mut launch| {
        launch.build("cases.c", "-O2 -g").command.args(["./program", "mismatched_receive"]);
        change_program(&launch, "yes damage | head -c 9000 >junk; objcopy --update-section .debug_info=junk program");
        let job = launch.start();
        std::fs::remove_file(job.home.path().join("program")).unwrap();
        assert_eq!(place_of(&job.wait_for("hung"), 1), "MPI_Recv at mismatched_receive");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_very_deep_stack_costs_only_its_outer_frames() {
    on(Mpi::Open, Transport::Memory, 2, |launch| {
        let verdict = launch.case("deep_stack").wait_for("hung");
        assert_eq!(place_of(&verdict, 1), in_cases("MPI_Recv", "receive"));
        assert_eq!(group_of(&verdict, 1)["stack"].as_array().unwrap().len(), 1 + 32);
    });
}
