//! The daemon's cost for each sweep, beside a bare loop of the system calls that no sweep can do without.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::Bench;
use crate::meter::{median, own_cpu};
use crate::rig::{Rig, Shape, processes};

/// From the first to the last counter of a simulated `rc_mlx5` endpoint.
const SPAN: usize = 128;
/// Holds two sweeps of each process even when they are `stuck_after` / 2 apart.
const TIMING: Duration = Duration::from_secs(12);

/// `percent` is all the CPU time of the daemon and its readers, so listings and discovery are charged to sweeps too.
pub fn run(bench: &mut Bench, shape: Shape, percent: f64) {
    let rig = bench.rig(shape);
    let period = seconds_between_sweeps(rig);
    let ours = percent / 100.0 * period;
    let floor = bare_sweep(rig);
    let measured = format!("{:.0} ms every {period:.1} s; the bare calls take {:.0} ms", 1e3 * ours, 1e3 * floor);
    bench.note(&format!("{shape}: CPU time of a sweep"), measured);
    bench.judge_at_most(&format!("{shape}: a sweep against the bare calls"), ours / floor, 2.0, " times");
}

/// The age of a process's oldest look falls with each sweep, and then tells when that was.
fn seconds_between_sweeps(rig: &Rig) -> f64 {
    /// Looks that seem closer than this are the same one, told of in two reports.
    const JITTER: f64 = 0.5;

    let started = Instant::now();
    let (mut last_sweeps, mut gaps) = (HashMap::new(), Vec::new());
    while started.elapsed() < TIMING {
        let now = started.elapsed().as_secs_f64();
        for process in processes(&rig.daemon.ask(r#"{"op": "dump"}"#)) {
            let Some(age) = process["coverage"]["oldest_look_s"].as_f64() else { continue };
            let swept = now - age;
            let before = last_sweeps.insert(process["pid"].as_u64(), swept);
            gaps.extend(before.map(|before| swept - before).filter(|gap| *gap > JITTER));
        }
        sleep(Duration::from_millis(400));
    }
    if gaps.is_empty() { f64::INFINITY } else { median(gaps) }
}

/// The median CPU seconds of one `process_vm_readv` for each rank.
fn bare_sweep(rig: &Rig) -> f64 {
    let ranges_of = |rank| -> Vec<_> {
        let address = |path: &str| usize::from_str_radix(path.rsplit("0x").next().unwrap(), 16).unwrap();
        let qps = rig.node.qps(&format!("qps {rank}"));
        qps.iter().map(|qp| RemoteIoVec { base: address(&qp.path), len: SPAN }).collect()
    };
    let pid_of = |rank| Pid::from_raw(rig.node.pid(rank) as i32);
    let ranks: Vec<_> = (0..rig.shape.ranks).map(|rank| (pid_of(rank), ranges_of(rank))).collect();
    let mut buffer = vec![0; SPAN * rig.shape.qps_in_rank];
    let mut time_one = || {
        // So that the caches are as cold as the daemon finds them.
        sleep(Duration::from_secs(1));
        let before = own_cpu();
        for (pid, ranges) in &ranks {
            assert_eq!(process_vm_readv(*pid, &mut [IoSliceMut::new(&mut buffer)], ranges), Ok(buffer.len()));
        }
        (own_cpu() - before).as_secs_f64()
    };
    median((0..5).map(|_| time_one()).collect())
}
