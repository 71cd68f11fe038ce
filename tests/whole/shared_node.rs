//! Tests as root on a node with many users: see every job, hang on none, and hurt none.

mod hangs;
mod harm;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::check::look::{check, check_of, has_text, list, look, process, stuck, text};
use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, for_all_users, isolated};
use crate::support::ucx::{PERFTEST_LOOP, Ucx};
use crate::support::{QPWATCH, Running, scratch, wait_for};

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_closed_process_in_a_private_namespace_is_denied_with_the_cause() {
    isolated(|| {
        let closed = || Node::with("--closed-memory --ranks 1").user(USERS[0]);
        let (shared, private) = (closed().start(), closed().private_mounts().start());
        let (code, report) = look(&mut check());
        let seen = [&shared, &private].map(|node| process(&report, node.pid(0)));
        assert_eq!((code, json!(seen.map(|it| &it["visibility"]))), (3, json!(["observed", "denied"])), "{report}");
        assert!(seen[1]["reason"].as_str().unwrap().contains("not dumpable"), "{report}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn one_check_finds_every_stall_and_names_the_processes_that_do_not_answer() {
    isolated(|| {
        let first = Node::with("--job 11").user(USERS[0]).named("lmp").start();
        let second = Node::with("--job 22").user(USERS[1]).parent(first.parent()).start();
        let private = Node::with("--job 33").user(USERS[2]).private_mounts().start();
        let contained = Node::with("--job 44").user(USERS[0]).container().start();
        let nodes = [&first, &second, &private, &contained];
        let stalled = nodes.map(|node| (node.pid(1), node.stall(1, 2).qp_num));
        first.stop(0);
        second.tell("wedge 0");

        let (code, report) = look(&mut check());
        assert_eq!((code, stuck(&report)), (2, stalled.iter().map(|(pid, qp)| (*pid, &**qp)).collect()), "{report}");
        let silent = list(&report, "processes").filter(|process| process["visibility"] != "observed");
        let silent: Vec<_> = silent.map(|process| [&process["pid"], &process["visibility"]]).collect();
        assert_eq!(json!(silent), json!([[first.pid(0), "unresponsive"], [second.pid(0), "unresponsive"]]));
        let labels =
            nodes.map(|node| ["uid", "command", "job", "rank"].map(|field| &process(&report, node.pid(1))[field]));
        let expected = json!([
            [1, "lmp", "11", 1],
            [2, "fake-vfs", "22", 1],
            [65534, "fake-vfs", "33", 1],
            [1, "fake-vfs", "44", 1]
        ]);
        assert_eq!((json!(labels), &report["complete"]), (expected, &json!(false)));

        let (_, printed) = text(&mut check());
        let words: Vec<_> = printed.split(|c: char| !c.is_alphanumeric()).collect();
        assert!([first.pid(0), second.pid(0)].iter().all(|pid| words.contains(&&*pid.to_string())), "{printed}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn containers_whose_pids_and_paths_are_the_same_are_told_apart() {
    isolated(|| {
        let parent = scratch();
        let start = |flags| Node::with(flags).parent(parent.path()).container().start();
        // Each container has a /tmp/ucx of its own, so the second may use the first one's directory name.
        let healthy = start("--ranks 1");
        let name = std::path::Path::new(&healthy.qp(0, 0).path)
            .strip_prefix(parent.path())
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_owned();
        let aside = scratch();
        std::fs::rename(parent.path(), aside.path().join("first")).unwrap();
        let sick = start("stall --ranks 1");
        assert!(parent.path().join(name).exists());
        let (_, report) = look(&mut check());
        assert_eq!((stuck(&report), &report["counts"]["idle"]), (vec![(sick.pid(0), "0x100")], &json!(4)), "{report}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn root_reads_another_users_mount_through_a_path_too() {
    isolated(|| {
        let node = Node::with("stall").user(USERS[0]).start();
        let _elsewhere = Node::start("stall");
        let (_, report) = look(&mut check_of(&node));
        assert_eq!((stuck(&report), list(&report, "processes").count()), (vec![(node.pid(0), "0x100")], 2), "{report}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_user_sees_their_own_processes_and_misses_nothing() {
    isolated(|| {
        let own = Node::with("streaming").user(USERS[0]).start();
        let _other = Node::with("stall").user(USERS[1]).parent(own.parent()).start();
        let home = scratch();
        let mut command = Command::new(for_all_users(QPWATCH, home.path()));
        let (code, report) =
            look(command.args(["check", "-i", "2"]).uid(USERS[0]).gid(USERS[0]).env_clear().current_dir("/"));
        let pids: Vec<_> = list(&report, "processes").map(|process| &process["pid"]).collect();
        assert_eq!((code, json!(pids), &report["complete"]), (0, json!(own.pids()), &json!(true)), "{report}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_reader_has_the_users_ids_and_nothing_of_roots() {
    isolated(|| {
        let node = Node::with("stall").user(USERS[0]).start();
        let daemon = Setup::new().wrap(["setpriv", "--groups", "0,4", "env", "ROOTS_SECRET=1"]).start();
        assert_eq!(daemon.wait_for_event("stuck")["pid"], node.pid(0));
        let reader = hangs::reader_of(&daemon, USERS[0]).unwrap();
        let status = reader.status().unwrap();
        let ids =
            [status.ruid, status.euid, status.suid, status.fuid, status.rgid, status.egid, status.sgid, status.fgid];
        assert_eq!((ids, status.capprm, status.capeff), ([USERS[0]; 8], 0, 0));
        assert!(status.groups.iter().all(|&group| group == USERS[0]), "{:?}", status.groups);
        assert!(!reader.environ().unwrap().contains_key(std::ffi::OsStr::new("ROOTS_SECRET")));
        let held = format!("{:?}", reader.fd().unwrap().flatten().map(|fd| fd.target).collect::<Vec<_>>());
        assert!(!held.contains(daemon.dir.path().to_str().unwrap()), "{held}");
    });
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_dead_processs_mount_is_stale_and_leaves_the_status_alone() {
    isolated(|| {
        let mut node = Node::with("stall").user(USERS[0]).start();
        node.crash();
        let (code, report) = look(&mut check());
        let seen: Vec<_> = list(&report, "processes").map(|process| &process["visibility"]).collect();
        assert_eq!((code, json!(seen), &report["complete"]), (0, json!(["stale", "stale"]), &json!(true)), "{report}");
    });
}

#[test]
#[ignore = "needs root and UCX"]
fn ucx_that_publishes_nothing_is_unknown_unless_the_site_accepts_it() {
    isolated(|| {
        let mut perftest = Command::new("nice");
        perftest.arg(Ucx::Debian.program("ucx_perftest")).args(PERFTEST_LOOP).env("UCX_TLS", "posix,self");
        let perftest = Running::start(perftest.stdout(Stdio::null()));
        let maps = || std::fs::read_to_string(format!("/proc/{}/maps", perftest.pid())).unwrap();
        wait_for("UCX to be loaded", || maps().contains("libuct").then_some(()));
        let (code, report) = look(&mut check());
        let seen = process(&report, perftest.pid());
        assert!(code == 3 && seen["visibility"] == "no-vfs" && seen["command"] == "ucx_perftest", "{report}");
        assert!(has_text(&report["findings"][0]["remedy"]), "{report}");

        let config = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&config, "[watch]\naccept = ['no-vfs']\n").unwrap();
        let (code, report) = look(check().arg("--config").arg(config.path()));
        assert_eq!((code, &report["complete"]), (0, &json!(false)), "{report}");
    });
}
