//! Bridged processes in namespaces of their own.

use serde_json::Value;

use super::{BRIDGE_DESCRIPTORS, HIGH_DESCRIPTOR, assert_observed, await_bridge, descriptors};
use crate::support::daemon::Setup;
use crate::support::node::{children, isolated};
use crate::support::ucx::{Loader, Ucx, User, process};
use crate::support::{json, qpwatch, wait_for};

const UNIT: &str = include_str!("../../../packaging/systemd/qpwatch.service");

/// Gives a container a loopback, and an empty `/dev/shm`, and then runs its arguments.
const FURNISH: [&str; 4] = ["sh", "-c", r#"ip link set lo up && mount -t tmpfs shm /dev/shm && exec "$@""#, "sh"];

/// As Docker starts a container: the namespaces are root's, whoever the process belongs to.
fn in_roots_namespaces(user: &User, uid: u32, steps: &str) -> Loader {
    let mut command = std::process::Command::new("unshare");
    command.args(["-npfm", "--mount-proc"]).args(FURNISH).env("UCX_TLS", "tcp,self").env("UCX_LOG_LEVEL", "error");
    command.env("XDG_CACHE_HOME", user.home.path().join(format!("cache{uid}")));
    command.args(["setpriv", "--clear-groups", &format!("--reuid={uid}"), &format!("--regid={uid}")]);
    Loader::start(command.arg(&user.qpwatch).arg("run").args(user.loading(Ucx::Debian, steps)))
}

/// The pid, as we see it, of the first process in `unshare`'s pid namespace.
fn first_process(container: &Loader) -> u32 {
    let pid = children(container.running.pid())[0];
    await_bridge(pid);
    pid
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn a_rootless_container_and_an_undumpable_process_are_observed() {
    isolated(|| {
        let user = User::new();
        let container = ["unshare", "-Urpfm", "--mount-proc"];
        let contained = Loader::start(user.run().args(container).args(user.loading(Ucx::Debian, "worker wait")));
        assert_eq!(contained.pid, 1);
        let closed = Loader::start(user.run().args(user.loading(Ucx::Debian, "worker undumpable wait")));
        await_bridge(closed.pid);
        assert_observed(qpwatch(), &[first_process(&contained), closed.pid]);
    });
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn the_units_capabilities_suffice_for_a_process_with_its_own_network_mount_and_pid_namespaces() {
    isolated(|| {
        let user = User::new();
        let program = user.loading(Ucx::Debian, "worker wait");
        let rootless =
            Loader::start(user.run().args(["unshare", "-Urnpfm", "--mount-proc"]).args(FURNISH).args(&program));
        let [of_root, of_user] = [0, User::UID].map(|uid| in_roots_namespaces(&user, uid, "worker wait"));

        let capabilities = UNIT.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
        let capabilities = capabilities.flat_map(|line| line.split(' '));
        // The unit's filter forbids setns, so what CAP_SYS_ADMIN would allow must not count.
        let keep: String = capabilities
            .filter(|name| *name != "CAP_SYS_ADMIN")
            .map(|name| name.to_lowercase().replace("cap_", ",+"))
            .collect();
        let bounds = format!("--bounding-set=-all{keep}");
        let daemon = Setup::new().wrap(["setpriv", "--no-new-privs", "--inh-caps=-all", &bounds]).start();
        for pid in [&rootless, &of_root, &of_user].map(first_process) {
            wait_for("the process to be found", || process(&daemon.dump(), pid).map(drop));
            let has_client =
                || descriptors(pid).iter().filter(|number| **number >= HIGH_DESCRIPTOR).count() > BRIDGE_DESCRIPTORS;
            let is_decided = |process: &Value| process["visibility"] != "observed" || has_client();
            let seen = wait_for("its first look", || process(&daemon.dump(), pid).cloned().filter(is_decided));
            assert!(seen["visibility"] == "observed" && seen["coverage"]["source"] == "bridge", "{seen}");
            assert_eq!(std::fs::read_dir(format!("/proc/{pid}/root/dev/shm")).unwrap().count(), 0, "a file is left");
        }
        wait_for("a complete report", || (daemon.dump()["complete"] == true).then_some(()));
    });
}

#[test]
#[ignore = "needs root, user namespaces and UCX"]
fn a_container_that_cannot_be_reached_is_a_blind_spot_with_its_remedy() {
    isolated(|| {
        let user = User::new();
        let closed = in_roots_namespaces(&user, User::UID, "worker undumpable wait");
        let pid = first_process(&closed);
        let (code, report) = json(qpwatch().args(["check", "-i", "1", "--json"]));
        let process = process(&report, pid).unwrap();
        assert_eq!((code, process["visibility"].as_str()), (3, Some("denied")), "{report}");
        assert!(process["reason"].as_str().unwrap().contains("run --watch"), "{process}");
    });
}
