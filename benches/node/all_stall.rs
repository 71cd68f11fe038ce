//! A whole job hangs, and another user's QP stalls meanwhile.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::Bench;
use crate::detection::StuckEvents;
use crate::meter::{self, Meter};
use crate::rig::{Rig, Shape, processes};
use crate::support::node::{Node, USERS};
use crate::support::wait_for;

const ALL_REPORTED: f64 = 60.0;
const OTHER_REPORTED: f64 = 20.0;
/// By then the large job's stalls are suspects, and all of them ask to be confirmed.
const OTHER_STALLS_AFTER: Duration = Duration::from_secs(8);
const OTHER_JOB: &str = "2000";

pub fn run(bench: &mut Bench, shape: Shape) {
    let rig = bench.rig(shape);
    rig.settle();
    let other = start_other_job(rig);
    let events = StuckEvents::follow(&rig.daemon, OTHER_JOB);
    // The metrics count the stuck QPs, where a report would list them all, at a cost that would be measured too.
    let metrics = rig.daemon.dir.path().join("qpwatch.prom");
    let section = format!("[metrics]\ntextfile = '{}'\ntextfile_interval = '2s'\n", metrics.display());
    rig.reconfigure(|config| config + &section);
    wait_for("the metrics", || stuck_qps(&metrics));

    // An earlier scenario may have added QPs, and the other user's counts too.
    let expected = rig.node.qps("qps").len() + 1;
    let meter = Meter::start(rig.daemon.pid());
    rig.node.tell("stall");
    let (mut pss, mut stuck) = (0.0_f64, 0);
    let (seconds, cpu, other_seconds) = std::thread::scope(|scope| {
        let other = &other;
        let other_seconds = scope.spawn(move || {
            sleep(OTHER_STALLS_AFTER);
            let began = Instant::now();
            events.slowest(vec![(other.stall(0, 0).path, began)], OTHER_REPORTED)
        });
        while stuck < expected && meter.started.elapsed().as_secs_f64() < 2.0 * ALL_REPORTED {
            sleep(Duration::from_millis(500));
            pss = pss.max(meter::pss(rig.daemon.pid()));
            stuck = stuck_qps(&metrics).unwrap();
        }
        (meter.started.elapsed().as_secs_f64(), meter.seconds(), other_seconds.join().unwrap())
    });
    // So many stalls are not healed quickly.
    bench.rig = None;

    let what = |figure| format!("{shape} all stall: {figure}");
    let measured = format!("{stuck} of {expected} in {seconds:.1} s");
    let met = stuck == expected && seconds <= ALL_REPORTED;
    bench.judge(&what("all reported"), measured, &format!("{ALL_REPORTED} s"), met);
    bench.judge_at_most(&what("CPU"), cpu, 15.0, " CPU-seconds");
    bench.judge_at_most(&what("memory"), pss, 128.0, " MiB");
    bench.judge_at_most(&what("another user's stall"), other_seconds, OTHER_REPORTED, " s");
}

fn start_other_job(rig: &Rig) -> Node {
    let flags = format!("{} --libucp --ranks 1 --qps 16 --job {OTHER_JOB}", rig.shape.traffic);
    let other = Node::with(&flags).user(USERS[0]).start();
    wait_for("the other user's job to be read", || {
        let report = rig.daemon.ask(serde_json::json!({"op": "dump", "job": OTHER_JOB}));
        let is_read = |coverage: &serde_json::Value| coverage["method"] == "direct" && coverage["unexamined"] == 0;
        processes(&report).any(|process| is_read(&process["coverage"])).then_some(())
    });
    other
}

fn stuck_qps(metrics: &Path) -> Option<usize> {
    let page = std::fs::read_to_string(metrics).ok()?;
    let value = page.lines().find_map(|line| line.strip_prefix(r#"qpwatch_qps{state="stuck"} "#))?;
    Some(value.parse::<f64>().unwrap() as usize)
}
