//! What must raise nothing: healthy streams, and memory that only looks like a stalled QP.

use super::programs::{Job, RdmaCore};
use crate::mlx5::support::adapter::{control, with_adapter};
use crate::mlx5::support::job::{self, Transport};
use crate::mlx5::support::watcher::{TWICE_STUCK_AFTER, Watcher};
use crate::support::ucx::{Ucx, process};
use crate::support::wait_for;

#[test]
#[ignore = "needs root and rdma-core"]
fn idle_saturated_slow_unsignalled_and_unpolled_qps_raise_nothing() {
    with_adapter(|| {
        let watcher = Watcher::start("");
        let states = [
            ("idle", "idle"),
            ("stream", "active"),
            ("slow", "active"),
            ("unsignalled", "idle"),
            ("unpolled", "unpolled"),
        ];
        for job in [RdmaCore::Debian, RdmaCore::Conda].map(Job::new) {
            let programs = states.map(|(mode, _)| job.verbs(mode));
            programs.iter().zip(states).for_each(|(program, (_, state))| _ = watcher.wait_for_qp(program.pid, state));
            watcher.assert_raises_nothing_for(2 * TWICE_STUCK_AFTER);
        }
        assert_eq!(watcher.event_kinds(), [""; 0]);
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn twenty_thousand_freed_qps_and_copies_of_them_are_never_reported() {
    with_adapter(|| {
        let (watcher, job) = (Watcher::start("cpu_budget = 100\ninterval = 0.05"), Job::new(RdmaCore::Debian));
        let mut program = job.verbs("teardowns");
        wait_for("a short-lived QP to be read", || (watcher.qps_of(program.pid).len() == 2).then_some(()));
        program.wait_until_ready();
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
        assert_eq!((watcher.qps_of(program.pid).len(), watcher.event_kinds()), (1, Vec::new()));
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_forks_copy_of_a_waiting_qp_is_not_its_own() {
    with_adapter(|| {
        control("hold all");
        let job = Job::new(RdmaCore::Debian);
        let child = job.verbs("forked");
        control("restore all");
        let watcher = Watcher::start("");
        watcher.wait_until_idle(child.pid);
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
        assert_eq!((watcher.qps_of(child.pid).len(), watcher.list("qps").len()), (1, 2));
    });
}

#[test]
#[ignore = "needs root and rdma-core"]
fn a_process_whose_memory_is_not_read_is_no_ucx_with_the_reason_and_gets_no_verdict() {
    with_adapter(|| {
        control("hold all");
        for (settings, mode, reason) in
            [("", "closed", "its memory is closed"), ("direct = false", "idle", "`[watch] direct` is off")]
        {
            let program = Job::new(RdmaCore::Debian).verbs(mode);
            let watcher = Watcher::start(settings);
            wait_for("the reason", || {
                let report = watcher.report();
                let found = process(&report, program.pid)?;
                (found["visibility"] == "no-ucx" && found["reason"].as_str()?.contains(reason)).then_some(())
            });
            watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
            assert_eq!((watcher.list("qps").len(), &watcher.report()["complete"]), (0, &false.into()));
        }
    });
}

#[test]
#[ignore = "needs root, UCX and NCCL"]
fn the_qps_of_ucx_in_a_process_with_nccl_are_reported_once_and_by_their_own_counters() {
    with_adapter(|| {
        let watcher = Watcher::start("");
        let nccl = crate::support::ucx::cache().join("nccl/nvidia/nccl/lib/libnccl.so.2");
        let preloads = format!("{}:{}", crate::mlx5::support::adapter::SHIM, nccl.display());
        for (selection, transport) in [("rc_mlx5,ud_mlx5", "rc_mlx5"), ("rc_verbs,ud_verbs", "rc_verbs")] {
            let job =
                job::Job::new(Ucx::Debian, Transport::Rc).env(("LD_PRELOAD", &preloads)).env(("UCX_TLS", selection));
            let (mut sender, _receiver) = job.pair();
            sender.tell("stream");
            assert_eq!(watcher.wait_for_qp(sender.pid, "active")["transport"], transport);
            watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
            let report = watcher.report();
            assert_eq!(process(&report, sender.pid).unwrap()["coverage"]["unlisted"], serde_json::json!([]));
            assert!(watcher.list("qps").iter().all(|qp| qp["transport"] != "verbs"), "{report}");
        }
    });
}
