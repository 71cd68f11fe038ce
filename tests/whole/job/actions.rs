//! `[[action]]` under a real daemon, on a node with no scheduler.

use std::fs;

use serde_json::Value;

use super::NO_SCHEDULER;
use crate::support::daemon::Setup;
use crate::support::node::Node;
use crate::support::{scratch, wait_for};

#[test]
fn actions_get_the_event_wait_their_time_and_keep_to_their_limits() {
    let (node, dir) = (Node::start("--ranks 1 --qps 8 --mode plain"), scratch());
    let record = |name: &str, keys: &str| {
        let file = dir.path().join(name);
        format!("[[action]]\nname = '{name}'\non = ['stuck']\ncommand = ['tee', '-a', {file:?}]\n{keys}\n")
    };
    let hang = "[[action]]\non = ['stuck']\ncommand = ['sleep', '600']\ntimeout = 0.5\nmax_per_hour = 1\n";
    let actions = [
        record("few", "max_per_hour = 3"),
        record("once", "once_per_job = true"),
        record("late", "after = 4"),
        record("never", "after = '1h'"),
    ];
    let daemon = Setup::new().watch(node.parent()).config(&format!("{NO_SCHEDULER}{hang}{}", actions.concat())).start();
    let lines = |name: &str| {
        fs::read_to_string(dir.path().join(name)).unwrap_or_default().lines().map(String::from).collect::<Vec<_>>()
    };

    node.tell("stall all");
    wait_for("the late action on every QP", || (lines("late").len() == 8).then_some(()));
    wait_for("the deadline", || {
        daemon.stderr().contains("action sleep on stuck of job 1000: failed: it was killed").then_some(())
    });
    assert_eq!(["few", "once", "never"].map(|name| lines(name).len()), [3, 1, 0]);
    assert!(daemon.events().contains(&serde_json::from_str::<Value>(&lines("once")[0]).unwrap()));
    assert_eq!(daemon.stderr().matches("action few has reached its max_per_hour").count(), 1);
}
