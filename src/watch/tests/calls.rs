//! When ranks' calls are looked at, and what follows from them.

use std::collections::BTreeSet;

use fake_vfs::Transport;

use super::rig::{Rig, port};
use crate::config::WatchSettings;
use crate::watch::Order;
use model::evidence::Access;
use model::need::CallQuestion;
use model::readings::{CallSign, RankFacts};
use model::report::EventKind::{Quiet, Resumed};
use model::report::{Activity, Basis, CallKind, JobState, Status};
use model::units::{Pid, Span};

const RETURNS: (CallKind, CallSign) = (CallKind::Communication, CallSign::Returned(CallKind::Communication));
const HANGS: (CallKind, CallSign) = (CallKind::Communication, CallSign::NoReturn);
const RANK: RankFacts =
    RankFacts { size: Some(8), local_size: Some(4), has_calls: true, has_gpu_runtime: false, keep: false };

fn settings() -> WatchSettings {
    WatchSettings { quiet_after: Span::secs(60), gpu_quiet_after: Span::secs(200), ..WatchSettings::default() }
}

/// Four ranks that use no RDMA.
fn parallel_job(call: (CallKind, CallSign)) -> Rig {
    let mut rig = Rig::with(settings());
    rig.update(|facts| (facts.access, facts.as_rank) = (Access::Nothing, RANK));
    rig.grow_to(4);
    rig.call = call;
    rig
}

/// The ranks that were asked this, once for each time.
fn asked(rig: &Rig, wanted: CallQuestion) -> Vec<Pid> {
    let pid = |order: &Order| match *order {
        Order::Call(_, pid, question) if question == wanted => Some(pid),
        _ => None,
    };
    rig.orders.iter().filter_map(pid).collect()
}

#[test]
fn a_job_whose_call_keeps_returning_has_one_rank_unwound_once_and_no_line_looked_up() {
    let mut rig = parallel_job(RETURNS);
    rig.run(1.0);
    assert_eq!(asked(&rig, CallQuestion::Locate), []);
    rig.run(600.0);
    assert_eq!((rig.kinds(), rig.report().jobs[0].state), (vec![], JobState::Communicating));
    assert_eq!(asked(&rig, CallQuestion::Locate), [Pid(42)]);
    assert_eq!(asked(&rig, CallQuestion::Check { with_lines: true }), []);
    assert_eq!((rig.report().status, rig.report().complete), (Status::Ok, true));
}

#[test]
fn a_job_that_computes_has_one_rank_unwound_twice_in_quiet_after() {
    let mut rig = parallel_job((CallKind::Running, CallSign::NoCall));
    rig.activity = Activity::Computing;
    rig.run(600.0);
    let located = asked(&rig, CallQuestion::Locate);
    assert!((15..=20).contains(&located.len()) && BTreeSet::from_iter(located).len() == 1);
}

#[test]
fn once_a_call_fails_to_return_all_ranks_are_watched_and_the_job_turns_quiet() {
    let mut rig = parallel_job(RETURNS);
    rig.run(100.0);
    rig.call = HANGS;
    rig.run(58.0);
    assert_eq!(rig.kinds(), []);
    rig.run(20.0);
    assert_eq!((rig.kinds(), rig.report().jobs[0].basis), (vec![Quiet], Some(Basis::Calls)));
    assert_eq!(
        (asked(&rig, CallQuestion::Check { with_lines: true }).len(), rig.report().jobs[0].positions.len()),
        (4, 1)
    );
    rig.call = RETURNS;
    rig.run(5.0);
    assert_eq!(rig.kinds(), [Quiet, Resumed]);
}

#[test]
fn sleep_copies_polls_and_calls_that_cannot_be_watched_raise_nothing() {
    for call in [
        (CallKind::Sleep, CallSign::NoReturn),
        (CallKind::Communication, CallSign::Copying),
        (CallKind::Poll, CallSign::Returned(CallKind::Poll)),
        (CallKind::Communication, CallSign::Unwatched("no perf".into())),
    ] {
        let mut rig = parallel_job(call.clone());
        rig.run(400.0);
        assert_eq!((rig.kinds(), rig.report().status), (vec![], Status::Ok), "{call:?}");
        assert_ne!(rig.report().jobs[0].state, JobState::Communicating, "{call:?}");
    }
}

#[test]
fn a_spin_on_sched_yield_inside_a_call_is_no_work() {
    let mut rig = parallel_job(HANGS);
    (rig.activity, rig.yields) = (Activity::Computing, true);
    rig.run(110.0);
    assert_eq!((rig.kinds(), rig.report().processes[0].activity), (vec![Quiet], Some(Activity::Polling)));
}

#[test]
fn a_rank_asleep_in_a_gpu_runtime_gets_longer_and_so_does_one_that_may_be() {
    let mut rig = parallel_job((CallKind::Gpu, CallSign::NoReturn));
    rig.activity = Activity::Sleeping;
    rig.run(190.0);
    assert_eq!((rig.kinds(), rig.report().processes[0].activity), (vec![], Some(Activity::Gpu)));
    rig.run(30.0);
    assert_eq!(rig.kinds(), [Quiet]);

    let mut rig = Rig::with(settings());
    rig.update(|facts| facts.as_rank.has_gpu_runtime = true);
    rig.run(5.0);
    assert_eq!(rig.report().jobs[0].limit_s, Some(200.0));
}

#[test]
fn an_earlier_pause_does_not_delay_a_verdict_that_rests_on_calls() {
    let mut rig = Rig::with(settings()).real();
    rig.update(|facts| facts.as_rank = RANK);
    rig.add(1, Transport::RcMlx5);
    for pause in [55.0, 100.0] {
        rig.run_with(3.0, |rig| rig.exchange(0));
        rig.run(pause);
    }
    rig.run_with(3.0, |rig| rig.exchange(0));
    rig.call = HANGS;
    rig.run(100.0);
    assert_eq!(rig.kinds(), [Quiet]);
}

#[test]
fn calls_decide_where_others_traffic_on_the_port_hides_the_jobs() {
    let mut rig = Rig::with(settings()).real();
    rig.update(|facts| (facts.access, facts.as_rank) = (Access::Nothing, RANK));
    rig.call = HANGS;
    rig.run_with(80.0, |rig| {
        rig.ports = port("active", &[("port_xmit_packets", rig.now.0 / 20 + 1), ("port_rcv_packets", 1)])
    });
    assert_eq!((rig.kinds(), rig.report().jobs[0].basis), (vec![Quiet], Some(Basis::Calls)));
}
