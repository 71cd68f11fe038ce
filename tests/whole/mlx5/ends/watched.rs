//! Jobs under `run --watch`, with no daemon and no scheduler.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fates::{Fate, NODES, wait_for_line};
use crate::mlx5::support::adapter::{command_on, control, program, with_adapter, with_nodes};
use crate::mlx5::support::mpi::launcher;
use crate::mlx5::support::watcher::Watcher;
use crate::mlx5::verbs::programs::{Job, RdmaCore};
use crate::support::{QPWATCH, Running, json, qpwatch, scratch, signal, wait_for};

fn job(dir: &Path) -> Command {
    let mut command = qpwatch();
    command.args(["job", "--from"]).arg(dir);
    command
}

fn verdict(dir: &Path) -> (Value, String) {
    (json(job(dir).arg("--json")).1, String::from_utf8(job(dir).output().unwrap().stdout).unwrap())
}

fn summaries(dir: &Path) -> Vec<Value> {
    let files = glob::glob(&format!("{}/*/node?.0.json", dir.display())).unwrap();
    files.filter_map(|file| serde_json::from_slice(&fs::read(file.unwrap()).ok()?).ok()).collect()
}

/// Returns once each node's watcher has saved a rank of this run. `variables` are for `env`.
fn start(nodes: u32, dir: &Path, variables: &str, config: &str) -> (Running, TempDir) {
    let home = scratch();
    fs::write(home.path().join("qpwatch.toml"), config).unwrap();
    let output = File::create(home.path().join("output")).unwrap();
    let mut command = launcher(nodes, &home);
    command
        .arg("env")
        .args(variables.split(' '))
        .args([QPWATCH, "run", "--config", "qpwatch.toml", "--watch"])
        .arg(dir);
    let before = summaries(dir);
    let running = Running::start(command.arg(program("allreduce", home.path())).stdout(output));
    wait_for_line(home.path(), "reducing");
    let is_new = |summary: &&Value| summary["jobs"][0]["size"] == nodes && !before.contains(summary);
    wait_for("the summaries", || (summaries(dir).iter().filter(is_new).count() == nodes as usize).then_some(()));
    (running, home)
}

fn wait_for_the_watchers(nodes: u32, mut running: Running) {
    wait_for("the job to end", || running.0.try_wait().unwrap());
    let is_watching =
        |node| command_on(Some(node), "pgrep").args(["-f", "[-]-as-watcher"]).output().unwrap().status.success();
    wait_for("the watchers to end", || (!(1..=nodes).any(is_watching)).then_some(()));
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn each_end_is_told_from_the_watchers_summaries() {
    with_nodes(NODES, || {
        use Fate::*;
        for fate in [Normal, Crash, Killed, FailedQp, DroppedPacketsToUnknownPeers, DroppedPackets] {
            let dir = scratch();
            let (running, home) = start(NODES, dir.path(), fate.variables(), "");
            let on_node_2 = summaries(dir.path()).into_iter().find(|summary| summary["host"] == "node2").unwrap();
            if matches!(fate, FailedQp | DroppedPackets | DroppedPacketsToUnknownPeers) {
                // A rank is found before it opens its device, and a stall is told from a pause by earlier traffic.
                let is_seen = |summary: &Value| summary["jobs"][0]["state"] == "communicating";
                wait_for("its traffic", || summaries(dir.path()).iter().all(is_seen).then_some(()));
            }
            fate.bring_about(home.path(), on_node_2["processes"][0]["pid"].as_u64().unwrap());
            wait_for_the_watchers(NODES, running);
            control("restore all");
            let (found, text) = verdict(dir.path());
            fate.assert_is_told(&found, &text);
            if fate == Normal {
                assert_a_lost_or_cut_summary_is_named(dir.path());
            } else if fate == DroppedPackets {
                let stall = &found["stalls"][0];
                let explained = json(
                    qpwatch().args(["explain", "--json", stall["id"].as_str().unwrap(), "--from"]).arg(dir.path()),
                )
                .1;
                assert_eq!((&stall["outcome"], &explained["qp"]["state"]), (&"lost".into(), &"suspect".into()));
            }
        }
    });
}

fn assert_a_lost_or_cut_summary_is_named(dir: &Path) {
    let file = glob::glob(&format!("{}/*/node3.0.json", dir.display())).unwrap().next().unwrap().unwrap();
    File::options().write(true).open(&file).unwrap().set_len(200).unwrap();
    for named in ["node3.0.json", "1 of its 4 ranks are in no summary"] {
        let (found, text) = verdict(dir);
        assert_eq!(json!([found["status"], found["complete"]]), json!(["unknown", false]), "{text}");
        assert!(text.contains(named), "{text}");
        let _ = fs::remove_file(&file);
    }
}

#[test]
#[ignore = "needs root, Open MPI and UCX"]
fn a_hang_is_never_ok_while_it_lasts_nor_after_a_healthy_run_in_the_same_directory() {
    with_nodes(2, || {
        for (variables, status) in [("PBS_JOBID=77", "critical"), ("NO_JOB_ID=1", "unknown")] {
            let (dir, config) = (scratch(), "watch.quiet_after = 3\nwatch.interval = 0.3");
            let (hung, home) = start(2, dir.path(), variables, config);
            fs::write(home.path().join("leave"), "").unwrap();
            wait_for("the verdict", || (verdict(dir.path()).0["hung"] == true).then_some(()));
            signal(hung.pid(), Signal::TERM);
            wait_for_the_watchers(2, hung);
            let (found, text) = verdict(dir.path());
            assert_eq!(
                json!([found["hung"], found["end"]["kind"], found["ranks"]]),
                json!([true, "cancelled", 2]),
                "{text}"
            );

            let recording = glob::glob(&format!("{}/recordings/node2/*.qpw", dir.path().display())).unwrap().next();
            let replayed = json(qpwatch().args(["replay", "--json"]).arg(recording.unwrap().unwrap())).1;
            assert!(
                replayed["jobs"][0]["quiet"] == true && replayed["jobs"][0]["positions"][0].is_object(),
                "{replayed}"
            );

            let (healthy, home) = start(2, dir.path(), variables, config);
            fs::write(home.path().join("finish"), "").unwrap();
            wait_for_the_watchers(2, healthy);
            let (found, text) = verdict(dir.path());
            assert_eq!(found["status"], status, "{text}");
        }
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_verbs_program_that_dies_of_exhausted_retries_is_a_transport_end() {
    with_adapter(|| {
        let (watcher, job) = (Watcher::start(""), Job::new(RdmaCore::Debian));
        let mut both = job.client_and_server("ibv_rc_pingpong -e -n 2000000000");
        watcher.wait_for_job("communicating");
        wait_for("its summary", || {
            watcher.daemon.ask(r#"{"op": "summary", "job": "77"}"#)["summaries"][0]["processes"].get(1).cloned()
        });
        control("drop all");
        wait_for("one side to give up", || both.iter_mut().find_map(|side| side.0.try_wait().unwrap()));
        drop(both);
        let found = wait_for("the verdict", || {
            let output = watcher.daemon.client("explain --json --job 77").output().unwrap();
            serde_json::from_slice::<Value>(&output.stdout).ok().filter(|found| found["end"]["kind"] == "transport")
        });
        assert_eq!(json!([found["status"], found["end"]["first"][0]["exit_code"]]), json!(["critical", 1]));
    });
}
