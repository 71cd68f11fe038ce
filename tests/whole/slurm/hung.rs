//! The event `hung` and the example actions, for real Open MPI jobs on a cluster that `docs/rollout.md` has set up.

use serde_json::{Value, json};

use super::cluster::{Cluster, LAB, sh, shell};
use super::{OTHER, OWNER, job};
use crate::hangs::launch::{line, source};
use crate::support::daemon::json_lines;
use crate::support::manual::blocks;
use crate::support::node::isolated;
use crate::support::{Running, json, wait_for};

const ACTIONS: &str = "/etc/qpwatch/qpwatch.toml.d/actions.toml";

struct Site {
    cluster: Cluster,
    /// The checklist's last step.
    end_dry_run: String,
}

impl Site {
    /// Follows the checklist as far as the dry run. The lab's nodes share their `/etc`, and it starts the daemons.
    fn set_up(grace_s: u32) -> Self {
        let cluster = Cluster::without_hooks();
        cluster.build_package();
        for dir in ["lib", "share"] {
            let mount = format!("mount -t overlay -o lowerdir={LAB}/package/{dir}:/usr/{dir} package /usr/{dir}");
            ["n1", "n2"].iter().for_each(|node| _ = cluster.on(node, &mount));
            sh(0, &mount);
        }
        let mut steps =
            blocks(&include_str!("../../../docs/rollout.md").replace("/shared/", &format!("{LAB}/shared/")));
        let (_, end_dry_run) = steps.pop().unwrap();
        steps.iter().for_each(|(_, step)| _ = sh(0, &format!("set -e\n{step}")));
        cluster.install("sendmail", &format!("cat >>{LAB}/mail"));
        sh(0, &format!("mpicc.openmpi -O2 -g -pthread {} -o {LAB}/bin/cases", source("cases.c").display()));
        let flags = "--oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo \
            --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1";
        cluster.install("mpi", &format!("HOME=/tmp exec mpirun.openmpi {flags} -n 2 --map-by node cases \"$@\""));
        sh(0, &format!("sed -i 's/\"30m\"/{grace_s}/' {ACTIONS}"));
        Self { cluster, end_dry_run }
    }

    fn armed(grace_s: u32) -> Self {
        let site = Self::set_up(grace_s);
        sh(0, &site.end_dry_run);
        site
    }

    fn submit(&self, options: &str, line: &str) -> String {
        self.cluster.submit(OWNER, options, line)
    }

    /// Both nodes' events of one kind for a job.
    fn events(&self, job: &str, kind: &str) -> Vec<Value> {
        let of_node = |node| {
            let line = format!("qpwatch events --json --since 1h --job {job} --socket {LAB}/{node}/run/qpwatch.sock");
            json_lines(&mut shell(0, &line))
        };
        ["n1", "n2"].into_iter().flat_map(of_node).filter(|event| event["event"] == kind).collect()
    }

    fn wait_for_event(&self, job: &str, kind: &str) -> Value {
        wait_for(&format!("{kind} of job {job}"), || self.events(job, kind).pop())
    }

    fn wait_for_doubt(&self, job: &str, doubt: &str) {
        let hung = self.wait_for_event(job, "hung");
        assert!(hung["certain"] == false && hung["message"].as_str().unwrap().contains(doubt), "{hung}");
    }

    /// Runs a job that hangs until it is cancelled. Any job that hung before it has then had its time.
    fn outlast_the_grace_period(&self) {
        wait_for_state(&self.submit("-w n1", "mpi mismatched_receive"), "CANCELLED");
    }

    fn stats(&self) -> Value {
        json(&mut shell(0, "qpwatch stats --json --since 1h")).1
    }
}

fn state(job: &str) -> String {
    sh(0, &format!("squeue -h -t all -j {job} -o %T"))
}

fn wait_for_state(job: &str, wanted: &str) {
    wait_for(&format!("job {job} to be {wanted}"), || (state(job) == wanted).then_some(()));
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn a_deadlock_gives_one_event_one_mail_and_one_cancellation_but_only_after_the_dry_run() {
    isolated(|| {
        let site = Site::set_up(15);
        let cluster = &site.cluster;
        let spared = site.submit("-N2", "mpi mismatched_receive");
        cluster.wait_for_journal(&format!("action cancel on hung of job {spared}: dry run: would run"));
        assert_eq!((state(&spared), cluster.log("mail")), ("RUNNING".into(), String::new()));
        cluster.cancel(&spared);
        wait_for_state(&site.submit("-w n1", "true"), "COMPLETED");

        sh(0, &site.end_dry_run);
        let id = site.submit("-N2", "mpi mismatched_receive");
        wait_for_state(&id, "CANCELLED");
        let [hung] = &site.events(&id, "hung")[..] else { panic!("not exactly one") };
        let suspect = &hung["suspects"][0];
        assert_eq!(json!([hung["certain"], suspect["host"], suspect["rank"]]), json!([true, "n2", 1]));
        assert!(!cluster.journal().contains("cases.c"), "the journal has the program's frames");
        let mail = cluster.log("mail");
        println!("{mail}\n{}", cluster.journal());
        assert_eq!(mail.matches("Subject:").count(), 1);
        assert!(mail.contains(&format!("is in MPI_Recv at {}", line("cases.c", "receive"))));
        assert_eq!(cluster.journal().matches(&format!("action cancel on hung of job {id}")).count(), 1);
        for told in [cluster.log(&format!("out/{id}.log")), sh(OWNER, &format!("scontrol show job {id}"))] {
            assert!(told.contains(&format!("qpwatch cancelled this job: job {id} has been hung")), "{told}");
        }
        let verdict = job(OWNER, &id).1;
        let actions: Vec<_> = verdict["actions"].as_array().unwrap().iter().map(|action| &action["name"]).collect();
        assert_eq!(json!([verdict["hung"], actions]), json!([true, ["tell-owner", "cancel"]]));

        // The job with no rank has left no summary. Each of the others held two nodes for 15 s or more.
        let stats = site.stats();
        assert_eq!(
            json!([stats["jobs"], stats["hung_jobs"], stats["suspects"]]),
            json!([2, 2, [{"host": "n2", "jobs": 2}]])
        );
        let elapsed = |job: &String| {
            let times = sh(0, &format!("SLURM_TIME_FORMAT=%s squeue -h -t all -j {job} -o '%S %e'"));
            times.split(' ').map(|time| time.parse::<f64>().unwrap()).reduce(|start, end| end - start).unwrap()
        };
        // The epilogs come a little after the end that Slurm notes.
        let most_s = 2.0 * (elapsed(&spared) + elapsed(&id) + 20.0);
        assert!((60.0..most_s).contains(&(stats["lost_node_hours"].as_f64().unwrap() * 3600.0)), "{stats}");
        let as_other = |group: &str| {
            sh(0, &format!("setpriv --reuid {OTHER} --regid {group} --clear-groups qpwatch stats || echo $?"))
        };
        assert!(as_other("adm").starts_with("2 jobs: 2 hung"));
        let refused = as_other("nogroup");
        assert!(refused.contains("4 files could not be used") && refused.ends_with("\n3"), "{refused}");
    });
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn cancelling_the_task_that_has_the_arrays_id_leaves_the_others() {
    isolated(|| {
        let site = Site::armed(0);
        let script = "if [ $SLURM_ARRAY_TASK_ID = 2 ]; then mpi mismatched_receive; else mpi allreduce_loop; fi";
        let array = site.submit("-N2 --array=1-2", script);
        wait_for_state(&format!("{array}_2"), "CANCELLED");
        assert_eq!(state(&format!("{array}_1")), "RUNNING");
    });
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn a_job_that_computes_elsewhere_has_a_step_that_works_or_opts_out_is_not_cancelled() {
    isolated(|| {
        let site = Site::armed(0);
        let computes = site.submit("-N2", "mpi serial_phase");
        site.cluster.install("work", "exec sha256sum /dev/zero");
        let has_step = site.submit("-N2", "srun --overlap -N1 -n1 -w n2 work & mpi mismatched_receive");
        let opts_out = site.submit("-N2", "QPWATCH_KEEP=1 mpi mismatched_receive");
        site.wait_for_event(&computes, "quiet");
        site.wait_for_doubt(&has_step, "sha256sum");
        site.wait_for_doubt(&opts_out, "QPWATCH_KEEP=1");
        site.outlast_the_grace_period();
        assert_eq!([&computes, &has_step, &opts_out].map(|job| state(job)), ["RUNNING"; 3]);
        assert!(site.events(&computes, "hung").is_empty());
        assert!(!site.cluster.log("mail").contains(&format!("Subject: Job {computes} ")));
        assert!(site.cluster.log("mail").contains(&format!("Subject: Job {has_step} may be hung")));

        // Once the step has ended, the hang is certain.
        site.cluster.on("n2", "pkill -x sha256sum");
        wait_for_state(&has_step, "CANCELLED");
        assert_eq!(site.events(&has_step, "hung").len(), 1);
        [&computes, &opts_out].into_iter().for_each(|job| site.cluster.cancel(job));
        let stats = site.stats();
        assert_eq!(json!([stats["jobs"], stats["hung_jobs"]]), json!([4, 3]), "{stats}");
    });
}

#[test]
#[ignore = "needs root, Slurm, Open MPI and gdb"]
fn a_job_that_is_suspended_or_debugged_during_its_grace_period_is_not_cancelled() {
    isolated(|| {
        let site = Site::armed(30);
        let [suspended, debugged] = [(); 2].map(|()| site.submit("-N2", "mpi mismatched_receive"));
        assert_eq!(site.wait_for_event(&suspended, "hung")["certain"], true);
        sh(0, &format!("scontrol suspend {suspended}"));
        assert_eq!(site.wait_for_event(&debugged, "hung")["certain"], true);
        let rank = site.cluster.wait_for_process("n2", |rank| rank["job"] == debugged.as_str() && rank["rank"] == 1);
        let gdb = format!(
            "exec nsenter -m -p -t {} gdb -batch -p {} -ex continue",
            site.cluster.daemon_pid("n2"),
            rank["pid"]
        );
        let _gdb = Running::start(&mut shell(0, &gdb));
        site.outlast_the_grace_period();
        assert_eq!([state(&suspended), state(&debugged)], ["SUSPENDED", "RUNNING"]);
        assert!(job(OWNER, &debugged).1["doubt"].as_str().unwrap().contains("rank 1 on n2 is under a debugger"));
    });
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn a_job_with_a_silent_node_is_not_cancelled() {
    isolated(|| {
        let site = Site::armed(0);
        // Its rank on n2 sleeps, so that the job cannot be found hung before the node falls silent.
        let id = site.submit("-N2", "mpi own_sleep");
        site.wait_for_event(&id, "quiet");
        site.cluster.on("n2", "pkill -KILL -x slurmd");
        site.wait_for_doubt(&id, "a node did not answer");
        site.cluster.wait_for_journal(&format!("action tell-owner on hung of job {id}: done"));
        site.outlast_the_grace_period();
        assert_eq!(state(&id), "RUNNING");
    });
}
