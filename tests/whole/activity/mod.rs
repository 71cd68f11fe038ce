//! The same stall, judged by what its process is doing.

mod jobs;
pub mod rank;
pub mod scene;

use rustix::process::Signal;
use serde_json::{Value, json};

use self::rank::{Rank, program, without_perf};
use self::scene::Scene;
use crate::support::node::{Node, isolated};
use crate::support::{QPWATCH, wait_for};

/// The exit code, the QP's state and cause, and the process's activity.
fn verdict((code, report): (i32, Value)) -> Value {
    json!([code, report["qps"][0]["state"], report["qps"][0]["cause"], report["processes"][0]["activity"]])
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_stall_is_stuck_while_its_process_collects_completions() {
    for behaviours in ["poll", "efd-epoll", "sleep poll-nap"] {
        let scene = Scene::stalled(Rank::doing(behaviours));
        assert_eq!(verdict(scene.check()), json!([2, "stuck", "unknown", "polling"]), "{behaviours}");
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_stall_is_unpolled_and_no_fault_while_its_process_does_something_else() {
    for (behaviours, activity) in
        [("compute", "computing"), ("idle-loop async=poll-nap", "sleeping"), ("block", "blocked")]
    {
        let scene = Scene::stalled(Rank::doing(behaviours));
        assert_eq!(verdict(scene.check()), json!([0, "unpolled", "not-polling", activity]), "{behaviours}");
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn polling_in_another_library_does_not_make_ucxs_stall_stuck() {
    let scene = Scene::stalled(Rank::with_library("libnccl.so.2", "library-spin"));
    assert_eq!(verdict(scene.check()), json!([0, "unpolled", "not-polling", "polling"]));
}

#[test]
#[ignore = "needs UCX and perf events"]
fn without_perf_a_stall_is_an_unconfirmed_warning_with_a_remedy() {
    let (code, report) = Scene::stalled(Rank::doing("poll")).check_with(without_perf(QPWATCH), &[]);
    assert!(report.to_string().contains("allow perf_event_open"), "{report}");
    assert_eq!(verdict((code, report)), json!([1, "suspect", "unknown", "unknown"]));
}

#[test]
#[ignore = "needs UCX and perf events"]
fn time_spent_computing_does_not_count_and_explain_gives_the_evidence() {
    let rank = Rank::doing("switch");
    rank.signal(Signal::USR1);
    let scene = Scene::stalled(rank);
    let daemon = scene.daemon().config("[watch]\nunpolled_warn_after = 6").start();
    assert_eq!(daemon.wait_for_event("unpolled")["activity"], "computing");
    assert_eq!(daemon.dump()["status"], "warning");
    assert_eq!(daemon.events().len(), 1);

    let switched = std::time::Instant::now();
    scene.rank.signal(Signal::USR1);
    let stuck = daemon.wait_for_event("stuck");
    assert!(stuck["stalled_s"].as_f64().unwrap() <= switched.elapsed().as_secs_f64() + 1.0, "{stuck}");

    let text = String::from_utf8(daemon.client("explain 0x1a2b").output().unwrap().stdout).unwrap();
    for evidence in ["stuck", "its main thread polls", "mlx5_0:1 is up"] {
        assert!(text.contains(evidence), "no {evidence:?} in {text}");
    }
    let mut index = 510;
    wait_for("the recovery", || {
        index += 1;
        scene.advance_to(index);
        daemon.events().iter().any(|event| event["event"] == "recovered").then_some(())
    });
}

#[test]
#[ignore = "needs root, FUSE, UCX and perf events"]
fn without_wchan_a_wait_for_a_file_server_is_still_blocked() {
    isolated(|| {
        let server = Node::start("--mode fuse");
        server.stop(0);
        let file = server.parent().join(format!("{}/uct", server.pid(0)));
        let rank = Rank::start(std::process::Command::new(program("rank")).arg("stat").env("FILE", file));
        rank.hide_wchan();
        assert_eq!(verdict(Scene::stalled(rank).check()), json!([0, "unpolled", "not-polling", "blocked"]));
    });
}
