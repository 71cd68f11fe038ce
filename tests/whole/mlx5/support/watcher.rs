//! The daemon of a node with an adapter. If the test fails, it prints what the daemon and the adapter last saw.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::adapter::control;
use crate::support::daemon::{Daemon, Setup};
use crate::support::wait_for;

/// Settings for a test of what users get. Otherwise the daemon looks every 0.2 s and calls 2 s a stall.
pub const DEFAULT_TIMES: &str = "interval = 1\nstuck_after = 10";

/// Long enough for a false `stuck` to show, with the tests' usual `stuck_after`.
pub const TWICE_STUCK_AFTER: Duration = Duration::from_secs(4);

pub struct Watcher {
    pub daemon: Daemon,
}

impl Watcher {
    /// `settings` are lines of the `[watch]` section.
    pub fn start(settings: &str) -> Self {
        Self { daemon: Self::setup(settings).start() }
    }

    pub fn on_node(node: u32, settings: &str) -> Self {
        Self { daemon: Self::setup(settings).wrap(["on-node", &format!("node{node}")]).start() }
    }

    fn setup(settings: &str) -> Setup {
        Setup::new().args(["--sysfs", "/sys"]).config(&format!("[watch]\n{settings}\n"))
    }

    pub fn report(&self) -> Value {
        self.daemon.ask(r#"{"op": "dump", "all": true}"#)
    }

    /// One of the report's lists, such as `qps`.
    pub fn list(&self, name: &str) -> Vec<Value> {
        serde_json::from_value(self.report()[name].take()).unwrap()
    }

    pub fn qps_of(&self, pid: u32) -> Vec<Value> {
        self.list("qps").into_iter().filter(|qp| qp["pid"] == pid).collect()
    }

    #[track_caller]
    pub fn wait_for_qp(&self, pid: u32, state: &str) -> Value {
        wait_for(&format!("a QP that is {state}"), || self.qps_of(pid).into_iter().find(|qp| qp["state"] == state))
    }

    #[track_caller]
    pub fn wait_until_idle(&self, pid: u32) {
        wait_for("every QP to be idle", || {
            let qps = self.qps_of(pid);
            (!qps.is_empty() && qps.iter().all(|qp| qp["state"] == "idle")).then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_job(&self, state: &str) {
        wait_for(&format!("the job to be {state}"), || self.list("jobs").into_iter().find(|job| job["state"] == state));
    }

    #[track_caller]
    pub fn wait_for_status(&self, status: &str) {
        wait_for(&format!("the status to be {status}"), || (self.report()["status"] == status).then_some(()));
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.daemon.events().into_iter().filter(|event| event["event"] == kind).collect()
    }

    /// The kinds of all events so far, in order.
    pub fn event_kinds(&self) -> Vec<String> {
        self.daemon.events().iter().map(|event| event["event"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits for the event of this kind that has `earlier` of its kind before it.
    #[track_caller]
    pub fn wait_for_event(&self, kind: &str, earlier: usize) -> Value {
        wait_for(&format!("a {kind} event"), || self.events(kind).into_iter().nth(earlier))
    }

    /// Asserts that there is no alarm and no new event for so long, and that the status is then `ok`.
    /// It may be `unknown` for a moment, between the listing of a new QP and its first reading.
    #[track_caller]
    pub fn assert_raises_nothing_for(&self, time: Duration) {
        let (before, end) = (self.event_kinds(), Instant::now() + time);
        while Instant::now() < end {
            let report = self.report();
            assert!(report["status"] == "ok" || report["status"] == "unknown", "{report}");
            std::thread::sleep(Duration::from_millis(200));
        }
        self.wait_for_status("ok");
        assert_eq!(self.event_kinds(), before);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for command in ["dump -a", "events"] {
            let output = self.daemon.client(command).output().unwrap();
            println!("$ qpwatch {command}\n{}", String::from_utf8_lossy(&output.stdout));
        }
        println!("{}", self.daemon.dump());
        for qp in control("list").iter().filter(|qp| qp.requests > 0 || qp.queued > 0).take(20) {
            println!("{qp:?}");
        }
    }
}
