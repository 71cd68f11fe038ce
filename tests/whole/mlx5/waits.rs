//! Senders that wait although the network is sound: for a receiver, or for their own program.

use rustix::process::Signal;

use super::support::adapter::{control, wait_until_all_is_sent, with_adapter};
use super::support::job::{Job, Transport};
use super::support::watcher::{TWICE_STUCK_AFTER, Watcher};
use crate::support::ucx::Ucx;
use crate::support::{signal, wait_for};

/// The sender runs out of flow-control credits, with nothing in any send queue.
fn stop_the_receiver(ucx: Ucx, transport: Transport) {
    let job = Job::new(ucx, transport);
    // Longer than the 5 s after which each DC endpoint asks for credits again.
    let watcher = Watcher::start("quiet_after = 7");
    let (mut sender, mut receiver) = job.pair();
    for _ in 0..3 {
        sender.connect(&mut receiver);
    }
    sender.tell("stream");
    watcher.wait_for_job("communicating");
    watcher.wait_for_qp(sender.pid, "active");

    signal(receiver.pid, Signal::STOP);
    assert_eq!(watcher.wait_for_event("quiet", 0)["job"], "77");
    watcher.wait_for_job("waiting");
    assert!(sender.tell("status").pending_sends > 0);
    wait_until_all_is_sent();
    assert_eq!(watcher.wait_for_event("unresponsive", 0)["pid"], receiver.pid);
    assert_eq!(watcher.wait_for_event("hung", 0)["certain"], false);

    signal(receiver.pid, Signal::CONT);
    watcher.wait_for_event("resumed", 0);
    watcher.wait_for_event("responsive", 0);
    let mut kinds = watcher.event_kinds();
    kinds.sort();
    assert_eq!(kinds, ["hung", "quiet", "responsive", "resumed", "unresponsive"]);
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_job_whose_rc_receiver_is_stopped_becomes_quiet() {
    with_adapter(|| stop_the_receiver(Ucx::Debian, Transport::Rc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_job_whose_dc_receiver_is_stopped_becomes_quiet_on_debians_ucx() {
    with_adapter(|| stop_the_receiver(Ucx::Debian, Transport::Dc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_job_whose_dc_receiver_is_stopped_becomes_quiet_on_a_recent_ucx() {
    with_adapter(|| stop_the_receiver(Ucx::Conda, Transport::Dc));
}

/// Each endpoint has 512 credits, and the receiver has 4,095 buffers for them all.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_receiver_that_is_out_of_buffers_is_a_warning_until_quiet_after() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Rc);
        let watcher = Watcher::start("quiet_after = 10");
        let (mut sender, mut receiver) = job.pair();
        for _ in 0..23 {
            sender.connect(&mut receiver);
        }
        sender.tell("send 100");
        wait_for("the first messages", || (receiver.tell("status").received == 24 * 101).then_some(()));
        watcher.wait_until_idle(sender.pid);

        receiver.tell("compute 0");
        sender.tell("send 400");
        let first = wait_for("an event", || watcher.daemon.events().into_iter().next());
        assert_eq!([&first["event"], &first["cause"]], ["unconfirmed", "receiver-not-ready"], "{first}");
        let named = &control(&format!("list qp {}", first["qp_num"].as_str().unwrap()))[0];
        assert_eq!(named.wait, "no-receive");

        let stuck = watcher.wait_for_event("stuck", 0);
        assert!(stuck["stalled_s"].as_f64().unwrap() >= 10.0 && stuck["cause"] == "receiver-not-ready", "{stuck}");
        receiver.tell("wait");
        watcher.wait_for_event("recovered", 0);
    });
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_completion_left_on_a_worker_that_is_not_polled_is_never_stuck() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Dc);
        let watcher = Watcher::start("");
        let (mut sender, _receiver) = job.pair();
        sender.tell("worker 1\nworker 0");
        watcher.wait_until_idle(sender.pid);

        sender.tell("send 10\nworker 1");
        let first = wait_for("an event", || watcher.daemon.events().into_iter().next());
        wait_until_all_is_sent();
        assert!(first["event"] == "unconfirmed" && first["pid"] == sender.pid, "{first}");
        std::thread::sleep(TWICE_STUCK_AFTER);
        assert_eq!(watcher.report()["status"], "warning");

        sender.tell("worker 0\nstream");
        watcher.wait_for_event("recovered", 0);
        assert_eq!(watcher.event_kinds(), ["unconfirmed", "recovered"]);
    });
}
