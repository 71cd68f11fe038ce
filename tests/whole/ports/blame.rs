//! Which job a port's fault concerns.

use std::process::Command;

use super::sysfs::{Sysfs, verdict};
use crate::support::daemon::Setup;
use crate::support::node::isolated;
use crate::support::{Running, qpwatch, wait_for};

#[test]
#[ignore = "needs root, to imitate /dev/infiniband"]
fn a_job_that_is_pinned_to_one_port_is_not_blamed_for_the_other() {
    isolated(|| {
        let sysfs = Sysfs::with_adapters(1);
        sysfs.replace_dev();
        for (file, value) in [("state", "1: DOWN"), ("link_layer", "Ethernet"), ("counters/port_rcv_packets", "500")] {
            sysfs.set_port("mlx5_0", &format!("../2/{file}"), value);
        }
        let jobs = [("71", "mlx5_0:1"), ("72", "mlx5_0:1,mlx5_0:2"), ("73", "all"), ("74", "eth0")];
        let _ranks = jobs.map(|(job, ports)| {
            let device = std::fs::File::open("/dev/infiniband/uverbs0").unwrap();
            let variables = [("SLURM_JOB_ID", job), ("UCX_NET_DEVICES", ports)];
            Running::start(Command::new("sleep").arg("600").envs(variables).stdin(device))
        });
        let daemon = Setup::new().args(["--sysfs".into(), sysfs.path("sys")]).start();
        let report = wait_for("the ranks and the port", || {
            let report = daemon.dump();
            let all_found = report["processes"].as_array()?.len() == jobs.len();
            (all_found && verdict(&report) == ["warning", "port mlx5_0:2 is down"]).then_some(report)
        });
        std::fs::write(sysfs.path("n1.json"), report.to_string()).unwrap();
        let is_blamed = jobs.map(|(job, _)| {
            let output = qpwatch().args(["job", job, "--from"]).arg(sysfs.path("n1.json")).output().unwrap();
            String::from_utf8(output.stdout).unwrap().contains("port mlx5_0:2 is down")
        });
        assert_eq!(is_blamed, [false, true, true, true]);
    });
}
