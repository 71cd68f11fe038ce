//! A job that has communicated and then falls silent, judged by what its rank is doing.

use rustix::process::Signal;
use serde_json::Value;

use super::rank::{JOB, Rank};
use super::scene::Scene;
use crate::support::daemon::Daemon;
use crate::support::{qpwatch, wait_for};

const QUIET_AFTER: f64 = 2.0;

struct Job {
    daemon: Daemon,
    scene: Scene,
    sent: u16,
}

impl Job {
    /// Returns once the daemon has seen the job's last traffic.
    fn start(rank: Rank, settings: &str) -> Self {
        let scene = Scene::idle(rank);
        let daemon = scene.daemon().config(&format!("[watch]\nquiet_after = {QUIET_AFTER}\n{settings}")).start();
        let mut job = Self { daemon, scene, sent: 510 };
        job.communicate();
        job
    }

    fn communicate(&mut self) {
        wait_for("traffic to be seen", || {
            self.sent += 100;
            self.scene.advance_to(self.sent);
            (self.report()["state"] == "communicating").then_some(())
        });
    }

    fn report(&self) -> Value {
        self.daemon.dump()["jobs"][0].clone()
    }

    /// Waits until it is in this state after three times the silence that makes a job quiet.
    fn stays_calm(&self, state: &str) {
        wait_for(&format!("a long silence while {state}"), || {
            let job = self.report();
            (job["state"] == state && job["silent_s"].as_f64()? >= 3.0 * QUIET_AFTER).then_some(())
        });
        assert_eq!((self.daemon.events(), &self.daemon.dump()["status"]), (vec![], &"ok".into()));
    }
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_job_that_only_waits_turns_quiet_and_resumes_with_traffic() {
    let mut job = Job::start(Rank::doing("ucp-wait"), "");
    assert_eq!(job.daemon.wait_for_event("quiet")["job"], JOB);
    assert_eq!((&job.report()["state"], &job.daemon.dump()["status"]), (&"waiting".into(), &"warning".into()));
    job.communicate();
    assert_eq!(job.daemon.wait_for_event("resumed")["job"], JOB);
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_job_that_computes_beside_a_progress_thread_is_working() {
    Job::start(Rank::doing("compute ucp-wait"), "").stays_calm("working");
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_job_that_writes_a_long_checkpoint_is_working() {
    Job::start(Rank::doing("checkpoint"), "").stays_calm("working");
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_suspended_job_is_never_quiet() {
    let job = Job::start(Rank::doing("checkpoint"), "");
    job.scene.rank.signal(Signal::STOP);
    job.stays_calm("suspended");
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_rank_in_a_gpu_runtime_is_not_working_and_turns_quiet_only_after_the_longer_silence() {
    let job = Job::start(Rank::with_library("libcuda.so.1", "library-wait"), "gpu_quiet_after = 7");
    let quiet = job.daemon.wait_for_event("quiet");
    assert!(quiet["quiet_s"].as_f64().unwrap() >= 7.0, "{quiet}");
    let process = &job.daemon.dump()["processes"][0];
    assert_eq!((&process["activity"], &process["library"]), (&"gpu".into(), &"libcuda".into()));
}

#[test]
#[ignore = "needs UCX and perf events"]
fn a_check_of_one_job_warns_if_it_waited_throughout_and_not_if_it_worked() {
    for (behaviours, code, state) in [("log ucp-wait", 1, "waiting"), ("checkpoint", 0, "working")] {
        let (exit, report) = Scene::idle(Rank::doing(behaviours)).check_with(qpwatch(), &["--job", JOB]);
        assert_eq!((exit, &report["jobs"][0]["state"]), (code, &state.into()), "{report}");
    }
}
