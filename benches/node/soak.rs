//! The soak: jobs of several users start, churn, stall, stop and die under one daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::meter::{self, Meter, median};
use crate::support::node::{Node, USERS};
use crate::{Bench, rig};

/// Jobs at a time.
const SLOTS: usize = 6;

/// A QP by process and path, which a later endpoint of a churning job can have too.
type Place = (u64, String);

fn seconds(seconds: u64) {
    sleep(Duration::from_secs(seconds));
}

/// The counts of kinds have no common factor, so that in time each fate meets each kind of job.
fn kind(number: usize) -> &'static str {
    let kinds = [
        "--transports rc_mlx5,dc_mlx5,ud",
        "--ucx 1.13 --transports rc_verbs",
        "--ucx 1.18 --assertions --transports rc_mlx5,dc_mlx5",
        "--opaque-names",
        "--closed-memory --transports rc_verbs,ud",
    ];
    kinds[number % kinds.len()]
}

fn job(number: usize, scenario: &str) -> Node {
    let flags = format!("{scenario} --libucp --qps 16 --job {number} --seed {number} {}", kind(number));
    let node = Node::with(&flags).user(USERS[number % USERS.len()]);
    match number % 7 {
        0 => node.container(),
        1 => node.private_mounts(),
        _ => node,
    }
    .start()
}

/// A process that is closed to its user, in a mount namespace of its own, is `denied`: nobody can enter to read it.
fn is_readable(number: usize) -> bool {
    let has_private_mounts = number % 7 < 2;
    !(has_private_mounts && kind(number).contains("--closed-memory"))
}

/// One job's life. Gives the QP that truly stalled for long enough to be reported, if one did.
fn live(number: usize) -> Option<Place> {
    let fate = number % 8;
    let mut node = job(number, ["churn", "idle", "streaming"][fate % 3]);
    seconds(if fate == 7 { 1 } else { 8 });
    match fate {
        0 | 3 => {
            if fate == 3 {
                node.tell("wedge 0");
            }
            seconds(15);
            node.tell("release 0");
            seconds(12);
            node.exit(1);
        }
        1 => {
            let stalled = node.stall(1, 3);
            seconds(30);
            node.recover(1, 3);
            seconds(3);
            return Some((node.pid(1).into(), stalled.path));
        }
        2 => {
            node.stop(0);
            node.stop(1);
            seconds(15);
            node.resume(0);
            seconds(12);
        }
        4 | 5 => {
            for _ in 0..4 {
                node.tell("stall 0");
                seconds(6);
                node.tell("recover 0");
                seconds(1);
            }
        }
        6 => {
            node.crash();
            seconds(15);
        }
        _ => {}
    }
    None
}

pub fn run(bench: &mut Bench) {
    let daemon = rig::daemon("");
    let (pid, end) = (daemon.pid(), Instant::now() + bench.args.soak_for);
    let (meter, jobs) = (Meter::start(pid), std::sync::atomic::AtomicUsize::new(0));
    let next = || (Instant::now() < end).then(|| jobs.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    let mut readings = Vec::new();
    let stalled: BTreeMap<Place, usize> = std::thread::scope(|scope| {
        let slot = || std::iter::from_fn(next).filter_map(|number| Some((live(number)?, number))).collect::<Vec<_>>();
        let slots: Vec<_> = (0..SLOTS).map(|_| scope.spawn(slot)).collect();
        while Instant::now() < end {
            seconds(1);
            readings.push([meter::pss(pid), meter::descriptors(pid) as f64, meter::threads(pid) as f64]);
        }
        slots.into_iter().flat_map(|slot| slot.join().unwrap()).collect()
    });

    let place = |event: &serde_json::Value| (event["pid"].as_u64().unwrap(), event["path"].as_str().unwrap().into());
    let reports: Vec<_> = daemon.events().into_iter().filter(|event| event["event"] == "stuck").collect();
    let (right, wrong): (Vec<_>, Vec<_>) = reports.iter().partition(|event| stalled.contains_key(&place(event)));
    wrong.iter().for_each(|event| eprintln!("false: {event}"));
    let found: BTreeSet<Place> = right.iter().map(|event| place(event)).collect();
    let (readable, denied): (Vec<_>, Vec<_>) = stalled.iter().partition(|(_, number)| is_readable(**number));
    let missed: Vec<_> = readable.iter().filter(|(place, _)| !found.contains(place)).collect();
    for &&(place, &number) in &missed {
        eprintln!("missed: {place:?} of job {number}, {}", kind(number));
    }
    let what = format!("soak, {}, {} jobs", humantime::format_duration(bench.args.soak_for), jobs.into_inner());
    bench.note(&what, format!("{:.2}% of a core", meter.percent()));
    bench.judge("soak, false `stuck`", wrong.len().to_string(), "0", wrong.is_empty());
    let repeated = right.len() - found.len();
    let measured = format!("{} of {} found, {repeated} repeated", readable.len() - missed.len(), readable.len());
    let met = !readable.is_empty() && missed.is_empty() && repeated == 0;
    bench.judge("soak, stalls of readable processes", measured, "each found once", met);
    bench.note("soak, stalls of processes that cannot be read", denied.len().to_string());

    // The first fifth is the warm-up.
    let fifth = readings.len().div_ceil(5);
    for (index, name) in ["PSS in MiB", "descriptors", "threads"].into_iter().enumerate() {
        let typical = |part: &[[f64; 3]]| median(part.iter().map(|reading| reading[index]).collect());
        let medians: Vec<_> = readings.chunks(fifth).map(typical).collect();
        let measured = medians.iter().map(|median| format!("{median:.1}")).collect::<Vec<_>>().join(", ");
        let flat = medians.last().zip(medians.get(1)).is_some_and(|(last, second)| *last <= 1.15 * second);
        bench.judge(&format!("soak, {name} in each fifth"), measured, "the last within 15% of the second", flat);
    }
}
