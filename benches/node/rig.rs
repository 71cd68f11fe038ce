//! A simulated node under a daemon that has the default settings and has settled.

use std::fmt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::daemon::{Daemon, Setup};
use crate::support::node::Node;
use crate::support::signal;

/// The tests' daemon is quicker than the default unless its configuration names these.
const DEFAULTS: &str = "[watch]\ninterval = 1\nstuck_after = 10\n";
const HURRY: &str = "cpu_budget = 100";
const LONGEST_SETTLING: Duration = Duration::from_secs(180);
/// For the daemon to learn what a sweep costs.
const WARM_UP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Traffic {
    Idle,
    Streaming,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    Direct,
    Vfs,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub ranks: usize,
    pub qps_in_rank: usize,
    pub workers: usize,
    pub traffic: Traffic,
    pub method: Method,
}

impl Shape {
    pub fn qps(self) -> usize {
        self.ranks * self.qps_in_rank
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} QPs", self.qps(), self.traffic)?;
        if self.workers > 1 {
            write!(f, ", {} workers a rank", self.workers)?;
        }
        if self.method == Method::Vfs {
            write!(f, ", files only")?;
        }
        Ok(())
    }
}

/// A daemon that finds the node's mounts by itself. `more` follows the keys of its `[watch]` section.
pub fn daemon(more: &str) -> Daemon {
    Setup::new().config(&format!("{DEFAULTS}{more}\n")).start()
}

pub struct Rig {
    pub shape: Shape,
    pub daemon: Daemon,
    pub node: Node,
}

impl Rig {
    pub fn start(shape: Shape) -> Self {
        let Shape { ranks, qps_in_rank, workers, traffic, method } = shape;
        let node = Node::start(&format!("{traffic} --libucp --ranks {ranks} --qps {qps_in_rank} --workers {workers}"));
        let daemon = match method {
            Method::Direct => daemon(""),
            // The target begins once each QP has been read, so that first round is hurried.
            Method::Vfs => daemon(&format!("direct = false\n{HURRY}")),
        };
        let rig = Self { shape, daemon, node };
        let seconds = rig.settle();
        eprintln!("{shape}: all were read after {seconds:.0} s");
        if method == Method::Vfs {
            rig.reconfigure(|config| config.replace(HURRY, ""));
        }
        sleep(WARM_UP);
        rig
    }

    pub fn reconfigure(&self, change: impl FnOnce(String) -> String) {
        let config = std::fs::read_to_string(&self.daemon.config_file).unwrap();
        std::fs::write(&self.daemon.config_file, change(config)).unwrap();
        signal(self.daemon.pid(), Signal::HUP);
    }

    /// Waits until every QP is known to be healthy, and read by the intended method. Gives the seconds that it took.
    pub fn settle(&self) -> f64 {
        let started = Instant::now();
        let method = self.shape.method.to_string();
        loop {
            let report = self.daemon.dump();
            let count = |state: &str| report["counts"][state].as_u64().unwrap() as usize;
            let are_healthy = count("idle") + count("active") >= self.shape.qps() && count("stuck") == 0;
            if are_healthy && processes(&report).all(|process| process["coverage"]["method"] == method) {
                return started.elapsed().as_secs_f64();
            }
            assert!(started.elapsed() < LONGEST_SETTLING, "{} never settled: {}", self.shape, report["counts"]);
            sleep(Duration::from_secs(2));
        }
    }

    /// The FUSE requests that each rank has taken.
    pub fn requests(&self) -> Vec<u64> {
        self.node.tell("status").iter().map(|rank| rank["requests"].as_u64().unwrap()).collect()
    }
}

pub fn processes(report: &Value) -> impl Iterator<Item = &Value> {
    report["processes"].as_array().unwrap().iter()
}
