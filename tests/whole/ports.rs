//! The node's ports in reports and events, and as the cause of a stall.

mod blame;
mod first_reading;
mod over_time;
pub mod sysfs;

use serde_json::{Value, json};

use crate::activity::rank::{JOB, Rank};
use crate::activity::scene::Scene;
use crate::support::daemon::Daemon;
use crate::support::{qpwatch, wait_for};

fn wait_for_port(daemon: &Daemon) {
    wait_for("the first look", || {
        let report = daemon.dump();
        (report["ports"][0]["state"] == "active" && report["processes"][0]["devices"][0] == "mlx5_0").then_some(())
    });
}

/// The QP's event of this kind, while one counter keeps growing.
fn event_while_growing(kind: &str, counter: &str) -> Value {
    let scene = Scene::stalled(Rank::doing("ucp-wait"));
    let daemon = scene.daemon().start();
    let mut total = 100;
    wait_for("the stall", || {
        total += 30;
        scene.set_port(counter, total);
        daemon.events().into_iter().find(|event| event["event"] == kind)
    })
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_link_that_drops_names_its_processes_and_explains_their_stall() {
    let scene = Scene::stalled(Rank::doing("sleep"));
    let daemon = scene.daemon().start();
    wait_for_port(&daemon);
    scene.set_port("phys_state", "2: Polling");
    scene.set_port("state", "1: DOWN");

    let down = daemon.wait_for_event("port-down");
    assert_eq!((&down["device"], &down["port"]), (&json!("mlx5_0"), &json!(1)));
    assert_eq!((&down["processes"][0]["pid"], &down["processes"][0]["job"]), (&json!(scene.rank.pid()), &json!(JOB)));
    assert_eq!(daemon.wait_for_event("stuck")["cause"], "link-down");
    let text = String::from_utf8(daemon.client("explain 0x1a2b").output().unwrap().stdout).unwrap();
    assert!(text.contains("mlx5_0:1 is down (polling)") && text.contains("this node"), "{text}");

    scene.set_port("state", "4: ACTIVE");
    daemon.wait_for_event("port-up");
}

#[test]
#[ignore = "needs UCX and perf events"]
fn the_counter_that_grows_gives_the_cause() {
    for (counter, kind, cause) in [
        ("counters/symbol_error", "stuck", "link-errors"),
        ("hw_counters/local_ack_timeout_err", "stuck", "retransmitting"),
        ("hw_counters/rnr_nak_retry_err", "unconfirmed", "receiver-not-ready"),
    ] {
        assert_eq!(event_while_growing(kind, counter)["cause"], cause);
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn errors_and_a_lower_rate_are_events_and_a_warning() {
    let scene = Scene::idle(Rank::doing("sleep"));
    let daemon = scene.daemon().config("[ports]\nmax_errors = 4").start();
    wait_for_port(&daemon);
    scene.set_port("counters/symbol_error", 105);
    scene.set_port("rate", "50 Gb/sec (1X HDR)");
    daemon.wait_for_event("port-errors");
    daemon.wait_for_event("port-slow");
    let report = daemon.dump();
    let port = &report["ports"][0];
    assert_eq!(
        json!([report["status"], port["faults"], port["growth"]["symbol_error"], port["rate_gbps"]]),
        json!(["warning", ["errors", "slow"], 5, 50.0])
    );
}

#[test]
#[ignore = "needs UCX and perf events"]
fn old_totals_odd_counters_and_a_port_without_a_cable_are_no_fault_unless_it_is_required() {
    let scene = Scene::idle(Rank::doing("sleep"));
    scene.set_port("counters/symbol_error", 60000);
    scene.set_port("counters/port_rcv_errors", "N/A (no PMA)");
    scene.set_port("../2/state", "1: DOWN");
    let (code, report) = scene.check();
    assert_eq!(
        (code, &report["complete"], &report["ports"][1]["state"]),
        (0, &json!(true), &json!("down")),
        "{report}"
    );

    let config = scene.sysfs().join("qpwatch.toml");
    std::fs::write(&config, "[ports]\nrequired = ['mlx5_0:1', 'mlx5_0:2', 'mlx5_1:1']").unwrap();
    let (code, report) = scene.check_with(qpwatch(), &["--config", config.to_str().unwrap()]);
    let faults: Vec<_> = report["ports"].as_array().unwrap().iter().map(|port| &port["faults"]).collect();
    assert_eq!(json!([code, faults]), json!([2, [[], ["down"], ["down"]]]));
}
