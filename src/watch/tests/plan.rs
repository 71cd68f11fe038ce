//! What is read, and how much.

use std::time::Duration;

use fake_vfs::{SendQueue, Transport};

use super::rig::{FILE_COST, Rig};
use crate::config::WatchSettings;
use crate::watch::{Input, Order};
use model::report::{Activity, EventKind, Method, QpState, Status};

fn node(settings: WatchSettings, queues: usize) -> Rig {
    let mut rig = Rig::with(settings);
    (0..queues).for_each(|_| _ = rig.add(1, Transport::RcMlx5));
    rig
}

fn frugal(direct: bool) -> WatchSettings {
    WatchSettings { direct, cpu_budget: 0.05, ..WatchSettings::default() }
}

#[test]
fn an_idle_queue_costs_one_file_a_look() {
    let mut rig = node(WatchSettings { direct: false, ..WatchSettings::default() }, 1);
    rig.change(0, |queue| queue.post(1, false));
    rig.run(2.0);
    rig.world().reads.clear();
    rig.run(10.0);
    assert_eq!(rig.world().reads, ["prev_sw_pi"; 10]);
}

#[test]
fn the_ports_are_read_as_soon_as_a_process_fails_but_only_once_a_second() {
    let readings = |rig: &mut Rig| rig.orders.drain(..).filter(|order| *order == Order::Ports).count();
    let mut rig = node(WatchSettings::default(), 1);
    rig.run(1.0);
    readings(&mut rig);
    rig.note_failed_process();
    rig.run(0.05);
    assert_eq!(readings(&mut rig), 1);
    rig.run_with(10.0, Rig::note_failed_process);
    assert_eq!(readings(&mut rig), 10);
}

#[test]
fn what_was_never_read_is_unknown_and_the_budget_holds() {
    let mut rig = node(frugal(false), 1000);
    rig.run(2.0);
    let report = rig.report();
    let unexamined = report.processes[0].coverage.as_ref().unwrap().unexamined;
    assert!(unexamined > 50 && unexamined == report.counts.unknown && report.status == Status::Unknown, "{report:?}");
    rig.run(200.0);
    assert_eq!((rig.report().counts.idle, rig.report().status), (1000, Status::Ok));
    rig.world().reads.clear();
    rig.run(500.0);
    let share = FILE_COST.as_secs_f64() * rig.world().reads.len() as f64 / 500.0;
    assert!((0.00025..0.00052).contains(&share), "{share}");

    rig.change(77, |queue| queue.post(1, true));
    rig.run(200.0);
    assert_eq!(rig.state(77), QpState::Stuck);
}

#[test]
fn a_producer_index_that_goes_exactly_round_does_not_hide_a_stall_for_good() {
    let mut rig = node(WatchSettings { direct: false, ..WatchSettings::default() }, 1);
    rig.run(3.0);
    rig.change(0, |queue| (queue.run_to(998), queue.post(1, true)));
    rig.run(40.0);
    assert_eq!(rig.kinds(), [EventKind::Stuck]);
}

#[test]
fn memory_is_swept_and_only_the_files_confirm_a_stall() {
    let mut rig = node(WatchSettings::default(), 100);
    rig.run(20.0);
    assert!(rig.world().reads.len() < 40, "{:?}", rig.world().reads);
    assert_eq!(
        (rig.report().counts.idle, rig.report().processes[0].coverage.as_ref().unwrap().method),
        (100, Method::Direct)
    );

    // A closed endpoint's memory holds still like a stall.
    let mut freed = rig.world().queues.remove(5);
    freed.change(|queue| queue.post(1, true));
    rig.change(7, |queue| queue.post(1, true));
    rig.run(13.0);
    assert_eq!((rig.kinds(), rig.state(7)), (vec![EventKind::Stuck], QpState::Stuck));
}

#[test]
fn the_files_take_over_where_memory_disagrees() {
    let mut rig = node(WatchSettings::default(), 2);
    rig.run(3.0);
    // Memory shows a stall of the first queue, and the files show one of the second.
    rig.change(0, |queue| queue.post(1, true));
    for (at, pi, available) in [(0, "500\n", "1016\n"), (1, "1000\n", "1015\n")] {
        let dir = rig.world().queues[at].dir.clone();
        let files = [(format!("{dir}/prev_sw_pi"), pi.into()), (format!("{dir}/available"), available.into())];
        rig.world().files.extend(files);
    }
    rig.run(30.0);
    assert_eq!((rig.kinds(), rig.state(1)), (vec![EventKind::Stuck], QpState::Stuck));
    let reason = rig.report().processes.remove(0).coverage.unwrap().reason.unwrap();
    assert!(reason.contains("disagrees"), "{reason}");
}

#[test]
fn a_suspect_is_sampled_on_time_however_small_the_budget() {
    let mut rig = Rig::with(WatchSettings { cpu_budget: 0.002, ..WatchSettings::default() }).real();
    rig.add(1, Transport::RcVerbs);
    rig.add_stalled(Transport::RcVerbs);
    let mut first_suspected = None;
    while rig.kinds().is_empty() && rig.now.0 < 300_000 {
        rig.run(1.0);
        first_suspected = first_suspected.or(rig.report().qps.iter().find_map(|qp| qp.stalled_s.map(|_| rig.now)));
    }
    assert_eq!(rig.kinds(), [EventKind::Stuck]);
    assert!((rig.now - first_suspected.unwrap()).as_secs() <= 13, "{first_suspected:?} to {:?}", rig.now);
}

#[test]
fn listings_take_a_hundredth_of_a_core_from_the_job_at_most() {
    let mut rig = node(WatchSettings::default(), 1);
    rig.world().listing_wait = std::time::Duration::from_millis(70);
    rig.run(10.0);
    rig.world().listings = 0;
    rig.run(700.0);
    assert!((80..=101).contains(&rig.world().listings), "{}", rig.world().listings);
}

#[test]
fn a_long_interval_does_not_hurry_the_ports() {
    let mut rig = node(WatchSettings { interval: "30".parse().unwrap(), ..WatchSettings::default() }, 1);
    rig.run(60.0);
    assert_eq!(rig.orders.iter().filter(|order| **order == Order::Ports).count(), 12);
}

#[test]
fn a_few_queues_read_through_files_keep_the_interval_on_a_small_share() {
    let mut rig = node(WatchSettings { cpu_budget: 1.0 / 24.0, ..frugal(false) }, 2);
    rig.run(10.0);
    rig.change(0, |queue| queue.post(1, true));
    rig.run(13.0);
    assert_eq!(rig.kinds(), [EventKind::Stuck]);
}

#[test]
fn a_hang_is_worth_a_burst_and_a_compute_phase_is_not() {
    for (activity, stuck, most_reads) in [(Activity::Computing, 0, 60), (Activity::Polling, 200, 2000)] {
        let mut rig = node(frugal(true), 200).real();
        rig.run(5.0);
        rig.activity = activity;
        rig.world().reads.clear();
        (0..200).for_each(|at| _ = rig.change(at, |queue| queue.post(1, true)));
        rig.run(15.0);
        assert_eq!(rig.report().counts.stuck, stuck, "{activity}");
        assert!(rig.world().reads.len() < most_reads, "{activity}: {}", rig.world().reads.len());
    }
}

#[test]
fn a_process_whose_endpoints_vanish_is_listed_less_and_its_stall_is_still_found() {
    let mut rig = node(WatchSettings::default(), 3);
    let mut closed = Vec::new();
    let mut churn = |rig: &mut Rig| {
        if rig.now.0.is_multiple_of(500) {
            closed.extend(rig.world().queues.pop());
            rig.world().add(1, SendQueue::new(Transport::RcMlx5, 0));
        }
    };
    rig.run_with(120.0, &mut churn);
    assert!(rig.world().listings < 15, "{}", rig.world().listings);
    rig.change(0, |queue| queue.post(1, true));
    rig.run_with(13.0, &mut churn);
    assert_eq!(rig.kinds(), [EventKind::Stuck]);
}

#[test]
fn a_process_is_not_asked_again_and_again_while_the_budget_affords_no_file() {
    let mut rig = node(frugal(false), 1000);
    rig.run(2.0);
    rig.inputs.clear();
    rig.run(60.0);
    let samples = |(_, input): &(_, Input)| if let Input::Read(_, read) = input { Some(read.outline()) } else { None };
    let sweeps = rig.inputs.iter().filter_map(samples).filter(|read| !read.listed);
    let reads: Vec<_> = sweeps.map(|read| read.samples).collect();
    assert!(reads.len() <= 30 && !reads.contains(&0), "{reads:?}");
}

#[test]
fn brief_stalls_of_many_verbs_queues_do_not_pass_for_a_long_one() {
    for (queues, cpu_budget) in [(16, 0.04), (16, 0.1), (32, 0.04), (32, 0.1), (32, 0.2), (64, 0.2)] {
        let mut rig = Rig::with(WatchSettings { cpu_budget, ..frugal(false) });
        (0..queues).for_each(|_| _ = rig.add(1, Transport::RcVerbs));
        rig.run(60.0);
        for _ in 0..4 {
            (0..queues).for_each(|at| _ = rig.change(at, |queue| queue.post(1, true)));
            rig.run(6.0);
            (0..queues).for_each(|at| rig.change(at, SendQueue::drain));
            rig.run(1.0);
        }
        assert_eq!(rig.kinds(), [], "{queues} queues at {cpu_budget}%");

        (0..queues).for_each(|at| _ = rig.change(at, |queue| queue.post(1, true)));
        rig.run(240.0);
        assert_eq!(rig.report().counts.stuck, queues as u64, "at {cpu_budget}%");
    }
}

#[test]
fn a_pause_of_a_second_between_two_verbs_stalls_is_seen_however_late_the_samples_come() {
    for (delay_ms, stall_ms) in
        (0..=700).step_by(100).flat_map(|delay| (6000..7000).step_by(100).map(move |it| (delay, it)))
    {
        let mut rig = node(WatchSettings { direct: false, ..WatchSettings::default() }, 0);
        rig.add(1, Transport::RcVerbs);
        rig.run(5.0);
        let mut is_stalled = false;
        rig.run_with(30.0, |rig| {
            rig.now = rig.now + Duration::from_millis(delay_ms);
            let should_stall = rig.now.0 % (stall_ms + 1000) < stall_ms;
            match (std::mem::replace(&mut is_stalled, should_stall), should_stall) {
                (false, true) => _ = rig.change(0, |queue| queue.post(1, true)),
                (true, false) => rig.change(0, SendQueue::drain),
                _ => {}
            }
        });
        assert_eq!(rig.kinds(), [], "stalls of {stall_ms} ms, with each turn {delay_ms} ms late");
    }
}

#[test]
fn stalls_that_wait_behind_the_followed_ones_set_off_no_looks_of_their_own() {
    let looks_with = |stalls| {
        let mut rig = Rig::with(WatchSettings { direct: false, ..WatchSettings::default() });
        (0..32).for_each(|_| _ = rig.add(1, Transport::RcVerbs));
        rig.run(5.0);
        (0..stalls).for_each(|at| _ = rig.change(at, |queue| queue.post(1, true)));
        rig.run(2.0);
        rig.set_cpu_budget(0.01);
        rig.orders.clear();
        rig.run(7.0);
        rig.orders.iter().filter(|order| matches!(order, Order::Read(..))).count()
    };
    assert!(looks_with(32) <= looks_with(8) + 2, "{} and {}", looks_with(32), looks_with(8));
}

#[test]
fn a_new_process_with_few_queues_is_examined_at_once_on_a_small_share() {
    let mut rig = node(frugal(false), 16);
    rig.run(2.0);
    assert_eq!(rig.report().counts.idle, 16);
}

#[test]
fn memory_vouches_for_a_hung_process_but_not_for_its_closed_endpoint() {
    let mut rig = node(WatchSettings::default(), 200).real();
    rig.run(5.0);
    (0..200).for_each(|at| _ = rig.change(at, |queue| queue.post(1, true)));
    rig.world().reads.clear();
    rig.run(9.0);
    // Its memory still looks alive and stalled, and only the tree shows that it has gone.
    let _closed = rig.world().queues.remove(150);
    rig.run(6.0);
    assert_eq!(rig.kinds().iter().filter(|kind| **kind == EventKind::Stuck).count(), 199);
    assert!(rig.world().reads.len() < 100, "{}", rig.world().reads.len());
}

#[test]
fn no_files_are_read_in_their_turn_from_when_one_vanishes_until_the_next_listing() {
    let mut rig = node(WatchSettings { direct: false, ..WatchSettings::default() }, 50);
    rig.run(4.5);
    let first = rig.world().queues.iter().enumerate().min_by_key(|(_, queue)| queue.dir.clone()).unwrap().0;
    let _closed = rig.world().queues.remove(first);
    rig.world().reads.clear();
    rig.run(2.0);
    assert_eq!(rig.world().reads, ["prev_sw_pi"]);
    rig.run(2.0);
    assert!(rig.world().reads.len() > 49 && rig.report().counts.idle == 49);
}

#[test]
fn queues_late_in_the_round_get_their_turn_although_earlier_ones_keep_vanishing() {
    let mut rig = node(WatchSettings { direct: false, ..WatchSettings::default() }, 1);
    // Workers are read in the order of their names.
    let last = rig.add(2, Transport::RcMlx5);
    (0..40).for_each(|_| _ = rig.add(1, Transport::RcMlx5));
    rig.run(4.0);
    rig.change(last, |queue| queue.post(1, true));
    let mut closed = Vec::new();
    while rig.kinds().is_empty() && closed.len() < 40 {
        // Just after each listing, so that every round runs into one.
        let listings = rig.world().listings;
        while rig.world().listings == listings {
            rig.run(0.05);
        }
        closed.extend(rig.world().queues.pop());
    }
    assert_eq!(rig.kinds(), [EventKind::Stuck]);
}

#[test]
fn stalls_that_ripen_one_after_another_do_not_make_a_dear_listing_frequent() {
    let mut rig = node(WatchSettings::default(), 300);
    rig.world().listing_wait = std::time::Duration::from_millis(100);
    rig.run(5.0);
    rig.world().listings = 0;
    for batch in 0..60 {
        (0..5).for_each(|at| _ = rig.change(5 * batch + at, |queue| queue.post(1, true)));
        rig.run(1.0);
    }
    rig.run(12.0);
    assert_eq!(rig.report().counts.stuck, 300);
    assert!(rig.world().listings <= 9, "{}", rig.world().listings);
}
