//! Measures the search for a verbs program's QPs, and watching them. `docs/development/benchmarks.md` has the method.

#[expect(dead_code, reason = "the node's benchmark uses more of it")]
#[path = "../node/meter.rs"]
mod meter;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use meter::Meter;
use support::daemon::{Daemon, Setup};
use support::{Running, wait_for};

const RANKS: usize = 8;
const QPS: u64 = 500;
const HEAP_MIB: u64 = 8192;
const WINDOW: Duration = Duration::from_secs(45);

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/softmlx5");
const BUILD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/verbs");
/// Set once the benchmark runs on the adapter.
const INSIDE: &str = "QPWATCH_BENCH_ON_ADAPTER";

fn main() -> ExitCode {
    let is_met = if std::env::var_os(INSIDE).is_some() {
        search() & watching()
    } else {
        // Cargo leaves this out when it runs a benchmark as a test.
        !std::env::args().any(|argument| argument == "--bench") || run_again_on_adapter()
    };
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_again_on_adapter() -> bool {
    let mut make = Command::new("make");
    make.args(["-s", "-C", SOURCE, &format!("OUT={BUILD}"), "adapter", &format!("{BUILD}/verbs")]);
    let mut again = Command::new(Path::new(SOURCE).join("with-adapter"));
    again.env("SOFTMLX5_BUILD", BUILD).env(INSIDE, "1").args(["env", "-u", "LD_PRELOAD"]);
    make.status().unwrap().success() && again.arg(std::env::current_exe().unwrap()).status().unwrap().success()
}

fn report(what: &str, measured: f64, bound: f64) -> bool {
    println!("| {what} | {bound} | {measured:.2} | {} |", if measured <= bound { "met" } else { "MISSED" });
    measured <= bound
}

fn start_rank(arguments: &str) -> Running {
    let mut command = Command::new(Path::new(BUILD).join("verbs"));
    command.args(arguments.split(' ')).env("LD_PRELOAD", Path::new(BUILD).join("libsoftmlx5.so"));
    let mut rank = Running::start(command.env("SLURM_JOB_ID", "77").stdout(Stdio::piped()));
    BufReader::new(rank.0.stdout.take().unwrap()).lines().next().expect("the rank has ended").unwrap();
    rank
}

/// Returns once the search has ended, and every QP has been read.
fn start_daemon(qps: u64) -> Daemon {
    let daemon = Setup::new().args(["--sysfs", "/sys"]).config("[watch]\ninterval = 1\nstuck_after = 10").start();
    wait_for("every QP to be read", || {
        let report = daemon.dump();
        let read = ["idle", "active", "suspect"].map(|state| report["counts"][state].as_u64().unwrap());
        (read.iter().sum::<u64>() == qps && report["complete"] == true).then_some(())
    });
    daemon
}

fn search() -> bool {
    let rank = start_rank(&format!("trickle {QPS} {HEAP_MIB}"));
    let shared_before = meter::pss(rank.pid());
    let daemon = start_daemon(QPS);
    let (seconds, meter) = (meter::cpu(daemon.pid()).as_secs_f64(), Meter::start(daemon.pid()));
    std::thread::sleep(WINDOW);
    let (afterwards, growth) = (meter.percent(), meter::pss(rank.pid()) - shared_before);
    report("CPU-seconds to search 8 GiB", seconds, 5.0)
        & report("% of a core afterwards", afterwards, 1.2)
        & report("MiB by which the PSS of the process and its child grows", growth, 0.5)
}

fn watching() -> bool {
    let ranks = [(); RANKS].map(|()| start_rank(&format!("trickle {QPS}")));
    let daemon = start_daemon(RANKS as u64 * QPS);
    std::thread::sleep(Duration::from_secs(10));
    let meter = Meter::start(daemon.pid());
    std::thread::sleep(WINDOW);
    let cost = meter.percent();

    let qps = daemon.dump_all()["qps"].take();
    let freeze = |rank: &Running| {
        let qp = qps.as_array().unwrap().iter().find(|qp| qp["pid"] == rank.pid()).unwrap();
        let mut command = Command::new("softmlx5");
        command.args(["hold", "qp", qp["qp_num"].as_str().unwrap()]).stdout(Stdio::null());
        assert!(command.status().unwrap().success());
        let frozen = Instant::now();
        std::thread::sleep(Duration::from_millis(700));
        (rank.pid(), frozen)
    };
    let time_to_event = |(pid, frozen): (u32, Instant)| {
        let is_stuck = |event: &serde_json::Value| event["event"] == "stuck" && event["pid"] == pid;
        wait_for("the stall's event", || daemon.events().iter().any(is_stuck).then(|| frozen.elapsed().as_secs_f64()))
    };
    let longest = ranks.each_ref().map(freeze).map(time_to_event).into_iter().fold(0.0, f64::max);
    report("% of a core for 8 ranks of 500 QPs", cost, 1.2)
        & report("seconds to a stall's event, longest of 8", longest, 13.0)
}
