//! How long `qpwatch stats` takes to read 100,000 summaries of 8 ranks. Fails when it misses its target.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const JOBS: u32 = 25_000;
const NODES: u32 = 4;
const ONE_HUNG_IN: u32 = 20;
const TARGET: Duration = Duration::from_secs(5);

/// The last release's summary, with eight ranks and their ends.
fn summary(is_hung: bool) -> String {
    let release = include_str!("../../tests/data/release-42390e3/state/summaries/9912/n017.1000.json");
    let mut summary: Value = serde_json::from_str(release).unwrap();
    let (process, ended) = (summary["processes"][0].clone(), summary["summary"]["ended"].clone());
    let rank = |rank: u32| {
        let mut process = process.clone();
        (process["pid"], process["rank"]) = (json!(4000 + rank), json!(rank));
        process
    };
    summary["processes"] = (0..8).map(rank).collect();
    let end = |rank: u32| {
        json!({"pid": 4000 + rank, "rank": rank, "at": ended, "precision_s": 0.01, "exit_code": 0, "signal": null,
            "out_of_memory": false, "failed_qps": 0})
    };
    let history = &mut summary["summary"];
    (history["ends"], history["stalls"], history["nodes"]) = ((0..8).map(end).collect(), json!([]), json!("n[0-3]"));
    if is_hung {
        let suspect = json!({"host": "n2", "rank": 17, "pid": 4001, "reason": "is in MPI_Recv"});
        history["hang"] = json!({"since": history["started"], "certain": true, "suspects": [suspect]});
    }
    summary.to_string()
}

fn read(dir: &Path) -> Duration {
    let start = Instant::now();
    let mut stats = Command::new(env!("CARGO_BIN_EXE_qpwatch"));
    let output = stats.args(["stats", "--config=/dev/null", "--json", "--from"]).arg(dir).output().unwrap();
    let (took, stats) = (start.elapsed(), serde_json::from_slice::<Value>(&output.stdout).unwrap());
    let figures = json!([stats["jobs"], stats["hung_jobs"], stats["skipped_files"]]);
    assert_eq!(figures, json!([JOBS, JOBS / ONE_HUNG_IN, 0]));
    took
}

fn main() -> ExitCode {
    let (dir, healthy, hung) = (tempfile::tempdir().unwrap(), summary(false), summary(true));
    for job in 0..JOBS {
        let text = if job % ONE_HUNG_IN == 0 { &hung } else { &healthy }.replace("\"9912\"", &format!("\"{job}\""));
        let job_dir = dir.path().join(job.to_string());
        std::fs::create_dir(&job_dir).unwrap();
        for node in 0..NODES {
            std::fs::write(job_dir.join(format!("n{node}.1000.json")), text.replace("n017", &format!("n{node}")))
                .unwrap();
        }
    }
    let mut times = [(); 5].map(|()| read(dir.path()));
    times.sort();
    let megabytes = healthy.len() * (JOBS * NODES) as usize / 1_000_000;
    println!("{} summaries, {megabytes} MB: median of 5 {:.2?}, target {TARGET:?}", JOBS * NODES, times[2]);
    if times[2] <= TARGET { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
