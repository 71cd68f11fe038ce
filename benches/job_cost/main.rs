//! Measures what being watched costs a real UCX process. `docs/development/benchmarks.md` has the method.

#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use procfs::process::Process;

use support::daemon::Setup;
use support::ucx::Ucx;
use support::{Running, qpwatch, scratch, wait_for};

const ENDPOINTS: usize = 1000;
const WINDOW: Duration = Duration::from_secs(40);

const MOST_FIRST_MS: f64 = 150.0;
const MOST_PERCENT_OF_A_CORE: f64 = 1.0;
const MOST_KIB_PER_ENDPOINT: f64 = 12.0;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const BUILD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/job-cost");
/// Set once the benchmark runs on the adapter.
const INSIDE: &str = "QPWATCH_BENCH_ON_ADAPTER";

fn main() -> ExitCode {
    if std::env::var_os(INSIDE).is_some() {
        let all_met = [("Debian's", Ucx::Debian), ("conda-forge's", Ucx::Conda)].map(|(name, ucx)| measure(name, ucx));
        return if all_met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    }
    // Cargo leaves this out when it runs a benchmark as a test.
    if !std::env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    if build() && run_again_on_adapter() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn succeeds(command: &mut Command) -> bool {
    command.current_dir(SOURCE).status().unwrap_or_else(|error| panic!("{command:?}: {error}")).success()
}

fn build() -> bool {
    let sources = ["benches/job_cost/endpoints.c", "tests/softmlx5/programs/ucp.c"];
    let flags = ["-O2", "-D_GNU_SOURCE", "-Itests/softmlx5/programs", "-lucp", "-lucs", "-o"];
    succeeds(Command::new("make").args(["-s", "-C", "tests/softmlx5", &format!("OUT={BUILD}")]))
        && succeeds(Command::new("cc").args(sources).args(flags).arg(Path::new(BUILD).join("endpoints")))
}

fn run_again_on_adapter() -> bool {
    let mut command = Command::new(Path::new(SOURCE).join("tests/softmlx5/with-adapter"));
    command.env("SOFTMLX5_BUILD", BUILD).env(INSIDE, "1").args(["env", "-u", "LD_PRELOAD"]);
    succeeds(command.arg(std::env::current_exe().unwrap()))
}

/// Prints a row for each bound, and says whether all are met.
fn measure(name: &str, ucx: Ucx) -> bool {
    let cache = scratch();
    let mut command = qpwatch();
    command.arg("run").arg(Path::new(BUILD).join("endpoints")).arg(ENDPOINTS.to_string());
    command.env("LD_PRELOAD", Path::new(BUILD).join("libsoftmlx5.so")).env("LD_LIBRARY_PATH", ucx.library_dir());
    command.env("UCX_TLS", "rc_mlx5,ud_mlx5").env("UCX_LOG_LEVEL", "error").env("XDG_CACHE_HOME", cache.path());
    let mut job = Running::start(command.stdout(Stdio::piped()));
    let mut output = BufReader::new(job.0.stdout.take().unwrap()).lines();
    assert_eq!(output.next().expect("the job has ended").unwrap(), "connected");
    let process = Process::new(job.pid() as i32).unwrap();
    let (cpu_unwatched, memory_unwatched) = (bridge_seconds(&process), private_kib(&process));

    // With no budget to hold the daemon back, only its regard for the job does.
    let daemon = Setup::new().config("[watch]\ninterval = 1\nstuck_after = 10\ncpu_budget = 100").start();
    wait_for("every endpoint to be read", || {
        let report = daemon.dump_all();
        let is_read = |qp: &&serde_json::Value| qp["transport"] == "rc_mlx5" && qp["state"] != "unknown";
        (report["qps"].as_array()?.iter().filter(is_read).count() >= ENDPOINTS).then_some(())
    });
    let (cpu_read, started) = (bridge_seconds(&process), Instant::now());
    std::thread::sleep(WINDOW);
    let steady = 100.0 * (bridge_seconds(&process) - cpu_read) / started.elapsed().as_secs_f64();
    let memory = (private_kib(&process) - memory_unwatched) / ENDPOINTS as f64;
    assert_eq!(daemon.dump()["processes"][0]["visibility"], "observed");

    let rows = [
        ("ms until every endpoint is read", 1000.0 * (cpu_read - cpu_unwatched), MOST_FIRST_MS),
        ("% of a core from then on", steady, MOST_PERCENT_OF_A_CORE),
        ("KiB for each endpoint", memory, MOST_KIB_PER_ENDPOINT),
    ];
    for (what, measured, bound) in rows {
        let outcome = if measured <= bound { "met" } else { "MISSED" };
        println!("{name:13} UCX {measured:7.2} {what:32} bound {bound:4}  {outcome}");
    }
    rows.iter().all(|(_, measured, bound)| measured <= bound)
}

/// The CPU time of the bridge's thread, which runs all that UCX does for a request.
fn bridge_seconds(process: &Process) -> f64 {
    let mut threads = process.tasks().unwrap().flatten();
    let bridge = threads.find(|thread| thread.stat().is_ok_and(|stat| stat.comm == "qpwatch-bridge"));
    bridge.expect("the job has no bridge").schedstat().unwrap().sum_exec_runtime as f64 / 1e9
}

fn private_kib(process: &Process) -> f64 {
    process.status().unwrap().rssanon.unwrap() as f64
}
