//! Ranks that are not a plain running process.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::support::adapter::{control, wait_for_owing_qp, with_adapter};
use super::support::job::{Job, Transport};
use super::support::watcher::{TWICE_STUCK_AFTER, Watcher};
use crate::support::ucx::{Ucx, process};
use crate::support::wait_for;

/// UCX starts no thread in the child of a process that already had one, and so the child gets no bridge.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_forked_child_that_opened_the_device_itself_is_not_overlooked() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Rc);
        let watcher = Watcher::start("");
        let (mut sender, mut receiver) = job.pair();
        let parent = sender.pid;
        sender.tell("fork");
        assert_ne!(sender.pid, parent);
        sender.connect(&mut receiver);
        wait_for("the child's QPs, or else a report that is not complete without them", || {
            let report = watcher.report();
            let child = process(&report, sender.pid).filter(|child| child["devices"][0] == "mlx5_0")?;
            (child["counts"]["idle"] == 1 || child["visibility"] == "no-vfs" && report["complete"] == false)
                .then_some(())
        });
    });
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn the_keepalive_dci_that_debians_ucx_does_not_publish_is_mentioned() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Dc).env(("UCX_KEEPALIVE_INTERVAL", "1s"));
        let watcher = Watcher::start("");
        let [mut sender, mut receiver] = [(); 2].map(|()| job.start(None, "peer --handle-errors"));
        sender.connect(&mut receiver);
        watcher.wait_until_idle(sender.pid);

        let listed = watcher.qps_of(sender.pid);
        wait_for("a DCI that sends and is not listed", || {
            let mut dcis = control(&format!("list {}", sender.scope())).into_iter().filter(|qp| qp.transport == "dci");
            dcis.find(|dci| dci.requests > 0 && listed.iter().all(|qp| qp["qp_num"] != *dci.number))
        });
        let report = watcher.report();
        let unlisted = &process(&report, sender.pid).unwrap()["coverage"]["unlisted"];
        assert!(unlisted.to_string().contains("keepalives"), "{unlisted}");
    });
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_rank_whose_main_thread_has_exited_is_watched() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Rc);
        let (mut sender, _receiver) = job.pair();
        sender.tell("exit-main\nstream");
        let watcher = Watcher::start("");
        watcher.wait_for_qp(sender.pid, "active");
        control(&format!("hold {}", sender.scope()));
        let stalled = wait_for_owing_qp(&sender.scope());
        let stuck = watcher.wait_for_event("stuck", 0);
        assert!(stuck["pid"] == sender.pid && stuck["qp_num"] == *stalled.number, "{stuck}");
    });
}

/// As when a virtual machine is paused.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn time_in_which_the_daemon_and_the_job_were_both_stopped_does_not_count() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Dc);
        let watcher = Watcher::start("stuck_after = 8\nquiet_after = 8");
        let (mut sender, receiver) = job.pair();
        sender.tell("stream");
        watcher.wait_for_qp(sender.pid, "active");
        control(&format!("hold {}", sender.scope()));
        watcher.wait_for_qp(sender.pid, "suspect");
        watcher.wait_for_job("waiting");

        let signal_groups = |leaders: [u32; 3], signal| {
            for leader in leaders {
                kill_process_group(Pid::from_raw(leader as i32).unwrap(), signal).unwrap();
            }
        };
        signal_groups([watcher.daemon.pid(), sender.pid, receiver.pid], Signal::STOP);
        std::thread::sleep(Duration::from_secs(10));
        signal_groups([receiver.pid, sender.pid, watcher.daemon.pid()], Signal::CONT);

        // The daemon gets a few looks at the stall before it ends.
        std::thread::sleep(Duration::from_secs(1));
        control("restore all");
        watcher.wait_for_qp(sender.pid, "active");
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER / 2);
        assert_eq!(watcher.event_kinds(), [""; 0]);
    });
}
