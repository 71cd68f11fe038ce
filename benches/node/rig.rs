//! A simulated node under a daemon that has the default settings and has settled.

use std::fmt;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::daemon::{Daemon, Setup};
use crate::support::node::Node;
use crate::support::signal;

pub const STUCK_AFTER: f64 = 10.0;
const HURRY: &str = "cpu_budget = 100";

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Traffic {
    Idle,
    Streaming,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    Direct,
    Vfs,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub qps: usize,
    pub traffic: Traffic,
    pub method: Method,
}

impl Shape {
    pub fn ranks(self) -> usize {
        if self.qps < 12_800 { self.qps / 1000 } else { 128 }
    }

    pub fn node(self) -> Node {
        Node::start(&format!("{} --ranks {} --qps {}", self.traffic, self.ranks(), self.qps / self.ranks()))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}/{}", self.qps, self.traffic, self.method)
    }
}

/// A daemon that finds the node's mounts by itself. `tuning` goes in its `[watch]` section.
pub fn daemon(interval: f64, tuning: &str) -> Daemon {
    Setup::new().config(&format!("[watch]\ninterval = {interval}\nstuck_after = {STUCK_AFTER}\n{tuning}\n")).start()
}

pub struct Rig {
    pub shape: Shape,
    pub daemon: Daemon,
    pub node: Node,
    /// How long the daemon took to examine every QP, unless the wait was given up.
    pub settled_in: Option<f64>,
}

impl Rig {
    pub fn start(shape: Shape, cpu_budget: f64) -> Self {
        let rig = match shape.method {
            Method::Direct => Self::tuned(shape, 1.0, &format!("cpu_budget = {cpu_budget}")),
            // At 1% of a core the first round through the files of a large node takes many minutes, so it is hurried.
            Method::Vfs => {
                let rig = Self::tuned(shape, 1.0, HURRY);
                let config = std::fs::read_to_string(&rig.daemon.config_file).unwrap();
                std::fs::write(&rig.daemon.config_file, config.replace(HURRY, "")).unwrap();
                signal(rig.daemon.pid(), Signal::HUP);
                rig
            }
        };
        // For it to spend the budget that it has saved, and to learn what a read costs at this pace.
        std::thread::sleep(Duration::from_secs(if shape.ranks() > 1 { 60 } else { 10 }));
        rig
    }

    pub fn tuned(shape: Shape, interval: f64, tuning: &str) -> Self {
        let node = shape.node();
        let daemon = daemon(interval, &format!("direct = {}\n{tuning}", shape.method == Method::Direct));
        let mut rig = Self { shape, daemon, node, settled_in: None };
        rig.settled_in = rig.settle(Duration::from_secs(600));
        rig
    }

    /// Waits until every QP is known to be healthy, and read by the intended method.
    pub fn settle(&self, patience: Duration) -> Option<f64> {
        let started = Instant::now();
        while started.elapsed() < patience {
            let report = self.daemon.dump();
            let method = self.shape.method.to_string();
            if healthy(&report) >= self.shape.qps && coverage(&report).all(|it| it["method"] == method) {
                return Some(started.elapsed().as_secs_f64());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        None
    }

    /// The FUSE requests that each rank has taken.
    pub fn requests(&self) -> Vec<u64> {
        self.node.tell("status").iter().map(|rank| rank["requests"].as_u64().unwrap()).collect()
    }
}

pub fn healthy(report: &Value) -> usize {
    ["idle", "active"].iter().map(|state| report["counts"][state].as_u64().unwrap() as usize).sum()
}

fn coverage(report: &Value) -> impl Iterator<Item = &Value> {
    report["processes"].as_array().unwrap().iter().map(|process| &process["coverage"])
}

/// The age in seconds of each process's oldest look.
pub fn look_ages(report: &Value) -> impl Iterator<Item = f64> {
    coverage(report).filter_map(|coverage| coverage["oldest_look_s"].as_f64())
}

/// How many of its endpoints' files the node has served.
pub fn files_opened(node: &Node) -> u64 {
    let ranks = node.tell("status");
    let touched = ranks.iter().flat_map(|rank| rank["touched"].as_object().unwrap());
    touched.filter(|(path, _)| path.contains("/ep/*/")).map(|(_, count)| count.as_u64().unwrap()).sum()
}
