//! The speed of `qpwatch fabric` on generated inputs, against its targets. Run it with `cargo bench --bench fabric`.

mod inputs;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const RUNS: usize = 5;

struct Cost {
    wall_s: f64,
    cpu_s: f64,
    rss_mib: f64,
}

fn main() -> Result<ExitCode> {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let dir = scratch.path();
    println!("{:<36}{:>8}{:>8}{:>9}  target", format!("median of {RUNS} runs"), "wall s", "CPU s", "RSS MiB");
    let mut all_met = true;

    for (pods, target_s, target_mib) in [(1, 0.2, None), (36, 10.0, Some(512.0))] {
        let tree = inputs::Tree { pods };
        tree.write(dir)?;
        let (cost, report) = measure(dir, &["routing", "--dir", "."])?;
        let balanced = report["status"] == "ok" && report["stage"] == json!({"1": tree.hosts() - 1});
        ensure!(balanced, "the balanced tree gave {}", report["findings"]);
        all_met &= row(&format!("routing, {} hosts", tree.hosts()), &cost, target_s, target_mib);
    }
    for (data, name) in [(false, "errors, 50000 ports"), (true, "errors, 50000 ports, with --data")] {
        inputs::errors(&dir.join("errors"), 50_000, data)?;
        let (cost, report) = measure(dir, &["errors", "--from", "errors"])?;
        let links = report["links"].as_array().map(Vec::len);
        ensure!(report["complete"] == true && links == Some(50_000), "the errors gave {}", report["findings"]);
        all_met &= row(name, &cost, 0.3, None);
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the binary under GNU time, and gives the median costs and the last report.
fn measure(dir: &Path, args: &[&str]) -> Result<(Cost, Value)> {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let mut command = Command::new("time");
        command.args(["-q", "-f", "%U %S %M", "-o", "cost", env!("CARGO_BIN_EXE_qpwatch"), "fabric", "--json"]);
        command.args(args).current_dir(dir).stdout(std::fs::File::create(dir.join("report"))?);
        let start = Instant::now();
        command.status().context("cannot run GNU time, from the package time")?;
        let wall_s = start.elapsed().as_secs_f64();
        let cost = std::fs::read_to_string(dir.join("cost"))?;
        let cost = cost.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        runs.push([wall_s, cost[0] + cost[1], cost[2] / 1024.0]);
    }
    let [wall_s, cpu_s, rss_mib] = [0, 1, 2].map(|column| {
        runs.sort_by(|a, b| a[column].total_cmp(&b[column]));
        runs[RUNS / 2][column]
    });
    Ok((Cost { wall_s, cpu_s, rss_mib }, serde_json::from_slice(&std::fs::read(dir.join("report"))?)?))
}

/// Prints a row, and says whether it meets its target. On a busy machine, CPU time stands in for wall time.
fn row(name: &str, cost: &Cost, target_s: f64, target_mib: Option<f64>) -> bool {
    let fits = target_mib.is_none_or(|most| cost.rss_mib <= most);
    let outcome = match (fits, cost.wall_s <= target_s, cost.cpu_s <= target_s) {
        (true, true, _) => "met",
        (true, false, true) => "met in CPU time only",
        _ => "MISSED",
    };
    let memory = target_mib.map(|most| format!(", {most} MiB")).unwrap_or_default();
    println!("{name:<36}{:>8.2}{:>8.2}{:>9.0}  {target_s} s{memory}: {outcome}", cost.wall_s, cost.cpu_s, cost.rss_mib);
    outcome != "MISSED"
}
