//! Jobs under Slurm, its hooks and the daemon, with default settings.

use std::process::Command;

use super::cluster::{Cluster, OWNER};
use super::fates::{Fate, MemoryLimit, NODES};
use crate::mlx5::support::adapter::{control, with_nodes};
use crate::slurm::cluster::sh;
use crate::support::{json, qpwatch, scratch};

#[test]
#[ignore = "needs root, Slurm, Open MPI and UCX"]
fn each_end_is_told_with_and_without_the_schedulers_record() {
    with_nodes(NODES, || {
        let cluster = Cluster::start("");
        let forgetful = cluster.path("forgetful.toml");
        let config = format!("job.scheduler = 'none'\nhook.summary_dir = {:?}", cluster.path("summaries"));
        std::fs::write(&forgetful, config).unwrap();
        use Fate::*;
        for fate in [Normal, Crash, Killed, OutOfMemory, Abort, Cancelled, FailedQp, DroppedPackets] {
            let limit = (fate == OutOfMemory).then(|| MemoryLimit::create(OWNER));
            let join = limit
                .as_ref()
                .map(|it| format!("[ $OMPI_COMM_WORLD_RANK != 1 ] || echo $$ >{}", it.processes().display()));
            let job = cluster.submit(&format!("export {}\n{}", fate.variables(), join.unwrap_or_default()));
            if matches!(fate, Normal | Cancelled) {
                cluster.wait_for_summaries_of_its_traffic(&job);
            }
            match fate {
                Cancelled => _ = sh(OWNER, &format!("scancel {}", job.id)),
                _ => fate.bring_about(&job.dir, cluster.pid_on(2)),
            }
            job.wait_for_its_end();
            control("restore all");
            for config in [None, Some(forgetful.as_path())] {
                let (verdict, text) = job.verdict(config);
                fate.assert_is_told(&verdict, &text);
            }
            if fate == DroppedPackets {
                assert_the_evidence_outlives_it(&cluster, &job.verdict(None).0);
            }
        }
    });
}

/// On its node, and from copies of its files.
fn assert_the_evidence_outlives_it(cluster: &Cluster, verdict: &serde_json::Value) {
    let stall = &verdict["stalls"][0];
    let (id, host) = (stall["id"].as_str().unwrap(), stall["host"].as_str().unwrap());
    let on_its_node = json(Command::new("on-node").args([host, "qpwatch", "explain", "--json", id])).1;
    assert_eq!([&on_its_node["qp"]["qp_num"], &on_its_node["qp"]["cause"]], [&stall["qp_num"], &stall["cause"]]);

    let elsewhere = scratch();
    let files = [format!("{host}/lib/qpwatch/stalls"), format!("summaries/{}", verdict["job"].as_str().unwrap())];
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(files.map(|it| cluster.path(&it)))
            .arg(elsewhere.path())
            .status()
            .unwrap()
            .success()
    );
    let explain = |name: &str| json(qpwatch().args(["explain", "--json", name, "--from"]).arg(elsewhere.path())).1;
    assert_eq!(explain(verdict["job"].as_str().unwrap())["end"], verdict["end"]);
    assert_eq!(explain(id)["rule"], on_its_node["rule"]);
}
