//! `doctor` on real UCX, with each obstacle put in its way and then mended as it says.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::activity::rank::{Rank, program, without_perf};
use crate::activity::scene::Scene;
use crate::hook::set_port;
use crate::support::node::{Node, USERS, for_all_users, isolated};
use crate::support::ucx::Ucx;
use crate::support::{QPWATCH, Running, json, qpwatch, scratch, wait_for};

/// The exit code, and the checks by name.
fn doctor(command: &mut Command) -> (i32, Value) {
    let (code, diagnosis) = json(command.arg("--json"));
    assert_eq!(diagnosis["schema"], 1);
    let checks = diagnosis["checks"].as_array().unwrap().iter();
    (code, checks.map(|check| (check["name"].as_str().unwrap().to_owned(), check.clone())).collect())
}

/// The names of the checks that fail, sorted.
fn failed(checks: &Value) -> Vec<&str> {
    let failed = checks.as_object().unwrap().iter().filter(|(_, check)| check["status"] != "ok");
    let mut names: Vec<_> = failed.map(|(name, _)| name.as_str()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_fails(check: &Value, detail: &str, remedy: &str) {
    let says = |field: &str, words| check[field].as_str().is_some_and(|text| text.contains(words));
    assert!(check["status"] == "unknown" && says("detail", detail) && says("remedy", remedy), "{check}");
}

/// Gives an isolated test its own `/tmp` and `/run`, and a qpwatch there that all may run.
fn fresh_node() -> PathBuf {
    // Kept open, since the build directory may lie under /tmp.
    let binary = fs::File::open(QPWATCH).unwrap();
    for dir in ["/tmp", "/run"] {
        assert!(Command::new("mount").args(["-t", "tmpfs", "fresh", dir]).status().unwrap().success());
    }
    fs::create_dir("/run/bin").unwrap();
    std::io::copy(&mut &binary, &mut fs::File::create("/run/qpwatch").unwrap()).unwrap();
    let public = for_all_users("/run/qpwatch", "/run/bin".as_ref());
    fs::remove_file("/run/qpwatch").unwrap();
    public
}

/// `nobody`, since UCX 1.13 names its socket after the user.
fn as_user(program: impl Into<PathBuf>) -> Command {
    let mut command = Command::new(program.into());
    command.uid(65534).gid(65534).current_dir("/").env("HOME", "/nonexistent");
    command
}

#[test]
#[ignore = "needs root and UCX"]
fn a_ucx_without_fuse_leads_to_run_and_run_mends_it() {
    isolated(|| {
        let qpwatch = fresh_node();
        let bare = Rank::start(as_user(program("rank")).arg("sleep"));
        let (code, checks) = doctor(as_user(&qpwatch).arg("doctor"));
        assert_eq!(code, 3);
        assert_fails(&checks["no-vfs"], &format!("rank ({})", bare.pid()), "qpwatch run");
        assert_fails(&checks["no-vfs"], "built without FUSE", "qpwatch run");
        assert_eq!(failed(&checks), ["daemon", "no-vfs"]);
        assert_fails(&checks["daemon"], "no daemon answers", "qpwatch daemon");
        drop(bare);

        let _bridged = Rank::start(as_user(&qpwatch).args(["run", "--"]).arg(program("rank")).arg("sleep"));
        let _daemon = Running::start(Command::new(&qpwatch).args(["daemon", "--state-dir", "/run/state"]));
        let checks = wait_for("a clean bill", || {
            Some(doctor(Command::new(&qpwatch).arg("doctor"))).filter(|found| found.0 == 0)
        })
        .1;
        assert_eq!(checks["processes"]["detail"], "found 1 process, 1 observed");
    });
}

#[test]
#[ignore = "needs root, FUSE and UCX"]
fn a_ucx_with_fuse_is_told_what_it_lacks_until_it_is_observed() {
    isolated(|| {
        let qpwatch = fresh_node();
        let examine = || doctor(Command::new(&qpwatch).arg("doctor")).1;
        let set_mode = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        fs::create_dir("/tmp/ucx").unwrap();
        set_mode("/tmp/ucx", 0o700);
        // This is the namespace's own device.
        set_mode("/dev/fuse", 0o600);
        let libraries = Ucx::Fuse.libucp().with_file_name("");
        let start = || Rank::start(as_user(program("rank")).arg("sleep").env("LD_LIBRARY_PATH", &libraries));
        let early = start();

        let checks = examine();
        assert_eq!(checks["ucx"]["status"], "ok", "{checks}");
        assert_fails(&checks["ucx-vfs"], "not running for uid 65534", "systemctl start ucx-vfs@65534");
        assert_fails(&checks["fuse"], "closed to users", "chmod 666 /dev/fuse");
        assert_fails(&checks["mount-dir"], "locks other users out", "chmod 1777 /tmp/ucx");
        assert_fails(&checks["socket-dir"], "/run/user/65534 is missing", "install -d");

        set_mode("/tmp/ucx", 0o1777);
        set_mode("/dev/fuse", 0o666);
        let _server = Running::start(as_user(Ucx::Fuse.program("ucx_vfs")).arg("-f"));
        wait_for("ucx_vfs", || {
            fs::read_to_string("/proc/net/unix")
                .unwrap()
                .lines()
                .any(|socket| socket.contains("00010000") && socket.contains("ucx-vfs"))
                .then_some(())
        });
        drop(early);
        let _late = start();
        wait_for("the rank to be observed", || (failed(&examine()) == ["daemon"]).then_some(()));
    });
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_stopped_and_a_wedged_process_are_named_and_do_not_hang_it() {
    isolated(|| {
        let node = Node::with("idle --ranks 3").user(USERS[0]).start();
        node.stop(0);
        node.tell("wedge 1");
        let (code, checks) = doctor(qpwatch().arg("doctor"));
        assert_eq!((code, &checks["processes"]["detail"]), (3, &json!("found 3 processes, 1 observed")), "{checks}");
        for rank in [0, 1] {
            assert_fails(&checks["unresponsive"], &format!("({})", node.pid(rank)), "ps -L");
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn forbidden_perf_a_bad_config_a_wrong_path_and_a_dead_port_are_all_told_at_once() {
    let scene = Scene::idle(Rank::doing("sleep"));
    scene.set_port("state", "1: DOWN");
    scene.set_port("counters/link_downed", 1);
    let config = scene.sysfs().join("qpwatch.toml");
    fs::write(&config, "[ports]\nrequired = ['mlx5_0']\n").unwrap();
    let mut command = without_perf(QPWATCH);
    command.args(["doctor", "-p", "/no/such/dir", "--sysfs"]).arg(scene.sysfs()).arg("--config").arg(config);
    let (code, checks) = doctor(&mut command);
    assert_fails(&checks["perf"], "forbidden", "perf_event_open");
    assert_fails(&checks["config"], "is not a port", "correct the file");
    assert_fails(&checks["search"], "cannot list /no/such/dir", "VFS directory");
    assert_eq!((code, &checks["ports"]["status"]), (1, &json!("warning")), "{checks}");
}

#[test]
fn a_missing_summary_dir_and_an_action_that_cannot_run_fail_until_they_are_there() {
    let dir = scratch();
    let [config, summaries, action] = ["qpwatch.toml", "summaries", "tell"].map(|name| dir.path().join(name));
    let actions =
        [action.to_str().unwrap(), "cat"].map(|it| format!("[[action]]\non = ['stuck']\ncommand = ['{it}']\n"));
    fs::write(&config, format!("hook.summary_dir = {summaries:?}\n{}", actions.concat())).unwrap();
    fs::write(&action, "#!/bin/sh\n").unwrap();
    let examine = || doctor(qpwatch().args(["doctor", "--config"]).arg(&config).arg("-p").arg(dir.path())).1;

    let checks = examine();
    assert_fails(&checks["summary-dir"], "summaries is missing", "make the directory");
    assert_fails(&checks["actions"], "/tell cannot be run", "executable");

    fs::create_dir(&summaries).unwrap();
    fs::set_permissions(&action, Permissions::from_mode(0o755)).unwrap();
    let checks = examine();
    assert_eq!([&checks["summary-dir"]["status"], &checks["actions"]["status"]], ["ok", "ok"], "{checks}");
}

#[test]
fn slurms_files_are_followed_through_includes_and_a_line_that_slurm_cannot_use_is_named() {
    let dir = scratch();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    write("slurm.conf", "# Our cluster\n\nINCLUDE more.conf\nInclude slurm.conf\n");
    write("more.conf", &format!("plugstackconfig = {}/stack.conf\r\n", dir.path().display()));
    // A real srun follows the file that includes itself for seconds, until it runs out of descriptors.
    write("srun", "#!/bin/sh\n");
    fs::set_permissions(dir.path().join("srun"), Permissions::from_mode(0o755)).unwrap();
    let rollout_with = |plugstack: &str| {
        write("stack.conf", plugstack);
        let mut command = qpwatch();
        command.env("PATH", dir.path());
        command.args(["doctor", "-p"]).arg(dir.path()).env("SLURM_CONF", dir.path().join("slurm.conf"));
        doctor(&mut command).1["rollout"].clone()
    };
    assert_fails(&rollout_with("include /no/qpwatch/spank.conf"), "spank.conf is missing", "install");
    assert_fails(&rollout_with("include /usr/lib/qpwatch/spank.conf\r\n"), "Windows line endings", "dos2unix");
    assert_fails(&rollout_with("Include /usr/lib/qpwatch/spank.conf\n"), "does not understand", "include");
    assert_eq!(rollout_with("#include /usr/lib/qpwatch/spank.conf\n"), Value::Null);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_with_fewer_rights_than_roots_shell_fails_on_a_kernel_like_debians() {
    isolated(|| {
        let qpwatch = fresh_node();
        let prepare =
            "mkdir /run/summaries && echo 3 >/run/3 && mount --bind /run/3 /proc/sys/kernel/perf_event_paranoid";
        assert!(Command::new("sh").args(["-c", prepare]).status().unwrap().success());
        let settings = "hook.summary_dir = '/run/summaries'\n[[action]]\non = ['stuck']\ncommand = ['cat']";
        fs::write("/run/qpwatch.toml", settings).unwrap();
        let sandboxed = "mount --bind -o ro /run/summaries /run/summaries &&
            exec setpriv --bounding-set=-sys_admin,-sys_ptrace /run/bin/qpwatch daemon --state-dir /run/state";
        let _daemon = Running::start(Command::new("unshare").args(["-m", "sh", "-c", sandboxed]));
        wait_for("the daemon", || std::os::unix::net::UnixStream::connect("/run/qpwatch/qpwatch.sock").ok());

        let checks = doctor(Command::new(&qpwatch).args(["doctor", "--config", "/run/qpwatch.toml"])).1;
        assert_fails(&checks["perf"], "the daemon lacks CAP_SYS_ADMIN", "packaged unit");
        assert_fails(&checks["daemon"], "lacks CAP_SYS_PTRACE", "CapabilityBoundingSet");
        assert_fails(&checks["summary-dir"], "sandbox", "ReadWritePaths=/run/summaries");
    });
}

#[test]
fn a_port_that_is_sick_from_the_start_does_not_pass() {
    for (file, value) in [("state", "2: INIT"), ("state", "1: DOWN"), ("rate", "2.5 Gb/sec (1X SDR)")] {
        let dir = scratch();
        let healthy = [("state", "4: ACTIVE"), ("link_layer", "InfiniBand"), ("rate", "200 Gb/sec (4X HDR)")];
        let ports = || {
            doctor(qpwatch().args(["doctor", "-p"]).arg(dir.path()).arg("--sysfs").arg(dir.path())).1["ports"].clone()
        };
        for (file, value) in healthy {
            set_port(dir.path(), file, value);
        }
        assert_eq!(ports()["status"], "ok");
        set_port(dir.path(), file, value);
        assert_eq!(ports()["status"], "warning", "{value}");
    }
}
