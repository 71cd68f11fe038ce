//! `qpwatch job` on real MPI jobs: false alarms, a wide node, and the cost to a job. `docs/development/benchmarks.md` has the method.

#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/hangs/launch.rs"]
mod launch;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};

use launch::{HEALTHY, Job, Launch, Mpi, Transport};
use support::daemon::Setup;
use support::{json, node, wait_for};

const VERDICTS: usize = 20;
const WIDE_RANKS: u32 = 128;
const INTERVAL_S: f64 = 10.0;
const PAIRS: usize = 12;
const SECONDS_IN_A_TURN: usize = 4;
/// Student's t for a 95% interval from so many pairs.
const T_95: f64 = 2.2;

/// Measures `qpwatch job` on real MPI jobs. Run it as root, on a quiet machine with `tests/setup/hangs.apt`.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench hangs --")]
struct Args {
    /// By default all
    scenarios: Vec<Scenario>,
    /// Cargo passes this to a benchmark, and leaves it out when it runs one as a test.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// No healthy job is called hung
    Healthy,
    /// The time for a verdict on 128 ranks
    Wide,
    /// The rate of an allreduce loop when it is watched
    Rate,
}

fn report(what: &str, measured: &str, met: bool) -> bool {
    println!("| {what} | {measured} | {} |", if met { "met" } else { "MISSED" });
    met
}

fn healthy() -> bool {
    let is_never_hung = |(name, _): &(&str, _)| {
        let (mut job, mut conditions) = (launch::healthy(name), BTreeMap::<String, usize>::new());
        while conditions.values().sum::<usize>() < VERDICTS {
            let verdict = job.verdict();
            if verdict["ranks"] == job.ranks {
                *conditions.entry(verdict["condition"].as_str().unwrap().into()).or_default() += 1;
            } else {
                job.end();
                job = launch::healthy(name);
            }
        }
        job.end();
        report(name, &format!("{conditions:?}"), !conditions.contains_key("hung"))
    };
    HEALTHY.iter().map(is_never_hung).filter(|met| !met).count() == 0
}

fn wide() -> bool {
    let mut job = Launch::new(Mpi::Open, Transport::Memory, WIDE_RANKS).case("mostly_asleep");
    let answer = || {
        let begun = Instant::now();
        let (_, verdict) = json(&mut job.ask(&format!("job --json -i {INTERVAL_S} --socket none")));
        let located = verdict["groups"].as_array().unwrap().iter().filter(|group| group["site"].is_string());
        let located: u64 = located.map(|group| group["ranks"].as_u64().unwrap()).sum();
        assert_eq!(located, u64::from(WIDE_RANKS), "{verdict}");
        assert_eq!(verdict["hung"], true, "{verdict}");
        begun.elapsed().as_secs_f64()
    };
    let longest = [(); 3].map(|()| answer()).into_iter().fold(0.0, f64::max);
    job.end();
    report("128 ranks, longest of 3", &format!("{longest:.1} s with -i {INTERVAL_S}"), longest <= INTERVAL_S + 3.0)
}

/// The mean rate of the next few seconds.
fn next_rate(job: &Job) -> f64 {
    let rates =
        || -> Vec<f64> { job.output().lines().filter_map(|it| it.strip_prefix("rate ")?.parse().ok()).collect() };
    // The second that is under way began before this turn did.
    let first = rates().len() + 1;
    let turn = wait_for("the rates", || Some(rates().get(first..first + SECONDS_IN_A_TURN)?.to_vec()));
    turn.iter().sum::<f64>() / SECONDS_IN_A_TURN as f64
}

fn rate() -> bool {
    let mut job = Launch::new(Mpi::Open, Transport::Memory, 2).case("allreduce_rate");
    let change = |_| {
        let alone = next_rate(&job);
        // Calls are checked 15 times as often as by default, so that each turn has some.
        let daemon = Setup::new().config("watch.quiet_after = 20\nwatch.interval = 1\nwatch.stuck_after = 10").start();
        wait_for("a call to return", || (daemon.dump()["jobs"][0]["state"] == "communicating").then_some(()));
        100.0 * (next_rate(&job) / alone - 1.0)
    };
    let changes: Vec<_> = (0..PAIRS).map(change).collect();
    job.end();
    let mean = changes.iter().sum::<f64>() / PAIRS as f64;
    let variance = changes.iter().map(|change| (change - mean).powi(2)).sum::<f64>() / (PAIRS - 1) as f64;
    let noise = T_95 * (variance / PAIRS as f64).sqrt();
    report("allreduce rate when watched", &format!("{mean:+.1}% ± {noise:.1}%"), mean.abs() <= noise)
}

fn main() -> ExitCode {
    let args = Args::parse();
    if !args.bench {
        return ExitCode::SUCCESS;
    }
    let is_met = if node::is_isolated() {
        node::furnish_namespaces();
        let scenarios = if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios };
        let run = |scenario: &Scenario| match scenario {
            Scenario::Healthy => healthy(),
            Scenario::Wide => wide(),
            Scenario::Rate => rate(),
        };
        scenarios.iter().map(run).filter(|met| !met).count() == 0
    } else {
        node::again_in_namespaces().args(std::env::args_os().skip(1)).status().unwrap().success()
    };
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
