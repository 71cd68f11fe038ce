//! What a site adds to Slurm so that every job can be watched.

use super::OWNER;
use super::cluster::{CGROUP, Cluster};
use crate::support::node::isolated;

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn every_part_of_a_heterogeneous_job_and_an_array_is_seen_in_its_cgroup() {
    isolated(|| {
        let cluster = Cluster::start("", CGROUP);
        let rank = "fake-vfs streaming --single --mode fuse";
        let mixed = cluster.submit(OWNER, "-w n1 : -w n2", &format!("srun {rank} : {rank}"));
        let array = cluster.submit(OWNER, "-w n1 --array=1-2", &format!("srun {rank}"));
        for (node, ranks) in [("n1", 3), ("n2", 1)] {
            let processes = crate::support::wait_for("the ranks", || {
                cluster.dump(node)["processes"].as_array().filter(|all| all.len() == ranks).cloned()
            });
            let cgroups = cluster.on(node, &format!("cat /proc/{}/cgroup", processes[0]["pid"]));
            assert!(cgroups.contains(&format!("/uid_{OWNER}/job_")), "{cgroups}");
        }
        cluster.cancel(&mixed);
        cluster.cancel(&array);
        ["n1", "n2"].into_iter().for_each(|node| cluster.wait_for_node(node, "idle none"));
    });
}
