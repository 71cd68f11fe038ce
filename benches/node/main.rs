//! Measures qpwatch on mounted simulated nodes against its targets. `docs/performance.md` has the method.

mod detection;
mod floors;
mod meter;
mod peers;
mod rig;
mod soak;
mod steady;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/whole/support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use rig::{Method, Rig, Shape, Traffic};
use support::node;

/// Measures qpwatch on mounted simulated nodes. Run it as root, on a quiet machine.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench node --")]
#[command(after_help = "Example:\n  cargo bench --bench node -- check dump --script ucx/contrib/check_qps.sh")]
struct Args {
    /// Runs the rows whose names contain any of these; by default all but `soak`
    rows: Vec<String>,
    /// Lists the rows
    #[arg(long)]
    list: bool,
    /// UCX's check_qps.sh, to compare `check` with
    #[arg(long, value_name = "PATH")]
    script: Option<PathBuf>,
    /// How long CPU time is averaged over
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    window: Duration,
    /// The daemon's `cpu_budget` in the rows that read memory, to see what a larger one buys
    #[arg(long, value_name = "PERCENT", default_value = "1")]
    cpu_budget: f64,
    /// How long the soak lasts
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    soak_for: Duration,
    /// Cargo passes this to a benchmark, and leaves it out when it runs one as a test.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    args: Args,
    /// The last row's node and daemon, as the next row may want the same.
    rig: Option<Rig>,
    loads: HashMap<Shape, steady::Load>,
    missed: usize,
}

impl Bench {
    fn rig(&mut self, shape: Shape) -> &mut Rig {
        self.rig.take_if(|rig| rig.shape != shape);
        self.rig.get_or_insert_with(|| Rig::start(shape, self.args.cpu_budget))
    }

    /// Prints a figure that has no target.
    fn note(&self, what: &str, measured: String) {
        println!("| {what} | {measured} | | |");
    }

    fn judge(&mut self, what: &str, measured: String, target: &str, met: bool) {
        self.missed += usize::from(!met);
        println!("| {what} | {measured} | {target} | {} |", if met { "met" } else { "MISSED" });
    }
}

type Row = (String, Box<dyn Fn(&mut Bench)>);

/// Rows that share a node and a daemon are next to each other.
fn rows() -> Vec<Row> {
    let mut rows = Vec::<Row>::new();
    let alone = |name: &str, run: fn(&mut Bench)| -> Row {
        let run = move |bench: &mut Bench| {
            bench.rig = None;
            run(bench);
        };
        (name.into(), Box::new(run))
    };
    rows.extend([
        alone("check", peers::check),
        alone("floor/file", floors::file),
        alone("floor/sweep", floors::sweep),
        alone("no-job", steady::no_job),
    ]);
    for qps in [1_000, 12_800, 128_000] {
        for method in [Method::Direct, Method::Vfs] {
            for traffic in [Traffic::Idle, Traffic::Streaming] {
                let shape = Shape { qps, traffic, method };
                let mut add = |name: &str, run: fn(&mut Bench, Shape)| {
                    rows.push((format!("{name}/{shape}"), Box::new(move |bench| run(bench, shape))));
                };
                add("steady", steady::daemon);
                if (qps, method) == (12_800, Method::Vfs) {
                    add("stall", detection::through_files);
                } else if (qps, method) == (128_000, Method::Direct) {
                    add("dump", steady::dump);
                    add("stall", detection::one_stall);
                    add("new-qp", detection::new_qp);
                    add("hang", detection::every_rank);
                }
            }
        }
    }
    rows.extend([alone("growth", steady::growth), alone("perftest", peers::perftest), alone("soak", soak::run)]);
    rows
}

fn main() -> ExitCode {
    let args = Args::parse();
    if !args.bench {
        return ExitCode::SUCCESS;
    }
    let mut rows = rows();
    if !args.rows.is_empty() || !args.list {
        let is_named = |name: &str| args.rows.iter().any(|wanted| name.contains(wanted));
        rows.retain(|(name, _)| if args.rows.is_empty() { name != "soak" } else { is_named(name) });
    }
    if args.list || rows.is_empty() {
        rows.iter().for_each(|(name, _)| println!("{name}"));
        return if args.list { ExitCode::SUCCESS } else { refuse("no row has such a name; --list shows them") };
    }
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
    println!("| what | measured | target | |\n|---|---|---|---|");
    let mut bench = Bench { args, rig: None, loads: HashMap::new(), missed: 0 };
    rows.iter().for_each(|(_, run)| run(&mut bench));
    if bench.missed == 0 { ExitCode::SUCCESS } else { refuse(&format!("targets missed: {}", bench.missed)) }
}

fn refuse(why: &str) -> ExitCode {
    eprintln!("{why}");
    ExitCode::FAILURE
}
