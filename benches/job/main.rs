//! How long `qpwatch job --from` takes to merge 10,000 reports. Fails when it misses its target.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use serde_json::json;

const NODES: u32 = 10_000;
const TARGET: Duration = Duration::from_secs(3);

/// A node of a hung job, with every field that the daemon reports. Each has two stacks and a stuck QP, and one a stopped rank.
fn report(ranks: u32) -> String {
    let counts = json!({"idle": 990, "active": 0, "suspect": 0, "stuck": 1, "unpolled": 0, "unknown": 0});
    let process = |rank: u32| {
        json!({"pid": 4000 + rank, "uid": 1001, "job": "9912", "job_alias": null, "launcher": null, "command": "lmp",
            "rank": rank, "visibility": "observed", "reason": null, "activity": "polling", "library": "libucp",
            "counts": counts, "progress": 123_456_789, "devices": ["mlx5_0"], "kernel_qps": [],
            "position": u32::from(rank == 1), "waited_s": 600,
            "coverage": {"source": "mount", "method": "direct", "reason": null, "oldest_look_s": 0.9, "unexamined": 0}})
    };
    let position = |call: &str| {
        let frame =
            |depth| json!({"function": format!("solver::stage_{depth}"), "line": format!("solver.cpp:{depth}")});
        json!({"kind": "communication", "call": call, "library": "libmpi", "frames": (0..12).map(frame).collect::<Vec<_>>()})
    };
    json!({"schema": 1, "host": "HOST", "time": "2026-03-01T12:00:00Z", "status": "critical", "complete": true,
        "counts": counts, "findings": [], "ports": [],
        "jobs": [{"job": "9912", "uid": 1001, "state": "waiting", "quiet_s": 600, "quiet": true, "silent_s": 600,
            "limit_s": 300, "basis": "calls", "positions": [position("MPI_Allreduce"), position("MPI_Recv")]}],
        "processes": (0..ranks).map(process).collect::<Vec<_>>(),
        "qps": [{"id": "4000-17", "pid": 4000, "qp_num": "0x1a2b", "device": "mlx5_0", "transport": "rc_mlx5",
            "path": "/tmp/ucx/4000/uct/worker/0x55d0/iface/0x55e0/ep/0x5600", "state": "stuck", "pi": 510, "ci": 500,
            "stalled_s": 600, "cause": "retransmitting"}]})
    .to_string()
}

fn merge(dir: &Path) -> Duration {
    let start = Instant::now();
    let mut job = Command::new(env!("CARGO_BIN_EXE_qpwatch"));
    let output = job.args(["job", "--config=/dev/null", "--from"]).arg(dir).output().unwrap();
    let (took, screen) = (start.elapsed(), String::from_utf8(output.stdout).unwrap());
    assert!(screen.contains("10000 nodes") && screen.contains("\nn7777 ") && screen.lines().count() <= 30, "{screen}");
    took
}

fn main() -> ExitCode {
    let mut met = true;
    println!("ranks a node  input    median of 5  target");
    for ranks in [8, 64] {
        let (dir, report) = (tempfile::tempdir().unwrap(), report(ranks));
        for node in 0..NODES {
            let text = report.replace("HOST", &format!("n{node}"));
            let text = text.replacen("polling", "stopped", usize::from(node == 7777));
            std::fs::write(dir.path().join(format!("n{node}.json")), text).unwrap();
        }
        let mut times = [(); 5].map(|()| merge(dir.path()));
        times.sort();
        let megabytes = report.len() * NODES as usize / 1_000_000;
        println!("{ranks:<12}  {megabytes:>4} MB  {:>9.2} s  {TARGET:?}", times[2].as_secs_f64());
        met &= times[2] <= TARGET;
    }
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
