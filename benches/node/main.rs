//! Measures qpwatch on mounted simulated nodes against its targets. `docs/development/benchmarks.md` has the method.

mod all_stall;
mod detection;
mod meter;
mod peers;
mod rig;
mod soak;
mod steady;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;
mod sweep;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use rig::{Method, Rig, Shape, Traffic};
use support::node;

const RANKS: u32 = 128;

/// Measures qpwatch on mounted simulated nodes. Run it as root, on a quiet machine.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench node --")]
#[command(after_help = "Example:\n  cargo bench --bench node -- check large --script ucx/contrib/check_qps.sh")]
struct Args {
    /// By default all but `perftest` and `soak`
    scenarios: Vec<Scenario>,
    /// UCX's check_qps.sh, to compare `check` with
    #[arg(long, value_name = "PATH")]
    script: Option<PathBuf>,
    /// What the healthy QPs do
    #[arg(long, default_value = "streaming")]
    traffic: Traffic,
    /// How long CPU time is averaged over
    #[arg(long, default_value = "45s", value_parser = humantime::parse_duration)]
    window: Duration,
    /// How long the soak lasts
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    soak_for: Duration,
    /// Fewer ranks, to try the benchmark itself. The targets are meant for the default
    #[arg(long, value_name = "N", default_value_t = RANKS, value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: u32,
    /// Cargo passes this to a benchmark, and leaves it out when it runs one as a test.
    #[arg(long, hide = true)]
    bench: bool,
}

/// In the order in which they run. Those that share a node and a daemon are next to each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Scenario {
    /// `check` against check_qps.sh
    Check,
    /// The daemon's cost on a node without a job
    NoJob,
    /// 12,800 QPs: the cost, and the time to report a stall
    Small,
    /// 12,800 QPs in ranks with 16 workers: the cost
    Workers,
    /// 12,800 QPs read through their files: the time to report a stall
    Files,
    /// 128,000 QPs: the cost, that of a sweep, and the time to report a stall
    Large,
    /// 128,000 QPs: the time to report a QP that stalls as it is created
    NewQp,
    /// 128,000 QPs all stall, and so does another user's
    AllStall,
    /// The message rate of a real ucx_perftest when it is watched
    Perftest,
    /// Jobs of several users start, churn, stall, stop and die
    Soak,
}

struct Bench {
    args: Args,
    /// The last scenario's node and daemon, as the next may want the same.
    rig: Option<Rig>,
    missed: usize,
}

impl Bench {
    fn shape(&self, qps_in_rank: usize) -> Shape {
        let (ranks, traffic) = (self.args.ranks as usize, self.args.traffic);
        Shape { ranks, qps_in_rank, workers: 1, traffic, method: Method::Direct }
    }

    fn rig(&mut self, shape: Shape) -> &Rig {
        self.rig.take_if(|rig| rig.shape != shape);
        self.rig.get_or_insert_with(|| Rig::start(shape))
    }

    fn run(&mut self, scenario: Scenario) {
        let (small, large) = (self.shape(100), self.shape(1000));
        if !matches!(scenario, Scenario::NewQp | Scenario::AllStall) {
            self.rig = None;
        }
        match scenario {
            Scenario::Check => peers::check(self),
            Scenario::NoJob => steady::no_job(self),
            Scenario::Small => {
                steady::small(self, small);
                detection::one_stall(self, small, 17.0);
            }
            Scenario::Workers => steady::many_workers(self, Shape { workers: 16, ..small }),
            Scenario::Files => detection::one_stall(self, Shape { method: Method::Vfs, ..small }, 120.0),
            Scenario::Large => {
                let percent = steady::large(self, large);
                sweep::run(self, large, percent);
                detection::one_stall(self, large, 20.0);
            }
            Scenario::NewQp => detection::new_qp(self, large, 60.0),
            Scenario::AllStall => all_stall::run(self, large),
            Scenario::Perftest => peers::perftest(self),
            Scenario::Soak => soak::run(self),
        }
    }

    /// Prints a figure that has no target.
    fn note(&self, what: &str, measured: String) {
        println!("| {what} | {measured} | | |");
    }

    fn judge(&mut self, what: &str, measured: String, target: &str, met: bool) {
        self.missed += usize::from(!met);
        println!("| {what} | {measured} | {target} | {} |", if met { "met" } else { "MISSED" });
    }

    /// An infinite figure stands for something that was waited for in vain.
    fn judge_at_most(&mut self, what: &str, figure: f64, limit: f64, unit: &str) {
        let decimals = if figure < 1.0 { 3 } else { 1 + usize::from(figure < 10.0) };
        let measured = if figure.is_finite() { format!("{figure:.decimals$}{unit}") } else { "gave up waiting".into() };
        self.judge(what, measured, &format!("{limit}{unit}"), figure <= limit);
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    if !args.bench {
        return ExitCode::SUCCESS;
    }
    let mut scenarios = args.scenarios.clone();
    if scenarios.is_empty() {
        scenarios.extend(Scenario::value_variants().iter().filter(|scenario| **scenario < Scenario::Perftest));
    }
    scenarios.sort();
    if args.script.as_ref().is_some_and(|script| !script.is_file()) {
        return refuse("--script names no file");
    }
    if !rustix::process::geteuid().is_root() {
        return refuse("run this as root: it makes a node of its own out of namespaces");
    }
    if !node::is_isolated() {
        let status = node::again_in_namespaces().args(std::env::args_os().skip(1)).status().unwrap();
        return if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    node::furnish_namespaces();
    if args.ranks != RANKS || cfg!(debug_assertions) {
        println!("This is a trial: the targets are meant for {RANKS} ranks and a release build.\n");
    }
    println!("| what | measured | target | |\n|---|---|---|---|");
    let mut bench = Bench { args, rig: None, missed: 0 };
    scenarios.into_iter().for_each(|scenario| bench.run(scenario));
    if bench.missed == 0 { ExitCode::SUCCESS } else { refuse(&format!("targets missed: {}", bench.missed)) }
}

fn refuse(why: &str) -> ExitCode {
    eprintln!("{why}");
    ExitCode::FAILURE
}
