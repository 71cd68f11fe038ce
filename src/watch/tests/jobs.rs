//! A job's state, and when its silence is worth a warning.

use fake_vfs::{SendQueue, Transport};

use super::rig::{Rig, kernel_qp, port};
use crate::config::WatchSettings;
use crate::watch::Order;
use model::evidence::{Access, Evidence, Facts, ProcId};
use model::report::EventKind::{self, QpError, Quiet, Resumed};
use model::report::{Activity, JobState, KernelQp, Scope, Status};
use model::units::{Pid, Span};

fn settings() -> WatchSettings {
    WatchSettings { quiet_after: Span::secs(60), gpu_quiet_after: Span::secs(200), ..WatchSettings::default() }
}

/// A job that has just communicated.
fn job(settings: WatchSettings, transport: Transport) -> Rig {
    let mut rig = Rig::with(settings).real();
    rig.add(1, transport);
    rig.run_with(5.0, |rig| rig.exchange(0));
    assert_eq!((state(&rig), rig.report().processes[0].activity), (JobState::Communicating, None));
    rig
}

fn without_ucx() -> Rig {
    let mut rig = Rig::with(settings()).real();
    rig.update(|facts| (facts.ucx, facts.access) = (false, Access::Nothing));
    rig
}

fn state(rig: &Rig) -> JobState {
    rig.report().jobs[0].state
}

fn job_events(rig: &Rig) -> Vec<EventKind> {
    rig.kinds().into_iter().filter(|kind| matches!(kind, Quiet | Resumed)).collect()
}

#[test]
fn a_job_that_only_waits_is_quiet_despite_its_keepalives() {
    for transport in [Transport::RcMlx5, Transport::RcVerbs, Transport::Ud] {
        let mut rig = job(settings(), transport);
        let keepalive = |rig: &mut Rig| {
            _ = rig.now.0.is_multiple_of(20_000) && rig.change(0, |queue| (queue.keepalive(), queue.drain()).0)
        };
        rig.run_with(58.0, keepalive);
        assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Waiting), "{transport:?}");
        rig.run_with(1500.0, keepalive);
        assert_eq!((rig.kinds(), rig.report().status), (vec![Quiet], Status::Warning), "{transport:?}");
        rig.run_with(3.0, |rig| rig.exchange(0));
        assert_eq!((rig.kinds(), rig.report().status), (vec![Quiet, Resumed], Status::Ok), "{transport:?}");
    }
}

#[test]
fn a_job_is_not_quiet_by_an_activity_that_was_read_early_in_its_silence() {
    let mut rig = job(settings(), Transport::RcMlx5);
    rig.run(20.0);
    rig.activity = Activity::Computing;
    // An overloaded node carries out no reading.
    for _ in 0..60 {
        rig.now = rig.now + Span::secs(1).0;
        rig.tell(Evidence::Tick);
    }
    rig.run(5.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Working));
}

#[test]
fn a_job_that_hangs_after_working_is_found_however_much_a_reading_costs() {
    let mut rig = job(settings(), Transport::RcMlx5);
    (rig.activity, rig.activity_cost) = (Activity::Computing, Span::secs(2).0);
    rig.run(20.0);
    rig.activity = Activity::Polling;
    rig.run(130.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn a_pause_that_it_came_back_from_doubles_the_patience() {
    let mut rig = job(settings(), Transport::RcMlx5);
    rig.run(50.0);
    rig.run_with(2.0, |rig| rig.exchange(0));
    rig.run(95.0);
    assert_eq!(rig.kinds(), []);
    rig.run(15.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn work_is_no_pause_and_a_long_pause_is_capped_and_then_forgotten() {
    let quiet_events_after = |pause: f64, activity, traffic_since: f64, silence: f64| {
        let mut rig = job(settings(), Transport::RcMlx5);
        rig.activity = activity;
        rig.run(pause);
        rig.activity = Activity::Polling;
        rig.run_with(traffic_since, |rig| rig.exchange(0));
        rig.events.clear();
        rig.run(silence);
        rig.kinds()
    };
    assert_eq!(quiet_events_after(900.0, Activity::Computing, 3.0, 70.0), [Quiet]);
    assert_eq!(quiet_events_after(900.0, Activity::Polling, 3.0, 250.0), [Quiet]);
    assert_eq!(quiet_events_after(900.0, Activity::Polling, 730.0, 70.0), [Quiet]);
}

#[test]
fn a_job_that_fell_silent_before_the_daemon_started_is_quiet() {
    let mut rig = Rig::with(settings()).real();
    rig.add(1, Transport::RcMlx5);
    rig.run(70.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn work_suspension_and_services_are_never_quiet() {
    for activity in [Activity::Computing, Activity::Io] {
        let mut rig = job(settings(), Transport::RcMlx5);
        rig.activity = activity;
        rig.run(400.0);
        assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Working));
    }
    let mut rig = job(settings(), Transport::RcMlx5);
    rig.update(|facts| facts.stopped = true);
    rig.run(400.0);
    assert_eq!(state(&rig), JobState::Suspended);
    rig.update(|facts| facts.stopped = false);
    rig.run(50.0);
    assert_eq!(job_events(&rig), []);

    let mut rig = job(WatchSettings { never_quiet: vec!["lm?".into()], ..settings() }, Transport::RcMlx5);
    rig.run(400.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Waiting));
}

#[test]
fn a_job_suspended_whole_raises_nothing_but_a_rank_left_stopped_does() {
    let mut rig = job(settings(), Transport::RcMlx5);
    let other = Facts { pid: Pid(43), access: Access::Nothing, ..rig.facts.clone() };
    rig.tell(Evidence::Found(ProcId(2), Facts { stopped: true, ..other.clone() }));
    rig.update(|facts| facts.stopped = true);
    rig.run(400.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Suspended));
    rig.tell(Evidence::Found(ProcId(2), other));
    rig.run(3.0);
    assert_eq!(rig.kinds(), [EventKind::Unresponsive]);
}

#[test]
fn a_job_that_never_communicated_is_not_quiet() {
    let mut rig = Rig::with(settings()).real();
    rig.world().add(1, SendQueue::new(Transport::RcMlx5, 0));
    rig.run(400.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Waiting));
}

#[test]
fn a_rank_in_a_gpu_runtime_gets_longer() {
    let mut rig = job(settings(), Transport::RcMlx5);
    rig.activity = Activity::Gpu;
    rig.run(190.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Waiting));
    rig.run(20.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn without_ucx_the_kernels_sequence_numbers_show_traffic_and_errors() {
    let mut rig = without_ucx();
    rig.run_with(100.0, |rig| rig.kernel = vec![kernel_qp(9, "RTS", rig.now.0 as u32)]);
    assert_eq!((state(&rig), rig.report().processes[0].kernel_qps.len()), (JobState::Communicating, 1));
    rig.run(75.0);
    assert_eq!(rig.kinds(), [Quiet]);
    rig.kernel[0].state = "ERR".into();
    rig.run(60.0);
    assert_eq!(rig.kinds(), [Quiet, QpError]);
    rig.kernel.push(kernel_qp(10, "RTS", 0));
    rig.run_with(30.0, |rig| rig.kernel[1].sq_psn = Some(rig.now.0 as u32));
    assert_eq!(rig.report().status, Status::Ok);
}

#[test]
fn a_port_speaks_for_a_job_only_while_no_other_uses_it() {
    let mut rig = without_ucx();
    rig.run_with(100.0, sending(2000));
    assert_eq!(state(&rig), JobState::Communicating);
    let mut other = Facts { pid: Pid(43), ..rig.facts.clone() };
    other.owner.uid += 1;
    rig.tell(Evidence::Found(ProcId(2), other));
    rig.run_with(200.0, sending(2000));
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Unknown));
    rig.run(80.0);
    assert_eq!((rig.kinds(), rig.events[0].uid()), (vec![Quiet], Some(1001)));
}

#[test]
fn a_ud_qp_alone_in_the_kernels_view_leaves_the_port_to_show_the_traffic() {
    let mut rig = Rig::with(settings()).real();
    rig.update(|facts| facts.access = Access::Nothing);
    rig.kernel = vec![KernelQp { kind: "UD".into(), ..kernel_qp(9, "RTS", 0) }];
    rig.run(30.0);
    rig.run_with(200.0, |rig| {
        let packets = (rig.now.0 - 30_000) * 5;
        rig.ports = port("active", &[("port_xmit_packets", packets + 1), ("port_rcv_packets", 1)]);
    });
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Communicating));
    rig.run(80.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn dc_sends_that_cannot_be_told_from_requests_for_credits_leave_the_job_unknown() {
    let mut rig = job(settings(), Transport::DcMlx5);
    rig.run_with(70.0, |rig| {
        if rig.now.0.is_multiple_of(5000) {
            rig.exchange(0);
        }
    });
    assert_eq!((rig.kinds(), state(&rig), rig.report().complete), (vec![], JobState::Unknown, false));
    rig.run_with(3.0, |rig| rig.exchange(0));
    assert_eq!(state(&rig), JobState::Communicating);
}

fn sending(packets_a_second: u64) -> impl Fn(&mut Rig) {
    move |rig| {
        rig.ports =
            port("active", &[("port_xmit_packets", rig.now.0 * packets_a_second / 1000 + 1), ("port_rcv_packets", 1)])
    }
}

#[test]
fn a_trickle_on_its_port_leaves_a_job_unknown_and_the_report_incomplete() {
    let mut rig = without_ucx();
    rig.run_with(30.0, sending(50));
    let asked = rig.watch.report(rig.now, &Scope { uid: None, job: Some("9912".into()) }, false);
    assert_eq!((state(&rig), rig.report().status, asked.status), (JobState::Unknown, Status::Ok, Status::Unknown));
    rig.run(200.0);
    assert_eq!(rig.kinds(), []);
}

#[test]
fn a_burst_on_its_port_does_not_make_a_job_with_idle_queues_one_that_has_communicated() {
    let mut rig = Rig::with(settings()).real();
    rig.world().add(1, SendQueue::new(Transport::RcMlx5, 0));
    rig.run_with(30.0, sending(50_000));
    rig.run(200.0);
    assert_eq!(rig.kinds(), []);
}

#[test]
fn an_adapter_that_falls_silent_does_not_keep_its_job_communicating() {
    let mut rig = job(settings(), Transport::RcMlx5);
    rig.run_with(20.0, sending(50_000));
    rig.ports[0].silent = true;
    rig.run(100.0);
    assert_eq!(job_events(&rig), [Quiet]);
}

#[test]
fn a_kernel_that_fails_to_answer_is_left_alone_and_shows_no_silence() {
    let mut rig = without_ucx();
    rig.run_with(100.0, |rig| rig.kernel = vec![kernel_qp(9, "RTS", rig.now.0 as u32)]);
    rig.tell(Evidence::KernelSilent("mlx5_0".into()));
    rig.orders.clear();
    rig.run(200.0);
    assert_eq!((rig.kinds(), state(&rig)), (vec![], JobState::Unknown));
    assert!(!rig.orders.iter().any(|order| matches!(order, Order::DeviceQps(_))));
}
