//! Commands inside a step, against a tree that takes requests and never answers them.

use std::fs;

use serde_json::Value;

use super::cluster::{CGROUP, Cluster, LAB, sh, shell};
use super::{OWNER, job, observed};
use crate::support::node::isolated;
use crate::support::{json, signal, wait_for};

/// The owner's command line, as a further step of the job.
fn in_step(id: &str, line: &str) -> std::process::Command {
    shell(OWNER, &format!("timeout 60 srun --overlap --jobid {id} {line}"))
}

/// Waits until only the wedged job's own steps are left.
fn await_end_of_other_steps(id: &str) {
    let is_its_own = |step: &str| step == format!("{id}.0") || step == format!("{id}.batch");
    wait_for("the other steps to end", || sh(0, "squeue -h -s -o %i").lines().all(is_its_own).then_some(()));
}

fn only_process(report: &Value) -> &Value {
    let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report}") };
    process
}

#[test]
#[ignore = "needs root, FUSE and Slurm"]
fn commands_in_a_step_drain_no_node_when_a_tree_is_wedged() {
    isolated(|| {
        let cluster = Cluster::start("", &format!("{CGROUP}UnkillableStepTimeout=10\n"));
        // The simulator takes its commands from a FIFO, which stays open for as long as this test holds it.
        let (commands, answers) = (format!("{LAB}/out/commands"), format!("{LAB}/out/answers"));
        sh(OWNER, &format!("mkfifo {commands}"));
        let mut commands_file = fs::OpenOptions::new().read(true).write(true).open(&commands).unwrap();
        cluster.install(
            "rank",
            &format!("exec fake-vfs --ranks 1 --job $SLURM_JOB_ID --mode fuse <{commands} >{answers}"),
        );
        let id = cluster.submit(OWNER, "-w n1", "srun rank");
        cluster.wait_for_process("n1", observed(&id));

        // With no daemon, `job` falls back on a check of its own.
        let daemon = cluster.daemon_pid("n1");
        signal(daemon, rustix::process::Signal::TERM);
        wait_for("the daemon to stop", || fs::read_link(format!("/proc/{daemon}/exe")).is_err().then_some(()));
        std::io::Write::write_all(&mut commands_file, b"wedge 0\n").unwrap();
        wait_for("the tree to be wedged", || (fs::read_to_string(&answers).unwrap().lines().count() > 1).then_some(()));

        // A user's reader cannot leave the step, so it sends nothing.
        let (code, verdict) = job(OWNER, &format!("{id} -i 1"));
        assert_eq!((code, cluster.node("n1").as_str()), (3, "mixed none"), "{verdict}");
        await_end_of_other_steps(&id);
        let (code, report) = json(&mut in_step(&id, "qpwatch check -i 1 --json"));
        let process = only_process(&report);
        assert_eq!((code, process["visibility"].as_str()), (3, Some("denied")), "{report}");
        assert!(process["reason"].as_str().unwrap().contains("qpwatch run"), "{process}");
        for line in
            ["doctor", &format!("record -i 1 -o {LAB}/out/recording"), &format!("run --watch {LAB}/out/seen sleep 2")]
        {
            let output = in_step(&id, &format!("qpwatch {line}")).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code().is_some_and(|code| code <= 3) && !said.contains("Usage"),
                "{line}: {output:?}"
            );
        }

        // Root's reader does leave it, and its request is taken.
        let (code, report) = json(&mut shell(0, "timeout 60 srun -w n1 qpwatch check -i 3 --json"));
        assert_eq!(only_process(&report)["visibility"], "unresponsive", "{code} {report}");
        await_end_of_other_steps(&id);
        cluster.wait_for_node("n1", "mixed none");
        cluster.cancel(&id);
        cluster.wait_for_node("n1", "idle none");
    });
}
