//! Names and lines in C++, Fortran and Python.

use serde_json::json;

use super::launch::{Launch, Mpi, Transport, line};
use super::{group_of, on, place_of};
use crate::support::node::isolated;

#[test]
#[ignore = "needs root, MPI and perf events"]
fn cpp_has_its_inlined_methods_by_name() {
    on(Mpi::Mpich, Transport::Memory, 2, |mut launch| {
        launch.build("solver.cpp", "-O2 -g").command.arg("./program");
        let verdict = launch.start().wait_for("hung");
        let stack = &group_of(&verdict, 1)["stack"];
        assert_eq!(stack[1], format!("solver::Halo::exchange ({})", line("solver.cpp", "receive")));
        assert!(stack[2].as_str().unwrap().starts_with("solver::step (solver.cpp:"), "{stack}");
        assert_eq!(verdict["suspects"][0]["rank"], 1);
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn fortran_has_the_call_by_its_c_name() {
    on(Mpi::Open, Transport::Memory, 2, |mut launch| {
        launch.build("solver.f90", "-O0 -g").command.arg("./program");
        let verdict = launch.start().wait_for("hung");
        assert_eq!(place_of(&verdict, 1), format!("MPI_Recv at {}", line("solver.f90", "receive")));
    });
}

#[test]
#[ignore = "needs root, mpi4py and perf events"]
fn an_exception_in_one_rank_of_mpi4py_names_that_rank() {
    on(Mpi::Open, Transport::Tcp, 3, |launch| {
        let verdict = launch.python("exception.py").wait_for("hung");
        assert_eq!(place_of(&verdict, 0), format!("MPI_Barrier at {}", line("exception.py", "barrier")));
        let found = json!([verdict["suspects"][0]["rank"], place_of(&verdict, 1), verdict["certain"]]);
        assert_eq!(found, json!([1, "MPI_Finalize at the script's end", true]));
    });
}

#[test]
#[ignore = "needs root, PyTorch and perf events"]
fn torchrun_on_gloo_names_the_rank_that_waits_on_an_empty_queue() {
    isolated(|| {
        let verdict = Launch::torchrun(3, "train.py").wait_for("hung");
        assert_eq!(place_of(&verdict, 1), format!("queue.Queue.get at {}", line("train.py", "get")));
        assert_eq!(place_of(&verdict, 0), format!("distributed_c10d.all_reduce at {}", line("train.py", "reduce")));
        let found = json!([verdict["ranks"], verdict["suspects"][0]["rank"], verdict["certain"], verdict["complete"]]);
        assert_eq!(found, json!([3, 1, false, true]));
    });
}
