//! Every capture of real UCX gets the verdict that its counters allow.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::rig::Rig;
use crate::config::WatchSettings;
use model::evidence::Evidence;
use model::report::EventKind::{self, Gone, Lost, Recovered, Stuck};
use model::report::QpState;
use model::units::Span;

/// By scenario, for both versions of UCX unless one is named: the events, and the worst state at the end.
const VERDICTS: &[(&str, &[EventKind], Option<QpState>)] = {
    const STUCK: Option<QpState> = Some(QpState::Stuck);
    const IDLE: Option<QpState> = Some(QpState::Idle);
    const MOVING: Option<QpState> = Some(QpState::Active);
    &[
        ("idle", &[], IDLE),
        ("stream-small stream-64k perftest-small perftest-64k ud-stream", &[], MOVING),
        (
            "drop-many drop-64k perftest-drop one-of-two drop-few-flush drop-few-signal-all drop-default-timeout",
            &[Stuck],
            STUCK,
        ),
        ("drop-restored-inf recv-stopped-nofc ud-recv-stopped no-progress peer-link-down", &[Stuck], STUCK),
        ("conda-ud-drop conda-wireup-never", &[Stuck], STUCK),
        ("drop-restored", &[Stuck, Recovered], MOVING),
        // Hangs that owe no completion.
        (
            "drop-few perftest-pingpong-drop recv-stopped perftest-recv-stopped debian-wireup-never debian-drop-few-keepalive",
            &[],
            IDLE,
        ),
        ("debian-ud-drop link-down", &[], None),
        // The stall is in one sample only, which here lasts until the next.
        ("drop-retry-exceeded debian-perftest-retry-exceeded", &[Lost], None),
        ("conda-drop-few-keepalive", &[Stuck, Gone], None),
        ("late-endpoint", &[], MOVING),
        // The failed endpoint gives credits back, which is no recovery, and then stays listed and owed.
        ("conda-perftest-retry-exceeded", &[Stuck], MOVING),
    ]
};

fn data() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/data/ucx")
}

fn read(scenario: &str, file: &str) -> String {
    std::fs::read_to_string(data().join(scenario).join(file)).unwrap()
}

/// Longer than a healthy sample lasts here, and shorter than two.
fn rig() -> Rig {
    Rig::with(WatchSettings { direct: false, stuck_after: Span::secs(8), ..WatchSettings::default() })
}

fn play(scenario: &str) -> Rig {
    let mut rig = rig();
    let log = read(scenario, "events.txt");
    let times: Vec<f64> = (1..=3)
        .map(|at| {
            log.lines()
                .find(|line| line.contains(&format!(" sample {at}")))
                .unwrap()
                .split(' ')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        })
        .collect();
    for (at, seconds) in [(1, times[1] - times[0]), (2, times[2] - times[1]), (3, 1.5)] {
        let sample = read(scenario, &format!("{at}.tsv"));
        if sample.is_empty() {
            rig.tell(Evidence::Left(super::rig::ID));
        }
        let files = sample.lines().map(|line| line.split_once('/').unwrap().1.split_once('\t').unwrap());
        // One capture has a value that was cut short, as a reader with O_DIRECT would not have seen it.
        rig.world().files = files
            .map(|(path, content)| {
                (path.into(), content.replace("\\n", "") + if content.starts_with("->") { "" } else { "\n" })
            })
            .collect();
        rig.run(seconds);
    }
    rig
}

#[test]
fn every_scenario_gets_the_verdict_that_its_counters_allow() {
    let names: BTreeSet<_> =
        std::fs::read_dir(data()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    let scenarios: Vec<_> = names.iter().filter(|name| data().join(name).join("1.tsv").exists()).collect();
    assert_eq!(scenarios.len(), 58);
    let wrong: Vec<_> = scenarios
        .into_iter()
        .filter_map(|scenario| {
            let is_named = |names: &str| {
                names
                    .split(' ')
                    .any(|name| name == scenario || Some(name) == scenario.split_once('-').map(|parts| parts.1))
            };
            let (_, events, worst) = VERDICTS
                .iter()
                .find(|verdict| is_named(verdict.0))
                .unwrap_or_else(|| panic!("{scenario} has no verdict"));
            let rig = play(scenario);
            let got = (rig.kinds(), rig.report().qps.iter().map(|qp| qp.state).min());
            (got != (events.to_vec(), *worst)).then(|| format!("{scenario}: {got:?}"))
        })
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn of_two_qps_only_the_stalled_one_is_named() {
    for (scenario, number) in [("debian-one-of-two", "0x3b"), ("conda-one-of-two", "0x1a")] {
        let event = play(scenario).events.remove(0);
        assert_eq!((event.qp_num.unwrap().to_string().as_str(), event.device.as_deref()), (number, Some("rxe0")));
    }
}

#[test]
fn a_saturated_stream_that_repeats_a_stalls_numbers_is_never_stuck() {
    for scenario in ["debian-rapid", "conda-rapid"] {
        for stuck_after in ["0.3", "1", "10"] {
            let mut rig = Rig::with(WatchSettings {
                direct: false,
                stuck_after: stuck_after.parse().unwrap(),
                interval: "0.1".parse().unwrap(),
                ..WatchSettings::default()
            });
            for line in read(scenario, "reads.tsv").lines() {
                let files = ["available", "qp_num", "unsignaled"].into_iter().zip(line.split('\t'));
                rig.world().files = files
                    .map(|(name, content)| {
                        (format!("uct/worker/0x1/iface/0x2/ep/0x3/{name}"), content.replace("\\n", "\n"))
                    })
                    .collect();
                rig.run(0.1);
            }
            assert_eq!((rig.kinds(), rig.report().qps.len()), (vec![], 1), "{scenario}, {stuck_after}");
        }
    }
}
