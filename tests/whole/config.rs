//! The configuration under a running daemon, and where everything is by default.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::daemon::{finds, sh};
use crate::support::daemon::{Daemon, Setup};
use crate::support::node::{Node, for_all_users, isolated};
use crate::support::{QPWATCH, Running, qpwatch, scratch, signal, wait_for};

fn wait_for_host(daemon: &Daemon, host: &str) {
    wait_for(&format!("the host {host}"), || (daemon.dump()["host"] == host).then_some(()));
}

#[test]
fn changes_to_the_file_and_its_fragments_take_effect_and_a_bad_one_does_not() {
    let empty = scratch();
    let daemon = Setup::new().watch(&empty).config("daemon.host = 'first'").start();
    fs::write(&daemon.config_file, "daemon.host = 'rewritten'").unwrap();
    wait_for_host(&daemon, "rewritten");

    let draft = daemon.dir.path().join("draft");
    fs::write(&draft, "[daemon]\nhost = 'bad'\n[watch]\nintervall = 1").unwrap();
    fs::rename(&draft, &daemon.config_file).unwrap();
    let message = daemon.wait_for_event("trouble")["message"].to_string();
    assert!(message.contains("qpwatch.toml, line 4: unknown key `intervall`; did you mean `interval`?"), "{message}");
    assert!(finds(&daemon, "line 4") && daemon.dump()["host"] == "rewritten");

    fs::write(&daemon.config_file, "[daemon]\nhost = 'mended'\nhistory_mib = 7").unwrap();
    wait_for_host(&daemon, "mended");
    assert!(!finds(&daemon, "line 4") && finds(&daemon, "restart the daemon to change [daemon] history_mib"));

    let fragments = daemon.config_file.with_added_extension("d");
    fs::create_dir(&fragments).unwrap();
    for host in ["a", "b"] {
        fs::write(fragments.join(format!("{host}.toml")), format!("daemon.host = '{host}'")).unwrap();
        wait_for_host(&daemon, host);
    }
}

#[test]
fn sighup_reloads_the_watching_and_flags_still_override_the_file() {
    let (node, elsewhere) = (Node::start("--mode plain"), scratch());
    let daemon = Setup::new().watch(node.parent()).config("watch.stuck_after = '1h'").start();
    node.stall(0, 0);
    // A write through a link in another directory is not noticed, as one on another NFS client is not.
    let link = elsewhere.path().join("link");
    fs::hard_link(&daemon.config_file, &link).unwrap();
    fs::write(&link, "[watch]\nstuck_after = 1\npaths = ['/nonexistent']").unwrap();
    signal(daemon.pid(), Signal::HUP);
    assert_eq!(daemon.wait_for_event("stuck")["pid"], node.pid(0));
    assert!(!finds(&daemon, "/nonexistent"));
}

#[test]
fn a_bad_file_or_flag_keeps_the_daemon_from_starting() {
    let dir = scratch();
    fs::write(dir.path().join("bad.toml"), "\n[watch]\ncpu_budget = 0").unwrap();
    for (args, cause) in [
        (["--config", "bad.toml"], "bad.toml, line 3: cpu_budget must be above 0"),
        (["--config", "none.toml"], "cannot read none.toml"),
        (["--interval", "10ms"], "must be at least 50ms"),
        (["--stuck-after", "0"], "must be above 0"),
    ] {
        let mut daemon = qpwatch();
        daemon.args(["daemon", "-p.", "--socket=socket", "--state-dir=state"]).args(args).current_dir(&dir);
        let output = daemon.output().unwrap();
        assert!(
            output.status.code() == Some(3) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn a_user_asks_their_own_daemon_and_else_the_nodes_with_no_flags() {
    isolated(|| {
        sh("mount -t tmpfs -o mode=755 run /run; mount -t tmpfs -o mode=755 state /var/lib; mkdir /run/etc /run/work
            mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work etc /etc; mkdir -p /etc/qpwatch
            printf '[daemon]\nhost = \"site\"\nsocket = \"/run/site/socket\"' >/etc/qpwatch/qpwatch.toml");
        let home = scratch();
        // A uid of this test's own, as /tmp is the machine's.
        let uid = 100_000 + std::os::unix::fs::MetadataExt::ino(&home.path().metadata().unwrap()) as u32 % 1_000_000;
        let binary = for_all_users(QPWATCH, home.path());
        std::os::unix::fs::chown(&home, Some(uid), Some(uid)).unwrap();
        let as_user = |args: &[&str]| {
            let mut command = Command::new(&binary);
            command.args(args).uid(uid).gid(uid).env_clear().env("HOME", home.path()).stderr(Stdio::null());
            command
        };
        let wait_for_host = |host: &str| {
            let answer = || String::from_utf8(as_user(&["dump", "--json"]).output().unwrap().stdout).unwrap();
            wait_for(host, || answer().contains(&format!(r#""host":"{host}""#)).then_some(()));
        };
        let _nodes = Running::start(qpwatch().arg("daemon").stderr(Stdio::null()));
        wait_for_host("site");
        wait_for("root's history", || Path::new("/var/lib/qpwatch/events").exists().then_some(()));

        let mut own = Running::start(&mut as_user(&["daemon"]));
        let node = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        wait_for("the user's history", || home.path().join(".local/state/qpwatch").join(&node).exists().then_some(()));
        fs::create_dir_all(home.path().join(".config/qpwatch")).unwrap();
        fs::write(home.path().join(".config/qpwatch/qpwatch.toml"), "daemon.host = 'own'").unwrap();
        wait_for_host("own");

        signal(own.pid(), Signal::INT);
        assert!(own.0.wait().unwrap().success());
        wait_for_host("site");
        fs::remove_dir_all(format!("/tmp/qpwatch-{uid}")).unwrap();
    });
}
