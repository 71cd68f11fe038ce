//! A full node, where the reads' cost sets the time between a rank's sweeps.

use std::time::Duration;

use fake_vfs::Transport;
use model::evidence::ProcId;
use model::report::EventKind;
use sources::Wanted;

use super::rig::Rig;
use crate::config::WatchSettings;
use crate::watch::Order;

const RANKS: u32 = 128;

fn full_node(sweep_us: u64) -> Rig {
    let mut rig = Rig::with(WatchSettings::default());
    rig.add(1, Transport::RcMlx5);
    (rig.sweep_cost, rig.listing_cost) = (Duration::from_micros(sweep_us), Duration::from_micros(700));
    rig.grow_to(RANKS);
    rig
}

/// How often each rank gets such a request in the next `seconds`: the least and the most.
fn requests(rig: &mut Rig, wanted: &Wanted, seconds: f64) -> (usize, usize) {
    rig.orders.clear();
    rig.run(seconds);
    let of_rank = |rank: u32| {
        let is_one =
            |order: &&Order| matches!(order, Order::Read(id, it) if *id == ProcId(rank.into()) && it.wanted == *wanted);
        rig.orders.iter().filter(is_one).count()
    };
    ((1..=RANKS).map(of_rank).min().unwrap(), (1..=RANKS).map(of_rank).max().unwrap())
}

#[test]
fn sweeps_are_100_times_their_cost_apart_between_the_interval_and_half_of_stuck_after() {
    for (sweep_us, period) in [(10, 1), (234, 3), (1500, 5)] {
        let mut rig = full_node(sweep_us);
        rig.run(20.0);
        assert_eq!(requests(&mut rig, &Wanted::Sweep, 60.0), (60 / period, 60 / period), "{sweep_us} µs");
    }
}

#[test]
fn a_small_budget_is_the_ceiling_and_every_rank_is_still_swept_and_listed() {
    let mut rig = full_node(600);
    rig.set_cpu_budget(0.55);
    rig.run(300.0);
    rig.spent = Duration::ZERO;
    let (sweeps, listings) = (requests(&mut rig, &Wanted::Sweep, 300.0), requests(&mut rig, &Wanted::Listing, 300.0));
    let percent = 100.0 * rig.spent.as_secs_f64() / 600.0;
    assert!((0.5..0.56).contains(&percent), "{percent}");
    assert!(sweeps.0 >= 10 && sweeps.1 <= sweeps.0 + 2 && listings.0 >= 3, "{sweeps:?} and {listings:?}");
}

#[test]
fn dear_listings_still_find_a_new_queues_stall_within_a_minute() {
    let mut rig = full_node(900);
    rig.listing_cost = Duration::from_micros(1500);
    rig.run(200.0);
    rig.add_stalled(Transport::RcMlx5);
    rig.run(60.0);
    assert_eq!(rig.kinds(), [EventKind::Stuck; RANKS as usize]);
}

#[test]
fn most_sweeps_leave_the_rank_alone_but_its_tree_must_answer_now_and_then() {
    let mut rig = full_node(234);
    rig.run(50.0);
    let answers = |rig: &Rig| {
        let world = rig.world();
        world.pings + world.listings
    };
    let before = answers(&rig);
    let (sweeps, _) = requests(&mut rig, &Wanted::Sweep, 120.0);
    let asked = (answers(&rig) - before) / RANKS as usize;
    assert!(asked >= 10 && 2 * asked < sweeps, "{asked} of {sweeps}");
}

#[test]
fn a_stall_in_any_rank_is_reported_within_a_round_and_stuck_after() {
    for (sweep_us, streams_for) in [(600, 50.0), (600, 53.0), (1500, 56.0), (1500, 59.0)] {
        let mut rig = full_node(sweep_us);
        rig.run_with(streams_for, |rig| {
            rig.exchange(0);
            rig.change(0, |queue| queue.post(1, true));
        });
        assert_eq!(rig.kinds(), []);
        rig.run(17.0);
        assert_eq!(rig.kinds(), [EventKind::Stuck; RANKS as usize], "after {streams_for} s");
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
