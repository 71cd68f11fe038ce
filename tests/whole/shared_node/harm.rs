//! Reading can crash a process, so qpwatch reads little, and nothing where it is told not to.

use serde_json::json;

use crate::check::look::{check, check_of, look, process, stuck};
use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, isolated};
use crate::support::wait_for;

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn processes_that_opt_out_or_are_excluded_get_no_request() {
    isolated(|| {
        let stall = "stall --ranks 1";
        let spared = [
            Node::with(stall).env("QPWATCH_DISABLE", "1").start(),
            Node::with(stall).user(USERS[0]).start(),
            Node::with(stall).user(USERS[1]).start(),
            Node::with(stall).named("fragile_mpi").start(),
        ];
        let watched = Node::with(stall).env("QPWATCH_DISABLE", "0").start();
        let rules = "[watch]\nexclude_users = ['daemon', '2']\nexclude_commands = ['fragile*']\n";
        let daemon = Setup::new().config(rules).start();
        let (_, checked) = look(check().arg("--config").arg(&daemon.config_file));
        daemon.wait_for_event("stuck");
        for report in [checked, daemon.dump()] {
            assert_eq!((stuck(&report), &report["complete"]), (vec![(watched.pid(0), "0x100")], &json!(false)));
            for node in &spared {
                assert_eq!((&process(&report, node.pid(0))["visibility"], node.requests(0)), (&json!("opted-out"), 0));
            }
        }
    });
}

#[test]
#[ignore = "needs FUSE"]
fn opting_out_holds_under_a_path_too_and_leaves_the_status_alone() {
    let node = Node::with("stall").env("QPWATCH_DISABLE", "1").start();
    let (code, report) = look(&mut check_of(&node));
    assert_eq!((code, &report["complete"], node.requests(0)), (0, &json!(false), 0), "{report}");
}

#[test]
#[ignore = "needs FUSE"]
fn only_what_a_verdict_needs_is_touched() {
    let node = Node::start("stall --ranks 1 --transports rc_mlx5,dc_mlx5,rc_verbs,ud");
    assert_eq!(look(&mut check_of(&node)).0, 2);
    let directories = ["*", "worker", "iface", "ep", "dci", "dci_pool"];
    let counters = ["qp_num", "prev_sw_pi", "sig_pi", "bb_max", "available", "unsignaled", "hw_ci", "cq_available"];
    let needed = [&directories[..], &counters, &["psn", "acked_psn", "flags", "qstart", "qend"]].concat();
    let status = node.status(0);
    let touched = status["touched"].as_object().unwrap();
    let is_needed =
        |path: &String| path.starts_with("uct/worker") && needed.contains(&path.rsplit('/').next().unwrap());
    assert!(!touched.is_empty() && touched.keys().all(is_needed), "{status}");
}

#[test]
#[ignore = "needs FUSE"]
fn a_process_whose_endpoints_are_vanishing_is_listed_less_and_its_stall_is_still_found() {
    // Opaque names are never used again, so each closed endpoint's directory is seen to go.
    let node = Node::start("streaming --qps 8 --opaque-names");
    let daemon = Setup::new().watch(node.parent()).config("watch.direct = false\nwatch.cpu_budget = 50").start();
    wait_for("every QP to be read", || (daemon.dump()["counts"]["active"] == 16).then_some(()));
    let listings = |rank| node.status(rank)["touched"]["uct/worker/*/iface/*/ep"].as_u64().unwrap();
    let before = [0, 1].map(listings);
    let so_far = |rank: usize| listings(rank) - before[rank];
    wait_for("the calm rank to be listed many times", || node.tell("churn 0").pop().filter(|_| so_far(1) >= 16));
    assert!(so_far(0) <= so_far(1) / 2, "{} against {}", so_far(0), so_far(1));
    let stalled = node.qps("add-stalled 0").remove(0);
    assert_eq!(daemon.wait_for_event("stuck")["path"], stalled.path);
}
