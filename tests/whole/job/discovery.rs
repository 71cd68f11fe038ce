//! Which processes are found, whose job they are taken to be, and which are left unread.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, fake_vfs, isolated};
use crate::support::ucx::{Loader, Ucx, has_bridge, private_tmp, process};
use crate::support::{Running, json, qpwatch, scratch, wait_for};

fn sh(script: &str, dir: &Path) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(dir).status().unwrap().success(), "{script}");
}

/// Gives an isolated test a `/dev` of its own, with a plain file in place of an RDMA device.
fn imitate_device(dir: &Path) {
    let script = "mkdir dev; mount -t tmpfs dev dev; cp -a /dev/null /dev/urandom dev
        mkdir dev/infiniband; touch dev/infiniband/uverbs0; mount --move dev /dev";
    sh(script, dir);
}

fn pids(report: &Value) -> Vec<u64> {
    report["processes"].as_array().unwrap().iter().map(|process| process["pid"].as_u64().unwrap()).collect()
}

#[test]
#[ignore = "needs root and namespaces"]
fn a_forked_child_is_listed_only_if_it_opened_the_device_itself() {
    isolated(|| {
        let dir = scratch();
        imitate_device(dir.path());
        // Both children have the device under the same number as their parent.
        let script = "mkfifo never; exec 3</dev/infiniband/uverbs0
            (read -r _ <never) &
            (exec 3<&- 3</dev/infiniband/uverbs0; read -r pid _ </proc/self/stat; echo $pid; read -r _ <never) &
            wait";
        let mut parent =
            Running::start(Command::new("sh").args(["-c", script]).current_dir(&dir).stdout(Stdio::piped()));
        let opener = BufReader::new(parent.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let daemon = Setup::new().start();
        let wanted = [parent.pid().into(), opener.parse::<u64>().unwrap()];
        let listed = wait_for("both to be listed", || Some(pids(&daemon.dump())).filter(|pids| pids.len() >= 2));
        assert_eq!(listed, wanted);
    });
}

#[test]
#[ignore = "needs root and namespaces"]
fn a_process_whose_main_thread_has_exited_keeps_its_devices_and_labels() {
    const PROGRAM: &str = r#"#include <fcntl.h>
        #include <pthread.h>
        #include <unistd.h>
        static void *stay(void *unused) { for (;;) pause(); return unused; }
        int main(void) {
            pthread_t thread;
            if (open("/dev/infiniband/uverbs0", O_RDONLY) < 0 || pthread_create(&thread, 0, stay, 0)) return 1;
            pthread_exit(0);
        }"#;

    isolated(|| {
        let dir = scratch();
        fs::write(dir.path().join("rank.c"), PROGRAM).unwrap();
        sh("cc -pthread -o rank rank.c", dir.path());
        imitate_device(dir.path());
        let rank = Running::start(Command::new(dir.path().join("rank")).env("SLURM_JOB_ID", "7").env("RANK", "3"));
        let state = || procfs::process::Process::new(rank.pid() as i32).unwrap().stat().unwrap().state;
        wait_for("the main thread to exit", || (state() == 'Z').then_some(()));
        let daemon = Setup::new().start();
        let found = wait_for("the process", || process(&daemon.dump(), rank.pid()).cloned());
        assert_eq!(json!([found["job"], found["rank"], found["devices"]]), json!(["7", 3, ["uverbs0"]]));
    });
}

#[test]
#[ignore = "needs root, FUSE and UCX with its FUSE module"]
fn a_process_with_a_mount_and_a_bridge_is_read_through_the_bridge() {
    isolated(|| {
        let user = private_tmp();
        let _server = user.ucx_vfs();
        let loader = Loader::start(user.run().args(user.loading(Ucx::Fuse, "worker wait")));
        let mount = format!("/tmp/ucx/{}", loader.pid);
        wait_for("the mount", || crate::support::node::ucx_mounts().contains(&mount.clone().into()).then_some(()));
        wait_for("the bridge", || has_bridge(loader.pid).then_some(()));
        for setup in [Setup::new(), Setup::new().watch("/tmp/ucx")] {
            let daemon = setup.start();
            let report = wait_for("a reading", || {
                Some(daemon.dump()).filter(|it| it["processes"][0]["visibility"] == "observed")
            });
            assert_eq!(pids(&report), [u64::from(loader.pid)]);
            assert_eq!(report["processes"][0]["coverage"]["source"], "bridge");
        }
    });
}

#[test]
#[ignore = "needs root, namespaces and FUSE"]
fn an_excluded_user_is_not_read_while_the_name_cannot_be_looked_up() {
    isolated(|| {
        let dir = scratch();
        let [excluded, other] = [USERS[0], USERS[1]].map(|uid| Node::with("--ranks 1").user(uid).start());
        // As before sssd is up: the account is missing, and appears later.
        sh(&format!("awk -F: '$3 != {}' /etc/passwd >passwd; mount --bind passwd /etc/passwd", USERS[0]), dir.path());
        let daemon = Setup::new().config("watch.exclude_users = ['late']").start();
        let of = |node: &Node, field: &str| Some(process(&daemon.dump(), node.pid(0))?[field].clone());
        wait_for("the other user to be read", || (of(&other, "visibility")? == "observed").then_some(()));
        assert_eq!(of(&excluded, "visibility").unwrap(), "opted-out");
        assert_eq!(daemon.dump()["status"], "unknown");

        sh(&format!("echo late:x:{0}:{0}::/:/bin/false >>passwd", USERS[0]), dir.path());
        wait_for("the name", || (of(&excluded, "reason")? == "the site excludes its user").then_some(()));
        wait_for("the doubt to pass", || (daemon.dump()["status"] == "ok").then_some(()));
        assert!(excluded.status(0)["touched"].as_object().unwrap().is_empty());
    });
}

#[test]
#[ignore = "needs root and namespaces"]
fn in_a_container_on_a_node_with_rdma_the_node_is_unknown_and_a_watched_job_is_still_judged() {
    isolated(|| {
        let dir = scratch();
        // Any directory of the kernel's sysfs that is not empty stands in for the devices.
        let script = "mkdir -p imitation/class/infiniband/mlx5_0 real/class/infiniband
            mount --bind /sys/class/net real/class/infiniband";
        sh(script, dir.path());
        let check = |sysfs| json(qpwatch().args(["check", "--json", "-i1", "--sysfs", sysfs]).current_dir(&dir));
        let complains = |report: &Value| report["findings"].to_string().contains("--pid=host");
        assert!(!complains(&check("imitation").1));
        let (code, report) = check("real");
        assert!(code == 3 && report["complete"] == false && complains(&report), "{report}");

        let config =
            format!("daemon.sysfs = {:?}\nwatch.interval = 0.2\nwatch.stuck_after = 2", dir.path().join("real"));
        fs::write(dir.path().join("watch.toml"), config).unwrap();
        let mut run = qpwatch();
        run.args(["run", "--watch", "out", "--config", "watch.toml"]).arg(fake_vfs());
        run.args(["stall", "--single", "--mode", "fuse", "-p", "ucx"]).current_dir(&dir).env("SLURM_JOB_ID", "7");
        let rank = Running::start(run.stdout(Stdio::null()));
        let verdict = || super::job_in(dir.path(), "--from out").output().unwrap().status.code();
        wait_for("the stall in the summary", || (verdict() == Some(2)).then_some(()));
        sh(&format!("umount -l real/class/infiniband ucx/{}", rank.pid()), dir.path());
    });
}

#[test]
fn pods_with_the_sites_variable_are_one_job() {
    let pod = || Node::with("--ranks 1 --job '' --mode plain").env("JOB_NAME", "train-7");
    let first = pod().start();
    let _second = pod().parent(first.parent()).start();
    let daemon = Setup::new().watch(first.parent()).config("watch.job_variables = ['JOB_NAME']").start();
    let jobs = |report: &Value| report["jobs"].as_array().unwrap().iter().map(|job| job["job"].clone()).collect();
    wait_for("one job of two ranks", || {
        let report = daemon.dump();
        let jobs: Vec<Value> = jobs(&report);
        (pids(&report).len() == 2 && jobs == ["train-7"]).then_some(())
    });
}
