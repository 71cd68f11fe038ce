//! How long a stall goes unreported.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Bench;
use crate::meter::Meter;
use crate::rig::{Rig, Shape};
use crate::support::Running;
use crate::support::daemon::Daemon;

/// Stalls in different ranks, this far apart, so that one comes near the worst moment of a sweep's round. All begin
/// before the first is reported, which could make the daemon look sooner at the rest of the job.
const STALLS: usize = 8;
const BETWEEN_STALLS: Duration = Duration::from_millis(700);

/// Follows a job's `stuck` events.
pub struct StuckEvents {
    _client: Running,
    /// The path of each QP, and when its event arrived.
    arrivals: Receiver<(String, Instant)>,
}

impl StuckEvents {
    pub fn follow(daemon: &Daemon, job: &str) -> Self {
        let mut command = daemon.client(&format!("events --follow --json --job {job}"));
        let mut client = Running::start(command.stdout(Stdio::piped()));
        let lines = BufReader::new(client.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, arrivals) = channel();
        std::thread::spawn(move || {
            let events = lines.map(|line| serde_json::from_str::<Value>(&line).unwrap());
            for event in events.filter(|event| event["event"] == "stuck") {
                let _ = sender.send((event["path"].as_str().unwrap().to_owned(), Instant::now()));
            }
        });
        Self { _client: client, arrivals }
    }

    /// The longest time from a stall to its event, in seconds. Infinite if one takes twice the target.
    /// `stalls` has each QP's path, and when it stalled.
    pub fn slowest(&self, mut stalls: Vec<(String, Instant)>, target: f64) -> f64 {
        let last = stalls.iter().map(|(_, began)| *began).max().unwrap();
        let deadline = last + Duration::from_secs_f64(2.0 * target);
        let mut slowest = Duration::ZERO;
        while !stalls.is_empty() {
            let patience = deadline.saturating_duration_since(Instant::now());
            let Ok((path, arrived)) = self.arrivals.recv_timeout(patience) else { return f64::INFINITY };
            for (_, began) in stalls.extract_if(.., |(stalled, began)| *stalled == path && *began < arrived) {
                slowest = slowest.max(arrived - began);
            }
        }
        slowest.as_secs_f64()
    }
}

/// `stall` gets a rank and a QP, and gives the path of the QP that it has stalled.
fn time_stalls(bench: &mut Bench, shape: Shape, what: &str, target: f64, stall: impl Fn(&Rig, usize, usize) -> String) {
    let rig = bench.rig(shape);
    let events = StuckEvents::follow(&rig.daemon, "1000");
    let meter = Meter::start(rig.daemon.pid());
    let begin = |index| {
        std::thread::sleep(BETWEEN_STALLS);
        let rank = (shape.ranks - 1) * index / (STALLS - 1);
        let qp = (shape.qps_in_rank - 1) * index / (STALLS - 1);
        let began = Instant::now();
        (stall(rig, rank, qp), began)
    };
    let seconds = events.slowest((0..STALLS).map(begin).collect(), target);
    let percent = meter.percent();
    rig.node.tell("recover");
    bench.judge_at_most(&format!("{shape}: {what}"), seconds, target, " s");
    bench.note(&format!("{shape}: CPU meanwhile"), format!("{percent:.2}% of a core"));
}

pub fn one_stall(bench: &mut Bench, shape: Shape, target: f64) {
    time_stalls(bench, shape, "a single stall", target, |rig, rank, qp| rig.node.stall(rank, qp).path);
}

pub fn new_qp(bench: &mut Bench, shape: Shape, target: f64) {
    bench.rig(shape).settle();
    let add = |rig: &Rig, rank, _| rig.node.qps(&format!("add-stalled {rank}")).remove(0).path;
    time_stalls(bench, shape, "a new QP's stall", target, add);
}
