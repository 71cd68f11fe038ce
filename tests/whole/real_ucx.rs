//! A real `ucx_perftest`, read through real FUSE and `ucx_vfs`. Without an RDMA device it has no
//! QPs: the lab and the tests in `mlx5` have those.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::daemon::Setup;
use crate::support::node::{isolated, ucx_mounts};
use crate::support::ucx::{PERFTEST_LOOP, Ucx, User, private_tmp, process};
use crate::support::{Running, json, qpwatch, signal, wait_for};

/// Returns once UCX has started.
fn perftest(user: &User, ucx: Ucx) -> Running {
    let mut perftest = user.command("nice");
    perftest.arg(ucx.program("ucx_perftest")).args(PERFTEST_LOOP).env("SLURM_JOB_ID", "12").env("SLURM_PROCID", "3");
    let running = Running::start(perftest.stdout(Stdio::null()));
    let maps = format!("/proc/{}/maps", running.pid());
    wait_for("its worker", || std::fs::read_to_string(&maps).unwrap().contains("ucx_shm_posix").then_some(()));
    running
}

fn published(user: &User) -> Running {
    let running = perftest(user, Ucx::Fuse);
    wait_for("its mount", || ucx_mounts().into_iter().find(|mount| mount.ends_with(running.pid().to_string())));
    running
}

#[test]
#[ignore = "needs root, FUSE and the UCX builds of tests/setup"]
fn check_reads_another_users_real_tree_through_fuse() {
    isolated(|| {
        let user = private_tmp();
        let _vfs = user.ucx_vfs();
        let job = published(&user);
        for flags in [&[][..], &["-p", "/tmp/ucx"]] {
            let mut check = if flags.is_empty() { qpwatch() } else { user.command(&user.qpwatch) };
            let (code, report) = json(check.args(["check", "-i", "1", "--json"]).args(flags));
            let seen = process(&report, job.pid()).unwrap_or_else(|| panic!("{report}"));
            let facts = [&seen["visibility"], &seen["coverage"]["source"], &seen["command"], &seen["job"]];
            assert_eq!(facts, ["observed", "mount", "ucx_perftest", "12"], "{report}");
            assert!(code == 0 && report["complete"] == true && seen["rank"] == 3, "{report}");
        }
    });
}

#[test]
#[ignore = "needs root, FUSE and the UCX builds of tests/setup"]
fn the_daemon_follows_a_real_process_as_it_starts_stops_continues_and_dies() {
    isolated(|| {
        let user = private_tmp();
        let _vfs = user.ucx_vfs();
        let daemon = Setup::new().start();
        let job = published(&user);
        let pid = job.pid();
        let shown_as = |visibility: Option<&str>| {
            let shown = || process(&daemon.dump(), pid).and_then(|seen| seen["visibility"].as_str()) == visibility;
            wait_for(&format!("{visibility:?}"), || shown().then_some(()));
        };
        shown_as(Some("observed"));
        signal(pid, Signal::STOP);
        shown_as(Some("unresponsive"));
        signal(pid, Signal::CONT);
        shown_as(Some("observed"));
        drop(job);
        shown_as(None);
        assert_eq!(daemon.dump()["status"], "ok");
    });
}

#[test]
#[ignore = "needs root, FUSE and the UCX builds of tests/setup"]
fn ucx_that_publishes_nothing_is_a_blind_spot_that_leads_to_run() {
    isolated(|| {
        let user = private_tmp();
        // One has the FUSE module but no ucx_vfs to mount it, and the other lacks the module.
        let jobs = [Ucx::Fuse, Ucx::Debian].map(|ucx| perftest(&user, ucx));
        let (code, report) = json(qpwatch().args(["check", "-i", "1", "--json"]));
        for job in &jobs {
            assert_eq!(process(&report, job.pid()).unwrap()["visibility"], "no-vfs");
        }
        assert!(code == 3 && report["complete"] == false, "{report}");
        assert!(report["findings"].to_string().contains("qpwatch run"), "{report}");
    });
}
