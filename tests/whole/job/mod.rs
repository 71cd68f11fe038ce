//! `job` without a scheduler: saved reports, launchers, and this node alone.

mod actions;
mod discovery;
mod saved;
mod summaries;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use procfs::Current;
use serde_json::{Value, json};

use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, fake_vfs, for_all_users, isolated};
use crate::support::{Running, json, qpwatch, scratch, wait_for};

const NO_SCHEDULER: &str = "job.scheduler = 'none'\n";

/// A report with only the fields that every release has.
fn report(host: &str, rank: u32, activity: &str, qps: Value) -> String {
    json!({"schema": 1, "host": host, "time": "2026-03-01T12:00:00Z", "status": "critical", "complete": true,
        "counts": {"idle": 990, "active": 9, "suspect": 0, "stuck": 1, "unpolled": 0, "unknown": 0},
        "jobs": [{"job": "9912", "uid": 1001, "state": "waiting", "quiet_s": 12}],
        "processes": [{"pid": 4242, "uid": 1001, "command": "lmp", "job": "9912", "rank": rank,
                       "visibility": "observed", "activity": activity}],
        "qps": qps})
    .to_string()
}

fn job_in(dir: &Path, arguments: &str) -> Command {
    let mut job = qpwatch();
    job.args(["job", "--config=/dev/null"]).args(arguments.split(' ')).current_dir(dir);
    job
}

/// Written by another process, since a file that a forking thread has open for writing cannot be executed.
fn install(dir: &Path, name: &str, script: &str) {
    let write = r#"printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod +x "$1""#;
    assert!(Command::new("sh").args(["-c", write, "sh", name, script]).current_dir(dir).status().unwrap().success());
}

#[test]
fn saved_reports_merge_and_one_that_is_cut_off_is_a_blind_spot() {
    let dir = scratch();
    let qp = json!([{"id": "4242-17", "pid": 4242, "qp_num": "0x1a2b", "device": "mlx5_0", "transport": "rc_mlx5",
        "path": "/tmp/ucx/4242", "state": "stuck", "pi": 510, "ci": 500, "stalled_s": 12.5, "cause": "retransmitting"}]);
    fs::write(dir.path().join("a.json"), format!("\u{feff}Job 9912\r\n{}\r\n", report("n1", 0, "polling", qp)))
        .unwrap();
    fs::write(dir.path().join("b.json"), report("n2", 1, "stopped", json!([]))).unwrap();
    let (code, verdict) = json(&mut job_in(dir.path(), "--json --from a.json b.json"));
    assert_eq!((code, &verdict["complete"], &verdict["since"]), (2, &json!(true), &json!("2026-03-01T11:59:47.5Z")));
    assert_eq!(
        verdict["suspects"],
        json!([{"host": "n2", "rank": 1, "pid": 4242, "reason": "is stopped while 1 polls"}])
    );

    fs::write(dir.path().join("c.json"), &report("n3", 2, "polling", json!([]))[..90]).unwrap();
    let (code, verdict) = json(&mut job_in(dir.path(), "9912 --json --hosts n[1-3] --from ."));
    assert_eq!((code, &verdict["complete"], &verdict["silent"]), (2, &json!(false), &json!(["n3"])));
    assert!(verdict["notes"][0].as_str().unwrap().contains("c.json: the object on line 1 is not a whole report"));
    assert_eq!(json(&mut job_in(dir.path(), "555 --json --from a.json")).0, 3);
}

#[test]
fn bad_usage_is_refused_with_its_cause() {
    let dir = scratch();
    fs::write(dir.path().join("table.txt"), "CRITICAL: 1 stuck QP\n").unwrap();
    fs::create_dir(dir.path().join("empty")).unwrap();
    for (arguments, why) in [
        ("--from table.txt", "dump --json"),
        ("--from missing.json", "cannot read missing.json"),
        ("--from empty", "no report or summary"),
        ("--hosts n[1-", "not closed"),
        ("1;id", "is not a job id"),
        ("--launcher rsh", "invalid value"),
    ] {
        let output = job_in(dir.path(), arguments).output().unwrap();
        assert!(output.status.code() == Some(3) && String::from_utf8_lossy(&output.stderr).contains(why), "{output:?}");
    }
}

/// pdsh and clush are the real ones. The ssh below them runs its command here, unless the host is `dead` or `hung`.
#[test]
#[ignore = "needs pdsh and clush"]
fn every_launcher_brings_the_answers_and_names_the_silent_nodes() {
    let node = Node::start("stall --ranks 8 --mode plain");
    let dir = scratch();
    let ssh = r#"for word; do case $word in dead) echo "ssh: dead: No route to host" >&2; exit 255 ;;
        hung) exec sleep 600 ;; esac; done; exec sh -c "$word""#;
    install(dir.path(), "ssh", ssh);
    let daemon =
        Setup::new().watch(node.parent()).config(&format!("{NO_SCHEDULER}hook.path = [{:?}]", dir.path())).start();
    daemon.wait_for_event("stuck");
    let through = |launcher| {
        let mut patience = (1..).map(|attempt| attempt * 4);
        let (code, verdict) = wait_for(&format!("two answers through {launcher}"), || {
            let mut job = daemon.client(&format!("job 1000 --json --hosts n[1-2],dead,hung --launcher {launcher}"));
            job.arg(format!("--timeout={}", patience.next()?)).arg("--config").arg(&daemon.config_file);
            Some(json(job.env("PDSH_RCMD_TYPE", "ssh"))).filter(|(_, verdict)| verdict["nodes"] == 2)
        });
        assert_eq!(
            (code, &verdict["ranks"], &verdict["silent"]),
            (2, &json!(16), &json!(["dead", "hung"])),
            "{launcher}"
        );
        assert!(verdict["suspects"][0]["reason"].as_str().unwrap().contains("No route to host"), "{verdict}");
        assert_eq!(verdict["suspects"][1]["reason"], "did not answer in time");
    };
    std::thread::scope(|scope| {
        ["ssh", "pdsh", "clush"].map(|launcher| scope.spawn(move || through(launcher))).map(drop)
    });
}

#[test]
#[ignore = "needs FUSE and perf events"]
fn a_job_of_this_node_alone_that_only_waits_hangs_and_its_stopped_rank_is_named() {
    let node = Node::start("--ranks 3 --job ''");
    node.stop(2);
    let dir = scratch();
    fs::write(dir.path().join("job.toml"), format!("{NO_SCHEDULER}watch.paths = [{:?}]", node.parent())).unwrap();
    let mut job = qpwatch();
    let (code, verdict) =
        json(job.args(["job", "--json", "-i5", "--config=job.toml", "--socket=none"]).current_dir(&dir));
    assert_eq!(
        (code, &verdict["hung"], &verdict["suspects"][0]["pid"]),
        (2, &json!(true), &json!(node.pid(2))),
        "{verdict}"
    );
}

#[test]
#[ignore = "needs root, namespaces and FUSE"]
fn a_rank_that_was_first_seen_as_its_launchers_child_gets_its_job() {
    isolated(|| {
        let dir = scratch();
        std::os::unix::fs::chown(&dir, Some(USERS[0]), None).unwrap();
        let rank = for_all_users(fake_vfs(), dir.path());
        let script =
            r#"read -r go; exec setpriv --reuid "$1" --regid "$1" --clear-groups "$2" --single --mode fuse -p ucx"#;
        let mut step = Command::new("sh");
        step.args(["-c", script, "sh", &USERS[0].to_string()]).arg(rank).env("SLURM_JOB_ID", "7").current_dir(&dir);
        let step = Running::start(step.stdin(Stdio::piped()).stdout(Stdio::null()));
        // The older a process is, the less often it is looked at, so its mount is found first.
        let age = || procfs::Uptime::current().unwrap().uptime;
        let born = age();
        wait_for("the process to age", || (age() - born > 3.0).then_some(()));
        let daemon = Setup::new().start();
        writeln!(step.0.stdin.as_ref().unwrap(), "go").unwrap();
        wait_for("its job", || (daemon.dump()["processes"][0]["job"] == "7").then_some(()));
        rustix::mount::unmount(dir.path().join(format!("ucx/{}", step.pid())), rustix::mount::UnmountFlags::DETACH)
            .unwrap();
    });
}
