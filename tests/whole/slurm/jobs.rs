//! `job` on a real Slurm, for jobs that are more than one id, and jobs that cannot be examined.

use serde_json::{Value, json};

use super::cluster::{CGROUP, Cluster, LAB, sh, shell};
use super::{OTHER, OWNER, SHARED, job, wait_for_stall};
use crate::support::node::isolated;
use crate::support::wait_for;

const HEALTHY: &str = "fake-vfs streaming --single --mode fuse";
/// The simulator stalls rank 0.
const STUCK: &str = "env SLURM_PROCID=0 fake-vfs stall --single --mode fuse";

/// Waits until the node's daemon reads this many ranks, and has each of their jobs in a summary.
fn wait_for_ranks(cluster: &Cluster, node: &str, ranks: usize) {
    wait_for("the ranks", || {
        let report = cluster.dump(node);
        let observed: Vec<_> =
            report["processes"].as_array()?.iter().filter(|it| it["visibility"] == "observed").collect();
        let is_summarized = |process: &&Value| {
            let id = process["job"].as_str().unwrap_or_default();
            cluster.log(&format!("{node}/lib/qpwatch/jobs/{id}/{node}.{OWNER}.json")).contains("visibility")
        };
        (observed.len() == ranks && observed.iter().all(is_summarized)).then_some(())
    });
}

/// Gives the node of a task.
fn wait_for_start(id: &str) -> String {
    let node = || sh(0, &format!("squeue -h -t running -j {id} -o %N")).lines().next().map(String::from);
    wait_for("the job to start", node)
}

/// Arguments with which `job` knows only the summaries, as when the scheduler has forgotten the job.
fn forgotten(id: &str) -> String {
    std::fs::write(format!("{LAB}/forgetful.toml"), format!("job.scheduler = 'none'\nhook.{SHARED}")).unwrap();
    format!("{id} --config {LAB}/forgetful.toml")
}

#[track_caller]
fn assert_one_stuck_qp(uid: u32, arguments: &str, host: &str, ranks: u64) -> Value {
    let (code, verdict) = job(uid, &format!("{arguments} --timeout 80"));
    let found = json!([code, verdict["stuck"], verdict["stalls"][0]["host"], verdict["ranks"], verdict["silent"]]);
    assert_eq!(found, json!([2, 1, host, ranks, []]), "{arguments}: {verdict}");
    assert!(!verdict["notes"].to_string().contains("requeued"), "{verdict}");
    verdict
}

/// The second of two components is stuck. `wrapper` starts its rank.
fn judge_heterogeneous_job(slurm: &str, wrapper: &str) {
    let cluster = Cluster::start(SHARED, slurm);
    let id = cluster.submit(OWNER, "-w n1 : -w n2", &format!("srun {HEALTHY} : {wrapper} {STUCK}"));
    wait_for_stall(&cluster, "n2");
    ["n1", "n2"].into_iter().for_each(|node| wait_for_ranks(&cluster, node, 1));
    let names = [id.clone(), format!("{id}+1"), (id.parse::<u32>().unwrap() + 1).to_string()];
    for name in &names {
        assert_eq!(assert_one_stuck_qp(OWNER, name, "n2", 2)["ended"], false);
    }
    assert_one_stuck_qp(0, &id, "n2", 2);

    cluster.cancel(&id);
    for arguments in names.iter().flat_map(|name| [name.clone(), forgotten(name)]) {
        assert_eq!(assert_one_stuck_qp(OWNER, &arguments, "n2", 2)["ended"], true);
    }
}

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn a_heterogeneous_job_with_one_stuck_component_is_critical_while_it_runs_and_afterwards() {
    isolated(|| judge_heterogeneous_job(CGROUP, ""));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_heterogeneous_job_is_covered_without_cgroups() {
    isolated(|| judge_heterogeneous_job("", ""));
}

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn a_heterogeneous_job_is_covered_where_a_component_has_lost_its_environment() {
    isolated(|| judge_heterogeneous_job(CGROUP, "env -i PATH=/usr/local/bin:/usr/bin"));
}

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn an_action_on_a_later_component_requeues_the_whole_heterogeneous_job() {
    isolated(|| {
        let action = super::requeue_when_stuck();
        let cluster = Cluster::start(&format!("{SHARED}\n{action}"), CGROUP);
        let id = cluster.submit(OWNER, "-w n1 : -w n2", &format!("srun {HEALTHY} : {STUCK}"));
        let states = || sh(0, &format!("squeue -h -t all -j {id} -O State,RestartCnt | xargs"));
        wait_for("both components to wait again", || (states() == "PENDING 1 PENDING 1").then_some(()));
    });
}

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn an_array_with_one_stuck_task_is_critical_while_it_runs_and_afterwards() {
    isolated(|| {
        let cluster = Cluster::start(SHARED, CGROUP);
        // Three tasks do not fit on one node. The last has the array's id as its raw id, and is healthy.
        let script = format!("if [ $SLURM_ARRAY_TASK_ID = 1 ]; then srun {STUCK}; else srun {HEALTHY}; fi");
        let id = cluster.submit(OWNER, "-c2 --array=1-3", &script);
        let hosts = [1, 2, 3].map(|task| wait_for_start(&format!("{id}_{task}")));
        wait_for_stall(&cluster, &hosts[0]);
        for node in ["n1", "n2"] {
            wait_for_ranks(&cluster, node, hosts.iter().filter(|host| *host == node).count());
        }
        let judge = |arguments: &dyn Fn(&str) -> String| {
            let verdict = assert_one_stuck_qp(OWNER, &arguments(&id), &hosts[0], 3);
            let statuses: Vec<_> = verdict["tasks"].as_array().unwrap().iter().map(|task| &task["status"]).collect();
            assert_eq!(statuses, ["critical", "ok", "ok"], "{verdict}");
            assert_eq!(verdict["stalls"][0]["task"], format!("{id}_1"));
            for (task, headline) in [(1, "CRITICAL"), (3, "OK")] {
                let line = format!("qpwatch job --timeout 80 {} || true", arguments(&format!("{id}_{task}")));
                let screen = sh(OWNER, &line);
                assert!(screen.starts_with(&format!("{headline}: job {id}_{task} ")), "{screen}");
            }
        };
        judge(&|id| id.into());
        cluster.cancel(&format!("{id}_1"));
        judge(&|id| id.into());
        cluster.cancel(&id);
        judge(&|id| id.into());
        judge(&forgotten);
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn what_cannot_be_examined_is_unknown_for_its_real_cause() {
    isolated(|| {
        let cluster = Cluster::start("", "");
        let id = cluster.submit(OWNER, "-N2", &format!("srun {HEALTHY}"));
        wait_for_ranks(&cluster, "n2", 1);
        let is_unknown = |uid, arguments: &str, cause: &str| {
            let (code, verdict) = job(uid, arguments);
            assert_eq!((code, &verdict["suspects"]), (3, &json!([])), "{verdict}");
            assert!(verdict.to_string().contains(cause), "{verdict}");
        };
        is_unknown(OTHER, &id, &format!("belongs to user {OWNER}"));
        is_unknown(OWNER, "4242 -i1", "is not known to the scheduler");
        cluster.install("srun", "echo 'srun: error: Unable to create step for job: Step limit reached' >&2; exit 1");
        is_unknown(OWNER, &id, "Step limit reached");

        // A login node has Slurm's configuration, and no slurmd among its processes.
        let dump = shell(0, "unshare -pf --mount-proc qpwatch dump").output().unwrap();
        let advice = String::from_utf8_lossy(&dump.stderr);
        assert!(advice.contains("qpwatch job ID") && !advice.contains("systemctl"), "{advice}");
    });
}
