//! Measures the following of ranks' ends. `docs/development/benchmarks.md` has the method.

#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/hangs/launch.rs"]
mod launch;
#[expect(dead_code, reason = "the node's benchmark uses more of it")]
#[path = "../node/meter.rs"]
mod meter;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;

use std::collections::VecDeque;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::process::Signal;

use launch::{Launch, Mpi, Transport};
use support::daemon::Setup;
use support::{QPWATCH, Running, json, node, qpwatch, scratch, signal, wait_for};

const KILLED_JOBS: u32 = 50;
const JOBS_A_SECOND: u32 = 20;
const SECONDS: u32 = 30;

fn report(what: &str, measured: &str, met: bool) -> bool {
    println!("| {what} | {measured} | {} |", if met { "met" } else { "MISSED" });
    met
}

/// Each job loses a rank to SIGKILL between 0 and 2.5 s after its start.
fn killed_under_watch() -> bool {
    let (mut summaries, mut told) = (0, 0);
    for number in 0..KILLED_JOBS {
        let (dir, mut launch) = (scratch(), Launch::new(Mpi::Open, Transport::Memory, 2));
        launch.command.args(["--mca", "odls_base_sigkill_timeout", "0", QPWATCH, "run", "--watch"]).arg(dir.path());
        let job = launch.case("allreduce_loop");
        std::thread::sleep(number * Duration::from_millis(50));
        signal(job.pid(1).unwrap(), Signal::KILL);
        let is_watching = || Command::new("pgrep").args(["-f", "[-]-as-watcher"]).output().unwrap().status.success();
        wait_for("the watcher to end", || (!is_watching()).then_some(()));
        if dir.path().join(launch::ID).read_dir().is_ok_and(|mut files| files.next().is_some()) {
            let verdict = json(qpwatch().args(["job", "--json", "--from"]).arg(dir.path())).1;
            assert!(verdict["status"] != "ok", "{verdict:#}");
            (summaries, told) = (summaries + 1, told + u32::from(verdict["end"]["kind"] == "signal"));
        }
    }
    report(
        "summaries of 50 killed jobs",
        &format!("{summaries}, of which {told} have the end"),
        summaries == KILLED_JOBS,
    )
}

/// The CPU time of the thread that waits for ends, in seconds.
fn following_time(daemon: u32) -> f64 {
    let readers = node::children(daemon).into_iter().filter_map(|pid| Process::new(pid as i32).ok());
    let threads = readers.flat_map(|reader| reader.tasks().unwrap().flatten().collect::<Vec<_>>());
    let following = threads.filter(|thread| thread.stat().is_ok_and(|stat| stat.comm == "exits"));
    following.map(|thread| thread.schedstat().unwrap().sum_exec_runtime as f64 / 1e9).sum()
}

/// Each job is one rank that has MPI loaded, and sleeps for 3 s.
fn short_jobs() -> bool {
    let daemon = Setup::new().config("watch.interval = 1\nwatch.stuck_after = 10").start();
    let (meter, mut running) = (meter::Meter::start(daemon.pid()), VecDeque::new());
    let last = JOBS_A_SECOND * SECONDS;
    for number in 1..=last {
        let mut rank = Command::new("sleep");
        rank.arg("3").env("LD_PRELOAD", "libmpi.so.40").env("PBS_JOBID", number.to_string());
        running.push_back(Running::start(rank.env("OMPI_COMM_WORLD_RANK", "0").env("OMPI_COMM_WORLD_SIZE", "2")));
        while running.pop_front_if(|rank| rank.0.try_wait().unwrap().is_some()).is_some() {}
        let next = meter.started + number * Duration::from_secs(1) / JOBS_A_SECOND;
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
    }
    let (in_all, following) = (meter.percent(), 100.0 * following_time(daemon.pid()) / f64::from(SECONDS));
    let exit_code = |job: u32| {
        let answer = daemon.ask(format!(r#"{{"op": "summary", "job": "{job}"}}"#));
        answer["summaries"][0]["summary"]["ends"][0]["exit_code"].as_u64()
    };
    wait_for("the last job's end", || exit_code(last));
    assert!((last - 100..last).all(|job| exit_code(job) == Some(0)), "an end is missing");
    let measured =
        format!("{following:.2}% of a core; the whole daemon, which also finds and summarizes them, {in_all:.1}%");
    report("following the ends of 20 jobs a second", &measured, following < 0.5)
}

fn main() -> ExitCode {
    // Cargo leaves this out when it runs a benchmark as a test.
    let is_met = if !std::env::args().any(|argument| argument == "--bench") {
        true
    } else if node::is_isolated() {
        node::furnish_namespaces();
        short_jobs() & killed_under_watch()
    } else {
        node::again_in_namespaces().arg("--bench").status().unwrap().success()
    };
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
