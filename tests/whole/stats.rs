//! `qpwatch stats`, on summaries that are made up or of the release. `slurm::hung` has it read those of real jobs.

use std::fs;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::daemon::Setup;
use crate::support::{json, qpwatch, scratch, wait_for};

/// The summaries of a job on two nodes that ran for three hours. With `suspects`, it was hung for the last two.
fn leave(dir: &Path, job: &str, days_ago: i64, suspects: Option<Value>) {
    let ended =
        Timestamp::from_second(Timestamp::now().as_second()).unwrap() - SignedDuration::from_hours(24 * days_ago);
    let hours_before = |hours| ended - SignedDuration::from_hours(hours);
    fs::create_dir_all(dir.join(job)).unwrap();
    for host in ["n1", "n2"] {
        let hang = suspects.as_ref().filter(|_| host == "n1");
        let hang = hang.map(|suspects| json!({"since": hours_before(2), "certain": true, "suspects": suspects}));
        let history = json!({"version": 1, "uid": 5, "job": job, "run": 0, "nodes": "n[1-2]", "started": hours_before(3),
            "ended": ended, "watched_s": 1, "stalls": [], "stalls_omitted": 0, "hang": hang});
        let summary = json!({"schema": 1, "host": host, "time": ended, "summary": history, "jobs": [], "processes": [], "ports": []});
        fs::write(dir.join(format!("{job}/{host}.5.run{days_ago}.json")), summary.to_string()).unwrap();
    }
}

fn stats(dir: &Path, flags: &[&str]) -> Value {
    let (code, stats) = json(qpwatch().args(["stats", "--config=/dev/null", "--json", "--from"]).arg(dir).args(flags));
    assert_eq!(code, 0);
    stats
}

fn figures(stats: &Value) -> Value {
    json!([stats["jobs"], stats["hung_jobs"], stats["lost_node_hours"]])
}

#[test]
fn each_run_counts_once_and_a_faulty_port_outweighs_its_victims() {
    let dir = scratch();
    let rank_on = |host: &str, rank: u32| json!({"host": host, "rank": rank, "pid": 7, "reason": "waits"});
    let port = json!({"host": "n2", "port": "mlx5_0:1", "reason": "is down"});
    leave(dir.path(), "1", 1, None);
    leave(dir.path(), "2", 2, Some(json!([rank_on("n2", 1), rank_on("n2", 2)])));
    leave(dir.path(), "2", 1, Some(json!([port, rank_on("n1", 0)])));
    leave(dir.path(), "3", 40, Some(json!([rank_on("n1", 0)])));
    std::os::unix::fs::symlink("2", dir.path().join("2_1")).unwrap();

    let all = stats(dir.path(), &[]);
    assert_eq!(figures(&all), json!([4, 3, 12.0]));
    assert_eq!(all["suspects"], json!([{"host": "n2", "jobs": 2}, {"host": "n1", "jobs": 1}]));
    assert_eq!(all["ports"], json!([{"host": "n2", "port": "mlx5_0:1", "jobs": 1}]));
    assert_eq!(figures(&stats(dir.path(), &["--since", "30d"])), json!([3, 2, 8.0]));
    let text = qpwatch().args(["stats", "--config=/dev/null", "--from"]).arg(dir.path()).output().unwrap().stdout;
    insta::assert_snapshot!(String::from_utf8(text).unwrap());
}

#[test]
fn a_damaged_or_foreign_file_is_counted_and_named_and_the_rest_are_used() {
    let dir = scratch();
    leave(dir.path(), "1", 1, Some(json!([])));
    let whole = fs::read_to_string(dir.path().join("1/n2.5.run1.json")).unwrap();
    let files = [
        ("cut.json", &whole[..90]),
        ("newer.json", &whole.replace(r#""version":1"#, r#""version":2"#)),
        ("notes.txt", "hello"),
    ];
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    let found = stats(dir.path(), &[]);
    assert_eq!((figures(&found), &found["skipped_files"]), (json!([1, 1, 4.0]), &json!(3)));
    for ((name, _), named) in files.iter().zip(found["skipped"].as_array().unwrap()) {
        assert!(named.as_str().unwrap().contains(name), "{named}");
    }
    let missing = qpwatch().args(["stats", "--from"]).arg(dir.path().join("none")).output().unwrap();
    assert!(!missing.status.success() && String::from_utf8_lossy(&missing.stderr).contains("cannot read"));
}

#[test]
fn the_releases_summaries_are_read() {
    let found = stats(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/release-42390e3/state/jobs")), &[]);
    assert_eq!(json!([found["jobs"], found["hung_jobs"], found["skipped_files"]]), json!([1, 1, 0]));
    let found =
        stats(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/release-42390e3/state/summaries")), &[]);
    assert_eq!(json!([found["jobs"], found["skipped_files"]]), json!([1, 0]));
}

#[test]
fn the_daemon_removes_summaries_past_their_retention_which_cannot_be_given_in_seconds() {
    let (dir, no_trees) = (scratch(), scratch());
    ["old", "new"].into_iter().for_each(|job| leave(dir.path(), job, 0, None));
    for file in fs::read_dir(dir.path().join("old")).unwrap() {
        fs::File::open(file.unwrap().path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let config = format!("hook.summary_dir = {:?}\nhook.summary_retention = '90d'", dir.path());
    let _daemon = Setup::new().watch(no_trees.path()).config(&config).start();
    wait_for("the old job to go", || (!dir.path().join("old").exists()).then_some(()));
    assert_eq!(figures(&stats(dir.path(), &[])), json!([1, 0, 0.0]));

    let mistaken = no_trees.path().join("mistaken.toml");
    fs::write(&mistaken, "hook.summary_retention = 90").unwrap();
    let refusal = qpwatch().args(["stats", "--config"]).arg(mistaken).output().unwrap().stderr;
    assert!(String::from_utf8(refusal).unwrap().contains("must be at least a day"));
}
