//! Verdicts against the simulator's truth.

use fake_vfs::{SendQueue, Transport};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::rig::Rig;
use crate::config::WatchSettings;
use model::report::{EventKind, QpState};
use sources::ucx::parse;
use sources::ucx::raw::Field;

#[derive(Clone, Copy, Debug)]
enum Op {
    Post { blocks: u16, signal: bool, times: u16 },
    Complete,
    Drain,
    RunLow,
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let times = prop_oneof![4 => 1..4_u16, 1 => 60..70_u16, 1 => Just(1100)];
    let post = (1..=4_u16, prop::bool::weighted(0.3), times).prop_map(|(blocks, signal, times)| Op::Post {
        blocks,
        signal,
        times,
    });
    prop::collection::vec(
        prop_oneof![6 => post, 2 => Just(Op::Complete), 2 => Just(Op::Drain), 1 => Just(Op::RunLow)],
        0..8,
    )
}

fn apply(queue: &mut SendQueue, ops: &[Op]) {
    for op in ops {
        match *op {
            Op::Post { blocks, signal, times } => (0..times).for_each(|_| _ = queue.post(blocks, signal)),
            Op::Complete => _ = queue.complete(),
            Op::Drain => queue.drain(),
            Op::RunLow => queue.run_low_on_credits(),
        }
    }
}

prop_compose! {
    fn queues()(
        transport in prop::sample::select(&[Transport::RcMlx5, Transport::RcMlx5, Transport::DcMlx5, Transport::RcVerbs, Transport::Ud][..]),
        leftover in prop_oneof![0..8_u16, any::<u16>()],
        start in prop::option::of(prop_oneof![65400..=65535_u16, any::<u16>()]),
        ops in ops(),
    ) -> SendQueue {
        let mut queue = SendQueue::new(transport, leftover);
        start.into_iter().for_each(|index| queue.run_to(index));
        apply(&mut queue, &ops);
        queue
    }
}

fn rig(direct: bool, assertions: bool) -> Rig {
    let rig = Rig::with(WatchSettings { direct, ..WatchSettings::default() });
    rig.world().assertions = assertions;
    rig
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 192, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_queue_at_rest_is_stuck_only_if_owed_and_idle_only_if_not(queues in prop::collection::vec(queues(), 1..5), direct: bool, assertions: bool) {
        let mut rig = rig(direct, assertions);
        queues.iter().for_each(|queue| _ = rig.world().add(1, queue.clone()));
        rig.run(13.0);
        for (at, queue) in queues.iter().enumerate() {
            let counter = |counter| queue.counter(counter);
            let undecidable = match queue.transport() {
                Transport::RcMlx5 => counter(fake_vfs::Counter::HwCi) == 65535 && counter(fake_vfs::Counter::Unsignaled) > 0,
                Transport::RcVerbs => counter(fake_vfs::Counter::Unsignaled) == 65535,
                _ => false,
            };
            let (state, truth) = (rig.state(at), if queue.owed() { QpState::Stuck } else { QpState::Idle });
            prop_assert!(state == truth || undecidable && state == QpState::Unknown, "{state} for {queue:?}");
        }
    }

    #[test]
    fn a_stall_gives_one_stuck_and_one_recovered_whatever_came_before(
        queue in queues(), traffic in ops(), racing: bool, direct: bool, assertions: bool, slowness in 1..100_u64,
    ) {
        let mut rig = rig(direct, assertions);
        rig.world().add(1, queue);
        // Healthy: a completion at least every 5 s, and always something in flight.
        let mut turns = 0_u16;
        let mut stream = move |queue: &mut SendQueue| {
            turns += 1;
            queue.drain();
            apply(queue, &traffic);
            queue.drain();
            (0..=turns % 13).for_each(|_| _ = queue.post(1, true));
        };
        if racing {
            let mut stream = stream.clone();
            rig.world().meanwhile = Some(Box::new(move |queues| queues[0].change(&mut stream)));
        }
        rig.run_with(25.0, |rig| if (rig.now.0 / 50).is_multiple_of(slowness) { rig.change(0, &mut stream) });
        prop_assert_eq!(rig.kinds(), []);

        rig.world().meanwhile = None;
        rig.change(0, |queue| (queue.drain(), queue.post(1, true)));
        rig.run(9.0 - (slowness as f64 * 0.05).min(5.0));
        prop_assert_eq!(rig.kinds(), []);
        rig.run_with(9.0, |rig| if rig.now.0.is_multiple_of(4000) { rig.change(0, SendQueue::keepalive); });
        prop_assert_eq!(rig.kinds(), [EventKind::Stuck]);

        rig.change(0, SendQueue::recover);
        rig.run(4.0);
        prop_assert_eq!(rig.kinds(), [EventKind::Stuck, EventKind::Recovered]);
    }

    #[test]
    fn a_value_is_taken_only_whole_and_in_range(value in -70_000..70_000_i32, cut in 0..8_usize, junk in prop::collection::vec(any::<u8>(), 0..24)) {
        let text = format!("{value}\n");
        prop_assert_eq!(parse(Field::SigPi, text.as_bytes()).ok(), u16::try_from(value).ok().map(u32::from));
        prop_assert_eq!(parse(Field::Available, text.as_bytes()).ok(), i16::try_from(value).ok().map(|value| u32::from(value as u16)));
        prop_assert!(parse(Field::SigPi, &text.as_bytes()[..cut.min(text.len() - 1)]).is_err());
        prop_assert!(parse(Field::SigPi, &junk).is_err() || junk.trim_ascii_end().iter().all(u8::is_ascii_digit));
    }
}
