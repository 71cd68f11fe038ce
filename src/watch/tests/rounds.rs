//! A full node, where the budget sets the time between a rank's looks.

use std::time::Duration;

use fake_vfs::Transport;

use super::rig::Rig;
use crate::report::EventKind;
use crate::watch::Settings;
use crate::watch::evidence::ProcId;
use crate::watch::order::{LookOrder, Order};

const RANKS: u32 = 128;

fn full_node(sweep_us: u64) -> Rig {
    let mut rig = Rig::with(Settings::default());
    rig.add(1, Transport::RcMlx5);
    (rig.sweep_cost, rig.listing_cost) = (Duration::from_micros(sweep_us), Duration::from_micros(700));
    rig.grow_to(RANKS);
    rig
}

/// Each look of the next `seconds`, with the second that it came in.
fn looks(rig: &mut Rig, seconds: u32) -> Vec<(u32, ProcId, LookOrder)> {
    let mut looks = Vec::new();
    for second in 0..seconds {
        rig.orders.clear();
        rig.run(1.0);
        looks.extend(rig.orders.drain(..).filter_map(|order| match order {
            Order::Look(id, look) => Some((second, id, look)),
            _ => None,
        }));
    }
    looks
}

#[test]
fn ranks_that_started_together_are_swept_and_listed_evenly_over_the_round() {
    let mut rig = full_node(600);
    rig.run(150.0);
    let looks = looks(&mut rig, 120);
    let busiest = |span: u32, counted: fn(&LookOrder) -> bool| {
        let within = |part| looks.iter().filter(|look| look.0 / span == part && counted(&look.2)).count();
        (0..120 / span).map(within).max().unwrap()
    };
    assert!((10..=32).contains(&busiest(1, |look| look.sweep)), "{}", busiest(1, |look| look.sweep));
    assert!((10..=32).contains(&busiest(10, |look| look.list)), "{}", busiest(10, |look| look.list));
}

#[test]
fn the_ranks_stay_spread_when_the_round_grows_longer() {
    let mut rig = full_node(600);
    rig.run(100.0);
    rig.watch.rules_mut().watch.cpu_budget = 0.55;
    rig.run(30.0);
    let looks = looks(&mut rig, 60);
    let counts: Vec<_> = (0..12).map(|part| looks.iter().filter(|look| look.0 / 5 == part).count()).collect();
    assert!(counts.iter().all(|count| (28..=46).contains(count)), "{counts:?}");
}

#[test]
fn dear_listings_slow_the_sweeps_and_not_the_finding_of_a_new_queue() {
    let mut rig = full_node(900);
    rig.listing_cost = Duration::from_micros(1500);
    rig.run(200.0);
    rig.add_stalled(Transport::RcMlx5);
    rig.run(115.0);
    assert_eq!(rig.kinds(), [EventKind::Stuck; RANKS as usize]);
}

#[test]
fn most_sweeps_leave_the_rank_alone_but_its_tree_must_answer_now_and_then() {
    let mut rig = full_node(600);
    rig.run(150.0);
    let looks = looks(&mut rig, 200);
    let alone = looks.iter().filter(|look| look.2.memory_only).count();
    assert!(2 * alone > looks.len(), "{alone} of {}", looks.len());
    for rank in 1..=RANKS {
        let asked = looks.iter().filter(|look| look.1 == ProcId(rank.into()) && !look.2.memory_only);
        let times: Vec<_> = [0].into_iter().chain(asked.map(|look| look.0)).chain([200]).collect();
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 35), "{times:?}");
    }
}

#[test]
fn a_stall_in_any_rank_is_reported_within_a_round_and_stuck_after() {
    for streams_for in [150.0, 153.0, 156.0] {
        let mut rig = full_node(600);
        rig.run_with(streams_for, |rig| (rig.exchange(0), rig.change(0, |queue| queue.post(1, true))).0);
        assert_eq!(rig.kinds(), []);
        rig.run(20.5);
        assert_eq!(rig.kinds(), [EventKind::Stuck; RANKS as usize], "after {streams_for} s");
    }
}

#[test]
fn a_streaming_job_that_hangs_whole_is_reported_before_a_round_of_its_ranks_is_over() {
    for streams_for in [60.0, 67.0, 74.0] {
        let mut rig = full_node(1500);
        rig.run_with(streams_for, |rig| (rig.exchange(0), rig.change(0, |queue| queue.post(1, true))).0);
        assert_eq!(rig.kinds(), []);
        rig.run(17.0);
        assert_eq!(rig.kinds().first(), Some(&EventKind::Stuck), "after {streams_for} s");
    }
}

#[test]
fn the_files_of_queues_that_memory_shows_to_be_healthy_stay_closed() {
    let mut rig = full_node(600);
    rig.run_with(200.0, |rig| rig.exchange(0));
    rig.world().reads.clear();
    rig.run_with(600.0, |rig| rig.exchange(0));
    assert_eq!(rig.world().reads.len(), 0);
}
