//! The event `hung`, on one node with no scheduler.

use std::fs;

use serde_json::{Value, json};

use super::launch::{Launch, Mpi, Transport, line};
use crate::support::daemon::Setup;
use crate::support::node::isolated;
use crate::support::{scratch, wait_for};

#[test]
#[ignore = "needs root and Open MPI"]
fn only_a_certain_hang_runs_an_action_unasked_and_a_hang_can_end() {
    isolated(|| {
        let dir = scratch();
        let (any, certain, metrics) = (dir.path().join("any"), dir.path().join("certain"), dir.path().join("q.prom"));
        let config = format!(
            "job.scheduler = 'none'\nwatch.quiet_after = 3\nmetrics.textfile = {metrics:?}\nmetrics.textfile_interval = 1
            [[action]]\non = ['hung']\nwhen_uncertain = true\ncommand = ['tee', {any:?}]
            [[action]]\non = ['hung']\ncommand = ['sh', '-c', 'echo \"$QPWATCH_REPORT\" >$0', {certain:?}]"
        );
        let daemon = Setup::new().config(&config).start();

        let launch = Launch::new(Mpi::Open, Transport::Memory, 2);
        let fifo = launch.home.path().join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut job = launch.case("open_file");
        let told: Value = wait_for("the action", || serde_json::from_slice(&fs::read(&any).ok()?).ok());
        assert_eq!(json!([told["event"], told["certain"], told["suspects"][0]["rank"]]), json!(["hung", false, 1]));
        let has_series = |series: &str| fs::read_to_string(&metrics).unwrap_or_default().contains(series).then_some(());
        wait_for("the metric", || has_series("qpwatch_hung_jobs{certain=\"false\"} 1"));
        fs::write(&fifo, "").unwrap();
        wait_for("the metric", || has_series("qpwatch_hung_jobs{certain=\"false\"} 0"));
        job.end();
        wait_for("the other action to be dropped", || {
            daemon.stderr().contains("not run: the hang or the job ended").then_some(())
        });
        assert!(!certain.exists());
        assert_eq!(daemon.events().iter().filter(|event| event["event"] == "hung").count(), 1);

        let _job = Launch::new(Mpi::Open, Transport::Memory, 2).case("mismatched_receive");
        let site = line("cases.c", "receive");
        wait_for("the report", || fs::read_to_string(&certain).ok().filter(|report| report.contains(&site)));
        let since =
            |period: &str| daemon.client(&format!("events --json --since {period}")).output().unwrap().stdout.len();
        assert!(since("0") == 0 && since("1h") > 0);
    });
}
