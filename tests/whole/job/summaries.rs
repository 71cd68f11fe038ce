//! The daemon's memory of each job.

use std::process::Command;

use serde_json::json;

use super::NO_SCHEDULER;
use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, isolated};
use crate::support::{json, wait_for};

#[test]
#[ignore = "needs root and FUSE"]
fn a_summary_survives_kill_9_and_a_torn_file_and_is_shown_only_to_its_owner() {
    let node = Node::start("--ranks 2");
    let mut daemon = Setup::new().watch(node.parent()).config(&format!("{NO_SCHEDULER}daemon.host = 'n1'")).start();
    let qp = node.stall(1, 2);
    let file = daemon.state_dir.join("jobs/1000/n1.0.json");
    let saved = || {
        std::fs::read_to_string(&file)
            .ok()
            .filter(|text| text.contains(r#""kind":"stuck""#) && text.contains("visibility"))
    };
    let text = wait_for("the stall on disk", saved);
    let torn = file.with_file_name("n1.5.json");
    std::fs::write(&torn, &text[..text.len() / 2]).unwrap();
    crate::support::signal(daemon.pid(), rustix::process::Signal::STOP);
    drop(node);
    daemon.restart();

    wait_for("the reload", || daemon.ask(json!({"op": "summary", "job": "1000"}))["summaries"].get(0).map(drop));
    let (code, verdict) = json(daemon.client("job 1000 --json").arg("--config").arg(&daemon.config_file));
    assert_eq!(
        (code, &verdict["stalls"][0]["rank"], &verdict["stalls"][0]["qp_num"]),
        (2, &json!(1), &json!(qp.qp_num))
    );
    assert!(!torn.exists());
    assert_eq!(
        json(daemon.client_as(USERS[0], "job 1000 --json").arg("--config").arg(&daemon.config_file)).1["stalls"],
        json!([])
    );
}

#[test]
#[ignore = "needs root and FUSE"]
fn only_root_may_reset_a_summary_or_rename_the_node() {
    let node = Node::start("--ranks 1");
    let daemon = Setup::new().watch(node.parent()).start();
    let as_user = |request| {
        std::thread::scope(|scope| {
            let ask = || {
                let uid = rustix::thread::Uid::from_raw(USERS[0]);
                rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
                daemon.ask(request)
            };
            scope.spawn(ask).join().unwrap()
        })
    };
    for request in
        [json!({"op": "summary", "job": "1000", "uid": 0, "forget": true}), json!({"op": "summary", "host": "x"})]
    {
        assert_eq!(as_user(request), json!({"error": "only root may change a summary"}));
    }
    daemon.ask(json!({"op": "summary", "host": "n42"}));
    assert_eq!(daemon.dump()["host"], "n42");
}

#[test]
#[ignore = "needs FUSE"]
fn a_process_that_was_stopped_and_continued_leaves_no_stall() {
    let node = Node::start("streaming --ranks 2 --job ''");
    let daemon = Setup::new().watch(node.parent()).start();
    let launcher = wait_for("the job", || daemon.dump()["jobs"][0]["launcher"].as_u64());
    let request = json!({"op": "summary", "job": format!("launcher-{launcher}")});
    let stalls = || daemon.ask(&request)["summaries"][0]["summary"]["stalls"].clone();
    node.stop(0);
    wait_for("the stop in the summary", || (stalls()[0]["activity"] == "stopped").then_some(()));
    node.resume(0);
    daemon.wait_for_event("responsive");
    wait_for("the stop to be forgotten", || (stalls() == json!([])).then_some(()));
}

#[test]
fn two_components_on_one_node_leave_their_stall_once() {
    let node = Node::start("stall --ranks 1 --job 5 --mode plain");
    let dir = crate::support::scratch();
    let daemon =
        Setup::new().watch(node.parent()).config(&format!("{NO_SCHEDULER}daemon.state_dir = {:?}", dir.path())).start();
    wait_for("the stall and its rank in the summary", || {
        let summary = &daemon.ask(json!({"op": "summary", "job": "5"}))["summaries"][0];
        summary["processes"].get(0).and(summary["summary"]["stalls"].get(0)).map(drop)
    });
    let uid = nix::unistd::geteuid().to_string();
    for component in ["5", "6"] {
        let mut epilog = daemon.client("hook epilog");
        epilog.arg("--config").arg(&daemon.config_file).env_clear();
        epilog.envs([("SLURM_JOB_ID", component), ("SLURM_HET_JOB_ID", "5"), ("SLURM_JOB_UID", &uid)]);
        assert!(epilog.status().unwrap().success());
    }
    for name in ["5", "5+1", "6"] {
        let (code, verdict) =
            json(daemon.client(&format!("job {name} --json")).arg("--config").arg(&daemon.config_file));
        assert_eq!(
            json!([code, verdict["job"], verdict["stuck"], verdict["ended"]]),
            json!([2, "5", 1, true]),
            "{name}"
        );
    }
}

#[test]
fn each_task_of_an_lsf_array_leaves_a_summary_of_its_own() {
    let task = |scenario, index| {
        let node = Node::with(&format!("{scenario} --ranks 1 --job '' --mode plain"));
        node.env("LSB_JOBID", "7").env("LSB_JOBINDEX", index)
    };
    let stuck = task("stall", "1").start();
    let _healthy = task("streaming", "2").parent(stuck.parent()).start();
    let dir = crate::support::scratch();
    let config = format!(
        "{NO_SCHEDULER}hook.summary_dir = {:?}\ndaemon.state_dir = {:?}",
        dir.path().join("summaries"),
        dir.path()
    );
    let daemon = Setup::new().watch(stuck.parent()).config(&config).start();
    daemon.wait_for_event("stuck");
    wait_for("the healthy task's summary", || {
        daemon.ask(json!({"op": "summary", "job": "7[2]"}))["summaries"][0]["processes"].get(0).map(drop)
    });
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
    for index in ["1", "2"] {
        let mut epilog = daemon.client("hook epilog");
        epilog.arg("--config").arg(&daemon.config_file).env_clear();
        assert!(
            epilog.envs([("LSB_JOBID", "7"), ("LSB_JOBINDEX", index), ("LSFUSER", &user)]).status().unwrap().success()
        );
    }
    let stuck_in = |id| {
        json(daemon.client(&format!("job {id} --json")).arg("--config").arg(&daemon.config_file)).1["stuck"].clone()
    };
    assert_eq!(["7", "7[1]", "7[2]"].map(stuck_in), [1, 1, 0]);
}

#[test]
#[ignore = "needs root, namespaces and FUSE"]
fn a_full_disk_is_reported_and_the_summary_is_saved_once_there_is_room() {
    isolated(|| {
        let node = Node::start("--ranks 1");
        node.stall(0, 0);
        let dir = crate::support::scratch();
        let fill = "mkdir jobs && mount -t tmpfs -o size=64k full jobs && { cat /dev/zero >jobs/filler || true; }";
        assert!(Command::new("sh").args(["-c", fill]).current_dir(&dir).output().unwrap().status.success());
        let daemon = Setup::new().watch(node.parent()).args(["--state-dir".as_ref(), dir.path()]).start();
        let trouble = daemon.wait_for_event("trouble");
        assert!(trouble["message"].as_str().unwrap().ends_with("jobs: no storage space"), "{trouble}");
        daemon.wait_for_event("stuck");
        // Forgetting a job writes nothing, and so does not show that there is room.
        daemon.ask(json!({"op": "summary", "job": "1000", "uid": 0, "forget": true}));
        node.stall(0, 1);
        let count = |kind: &str| daemon.events().iter().filter(|event| event["event"] == kind).count();
        wait_for("the second stall", || (count("stuck") > 1).then_some(()));
        std::fs::remove_file(dir.path().join("jobs/filler")).unwrap();
        wait_for("the trouble to pass", || {
            (!daemon.dump()["findings"].to_string().contains("summaries")).then_some(())
        });
        assert_eq!(dir.path().join("jobs/1000").read_dir().unwrap().count(), 1);
        assert_eq!(count("trouble"), 1);
        rustix::mount::unmount(dir.path().join("jobs"), rustix::mount::UnmountFlags::DETACH).unwrap();
    });
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_job_that_starts_between_two_routine_looks_has_a_summary() {
    let first = Node::start("--ranks 1");
    // Routine looks are then a minute apart.
    let daemon = Setup::new().watch(first.parent()).config("watch.interval = 6\nwatch.stuck_after = 60").start();
    let last_seen = |job: &str| {
        let answer = daemon.ask(json!({"op": "summary", "job": job}));
        answer["summaries"][0]["summary"]["last_seen"].as_str()?.parse::<jiff::Timestamp>().ok()
    };
    let earlier_look = wait_for("the first job's summary", || last_seen("1000"));
    let _second = Node::with("--ranks 1 --job 5").parent(first.parent()).start();
    let look = wait_for("the second job's summary", || last_seen("5"));
    assert!(look.duration_since(earlier_look).as_secs() < 55, "only the routine look at {look} found the job");
}
