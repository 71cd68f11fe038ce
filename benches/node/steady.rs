//! What watching costs while nothing is wrong.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::Bench;
use crate::meter::{self, Meter, median_time};
use crate::rig::{self, Shape};
use crate::support::Running;

struct Load {
    percent: f64,
    /// The highest of the readings, one a second.
    pss: f64,
}

fn measure(pid: u32, window: Duration) -> Load {
    let (meter, mut pss) = (Meter::start(pid), 0.0_f64);
    while meter.started.elapsed() < window {
        sleep(Duration::from_secs(1));
        pss = pss.max(meter::pss(pid));
    }
    Load { percent: meter.percent(), pss }
}

/// Also prints how often the busiest rank was asked.
fn measure_on_node(bench: &mut Bench, shape: Shape) -> Load {
    let window = bench.args.window;
    let rig = bench.rig(shape);
    let before = rig.requests();
    let load = measure(rig.daemon.pid(), window);
    let busiest = rig.requests().iter().zip(before).map(|(after, before)| after - before).max().unwrap();
    let rate = busiest as f64 / window.as_secs_f64();
    bench.note(&format!("{shape}: FUSE requests to the busiest rank"), format!("{rate:.1} a second"));
    load
}

pub fn no_job(bench: &mut Bench) {
    // A real node has its services and kernel threads, and the search for UCX processes pays for each.
    let _bystanders: Vec<_> = (0..500).map(|_| Running::start(Command::new("sleep").arg("1d"))).collect();
    let daemon = rig::daemon("");
    sleep(Duration::from_secs(10));
    let load = measure(daemon.pid(), bench.args.window);
    bench.judge_at_most("no job: CPU", load.percent, 0.05, "% of a core");
    bench.judge_at_most("no job: memory", load.pss, 8.0, " MiB");
}

pub fn small(bench: &mut Bench, shape: Shape) {
    let load = measure_on_node(bench, shape);
    bench.judge_at_most(&format!("{shape}: CPU"), load.percent, 1.2, "% of a core");
    bench.note(&format!("{shape}: memory"), format!("{:.1} MiB", load.pss));
}

pub fn many_workers(bench: &mut Bench, shape: Shape) {
    let load = measure_on_node(bench, shape);
    bench.note(&format!("{shape}: CPU and memory"), format!("{:.2}% of a core, {:.1} MiB", load.percent, load.pss));
}

/// Gives the daemon's percent of a core.
pub fn large(bench: &mut Bench, shape: Shape) -> f64 {
    let load = measure_on_node(bench, shape);
    bench.judge_at_most(&format!("{shape}: CPU"), load.percent, 5.0, "% of a core");
    bench.judge_at_most(&format!("{shape}: memory"), load.pss, 64.0, " MiB");

    let daemon = &bench.rig(shape).daemon;
    let seconds = median_time(11, || assert!(!daemon.client("dump").output().unwrap().stdout.is_empty()));
    bench.note(&format!("{shape}: `dump`"), format!("{:.1} ms", 1e3 * seconds));
    load.percent
}
