//! Actions on a stuck QP, where the nodes share no directory.

use std::io::Write;

use super::OWNER;
use super::cluster::{Cluster, LAB, sh};
use crate::support::node::isolated;
use crate::support::wait_for;

#[test]
#[ignore = "needs root and Slurm"]
fn an_action_runs_once_in_each_episode_whichever_node_sees_it_and_no_example_ends_the_job() {
    isolated(|| {
        let action = |words: &str| format!("[[action]]\non = ['stuck']\nonce_per_job = true\ncommand = [{words}]\n");
        let examples = ["requeue", "cancel"].map(|name| action(&format!("'{LAB}/packaging/actions/{name}'")));
        let cluster = Cluster::start(&(action(&format!("'tee', '-a', '{LAB}/runs'")) + &examples.concat()), "");
        sh(0, &format!("mkfifo -m 666 {LAB}/commands0 {LAB}/commands1"));
        cluster.install("rank", &format!("exec fake-vfs streaming --single --mode fuse <>{LAB}/commands$SLURM_PROCID"));
        let job = cluster.submit(OWNER, "-N2", "srun rank");
        for node in ["n1", "n2"] {
            cluster.wait_for_process(node, |rank| rank["counts"]["active"].as_u64() > Some(0));
        }
        let tell = |rank: u32, command: &str| {
            let mut commands = std::fs::File::options().write(true).open(format!("{LAB}/commands{rank}")).unwrap();
            writeln!(commands, "{command}").unwrap();
        };
        let runs_after = |attempts: usize| {
            let count = || cluster.journal().matches("action tee on stuck").count();
            wait_for("the nodes to have tried", || (count() == attempts).then_some(()));
            cluster.log("runs").lines().count()
        };

        tell(1, "stall all:0");
        assert_eq!(runs_after(1), 1);
        tell(0, "stall all:0");
        assert_eq!(runs_after(2), 1);
        for name in ["requeue", "cancel"] {
            cluster.wait_for_journal(&format!(
                "action {name} on stuck of job {job}: failed: exit status: 1: a job is ended only"
            ));
        }

        [0, 1].into_iter().for_each(|rank| tell(rank, "recover all:0"));
        let markers = format!("find {LAB}/n?/lib/qpwatch/actions -name '.action-*'");
        wait_for("the turns to be released", || sh(0, &markers).is_empty().then_some(()));
        tell(0, "stall all:0");
        assert_eq!(runs_after(3), 2);
        assert_eq!(sh(0, &format!("squeue -h -j {job} -O State,RestartCnt | xargs")), "RUNNING 0");
    });
}
