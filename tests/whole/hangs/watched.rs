//! One hang, as the daemon, `check`, `run --watch`, the summaries and `explain` see it.

use std::fs;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use super::launch::{Mpi, Transport, line};
use super::{in_cases, on, place_of, printed};
use crate::support::daemon::{Daemon, Setup};
use crate::support::node::USERS;
use crate::support::{QPWATCH, json, wait_for};

const SETTINGS: &str = "job.scheduler = 'none'\nwatch.quiet_after = 3\nwatch.interval = 0.2\n";

fn verdict_of(daemon: &Daemon) -> Value {
    json(daemon.client("job 77 --json").arg("--config").arg(&daemon.config_file)).1
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn every_command_gives_one_answer_for_a_deadlock_over_tcp() {
    on(Mpi::Open, Transport::Tcp, 2, |mut launch| {
        fs::write(launch.home.path().join("watch.toml"), SETTINGS).unwrap();
        launch.command.args([QPWATCH, "run", "--watch", "summaries", "--config", "watch.toml"]);
        let mut job = launch.case("mismatched_receive");
        job.wait_for("hung");
        assert_eq!(json(&mut job.ask("check --job 77 -i 3 --json")).0, 2);

        let (code, report) = json(&mut job.ask("check -i 3 --json"));
        assert_eq!((code, &report["complete"]), (1, &true.into()), "{report}");
        assert_eq!(report["jobs"][0]["positions"].as_array().unwrap().len(), 2);
        fs::write(job.home.path().join("saved.json"), report.to_string()).unwrap();
        assert_eq!(json(&mut job.ask("job --from saved.json --json")).1["hung"], true);

        let is_hung = |verdict: &Value| verdict["hung"] == true;
        wait_for("the summary", || Some(json(&mut job.ask("job --from summaries --json")).1).filter(is_hung));
        job.end();
        let verdict = json(&mut job.ask("job --from summaries --json")).1;
        assert_eq!((place_of(&verdict, 1), &verdict["hung"]), (in_cases("MPI_Recv", "receive"), &true.into()));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_daemon_finds_a_hang_from_before_its_start_and_the_first_message_and_shows_frames_only_to_the_owner() {
    on(Mpi::Open, Transport::Memory, 3, |mut launch| {
        std::os::unix::fs::chown(&launch.home, Some(USERS[0]), None).unwrap();
        launch.command.uid(USERS[0]).gid(USERS[0]).env("HOME", launch.home.path()).env("NO_FIRST_MESSAGE", "1");
        let _job = launch.case("mismatched_receive");
        let daemon = Setup::new().config(SETTINGS).start();

        let unwinder = wait_for("an unwinder", || {
            let is_one =
                |process: &procfs::process::Process| process.cmdline().is_ok_and(|it| it.contains(&"unwinder".into()));
            procfs::process::all_processes().unwrap().flatten().find(is_one)
        });
        let quiet = daemon.wait_for_event("quiet").to_string();
        assert_eq!(unwinder.status().unwrap().euid, USERS[0]);
        assert!(
            quiet.contains("2 ranks in MPI_Allreduce, 1 rank in MPI_Recv") && !quiet.contains("cases.c"),
            "{quiet}"
        );
        let verdict = verdict_of(&daemon);
        assert_eq!((place_of(&verdict, 1), &verdict["certain"]), (in_cases("MPI_Recv", "receive"), &true.into()));

        let site = line("cases.c", "receive");
        assert!(printed(&mut daemon.client_as(USERS[0], "dump --json")).contains(&site));
        assert!(!printed(&mut daemon.client_as(USERS[1], "dump --json")).contains("cases.c"));
        let explained = printed(&mut daemon.client("explain 77"));
        for part in ["has been hung", "certain: every rank", "Points at  rank 1", &site] {
            assert!(explained.contains(part), "no {part:?} in {explained}");
        }
        let tree = printed(daemon.client("job 77 --stacks").arg("--config").arg(&daemon.config_file));
        assert!(tree.contains("[3 ranks: 0-2]") && tree.contains("  MPI_Allreduce  [2 ranks: 0,2]"), "{tree}");
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_daemon_names_a_dead_rank_with_its_pid() {
    on(Mpi::Mpich, Transport::Memory, 3, |mut launch| {
        launch.command.args(["sh", "-c", r#""$@"; sleep 1000"#, "sh"]);
        let job = launch.case("dead_rank");
        let daemon = Setup::new().config(SETTINGS).start();
        wait_for("the wait for rank 1", || (verdict_of(&daemon)["condition"] == "waits-for-rank").then_some(()));
        fs::write(job.home.path().join("die"), "").unwrap();
        let verdict = wait_for("the hang", || Some(verdict_of(&daemon)).filter(|verdict| verdict["hung"] == true));
        assert_eq!(json!([verdict["suspects"][0]["rank"], verdict["suspects"][0]["pid"]]), json!([1, job.pid(1)]));
    });
}

#[test]
#[ignore = "needs root, MPI and perf events"]
fn a_daemon_raises_nothing_for_a_healthy_job_until_a_rank_stops() {
    on(Mpi::Open, Transport::Memory, 2, |launch| {
        let job = launch.case("allreduce_loop");
        let daemon = Setup::new().config(SETTINGS).start();
        let mut looks = 0;
        wait_for("three times quiet_after with progress", || {
            let report = daemon.dump();
            assert_eq!(report["status"], "ok", "{report}");
            looks += u32::from(report["jobs"][0]["state"] == "communicating");
            (looks >= 90).then_some(())
        });
        assert_eq!((daemon.events(), &verdict_of(&daemon)["status"]), (vec![], &"ok".into()));

        crate::support::signal(job.pid(1).unwrap(), rustix::process::Signal::STOP);
        daemon.wait_for_event("quiet");
        crate::support::signal(job.pid(1).unwrap(), rustix::process::Signal::CONT);
        daemon.wait_for_event("resumed");
    });
}
