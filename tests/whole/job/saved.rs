//! `job --from`, on reports as people and parallel shells really save them.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{job_in, report};
use crate::support::daemon::Setup;
use crate::support::node::Node;
use crate::support::{QPWATCH, json, scratch, wait_for};

fn from_data(input: &str) -> (i32, Value) {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/saved-reports");
    json(&mut job_in(&data, &format!("--json --from {input}")))
}

#[test]
fn a_report_is_read_whatever_its_name_its_title_or_its_new_values() {
    for (input, nodes, stuck) in [("mixed-names", 4, 3), ("new-value.json", 2, 1), ("pasted.txt", 1, 1)] {
        let (code, verdict) = from_data(input);
        let found = json!([code, verdict["nodes"], verdict["stuck"], verdict["complete"]]);
        assert_eq!(found, json!([2, nodes, stuck, true]), "{input}: {verdict}");
    }
}

#[test]
fn a_node_that_failed_or_whose_report_is_old_is_named() {
    let (code, verdict) = from_data("failed-node.txt");
    assert_eq!((code, &verdict["silent"], &verdict["suspects"]), (3, &json!(["n2"]), &json!([])));
    assert!(verdict["notes"][0].as_str().unwrap().starts_with("n2 gave no report: qpwatch: no daemon"), "{verdict}");

    let (code, verdict) = from_data("a-month-apart");
    assert_eq!((code, &verdict["complete"]), (3, &json!(false)));
    assert!(verdict["notes"][0].as_str().unwrap().contains("of n1 is from 2026-02-01T12:00:00Z"), "{verdict}");
}

#[test]
fn a_cut_report_in_a_stream_costs_only_its_own_node() {
    let dir = scratch();
    let stuck = json!([{"id": "4242-17", "pid": 4242, "path": "/", "state": "stuck"}]);
    let cut = &report("n1", 0, "polling", json!([]))[..200];
    fs::write(dir.path().join("all"), format!("n1: {cut}\nn2: {}\n", report("n2", 1, "polling", stuck))).unwrap();
    let (code, verdict) = json(&mut job_in(dir.path(), "--json --from all"));
    assert_eq!((code, &verdict["silent"], &verdict["complete"]), (2, &json!(["n1"]), &json!(false)));
}

#[test]
fn every_file_below_a_directory_is_read_or_named() {
    let dir = scratch();
    fs::create_dir_all(dir.path().join("rack1/chassis2")).unwrap();
    fs::write(dir.path().join("rack1/chassis2/n1"), report("n1", 0, "polling", json!([]))).unwrap();
    assert_eq!(json(&mut job_in(dir.path(), "--json --from .")).0, 0);

    fs::write(dir.path().join("n2.out"), "").unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, dir.path().join("n3.json"), 0o600.into()).unwrap();
    let (code, verdict) = json(&mut job_in(dir.path(), "--json --from ."));
    let notes = verdict["notes"].to_string();
    assert_eq!(code, 3);
    assert!(notes.contains("n2.out: it holds no report") && notes.contains("n3.json is not a regular file"), "{notes}");
}

/// pdsh is the real one. With `exec` it runs each node's command here.
#[test]
#[ignore = "needs pdsh"]
fn pdsh_brings_a_large_report_from_nodes_with_full_names() {
    const QPS: u32 = 600;
    const HOSTS: &str = "n1.example.org,n2.example.org";

    let node = Node::start(&format!("--ranks 1 --qps {QPS} --mode plain"));
    let config = "job.scheduler = 'none'\ndaemon.host = 'n1'\nwatch.cpu_budget = 50";
    let daemon = Setup::new().watch(node.parent()).config(config).start();
    node.tell("stall all");
    wait_for("all the QPs to be stuck", || (daemon.dump()["counts"]["stuck"] == QPS).then_some(()));

    let mut pdsh = Command::new("pdsh");
    pdsh.args(["-R", "exec", "-w", HOSTS, QPWATCH, "dump", "--json", "--socket"]).arg(&daemon.socket);
    let output = pdsh.output().unwrap();
    fs::write(daemon.dir.path().join("saved"), [output.stdout, output.stderr].concat()).unwrap();
    assert!(fs::metadata(daemon.dir.path().join("saved")).unwrap().len() > 2 * (128 << 10));
    let (code, verdict) = json(&mut job_in(daemon.dir.path(), &format!("--json --hosts {HOSTS} --from saved")));
    assert_eq!(json!([code, verdict["stuck"], verdict["silent"], verdict["notes"]]), json!([2, 2 * QPS, [], []]));

    let dir = scratch();
    super::install(dir.path(), "ssh", r#"for word; do :; done; exec sh -c "$word""#);
    fs::write(dir.path().join("job.toml"), format!("job.scheduler = 'none'\nhook.path = [{:?}]", dir.path())).unwrap();
    let mut job = daemon.client(&format!("job 1000 --json --timeout 80 --launcher pdsh --hosts {HOSTS}"));
    let (code, verdict) = json(job.arg("--config").arg(dir.path().join("job.toml")).env("PDSH_RCMD_TYPE", "ssh"));
    assert_eq!(json!([code, verdict["stuck"], verdict["silent"]]), json!([2, 2 * QPS, []]));
}

#[test]
fn hosts_that_a_summary_names_are_never_contacted() {
    let dir = scratch();
    super::install(dir.path(), "ssh", &format!("echo \"$@\" >>{:?}", dir.path().join("contacted")));
    let config =
        format!("[job]\nscheduler = 'none'\nlauncher = 'ssh'\n[hook]\npath = [{0:?}]\nsummary_dir = {0:?}", dir.path());
    fs::write(dir.path().join("job.toml"), config).unwrap();
    let mut summary: Value = serde_json::from_str(&report("n1", 0, "polling", json!([]))).unwrap();
    summary["summary"] = json!({"version": 1, "uid": 1001, "job": "9912", "run": 0, "nodes": "n1,elsewhere",
        "started": "2026-03-01T11:00:00Z", "watched_s": 900, "stalls": [], "stalls_omitted": 0});
    fs::create_dir(dir.path().join("9912")).unwrap();
    fs::write(dir.path().join("9912/n1.1001.json"), summary.to_string()).unwrap();

    let job = |more: &[&str]| {
        json(
            crate::support::qpwatch().args(["job", "9912", "--json", "--config=job.toml"]).args(more).current_dir(&dir),
        )
    };
    let (code, verdict) = job(&[]);
    assert!(!dir.path().join("contacted").exists());
    assert_eq!((code, &verdict["silent"]), (3, &json!(["elsewhere"])));
    assert!(verdict.to_string().contains("name its nodes with --hosts"), "{verdict}");

    job(&["--hosts=n2"]);
    assert!(fs::read_to_string(dir.path().join("contacted")).unwrap().contains(" n2 "));
}
