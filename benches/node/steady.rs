//! What watching costs while nothing is wrong.

use std::process::Command;
use std::time::Duration;

use crate::Bench;
use crate::meter::{self, Meter, median_time};
use crate::rig::{self, Method, Shape, Traffic};
use crate::support::{Running, json, qpwatch};

#[derive(Clone, Copy)]
pub struct Load {
    percent: f64,
    /// The highest of the readings, one a second.
    pss: f64,
}

fn measure(pid: u32, window: Duration) -> Load {
    let (meter, mut pss) = (Meter::start(pid), 0.0_f64);
    while meter.started.elapsed() < window {
        std::thread::sleep(Duration::from_secs(1));
        pss = pss.max(meter::pss(pid));
    }
    Load { percent: meter.percent(), pss }
}

pub fn daemon(bench: &mut Bench, shape: Shape) {
    // On a larger node, one process's looks are far apart.
    let window = if shape.qps >= 12_800 { bench.args.window } else { bench.args.window / 3 };
    let rig = bench.rig(shape);
    let before = rig.requests();
    let opened = rig::files_opened(&rig.node);
    let load = measure(rig.daemon.pid(), window);
    let busiest = rig.requests().iter().zip(before).map(|(after, before)| after - before).max().unwrap();
    let requests = busiest as f64 / window.as_secs_f64();
    let files = (rig::files_opened(&rig.node) - opened) as f64 / window.as_secs_f64();
    let report = rig.daemon.dump();
    let age = rig::look_ages(&report).fold(0.0, f64::max);
    let coverage = match (rig.settled_in, shape.method) {
        (None, _) => format!("not settled: {} QPs examined", rig::healthy(&report)),
        (Some(seconds), Method::Direct) => format!("oldest look {age:.1} s, settled in {seconds:.0} s"),
        (Some(_), Method::Vfs) => format!("{files:.0} files/s on the node"),
    };
    let met = rig.settled_in.is_some() && load.percent <= 1.0 && load.pss <= 64.0 && requests <= 10.0;
    let measured = format!("{:.2}%, {:.1} MiB, {requests:.1} requests/s; {coverage}", load.percent, load.pss);
    bench.loads.insert(shape, load);
    if shape.method == Method::Direct && shape.qps == 128_000 {
        bench.judge(&format!("daemon, {shape}"), measured, "1%, 64 MiB, 10 requests/s", met);
    } else {
        bench.note(&format!("daemon, {shape}"), measured);
    }
}

pub fn no_job(bench: &mut Bench) {
    // A real node has its services and kernel threads, and the search for UCX processes pays for each.
    let _bystanders: Vec<_> = (0..500).map(|_| Running::start(Command::new("sleep").arg("1d"))).collect();
    let daemon = rig::daemon(1.0, "");
    std::thread::sleep(Duration::from_secs(10));
    let Load { percent, pss } = measure(daemon.pid(), bench.args.window);
    let measured = format!("{percent:.3}%, {pss:.1} MiB");
    bench.judge("daemon, no job, 500 other processes", measured, "0.05%, 8 MiB", percent <= 0.05 && pss <= 8.0);
}

pub fn dump(bench: &mut Bench, shape: Shape) {
    let daemon = &bench.rig(shape).daemon;
    let time = 1e3 * median_time(21, || assert!(!daemon.client("dump").output().unwrap().stdout.is_empty()));
    bench.judge(&format!("`dump`, {shape}"), format!("{time:.1} ms"), "50 ms", time <= 50.0);
}

pub fn growth(bench: &mut Bench) {
    let shapes = |traffic| [12_800, 128_000].map(|qps| Shape { qps, traffic, method: Method::Direct });
    for traffic in [Traffic::Idle, Traffic::Streaming] {
        let [small, large] = shapes(traffic).map(|shape| {
            if !bench.loads.contains_key(&shape) {
                daemon(bench, shape);
            }
            bench.loads[&shape]
        });
        let (cpu, memory) = (large.percent / small.percent, large.pss / small.pss);
        let measured = format!("{cpu:.1} times the CPU, {memory:.1} times the memory");
        bench.judge(&format!("daemon, ten times the QPs, {traffic}"), measured, "10 times", cpu.max(memory) <= 10.0);
    }
    bench.rig = None;
    let [small, large] = shapes(Traffic::Idle).map(|shape| {
        let _node = shape.node();
        median_time(1, || assert_eq!(rig::healthy(&json(qpwatch().args(["check", "-i", "1", "--json"])).1), shape.qps))
    });
    let measured = format!("{small:.2} s and {large:.2} s: {:.1} times", large / small);
    bench.judge("`check -i 1`, 12,800 and 128,000 idle QPs", measured, "10 times", large <= 10.0 * small);
}
