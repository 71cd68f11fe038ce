//! Waits that a port's retries explain, or are the only sign of.

use fake_vfs::{SendQueue, Transport};

use super::rig::{ID, Rig, port};
use crate::config::WatchSettings;
use model::evidence::{Access, Evidence, Facts, ProcId};
use model::report::EventKind::{Lost, Quiet, Recovered, Stuck, Unconfirmed};
use model::report::{Activity, Cause, QpState, Status};
use model::units::{Pid, Span, Time};

const DEFAULT_TIMEOUT_MS: u64 = 1070;
const LONG_TIMEOUT_MS: u64 = 4300;

fn set_port(rig: &mut Rig, retries: u64, received: u64) {
    rig.ports = port("active", &[("local_ack_timeout_err", retries), ("port_rcv_packets", received)]);
}

/// A job with an old QP and one in use, which has just made an unsignalled send.
fn exchanging(seconds: f64) -> Rig {
    let mut rig = Rig::with(WatchSettings::default()).real();
    for at in [0, 1] {
        rig.add(1, Transport::RcMlx5);
        rig.change(at, |queue| queue.post(1, false));
    }
    set_port(&mut rig, 0, 1);
    rig.run_with(seconds, |rig| rig.exchange(1));
    rig.change(1, |queue| queue.post(1, false));
    rig
}

fn retry_for(rig: &mut Rig, seconds: f64, timeout_ms: u64) {
    let start = rig.now;
    rig.run_with(seconds, |rig| set_port(rig, (rig.now.0 - start.0) / timeout_ms, 1));
}

#[test]
fn a_lost_unsignalled_send_warns_on_time_names_its_qp_and_never_becomes_stuck() {
    for phase in 0..5 {
        let mut rig = exchanging(20.0 + f64::from(phase));
        retry_for(&mut rig, 34.0, LONG_TIMEOUT_MS);
        let (event, report) = (&rig.events[0], rig.report());
        assert_eq!((rig.kinds(), event.qp_num.unwrap().0), (vec![Unconfirmed], 0x101));
        assert!(event.time.as_second() <= 20 + i64::from(phase) + 12, "{phase}: {}", event.time);
        assert_eq!((event.cause, report.status), (Some(Cause::Retransmitting), Status::Warning));

        rig.run_with(3.0, |rig| rig.exchange(1));
        assert_eq!((rig.kinds(), rig.report().status), (vec![Unconfirmed, Recovered], Status::Ok));
    }
}

#[test]
fn a_job_that_dies_of_its_default_retries_leaves_lost() {
    for phase in 0..10 {
        let mut rig = exchanging(20.0 + f64::from(phase) / 2.0);
        retry_for(&mut rig, 8.6, DEFAULT_TIMEOUT_MS);
        rig.tell(Evidence::Left(ID));
        assert_eq!(rig.kinds(), [Lost], "phase {phase}");
        assert_eq!((rig.events[0].qp_num.unwrap().0, rig.events[0].cause), (0x101, Some(Cause::Retransmitting)));
    }
}

#[test]
fn retries_that_stop_or_that_a_stream_or_a_real_stall_explains_raise_nothing_more() {
    let mut healed = exchanging(20.0);
    retry_for(&mut healed, 3.5, DEFAULT_TIMEOUT_MS);
    healed.run(60.0);
    assert_eq!((healed.kinds(), healed.state(1)), (vec![], QpState::Idle));

    let mut lossy = exchanging(20.0);
    lossy.run_with(60.0, |rig| set_port(rig, rig.now.0 / 100, rig.now.0 * 100));
    assert_eq!(lossy.kinds(), []);

    let mut stalled = exchanging(20.0);
    stalled.change(0, |queue| queue.post(1, true));
    retry_for(&mut stalled, 30.0, LONG_TIMEOUT_MS);
    assert_eq!((stalled.kinds(), stalled.state(1)), (vec![Stuck], QpState::Idle));
}

#[test]
fn a_job_that_computes_or_whose_neighbour_was_already_retrying_is_not_blamed() {
    let mut computing = exchanging(20.0);
    computing.activity = Activity::Computing;
    retry_for(&mut computing, 30.0, LONG_TIMEOUT_MS);
    computing.tell(Evidence::Left(ID));
    assert_eq!(computing.kinds(), []);

    let mut rig = exchanging(1.0);
    let mut neighbour = Facts { pid: Pid(43), access: Access::Nothing, ..rig.facts.clone() };
    neighbour.owner.uid += 1;
    rig.tell(Evidence::Found(ProcId(2), neighbour));
    rig.run_with(90.0, |rig| {
        set_port(rig, rig.now.0 / 1000, 1);
        if rig.now < Time(30_000) {
            rig.exchange(1);
            rig.change(1, |queue| queue.post(1, false));
        }
    });
    assert_eq!(rig.kinds(), []);
}

#[test]
fn a_presumed_qp_that_fails_is_lost_and_has_not_recovered() {
    let mut rig = exchanging(20.0);
    retry_for(&mut rig, 34.0, LONG_TIMEOUT_MS);
    rig.change(1, SendQueue::fail);
    rig.run(2.5);
    rig.tell(Evidence::Left(ID));
    assert_eq!(rig.kinds(), [Unconfirmed, Lost]);
}

#[test]
fn a_receiver_without_buffers_is_a_warning_until_quiet_after_however_busy_the_port() {
    for packets_a_ms in [0, 1000] {
        let mut rig = Rig::with(WatchSettings { quiet_after: Span::secs(100), ..WatchSettings::default() }).real();
        rig.add_stalled(Transport::RcMlx5);
        let refusing = |rig: &mut Rig| {
            let counters = [("rnr_nak_retry_err", rig.now.0), ("port_rcv_packets", rig.now.0 * packets_a_ms)];
            rig.ports = port("active", &counters);
        };
        rig.run_with(95.0, refusing);
        assert_eq!((rig.kinds(), rig.events[0].cause), (vec![Unconfirmed], Some(Cause::ReceiverNotReady)));
        assert_eq!((rig.report().status, rig.report().complete), (Status::Warning, true));
        rig.run_with(15.0, refusing);
        let kinds = rig.kinds().into_iter().filter(|kind| *kind != Quiet);
        assert_eq!(kinds.collect::<Vec<_>>(), [Unconfirmed, Stuck]);
    }
}
