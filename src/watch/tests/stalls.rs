//! One stall, from its first sample to its last event.

use fake_vfs::{SendQueue, Transport};

use super::rig::{ID, Rig, kernel_qp, port};
use crate::config::WatchSettings;
use model::evidence::{Access, Evidence};
use model::observation::Trouble;
use model::report::EventKind::*;
use model::report::{self, Activity, Cause, QpState, Scope, Status, TreeAccess, Visibility};
use model::units::Span;

fn stalled(transport: Transport) -> Rig {
    let mut rig = Rig::new();
    rig.add_stalled(transport);
    rig
}

fn set_file(rig: &mut Rig, name: &str, content: Option<&str>) {
    let mut world = rig.world();
    let path = format!("{}/{name}", world.queues[0].dir);
    match content {
        Some(content) => world.files.insert(path, content.into()),
        None => world.files.remove(&path),
    };
}

#[test]
fn an_hour_of_keepalives_gives_one_stuck_event_and_an_exit_one_gone() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.run(9.9);
    assert_eq!((rig.state(0), rig.report().status), (QpState::Suspect, Status::Ok));
    rig.run_with(3600.0, |rig| _ = rig.now.0.is_multiple_of(20_000) && rig.change(0, SendQueue::keepalive));
    assert_eq!((rig.events[0].time.as_second(), rig.report().status), (10, Status::Critical));
    rig.tell(Evidence::Left(ID));
    assert_eq!((rig.kinds(), &rig.events[0].id), (vec![Stuck, Quiet, Gone], &rig.events[2].id));
}

#[test]
fn one_torn_or_unreadable_sample_does_not_end_a_stall() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.run(12.0);
    for (file, content) in [("prev_sw_pi", "1001\n"), ("available", "10"), ("available", "junk\n")] {
        set_file(&mut rig, file, Some(content));
        rig.run(0.05);
        set_file(&mut rig, file, None);
        rig.run(14.95);
        assert_eq!((rig.kinds(), rig.state(0)), (vec![Stuck], QpState::Stuck), "{file}");
    }
}

#[test]
fn a_new_qp_at_a_stuck_ones_address_is_no_recovery() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.run(12.0);
    rig.change(0, SendQueue::drain);
    rig.world().queues[0].number = 0x999;
    rig.run(3.0);
    let qp = rig.report().qps.remove(0);
    assert_eq!((rig.kinds(), qp.qp_num.unwrap().0, qp.state), (vec![Stuck, Gone], 0x999, QpState::Idle));
    assert_ne!(Some(qp.id), rig.events[0].id);
}

#[test]
fn only_seconds_of_suspicion_leave_a_trace_of_an_exit() {
    for (activity, seconds, events) in [
        (Activity::Polling, 8.6, vec![Lost]),
        (Activity::Polling, 1.5, vec![]),
        (Activity::Computing, 8.6, vec![]),
        (Activity::Unknown, 8.6, vec![]),
    ] {
        let mut rig = stalled(Transport::RcMlx5).real();
        rig.activity = activity;
        rig.run(seconds);
        rig.tell(Evidence::Left(ID));
        assert_eq!(rig.kinds(), events, "{activity} for {seconds} s");
    }
}

#[test]
fn time_spent_unpolled_does_not_count() {
    let mut rig = stalled(Transport::RcMlx5).real();
    rig.activity = Activity::Computing;
    rig.run(100.0);
    let report = rig.report();
    assert_eq!(
        (report.qps[0].state, report.qps[0].cause, report.status),
        (QpState::Unpolled, Some(Cause::NotPolling), Status::Ok)
    );
    rig.activity = Activity::Polling;
    rig.run(9.0);
    assert_eq!(rig.kinds(), []);
    rig.run(5.0);
    assert_eq!(rig.kinds(), [Stuck]);
}

#[test]
fn a_stop_during_a_compute_phase_is_excused_only_once() {
    let mut rig = stalled(Transport::RcMlx5).real();
    rig.activity = Activity::Computing;
    rig.run(5.0);
    rig.update(|facts| facts.stopped = true);
    rig.run(100.0);
    rig.update(|facts| facts.stopped = false);
    rig.activity = Activity::Polling;
    rig.run(14.0);
    assert_eq!(rig.kinds(), [Unresponsive, Responsive, Stuck]);
}

#[test]
fn a_stall_in_a_mount_whose_process_is_not_found_is_unconfirmed() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.update(|facts| (facts.alive, facts.ucx) = (false, true));
    rig.run(12.0);
    assert_eq!(rig.kinds(), [Unconfirmed]);
}

#[test]
fn a_stuck_qp_that_turns_unreadable_is_not_read_more_for_it() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.run(12.0);
    set_file(&mut rig, "prev_sw_pi", Some("1001\n"));
    rig.run(0.05);
    set_file(&mut rig, "available", Some("junk\n"));
    rig.world().listings = 0;
    rig.run(20.0);
    assert!(rig.world().listings < 15, "{}", rig.world().listings);
}

#[test]
fn a_bridge_that_hung_up_is_tried_again() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.update(|facts| facts.access = Access::Tree { source: TreeAccess::Bridge, path: "bridge:42".into(), mount: 0 });
    rig.fail(Trouble::Disconnected);
    rig.run(12.0);
    assert_eq!(rig.kinds(), [Stuck]);
}

#[test]
fn a_site_can_have_a_long_unpolled_wait_warn() {
    let mut rig =
        Rig::with(WatchSettings { unpolled_warn_after: Some(Span::secs(60)), ..WatchSettings::default() }).real();
    rig.add_stalled(Transport::RcMlx5);
    rig.activity = Activity::Sleeping;
    rig.run(59.0);
    assert_eq!(rig.report().status, Status::Ok);
    rig.run(10.0);
    assert_eq!((rig.kinds(), rig.report().status), (vec![Unpolled], Status::Warning));
}

#[test]
fn with_no_activity_a_stall_is_unconfirmed_until_its_port_goes_down() {
    let mut rig = stalled(Transport::RcMlx5).real();
    (rig.activity, rig.ports) = (Activity::Unknown, port("active", &[]));
    rig.run(30.0);
    let report = rig.report();
    assert_eq!(
        (rig.kinds(), report.qps[0].state, report.status, report.complete),
        (vec![Unconfirmed], QpState::Suspect, Status::Warning, false)
    );
    assert!(report::legacy::line(&report.qps[0], false).unwrap().contains(" - stuck (path="));
    rig.ports = port("down", &[]);
    rig.run(8.0);
    assert_eq!((rig.kinds(), rig.events[2].cause), (vec![Unconfirmed, PortDown, Stuck], Some(Cause::LinkDown)));
    assert_eq!(rig.events[1].processes[0].rank, Some(3));
}

#[test]
fn polling_confirms_only_the_worker_that_can_be_the_one_polled() {
    for (neighbour, activity, event) in
        [(2, Activity::Polling, Unconfirmed), (1, Activity::Unknown, Stuck), (1, Activity::Polling, Stuck)]
    {
        let mut rig = stalled(Transport::RcMlx5).real();
        rig.activity = activity;
        let busy = rig.add(neighbour, Transport::RcMlx5);
        rig.run_with(20.0, |rig| rig.exchange(busy));
        assert_eq!(rig.kinds(), [event], "worker {neighbour}, {activity}");
    }
}

#[test]
fn polling_alone_confirms_nothing_beside_a_worker_that_is_idle_or_has_no_queues() {
    for has_queues in [true, false] {
        let mut rig = stalled(Transport::RcMlx5).real();
        match has_queues {
            true => _ = rig.add(2, Transport::RcMlx5),
            false => _ = rig.world().files.insert("uct/worker/0x2/iface/0x9/attribute".into(), "1\n".into()),
        }
        rig.run(60.0);
        assert_eq!((rig.kinds(), rig.report().status), (vec![Unconfirmed], Status::Warning), "{has_queues}");
    }
}

#[test]
fn a_qp_that_fails_has_not_recovered() {
    for transport in [Transport::RcMlx5, Transport::RcVerbs, Transport::Ud] {
        let mut rig = stalled(transport);
        rig.run(13.0);
        rig.change(0, SendQueue::fail);
        rig.run(60.0);
        assert_eq!((rig.kinds(), rig.state(0)), (vec![Stuck], QpState::Unknown), "{transport:?}");
        rig.tell(Evidence::Left(ID));
        assert_eq!(rig.kinds(), [Stuck, Gone], "{transport:?}");
    }
}

#[test]
fn a_stall_that_drains_has_recovered_once_new_work_completes() {
    for transport in [Transport::RcMlx5, Transport::DcMlx5, Transport::RcVerbs, Transport::Ud] {
        let mut rig = stalled(transport);
        rig.run(13.0);
        rig.change(0, SendQueue::drain);
        rig.run(30.0);
        assert_eq!((rig.kinds(), rig.report().status), (vec![Stuck], Status::Ok), "{transport:?}");
        rig.run_with(3.0, |rig| rig.exchange(0));
        assert_eq!((rig.kinds(), rig.state(0)), (vec![Stuck, Recovered], QpState::Active), "{transport:?}");
    }
}

#[test]
fn a_dci_that_is_reset_has_failed() {
    for (seconds, events) in [(8.6, vec![Lost]), (13.0, vec![Stuck, Gone])] {
        let mut rig = stalled(Transport::DcMlx5).real();
        rig.run(seconds);
        rig.change(0, SendQueue::fail);
        rig.run(5.0);
        assert_eq!((rig.kinds(), rig.state(0)), (events, QpState::Idle));
    }
}

#[test]
fn a_young_qp_that_was_seen_to_signal_is_stuck_and_one_that_was_not_is_undecided() {
    for direct in [true, false] {
        for (early_sends, later_sends, state) in
            [(0, 100, QpState::Stuck), (3, 100, QpState::Stuck), (0, 3, QpState::Unknown)]
        {
            let mut rig = Rig::with(WatchSettings { direct, ..WatchSettings::default() });
            rig.world().add(1, SendQueue::new(Transport::RcMlx5, 0));
            for (sends, seconds) in [(early_sends, 3.0), (later_sends, 13.0)] {
                rig.change(0, |queue| (0..sends).for_each(|_| _ = queue.post(2, false)));
                rig.run(seconds);
            }
            assert_eq!(rig.state(0), state, "{early_sends} and {later_sends} sends, direct {direct}");
        }
    }
}

#[test]
fn a_new_process_gets_a_moment_for_its_first_reading() {
    let mut rig = Rig::new();
    rig.run(1.0);
    rig.grow_to(2);
    assert_eq!((rig.report().status, rig.report().complete), (Status::Ok, false));
    rig.now = rig.now + Span::secs(3).0;
    assert_eq!(rig.report().status, Status::Unknown);
}

#[test]
fn acknowledgements_on_ud_do_not_show_that_a_worker_is_polled() {
    let mut rig = stalled(Transport::RcMlx5).real();
    rig.activity = Activity::Computing;
    let ud = rig.add(1, Transport::Ud);
    rig.run_with(30.0, |rig| rig.exchange(ud));
    assert_eq!((rig.kinds(), rig.state(0)), (vec![], QpState::Unpolled));
}

#[test]
fn a_full_verbs_queue_is_healthy_while_the_kernel_sends_new_packets() {
    let mut rig = stalled(Transport::RcVerbs).real();
    rig.run_with(300.0, |rig| rig.kernel = vec![kernel_qp(0x100, "RTS", (rig.now.0 * 100) as u32 % (1 << 24))]);
    assert_eq!(rig.kinds(), []);
    // Retransmissions go back and forth within the window.
    let last = rig.kernel[0].sq_psn.unwrap();
    rig.run_with(20.0, |rig| rig.kernel[0].sq_psn = Some(last - (rig.now.0 / 50 % 7) as u32 * 9));
    assert_eq!((rig.kinds(), rig.report().qps[0].peer.peer_qp_num.map(|peer| peer.0)), (vec![Stuck], Some(7)));
}

#[test]
fn a_verbs_queue_of_another_length_is_never_stuck_for_being_idle() {
    for capacity in [64, 128, 300, 512] {
        let mut rig = Rig::new();
        let mut queue = SendQueue::new(Transport::RcVerbs, 0).with_capacity(capacity);
        (0..5).for_each(|_| _ = queue.post(1, false));
        (0..2).for_each(|_| _ = rig.world().add(1, queue.clone()));
        rig.run(30.0);
        assert_eq!(
            (rig.kinds(), rig.report().status, rig.report().counts.unknown),
            (vec![], Status::Ok, 2),
            "{capacity}"
        );
        rig.change(0, |queue| while queue.post(1, true) {});
        rig.run(13.0);
        assert_eq!((rig.kinds(), rig.state(0)), (vec![Stuck], QpState::Stuck), "{capacity}");
    }
}

#[test]
fn a_stopped_process_is_unresponsive_even_if_its_reader_was_lost() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.update(|facts| facts.stopped = true);
    rig.fail(Trouble::NoReader);
    rig.run(5.0);
    assert_eq!((rig.report().processes[0].visibility, rig.kinds()), (Visibility::Unresponsive, vec![Unresponsive]));
}

#[test]
fn a_stop_makes_a_process_unresponsive_and_is_not_counted_against_its_qps() {
    let mut rig = stalled(Transport::RcMlx5);
    rig.run(3.0);
    rig.update(|facts| facts.stopped = true);
    let orders = rig.orders.len();
    rig.run(600.0);
    let report = rig.report();
    assert_eq!(
        (report.processes[0].visibility, report.counts.unknown, report.status),
        (Visibility::Unresponsive, 1, Status::Unknown)
    );
    assert!(!rig.orders[orders..].iter().any(|order| matches!(order, crate::watch::Order::Read(..))));
    rig.update(|facts| facts.stopped = false);
    rig.run(2.0);
    assert_eq!(rig.kinds(), [Unresponsive, Responsive]);
}

#[test]
fn a_check_that_ends_before_a_wait_from_its_start_is_decided_is_no_all_clear() {
    for (stalled_at, status) in [(0.0, Status::Unknown), (3.0, Status::Ok)] {
        let mut rig = Rig::new();
        rig.become_a_check(Span::secs(10));
        rig.add(1, Transport::RcMlx5);
        rig.run(stalled_at);
        rig.change(0, |queue| queue.post(1, true));
        rig.run(8.0);
        assert_eq!(
            (rig.state(0), rig.report().status, rig.watch.detector().has_open_questions(rig.now)),
            (QpState::Suspect, status, status != Status::Ok)
        );
    }
}

#[test]
fn a_process_that_outlives_its_tree_is_a_blind_spot_and_not_stale() {
    for (trouble, visibility) in [(Trouble::Disconnected, Visibility::NoVfs), (Trouble::Unmounted, Visibility::Denied)]
    {
        let mut rig = Rig::new().real();
        rig.fail(trouble);
        assert_eq!(rig.report().processes[0].visibility, Visibility::Stale);
        rig.now = rig.now + Span::secs(3).0;
        rig.tell(Evidence::Tick);
        assert_eq!((rig.report().processes[0].visibility, rig.report().status), (visibility, Status::Unknown));
    }
}

#[test]
fn a_blind_spot_does_not_hide_a_stuck_qp() {
    let mut rig = stalled(Transport::DcMlx5);
    rig.run(11.0);
    rig.tell(Evidence::Silent(ID));
    assert_eq!((rig.report().status, rig.report().complete), (Status::Critical, false));
}

#[test]
fn people_read_the_verdict_first_and_its_evidence_on_request() {
    let mut rig = stalled(Transport::DcMlx5).real();
    rig.add(1, Transport::DcMlx5);
    rig.update(|facts| facts.command = Some("lmp\x1b[2J".into()));
    rig.run_with(12.0, |rig| rig.ports = port("active", &[("local_ack_timeout_err", rig.now.0)]));
    let report = rig.watch.report(rig.now, &Scope::default(), false);
    let explanation = rig.watch.detector().explain(rig.now, &Scope::default(), "0x100").unwrap();
    insta::assert_snapshot!(report::print::report(&report, false) + "\n" + &report::print::explanation(&explanation));
    assert!(rig.watch.detector().explain(rig.now, &Scope { uid: Some(1002), job: None }, "0x100").is_err());
}

#[test]
fn evidence_alone_replays_to_the_same_report_and_a_cut_is_told() {
    let mut rig = stalled(Transport::RcVerbs).real();
    let busy = rig.add(1, Transport::RcMlx5);
    rig.run_with(30.0, |rig| rig.exchange(busy));
    rig.tell(Evidence::Tick);
    let mut writer = crate::recording::Writer::new(Vec::new(), rig.watch.detector().rules()).unwrap();
    rig.inputs.iter().for_each(|(time, input)| writer.write(*time, input).unwrap());
    let file = writer.finish().unwrap();
    let json = |report| serde_json::to_value(report).unwrap();
    assert_eq!(json(crate::recording::replay(&file[..], true).unwrap()), json(rig.report()));
    for length in (file.len() * 3 / 4..file.len()).step_by(97).chain([file.len() - 1]) {
        let report = crate::recording::replay(&file[..length], true).unwrap();
        assert_eq!((report.status, report.complete), (Status::Critical, false), "cut at {length}");
    }
}

#[test]
fn a_process_that_stops_polling_as_it_dies_still_leaves_its_trace() {
    for (seconds, events) in [(1.5, vec![Lost]), (10.0, vec![])] {
        let mut rig = stalled(Transport::RcMlx5).real();
        rig.run(7.0);
        rig.activity = Activity::Computing;
        rig.run(seconds);
        rig.tell(Evidence::Left(ID));
        assert_eq!(rig.kinds(), events, "computing for {seconds} s");
        assert!(rig.events.iter().all(|event| event.cause != Some(Cause::NotPolling)));
    }
}

#[test]
fn a_port_that_drops_names_a_process_that_has_just_died_of_it() {
    for (seconds, named) in [(0.0, 1), (20.0, 0)] {
        let mut rig = stalled(Transport::RcMlx5).real();
        rig.ports = port("active", &[]);
        rig.run(1.0);
        rig.tell(Evidence::Left(ID));
        rig.run(seconds);
        rig.tell(Evidence::Ports(port("down", &[])));
        assert_eq!((rig.kinds(), rig.events[0].processes.len()), (vec![PortDown], named));
    }
}
