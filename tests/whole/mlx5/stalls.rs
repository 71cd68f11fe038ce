//! QPs that owe a completion: qpwatch's verdicts against what the adapter really holds.

use serde_json::Value;

use super::support::adapter::{Qp, control, wait_for_owing_qp, wait_until_all_is_sent, with_adapter};
use super::support::job::{Job, LONG_RETRIES, Peer, Transport};
use super::support::watcher::{DEFAULT_TIMES, TWICE_STUCK_AFTER, Watcher};
use crate::support::ucx::{Ucx, process};
use crate::support::wait_for;

#[track_caller]
fn assert_names(event: &Value, qp: &Qp, transport: Transport) {
    assert_eq!(event["qp_num"], qp.number.as_str(), "{event}");
    assert_eq!(event["pid"], qp.pid, "{event}");
    assert_eq!([&event["device"], &event["transport"], &event["job"]], ["mlx5_0", transport.name(), "77"], "{event}");
}

/// Waits until each QP that has sent is listed, with the index of the adapter's last completion.
fn wait_until_indices_agree(watcher: &Watcher, peer: &Peer) {
    wait_for("qpwatch's indices to be the adapter's", || {
        let mut used = control(&format!("list {}", peer.scope()));
        used.retain(|qp| qp.is_reliable_sender() && qp.requests > 0);
        assert!(!used.is_empty(), "nothing was sent over RC or DC");
        let listed = watcher.qps_of(peer.pid);
        let agrees = |qp: &Qp| listed.iter().any(|it| it["qp_num"] == *qp.number && it["ci"] == qp.last_completed);
        used.iter().all(agrees).then_some(())
    });
}

/// One job is idle, streams, is frozen, loses its packets and computes.
fn follow_a_job(ucx: Ucx, transport: Transport) {
    let job = Job::new(ucx, transport).env(LONG_RETRIES);
    let watcher = Watcher::start("");
    let (mut sender, mut receiver) = job.pair();

    // On RC these are not signalled, and so stay outstanding for good.
    sender.tell("send 10");
    watcher.wait_until_idle(sender.pid);
    wait_until_indices_agree(&watcher, &sender);
    watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
    assert_eq!(process(&watcher.report(), sender.pid).unwrap()["coverage"]["source"], job.source());

    sender.tell("stream");
    assert_eq!(watcher.wait_for_qp(sender.pid, "active")["transport"], transport.name());
    watcher.wait_for_job("communicating");
    watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);

    for (earlier, fault) in ["hold", "drop"].into_iter().enumerate() {
        sender.stream_into_fault(&mut receiver, &format!("{fault} {}", sender.scope()));
        let stalled = wait_for_owing_qp(&sender.scope());
        let stuck = watcher.wait_for_event("stuck", earlier);
        assert_names(&stuck, &stalled, transport);
        assert_eq!(stuck["ci"], stalled.last_completed, "{stuck}");
        watcher.wait_for_status("critical");
        control("restore all");
        assert_names(&watcher.wait_for_event("recovered", earlier), &stalled, transport);
    }

    sender.tell("wait");
    watcher.wait_until_idle(sender.pid);
    sender.tell("compute 100");
    assert_eq!(watcher.wait_for_qp(sender.pid, "unpolled")["cause"], "not-polling");
    wait_until_all_is_sent();
    watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
    sender.tell("wait");
    watcher.wait_until_idle(sender.pid);
    wait_until_indices_agree(&watcher, &sender);

    assert_eq!(watcher.event_kinds(), ["stuck", "recovered", "stuck", "recovered"]);
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn rc_of_debians_ucx_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Debian, Transport::Rc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn dc_of_debians_ucx_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Debian, Transport::Dc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn rc_of_a_recent_ucx_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Conda, Transport::Rc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn dc_of_a_recent_ucx_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Conda, Transport::Dc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn rc_through_fuse_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Assertions, Transport::Rc));
}

#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn dc_through_fuse_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| follow_a_job(Ucx::Assertions, Transport::Dc));
}

/// Only UCX from 1.14 shows UD endpoints, and those have no QP number.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn ud_is_stuck_only_while_frozen_or_dropped() {
    with_adapter(|| {
        // UCX itself resends on UD. If it backs off, it pauses for seconds after the fault has ended.
        let job = Job::new(Ucx::Conda, Transport::Ud).env(("UCX_UD_TIMER_BACKOFF", "1"));
        let watcher = Watcher::start("");
        let (mut sender, mut receiver) = job.pair();
        watcher.wait_until_idle(sender.pid);
        sender.tell("stream");
        watcher.wait_for_qp(sender.pid, "active");
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);

        for (earlier, fault) in ["hold", "drop"].into_iter().enumerate() {
            control(&format!("{fault} {}", sender.scope()));
            let stuck = watcher.wait_for_event("stuck", earlier);
            assert!(stuck["pid"] == sender.pid && stuck["transport"] == "ud", "{stuck}");
            control("restore all");
            assert_eq!(watcher.wait_for_event("recovered", earlier)["id"], stuck["id"]);
            let received = receiver.tell("status").received;
            wait_for("the stream to catch up", || (receiver.tell("status").received > received + 1000).then_some(()));
        }

        sender.tell("wait");
        watcher.wait_until_idle(sender.pid);
        watcher.assert_raises_nothing_for(TWICE_STUCK_AFTER);
        assert_eq!(watcher.event_kinds(), ["stuck", "recovered", "stuck", "recovered"]);
    });
}

/// UCX gives up after 8.6 s, before a stall is called stuck. Debian's then aborts, and a recent one lives on.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_qp_whose_default_retries_run_out_is_lost() {
    with_adapter(|| {
        let watcher = Watcher::start(DEFAULT_TIMES);
        let cases = [Ucx::Debian, Ucx::Conda].map(|ucx| [(ucx, Transport::Rc), (ucx, Transport::Dc)]);
        let mut jobs = Vec::new();
        for &(ucx, transport) in cases.as_flattened() {
            let job = Job::new(ucx, transport);
            let (mut sender, receiver) = job.pair();
            sender.tell("stream");
            watcher.wait_for_qp(sender.pid, "active");
            jobs.push((transport, sender, receiver, job));
        }

        let mut stalled = Vec::new();
        for (_, sender, receiver, _) in &mut jobs {
            sender.stream_into_fault(receiver, &format!("drop {}", receiver.scope()));
            stalled.push(wait_for_owing_qp(&sender.scope()));
        }
        for (qp, (transport, ..)) in stalled.iter().zip(&jobs) {
            let is_its = |event: &Value| event["pid"] == qp.pid;
            let lost = wait_for(&format!("{qp:?} to be lost"), || watcher.events("lost").into_iter().find(is_its));
            assert_names(&lost, qp, *transport);
        }
        assert_eq!(watcher.events("recovered"), [] as [Value; 0]);
    });
}

/// Error completions move the consumer index just as good ones do, and UCX resets a failed DCI.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_stuck_qp_that_fails_has_not_recovered() {
    with_adapter(|| {
        let watcher = Watcher::start("");
        for (ucx, transport, words) in [
            (Ucx::Debian, Transport::Dc, "peer --handle-errors"),
            (Ucx::Debian, Transport::Rc, "peer --handle-errors"),
            (Ucx::Conda, Transport::Dc, "peer"),
            (Ucx::Conda, Transport::Rc, "peer"),
        ] {
            let job = Job::new(ucx, transport);
            let (mut sender, mut receiver) = (job.start(None, words), job.start(None, words));
            sender.connect(&mut receiver);
            sender.tell("stream");
            watcher.wait_for_qp(sender.pid, "active");
            control(&format!("hold {}", sender.scope()));
            let stalled = wait_for_owing_qp(&sender.scope());
            watcher.wait_for_qp(sender.pid, "stuck");

            control(&format!("fail qp {}", stalled.number));
            wait_for("the sends to fail", || (sender.tell("status").errors > 0).then_some(()));
            control("restore all");
            let is_its_end = |event: &Value| event["qp_num"] == *stalled.number && event["event"] != "stuck";
            let end = wait_for("the stall's end", || watcher.daemon.events().into_iter().find(is_its_end));
            assert_ne!(end["event"], "recovered", "{ucx:?}: {end}, after {stalled:?}");
        }
        assert_eq!(watcher.events("recovered"), [] as [Value; 0]);
    });
}

/// Until its first completion, a QP's counters cannot show whether any send was signalled.
#[test]
#[ignore = "needs root and the UCX builds of tests/setup"]
fn a_new_qp_whose_first_sends_are_dropped_is_stuck() {
    with_adapter(|| {
        let job = Job::new(Ucx::Debian, Transport::Rc).env(LONG_RETRIES);
        let watcher = Watcher::start("");
        let (mut sender, receiver) = job.pair();
        watcher.wait_until_idle(sender.pid);
        control(&format!("drop {}", receiver.scope()));
        sender.tell("send 100");
        let stalled = wait_for_owing_qp(&sender.scope());
        assert_eq!(stalled.last_completed, u16::MAX, "it has had no completion");
        assert_names(&watcher.wait_for_event("stuck", 0), &stalled, Transport::Rc);
    });
}
