//! The hooks, `job` and actions on a real two-node Slurm, set up with the snippets that are shipped.

pub mod cluster;
mod cluster_cgroup;
mod hung;
mod jobs;
mod rollout;
mod turns;
mod wedged;

use rustix::process::Signal;
use serde_json::{Value, json};

use self::cluster::{Cluster, LAB, sh, shell};
use crate::support::node::{USERS, isolated};
use crate::support::ucx::{PERFTEST_LOOP, Ucx};
use crate::support::{json, signal, wait_for};

const OWNER: u32 = USERS[0];
const OTHER: u32 = USERS[1];
const SHARED: &str = "summary_dir = '/run/lab/summaries'";

fn job(uid: u32, arguments: &str) -> (i32, Value) {
    json(&mut shell(uid, &format!("qpwatch job --json {arguments}")))
}

/// An action that has the example requeue a job with a stuck QP, as if that were a certain hang.
fn requeue_when_stuck() -> String {
    let words = format!("'env', 'QPWATCH_EVENT=hung', 'QPWATCH_CERTAIN=true', '{LAB}/packaging/actions/requeue'");
    format!("[[action]]\nname = 'requeue'\non = ['stuck']\nonce_per_job = true\ncommand = [{words}]\n")
}

fn observed(job: &str) -> impl Fn(&Value) -> bool {
    move |process| {
        process["job"] == job && process["visibility"] == "observed" && process["coverage"]["source"] == "mount"
    }
}

fn wait_for_stall(cluster: &Cluster, node: &str) -> Value {
    wait_for("a stuck QP", || cluster.dump(node)["qps"].as_array()?.iter().find(|qp| qp["state"] == "stuck").cloned())
}

/// Starts a cluster whose nodes have `ucx_vfs`, and gives the command line of a UCX program.
fn with_real_ucx(slurm: &str) -> (Cluster, String) {
    let perftest = Ucx::Fuse.program("ucx_perftest");
    let cluster = Cluster::start(&format!("path = [{:?}]", perftest.parent().unwrap()), slurm);
    (cluster, format!("UCX_TLS=posix,self nice -n 19 {} {}", perftest.display(), PERFTEST_LOOP.join(" ")))
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn real_ucx_is_observed_through_the_prologs_server_until_the_users_last_job_ends() {
    isolated(|| {
        let (cluster, program) = with_real_ucx("");
        let jobs = [OWNER, OWNER, OTHER].map(|uid| cluster.submit(uid, "-w n1", &program));
        for job in &jobs {
            cluster.wait_for_process("n1", observed(job));
        }
        let servers = || cluster.on("n1", "sh -c 'ps -C ucx_vfs -o uid= --sort uid | xargs'");
        let trees = || cluster.on("n1", "sh -c 'grep -c ^ucx_perftest@ /proc/mounts || true'");

        cluster.cancel(&jobs[0]);
        assert_eq!((servers(), trees()), (format!("{OWNER} {OTHER}"), "2".into()));

        cluster.cancel(&jobs[1]);
        wait_for("the server to stop", || (servers() == OTHER.to_string()).then_some(()));
        cluster.on("n1", &format!("test -d /run/user/{OWNER}/ucx"));

        let next = cluster.submit(OWNER, "-w n1", &program);
        cluster.wait_for_process("n1", observed(&next));
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn real_ucx_is_observed_in_a_job_with_a_private_tmp() {
    isolated(|| {
        let (cluster, program) = with_real_ucx("JobContainerType=job_container/tmpfs\nPrologFlags=Contain\n");
        let id = cluster.submit(OWNER, "-w n1", &format!("touch /tmp/private; {program}"));
        let process = cluster.wait_for_process("n1", observed(&id));
        cluster.on("n1", &format!("test -e /proc/{}/root/tmp/private -a ! -e /tmp/private", process["pid"]));
        cluster.cancel(&id);
        cluster.wait_for_node("n1", "idle none");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_stalled_job_that_is_cancelled_leaves_its_story_and_its_nodes_in_service() {
    isolated(|| {
        let cluster = Cluster::start(&format!("drain = true\n{SHARED}"), "");
        let array = cluster.submit(OWNER, "-N2 --array=7", "srun fake-vfs stall --single --mode fuse");
        let qp = wait_for_stall(&cluster, "n1");
        cluster.wait_for_process("n2", observed(&array));
        cluster.cancel(&array);

        let (code, verdict) = job(OWNER, &array);
        let stall = &verdict["stalls"][0];
        assert_eq!((code, &verdict["ended"], &verdict["nodes"]), (2, &json!(true), &json!(2)), "{verdict}");
        assert_eq!((&stall["host"], &stall["rank"], &stall["qp_num"]), (&json!("n1"), &json!(0), &qp["qp_num"]));
        assert_eq!(verdict["since"], stall["since"]);
        assert!(verdict["watched"].as_f64().is_some());
        ["n1", "n2"].into_iter().for_each(|node| cluster.wait_for_node(node, "idle none"));

        // Also by its array form, once the scheduler has forgotten it, and for nobody else.
        std::fs::write(format!("{LAB}/forgetful.toml"), format!("job.scheduler = 'none'\nhook.{SHARED}")).unwrap();
        assert_eq!(job(OWNER, &format!("{array}_7 --config {LAB}/forgetful.toml")).1["stalls"], verdict["stalls"]);
        let refused = shell(OTHER, &format!("qpwatch job {array}")).output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains("Permission denied"), "{refused:?}");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_claimed_job_id_requeues_nothing_and_alters_no_summary() {
    isolated(|| {
        let tell = format!(
            "[[action]]\non = ['stuck']\nonce_per_job = true\ncommand = ['{LAB}/packaging/actions/tell-owner']"
        );
        let cluster = Cluster::start(&format!("{SHARED}\n{tell}\n{}after = 4", requeue_when_stuck()), "");
        cluster.install("sendmail", &format!("cat >>{LAB}/mail"));
        let restarts = |job: &str| sh(0, &format!("squeue -h -t all -j {job} -O RestartCnt"));
        let victim = cluster.submit(OWNER, "-w n1", "fake-vfs streaming --single -p /tmp/victim --mode fuse");
        cluster.wait_for_process("n1", observed(&victim));

        let claim = format!("SLURM_JOB_ID={victim} fake-vfs stall --single -p /tmp/claim --mode fuse");
        let impostor = cluster.submit(OTHER, "-w n1", &claim);
        let refusal =
            format!("action requeue on stuck of job {victim}: not run: uid {OTHER} claims a job that belongs");
        wait_for("the refusal", || cluster.log("n1/daemon.log").contains(&refusal).then_some(()));
        assert_eq!((restarts(&victim), cluster.log("mail")), ("0".into(), String::new()));
        cluster.cancel(&victim);
        cluster.cancel(&impostor);
        let verdict = job(OWNER, &victim).1;
        assert_eq!((&verdict["uid"], &verdict["ranks"], &verdict["stalls"]), (&json!(OWNER), &json!(1), &json!([])));
        assert_eq!(sh(0, &format!("ls {LAB}/summaries/{victim}")), format!("n1.{OWNER}.json"));

        // The same actions do act on a job of one's own, and once, although it stalls on both nodes.
        let own = cluster.submit(OTHER, "-N2", "srun env SLURM_PROCID=0 fake-vfs stall --single --mode fuse");
        wait_for("the requeue", || (restarts(&own) == "1").then_some(()));
        let turns = || cluster.journal().matches(&format!("tell-owner on stuck of job {own}:")).count();
        wait_for("both nodes to have tried", || (turns() == 2).then_some(()));
        assert_eq!(cluster.log("mail").matches(&format!("Subject: Job {own} may be hung")).count(), 1);

        // The run that stalled keeps its summary when the job runs again.
        wait_for("the requeued job to wait", || {
            (sh(0, &format!("squeue -h -j {own} -o %T")) == "PENDING").then_some(())
        });
        // Slurm refuses a run that starts in the second in which it revoked the last one's credential.
        sh(0, &format!("scontrol update JobId={own} StartTime=now+3"));
        let stalls = || cluster.log("n1/daemon.log").matches(&format!("job {own} stuck:")).count();
        wait_for("the second run", || (stalls() == 2 || restarts(&own) == "2").then_some(()));
        cluster.cancel(&own);
        assert_eq!(
            sh(0, &format!("cd {LAB}/summaries/{own}; echo n1*")),
            format!("n1.{OTHER}.json n1.{OTHER}.run1.json")
        );
        let last = job(OTHER, &format!("--from {LAB}/summaries/{own} --hosts n1")).1;
        assert!(last["stalls"].as_array().unwrap().len() <= 2, "{last}");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_required_port_drains_its_node_until_it_is_repaired_and_other_drains_stay() {
    isolated(|| {
        let cluster = Cluster::start("drain = true\n[ports]\nrequired = ['mlx5_0:1']", "");
        sh(0, "scontrol update NodeName=n2 State=DRAIN Reason='bad DIMM'");
        for node in ["n2", "n1"] {
            Cluster::set_port(node, "1: DOWN");
        }
        cluster.wait_for_node("n1", "drained qpwatch: port mlx5_0:1 is down");
        let health = "env SLURMD_NODENAME=n2 /etc/slurm/qpwatch/health 2>&1";
        wait_for("the hook to pass n2 over", || {
            cluster.on("n2", health).contains("n2 is out of service for another reason").then_some(())
        });

        for node in ["n2", "n1"] {
            Cluster::set_port(node, "4: ACTIVE");
        }
        cluster.wait_for_node("n1", "idle none");
        cluster.on("n2", health);
        assert_eq!(cluster.node("n2"), "drained bad DIMM");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_prolog_that_finds_the_port_down_keeps_the_job_off_the_node() {
    isolated(|| {
        let cluster = Cluster::start("drain = true\n[ports]\nrequired = ['mlx5_0:1']", "");
        std::fs::write("/etc/slurm/qpwatch/health", "#!/bin/sh\n").unwrap();
        Cluster::set_port("n1", "1: DOWN");
        // On an overloaded machine the hook gives up, and the job runs.
        wait_for("a prolog that finishes in time", || {
            let _ = shell(0, "scontrol update NodeName=n1 State=RESUME").output();
            std::fs::write(format!("{LAB}/out/hooks.log"), "").unwrap();
            let ran = shell(OWNER, "srun -w n1 true").output().unwrap().status.success();
            let notes = cluster.log("out/hooks.log");
            (!notes.contains("in time") && !notes.contains("within")).then(|| assert!(!ran, "{notes}"))
        });
        cluster.wait_for_node("n1", "drained qpwatch: port mlx5_0:1 is down");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn jobs_run_as_usual_with_the_daemon_dead_or_stopped_the_config_broken_or_qpwatch_gone() {
    isolated(|| {
        let cluster = Cluster::start(&format!("drain = true\n{SHARED}"), "");
        signal(cluster.daemon_pid("n1"), Signal::KILL);
        signal(cluster.daemon_pid("n2"), Signal::STOP);
        let cut_short = "cd /usr/local/bin; head -c 9000 qpwatch >part; chmod +x part; mv part qpwatch";
        let other_version = "printf '#!/bin/sh\necho usage: qpwatch; exit 2' >/usr/local/bin/qpwatch";
        let broken_config = "echo '[[[' >/etc/qpwatch/qpwatch.toml";
        for damage in ["true", broken_config, cut_short, other_version, "rm /usr/local/bin/qpwatch"] {
            sh(0, damage);
            assert_eq!(sh(OWNER, "srun -N2 printenv SLURMD_NODENAME | sort | xargs"), "n1 n2");
            ["n1", "n2"].into_iter().for_each(|node| cluster.wait_for_node(node, "idle none"));
        }
        let (code, verdict) = json(crate::support::qpwatch().args([
            "job",
            "--json",
            "--config=/dev/null",
            "--from",
            "/run/lab/summaries/1",
        ]));
        assert_eq!((code, &verdict["complete"]), (3, &json!(false)), "{verdict}");
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_running_job_points_at_the_stopped_rank_and_not_at_the_one_that_waits() {
    isolated(|| {
        let cluster = Cluster::start("", "");
        let id = cluster.submit(OWNER, "-N2", "srun fake-vfs stall --single --mode fuse");
        let pid = cluster.wait_for_process("n2", observed(&id))["pid"].clone();
        cluster.on("n2", &format!("kill -STOP {pid}"));
        wait_for_stall(&cluster, "n1");
        cluster.wait_for_process("n2", |process| process["activity"] == "stopped");

        let blames_the_stopped_rank = |uid| {
            let (code, verdict) = job(uid, &format!("{id} -i 3 --timeout 80"));
            let suspects = verdict["suspects"].as_array().unwrap();
            assert_eq!((code, &verdict["silent"], suspects.len()), (2, &json!([]), 1), "{verdict}");
            assert_eq!(
                (&suspects[0]["host"], &suspects[0]["rank"], &suspects[0]["pid"]),
                (&json!("n2"), &json!(1), &pid)
            );
            assert_eq!((&verdict["stalls"][0]["host"], &verdict["stalls"][0]["rank"]), (&json!("n1"), &json!(0)));
        };
        blames_the_stopped_rank(OWNER);
        blames_the_stopped_rank(0);

        // A node without a daemon answers with a check.
        signal(cluster.daemon_pid("n1"), Signal::KILL);
        blames_the_stopped_rank(OWNER);
    });
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn a_node_that_does_not_answer_srun_is_the_suspect() {
    isolated(|| {
        let cluster = Cluster::start("", "");
        let id = cluster.submit(OWNER, "-N2", "srun fake-vfs stall --single --mode fuse");
        cluster.wait_for_process("n2", observed(&id));
        wait_for_stall(&cluster, "n1");
        cluster.on("n2", &format!("kill -STOP $(cat {LAB}/slurmd-n2.pid)"));
        let mut patience = 3..;
        let answered =
            || Some(job(OWNER, &format!("{id} --timeout {}", patience.next()?))).filter(|it| it.1["nodes"] == 1);
        let (code, verdict) = wait_for("n1's answer to come in time", answered);
        assert_eq!((code, &verdict["silent"], &verdict["suspects"][0]["host"]), (2, &json!(["n2"]), &json!("n2")));
    });
}
