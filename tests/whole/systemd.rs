//! The units, and what the daemon tells the service manager.

use std::fs;
use std::process::Command;

use crate::support::daemon::Setup;
use crate::support::node::{Node, USERS, isolated};
use crate::support::{QPWATCH, scratch, wait_for};

const UNIT: &str = include_str!("../../packaging/systemd/qpwatch.service");
const TEMPLATE: &str = include_str!("../../packaging/systemd/ucx-vfs@.service");

fn capabilities<'a>() -> impl Iterator<Item = &'a str> {
    UNIT.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet=")).flat_map(|line| line.split(' '))
}

/// Runs `systemd-analyze`, which must succeed with no complaint, and gives what it printed.
fn analyze(args: &[&str]) -> String {
    let dir = scratch();
    fs::write(dir.path().join("qpwatch.service"), UNIT.replace("/usr/bin/qpwatch", QPWATCH)).unwrap();
    fs::write(dir.path().join("ucx-vfs@alice.service"), TEMPLATE).unwrap();
    let output = Command::new("systemd-analyze").args(args).current_dir(&dir).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_both_units() {
    analyze(&["verify", "--man=no", "--recursive-errors=no", "./qpwatch.service", "./ucx-vfs@alice.service"]);
}

#[test]
#[ignore = "needs systemd-analyze"]
fn a_systemd_that_does_not_know_cap_perfmon_keeps_the_other_capabilities() {
    let dir = scratch();
    fs::write(dir.path().join("old.service"), UNIT.replace("CAP_PERFMON", "CAP_NOT_YET_KNOWN")).unwrap();
    let mut security = Command::new("systemd-analyze");
    security.args(["security", "--offline=true", "--json=short", "./old.service"]).current_dir(&dir);
    let rows = crate::support::json(&mut security).1;
    // Each row stands for the removal of a capability. Debian's kernels want CAP_SYS_ADMIN for perf events.
    for name in ["CAP_SET(UID|GID|PCAP)", "CAP_SYS_PTRACE", "CAP_SYS_ADMIN"] {
        let row = rows.as_array().unwrap().iter().find(|row| row["name"] == format!("CapabilityBoundingSet=~{name}"));
        assert_eq!(row.unwrap()["set"], false, "{name} is taken away");
    }
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_exposure_is_at_most_3_9_and_the_manual_explains_all_of_it() {
    let text = analyze(&["security", "--offline=true", "--threshold=39", "--json=short", "./qpwatch.service"]);
    let rows: Vec<serde_json::Value> = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let off = rows.iter().filter(|row| row["set"] == false).map(|row| row["name"].as_str().unwrap());
    let settings: Vec<_> = off.map(|name| name.split('=').next().unwrap()).collect();
    assert!(settings.contains(&"PrivateTmp"));
    for name in settings.into_iter().chain(capabilities()) {
        assert!(include_str!("../../docs/security.md").contains(&format!("`{name}")), "{name}");
    }
}

#[test]
#[ignore = "needs root and FUSE"]
fn the_units_capabilities_suffice_to_watch_other_users_jobs_and_end_their_readers() {
    isolated(|| {
        let keep: String = capabilities().map(|name| name.to_lowercase().replace("cap_", ",+")).collect();
        let bounds = format!("--bounding-set=-all{keep}");
        let mut daemon = Setup::new().wrap(["setpriv", "--no-new-privs", "--inh-caps=-all", &bounds]).start();
        let status = procfs::process::Process::new(daemon.pid() as i32).unwrap().status().unwrap();
        assert_eq!(status.capeff.count_ones() as usize, capabilities().count());

        let open = Node::with("stall --job 5").user(USERS[0]).start();
        let private = Node::with("stall --job 6").user(USERS[1]).container().start();
        for (node, job) in [(&open, "5"), (&private, "6")] {
            let is_its_stall = |event: &serde_json::Value| event["event"] == "stuck" && event["pid"] == node.pid(0);
            assert_eq!(wait_for("the stall", || daemon.events().into_iter().find(is_its_stall))["job"], job);
        }
        assert!(daemon.events().iter().all(|event| event["event"] != "trouble"), "{:?}", daemon.events());

        // A stopped reader cannot leave by itself.
        let readers = crate::support::node::children(daemon.pid());
        assert!(readers.len() >= 3);
        readers.iter().for_each(|reader| crate::support::signal(*reader, rustix::process::Signal::STOP));
        assert!(daemon.stop().success());
        wait_for("the readers to end", || {
            readers.iter().all(|pid| fs::read_link(format!("/proc/{pid}/exe")).is_err()).then_some(())
        });
    });
}

#[test]
fn the_sampling_loop_feeds_the_watchdog_and_keeps_the_status() {
    let node = Node::start("--mode plain");
    let mut daemon = Setup::new()
        .watch(node.parent())
        .wrap(["sh", "-c", r#"WATCHDOG_USEC=1000000 WATCHDOG_PID=$$ exec "$@""#, "sh"])
        .start();
    node.stall(0, 0);
    let said = wait_for("the stall's status", || {
        std::iter::from_fn(|| daemon.notification()).take(20).find(|said| said.to_lowercase().contains("critical"))
    });
    assert!(said.starts_with("WATCHDOG=1\nSTATUS="), "{said}");
    assert!(daemon.stop().success());
    assert!(std::iter::from_fn(|| daemon.notification()).any(|said| said.contains("STOPPING=1")));
}
