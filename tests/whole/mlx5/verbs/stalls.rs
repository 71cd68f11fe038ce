//! QPs that are frozen or fail, in programs that have nothing of qpwatch preloaded.

use super::programs::{Job, RdmaCore};
use crate::mlx5::support::adapter::{control, wait_for_owing_qp, with_adapter};
use crate::mlx5::support::watcher::Watcher;
use crate::support::daemon::json_lines;
use crate::support::{json, qpwatch, wait_for};

/// `freeze` must leave the process owing a completion.
fn assert_is_stuck_and_recovers(watcher: &Watcher, pid: u32, freeze: impl FnOnce()) {
    watcher.wait_for_qp(pid, "active");
    let process = watcher.list("processes").into_iter().find(|process| process["pid"] == pid).unwrap();
    assert_eq!([&process["visibility"], &process["coverage"]["source"]], ["observed", "verbs"]);
    let earlier = watcher.events("stuck").len();

    freeze();
    let frozen = wait_for_owing_qp(&format!("pid {pid}"));
    let stuck = watcher.wait_for_event("stuck", earlier);
    assert_eq!([&stuck["qp_num"], &stuck["transport"], &stuck["device"]], [&*frozen.number, "verbs", "mlx5_0"]);
    watcher.wait_for_status("critical");

    control("restore all");
    assert_eq!(watcher.wait_for_event("recovered", earlier)["id"], stuck["id"]);
    watcher.wait_for_status("ok");
}

fn for_each_rdma_core(body: impl Fn(&Watcher, Job)) {
    with_adapter(|| {
        let watcher = Watcher::start("");
        [RdmaCore::Debian, RdmaCore::Conda].into_iter().for_each(|rdma_core| body(&watcher, Job::new(rdma_core)));
        assert_eq!(watcher.event_kinds(), ["stuck", "recovered", "stuck", "recovered"]);
    });
}

fn freeze_the_client_of(line: &str) {
    for_each_rdma_core(|watcher, job| {
        let both = job.client_and_server(line);
        let client = both[0].pid();
        assert_is_stuck_and_recovers(watcher, client, || _ = control(&format!("hold pid {client}")));
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_frozen_qp_of_ibv_rc_pingpong_is_stuck_and_recovers() {
    freeze_the_client_of("ibv_rc_pingpong -e -n 2000000000");
}

#[test]
#[ignore = "needs root, rdma-core and perftest"]
fn a_frozen_qp_of_ib_write_bw_is_stuck_and_recovers() {
    freeze_the_client_of("ib_write_bw -F --run_infinitely -s 4096");
}

#[test]
#[ignore = "needs root, rdma-core and NCCL"]
fn a_frozen_qp_of_nccl_is_stuck_and_recovers() {
    for_each_rdma_core(|watcher, job| {
        let ring = job.ring(2, false);
        let pid = ring.ranks[0].pid();
        // The other QP only clears the peer to send, with writes that seldom ask for a completion.
        let data = control(&format!("list pid {pid}")).into_iter().max_by_key(|qp| qp.completions).unwrap();
        assert_is_stuck_and_recovers(watcher, pid, || _ = control(&format!("hold pid {pid} qp {}", data.number)));
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_stall_that_began_earlier_is_found_by_a_check_and_replays_from_its_recording() {
    with_adapter(|| {
        let job = Job::new(RdmaCore::Debian);
        control("hold all");
        let _program = job.verbs("stream");
        let (status, report) = json(qpwatch().args(["check", "-i", "2", "--json"]));
        assert_eq!((status, &report["counts"]["stuck"]), (2, &1.into()), "{report}");

        let watcher = Watcher::start("");
        let stuck = watcher.wait_for_event("stuck", 0);
        let is_recording = |file: &std::path::PathBuf| file.extension().is_some_and(|it| it == "qpw");
        let recording = wait_for("the recording", || {
            let files = std::fs::read_dir(watcher.daemon.state_dir.join("stalls")).ok()?;
            files.map(|file| file.unwrap().path()).find(is_recording)
        });
        let replayed = qpwatch().arg("replay").arg(recording).output().unwrap();
        let printed = String::from_utf8(replayed.stdout).unwrap();
        assert!(printed.contains("1 QP stuck") && printed.contains(stuck["qp_num"].as_str().unwrap()), "{printed}");
        let explained = json_lines(watcher.daemon.client("explain --json").arg(stuck["id"].as_str().unwrap()));
        assert!(explained[0]["confidence"].as_str().unwrap().ends_with("its completion queue has nothing for it"));
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_failed_qp_gives_its_error_while_its_program_waits_and_is_lost_when_that_ends() {
    with_adapter(|| {
        let (watcher, job) = (Watcher::start(""), Job::new(RdmaCore::Conda));
        let program = job.verbs("stream");
        watcher.wait_for_qp(program.pid, "active");
        control("fail all");
        let event = watcher.wait_for_event("qp-error", 0);
        assert!(event["message"].as_str().unwrap().ends_with("(retry counter exceeded)"), "{event}");
        watcher.wait_for_status("warning");
        drop(program);
        watcher.wait_for_event("lost", 0);
        assert_eq!(watcher.event_kinds(), ["qp-error", "lost"]);
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_stuck_qp_that_fails_never_recovers_and_is_no_alarm_once_its_program_goes_on_without_it() {
    with_adapter(|| {
        // A fast stream overwrites the error in their completion queue before it can be read.
        for (mode, is_error_seen) in [("trickle 2", true), ("stream 2", false)] {
            let (watcher, job) = (Watcher::start(""), Job::new(RdmaCore::Debian));
            let program = job.verbs(mode);
            let number = watcher.wait_for_qp(program.pid, "active")["qp_num"].as_str().unwrap().to_owned();
            control(&format!("hold qp {number}"));
            watcher.wait_for_event("stuck", 0);
            control(&format!("fail qp {number}"));
            watcher.wait_for_status("ok");
            assert!(!is_error_seen || watcher.events("gone").len() == 1);
            drop(program);
            watcher.wait_for_event("gone", 0);
            assert_eq!(watcher.event_kinds(), ["stuck", "gone"]);
        }
    });
}
