//! How long a stall goes unreported.

use std::io::{BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Bench;
use crate::meter::Meter;
use crate::rig::{Rig, STUCK_AFTER, Shape};

const PATIENCE: Duration = Duration::from_secs(300);

/// Causes a fault, and gives the seconds until each of the QPs that it names is reported. If it names none, any will do.
fn time_to_report(rig: &Rig, fault: impl FnOnce() -> Vec<String>) -> f64 {
    let mut stream = rig.daemon.connect();
    stream.write_all(b"{\"op\": \"events\", \"follow\": true}\n").unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let (started, since) = (Instant::now(), jiff::Timestamp::now());
    let mut awaited = fault();
    let events = BufReader::new(stream).lines().map_while(Result::ok);
    let reported = events.map(|line| serde_json::from_str::<Value>(&line).unwrap()).any(|event| {
        let is_new = || event["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() >= since;
        event["event"] == "stuck" && is_new() && {
            awaited.retain(|path| event["path"] != *path);
            awaited.is_empty()
        }
    });
    if reported { started.elapsed().as_secs_f64() } else { f64::INFINITY }
}

/// Four ranks far apart, so that the slowest report comes near the worst moment in the daemon's round.
fn spread(rig: &Rig) -> impl Iterator<Item = (usize, usize)> {
    let (ranks, qps) = (rig.shape.ranks(), rig.shape.qps / rig.shape.ranks());
    (0..4).map(move |index| ((ranks - 1) * index / 3, (qps - 1) * (3 - index) / 3))
}

fn stall_some(rig: &Rig) -> f64 {
    time_to_report(rig, || spread(rig).map(|(rank, qp)| rig.node.stall(rank, qp).path).collect())
}

fn heal(rig: &Rig) {
    rig.node.tell("recover");
    rig.settle(PATIENCE);
}

fn judge(bench: &mut Bench, what: &str, shape: Shape, seconds: f64, limit: f64) {
    bench.judge(&format!("{what}, {shape}"), format!("{seconds:.1} s"), &format!("{limit} s"), seconds <= limit);
}

pub fn one_stall(bench: &mut Bench, shape: Shape) {
    let rig = bench.rig(shape);
    let seconds = stall_some(rig);
    heal(rig);
    judge(bench, "one QP stalls", shape, seconds, STUCK_AFTER + 10.0);
}

pub fn new_qp(bench: &mut Bench, shape: Shape) {
    let rig = bench.rig(shape);
    let add = |(rank, _)| rig.node.qps(&format!("add-stalled {rank}")).remove(0).path;
    let seconds = time_to_report(rig, || spread(rig).map(add).collect());
    heal(rig);
    judge(bench, "a new QP stalls at once", shape, seconds, 120.0);
}

pub fn every_rank(bench: &mut Bench, shape: Shape) {
    let rig = bench.rig(shape);
    let seconds = time_to_report(rig, || {
        rig.node.tell("stall");
        Vec::new()
    });
    // So many stalls are not healed quickly.
    bench.rig = None;
    judge(bench, "every QP stalls, first report", shape, seconds, STUCK_AFTER + 10.0);
}

pub fn through_files(bench: &mut Bench, shape: Shape) {
    let rig = bench.rig(shape);
    let meter = Meter::start(rig.daemon.pid());
    let seconds = stall_some(rig);
    let percent = meter.percent();
    // No row follows on this node, and healing would take another round.
    bench.rig = None;
    let measured = format!("{seconds:.1} s at {percent:.2}%");
    bench.judge(&format!("one QP stalls, {shape}"), measured, "120 s at 1%", seconds <= 120.0 && percent <= 1.0);
}
