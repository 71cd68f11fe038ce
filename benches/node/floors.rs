//! The daemon's cost for each read, beside bare loops of the system calls that no reader can do without.

use std::io::IoSliceMut;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, open, openat};

use crate::Bench;
use crate::meter::{Meter, median, own_cpu};
use crate::rig::{self, Method, Rig, Shape, Traffic, files_opened};

/// Longer than FUSE caches a name, as the daemon's rounds are on a node of any size.
const FILE_ROUND: f64 = 2.0;
const SWEEP_ROUND: f64 = 0.5;
/// From the first to the last counter of a simulated `rc_mlx5` endpoint.
const SPAN: usize = 128;

/// The median CPU time of a pass, with a pause before each so that caches are as cold as the daemon finds them.
fn bare(passes: usize, pause: f64, mut pass: impl FnMut()) -> f64 {
    let mut time = || {
        std::thread::sleep(Duration::from_secs_f64(pause));
        let before = own_cpu();
        pass();
        (own_cpu() - before).as_secs_f64()
    };
    median((0..passes).map(|_| time()).collect())
}

/// All the CPU time of the daemon and its readers is charged to the reads.
pub fn file(bench: &mut Bench) {
    let shape = Shape { qps: 8000, traffic: Traffic::Idle, method: Method::Vfs };
    let Rig { daemon, node, .. } = Rig::tuned(shape, FILE_ROUND, "cpu_budget = 50");
    let (before, meter) = (files_opened(&node), Meter::start(daemon.pid()));
    std::thread::sleep(bench.args.window / 3);
    let ours = 1e6 * meter.seconds() / (files_opened(&node) - before) as f64;
    drop(daemon);

    let ranks: Vec<Vec<_>> = (0..shape.ranks()).map(|rank| node.qps(&format!("qps {rank}"))).collect();
    let pass = bare(5, FILE_ROUND, || {
        for qps in &ranks {
            let endpoints = Path::new(&qps[0].path).parent().unwrap();
            let directory = open(endpoints, OFlags::PATH, Mode::empty()).unwrap();
            for qp in qps {
                let name = format!("{}/prev_sw_pi", qp.path.rsplit('/').next().unwrap());
                let file = openat(&directory, name, OFlags::DIRECT, Mode::empty()).unwrap();
                assert!(rustix::io::read(file, &mut [0; 32]).unwrap() > 1);
            }
        }
    });
    let floor = 1e6 * pass / shape.qps as f64;
    let measured = format!("{ours:.1} µs against {floor:.1} µs: {:.2} times", ours / floor);
    bench.judge("one VFS file read, CPU", measured, "1.3 times the floor", ours <= 1.3 * floor);
}

/// All the CPU time of the daemon and its readers is charged to the sweeps, listings and checks through the files too.
pub fn sweep(bench: &mut Bench) {
    let shape = Shape { qps: 128_000, traffic: Traffic::Idle, method: Method::Direct };
    let Rig { daemon, node, .. } = Rig::tuned(shape, SWEEP_ROUND, "cpu_budget = 25");
    let (meter, end) = (Meter::start(daemon.pid()), Instant::now() + bench.args.window / 3);
    // Few dumps, off the sweeps' beat and while the meter runs: their cost comes out of the budget, and slows the sweeps.
    let mut ages = Vec::new();
    while Instant::now() < end {
        std::thread::sleep(Duration::from_millis(797));
        ages.extend(rig::look_ages(&daemon.dump()));
    }
    let share = meter.percent() / 100.0;
    // A look's age rises evenly from zero to the time between sweeps, so that time is twice its mean.
    let period = (2.0 * ages.iter().sum::<f64>() / ages.len() as f64).max(SWEEP_ROUND);
    drop(daemon);

    let ranges = |rank| -> Vec<_> {
        let address = |path: &str| usize::from_str_radix(path.rsplit("0x").next().unwrap(), 16).unwrap();
        node.qps(&format!("qps {rank}")).iter().map(|qp| RemoteIoVec { base: address(&qp.path), len: SPAN }).collect()
    };
    let ranks: Vec<_> = (0..shape.ranks()).map(|rank| (Pid::from_raw(node.pid(rank) as i32), ranges(rank))).collect();
    let mut buffer = vec![0; SPAN * ranks[0].1.len()];
    let pass = bare(11, SWEEP_ROUND, || {
        for (pid, ranges) in &ranks {
            assert_eq!(process_vm_readv(*pid, &mut [IoSliceMut::new(&mut buffer)], ranges), Ok(buffer.len()));
        }
    });
    let (ours, floor) = (1e3 * share * period, 1e3 * pass);
    let measured = format!("{ours:.1} ms against {floor:.1} ms: {:.2} times", ours / floor);
    bench.judge("one direct sweep of 128,000 idle QPs, CPU", measured, "2 times the floor", ours <= 2.0 * floor);
}
