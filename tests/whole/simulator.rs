//! Tests that `fake-vfs` behaves as UCX does, in the ways that the other tests rely on.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::node::{Node, USERS, children, fake_vfs, isolated, ucx_mounts};
use crate::support::{Running, scratch, signal, wait_for};

fn read(directory: &str, name: &str) -> String {
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(Path::new(directory).join(name));
    let mut bytes = [0; 32];
    let length = file.unwrap().read(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

fn entries(directory: impl AsRef<Path>) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
#[ignore = "needs FUSE"]
fn an_endpoint_is_named_after_the_memory_that_holds_its_counters() {
    for (flags, found) in [("", true), ("--opaque-names", false)] {
        let node = Node::start(flags);
        let qp = node.stall(0, 2);
        let address = u64::from_str_radix(qp.path.rsplit("0x").next().unwrap(), 16).unwrap();
        let mut object = [0; 256];
        File::open(format!("/proc/{}/mem", node.pid(0))).unwrap().read_exact_at(&mut object, address).unwrap();
        let counters = ["prev_sw_pi", "available", "bb_max"].map(|name| read(&qp.path, name));
        let holds = |text: &String| object.chunks(2).any(|it| it == text.trim().parse::<u16>().unwrap().to_ne_bytes());
        assert_eq!(counters.iter().all(holds), found, "{flags}");
    }
}

#[test]
#[ignore = "needs FUSE"]
fn a_new_endpoint_shows_once_its_interface_is_listed() {
    let node = Node::start("--qps 1");
    let endpoints = Path::new(&node.qp(0, 0).path).parent().unwrap().to_owned();
    // Reached through a descriptor, so that no lookup of the interface refreshes it by the way.
    let open = File::open(&endpoints).unwrap();
    let listed = || rustix::fs::Dir::read_from(&open).unwrap().count() - 2;
    node.tell("add 0");
    assert_eq!(listed(), 1);
    entries(endpoints.parent().unwrap());
    assert_eq!(listed(), 2);
}

#[test]
#[ignore = "needs FUSE"]
fn a_value_that_has_grown_is_cut_unless_it_is_read_directly() {
    let node = Node::start("--qps 1 --traffic saturated");
    let qp = node.qp(0, 0);
    let cached = || fs::read_to_string(format!("{}/unsignaled", qp.path)).unwrap();
    wait_for("a cut value", || (0..200).find(|_| !cached().ends_with('\n')));
    assert!((0..200).all(|_| read(&qp.path, "unsignaled").ends_with('\n')));
}

#[test]
#[ignore = "needs FUSE"]
fn a_wedged_rank_holds_a_read_beyond_killing() {
    let node = Node::start("");
    let qp = node.qp(0, 0);
    node.tell("wedge 0");
    let mut reader = Running::start(Command::new("cat").arg(format!("{}/qp_num", qp.path)));
    node.wait_until_holding(0);
    signal(reader.pid(), Signal::KILL);
    let process = procfs::process::Process::new(reader.pid() as i32).unwrap();
    wait_for("an uninterruptible sleep", || (process.stat().unwrap().state == 'D').then_some(()));
    node.tell("release 0");
    assert!(!reader.0.wait().unwrap().success());
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn another_users_mount_refuses_root_and_goes_with_its_rank() {
    isolated(|| {
        let node = Node::with("").user(USERS[0]).named("lmp").start();
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(table.contains(&format!(" - fuse.ucx_vfs lmp@pid:{} ", node.pid(1))), "{table}");
        assert_eq!(fs::read_dir(&node.qp(0, 0).path).unwrap_err().kind(), ErrorKind::PermissionDenied);
        node.exit(0);
        assert_eq!(ucx_mounts(), [node.parent().join(node.pid(1).to_string())]);
    });
}

#[test]
#[ignore = "needs FUSE"]
fn a_node_leaves_nothing_behind_when_it_is_signalled_or_its_parent_dies() {
    for (flags, orphaned) in [("--mode fuse", false), ("--mode plain", true), ("--mode fuse --single", true)] {
        let parent = scratch();
        let script = format!(r#""$0" churn {flags} -p "$1" & wait"#);
        let mut shell = Command::new("sh");
        let mut shell =
            Running::start(shell.args(["-c", &script]).arg(fake_vfs()).arg(parent.path()).stdout(Stdio::piped()));
        shell.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        assert!(entries(&parent) > 0);
        signal(if orphaned { shell.pid() } else { children(shell.pid())[0] }, Signal::TERM);
        wait_for("the trees to go", || (entries(&parent) == 0).then_some(()));
    }
}

#[test]
#[ignore = "needs root, for namespaces and other users"]
fn auto_mode_writes_plain_files_where_there_is_no_fuse() {
    isolated(|| {
        let mounted = Node::start("--mode auto");
        assert_eq!(ucx_mounts().len(), 2);
        drop(mounted);
        rustix::mount::mount_bind("/dev/null", "/dev/fuse").unwrap();
        let node = Node::start("--mode auto");
        assert!(ucx_mounts().is_empty());
        assert_eq!(fs::read_to_string(node.qp(0, 0).path + "/bb_max").unwrap(), "1016\n");
    });
}

#[test]
#[ignore = "needs FUSE"]
fn a_scenario_saved_on_windows_runs_its_steps_in_order() {
    let directory = scratch();
    let file = directory.path().join("scenario.toml");
    let steps = "[[step]]\nat = '50ms'\ndo = 'Stall 0:1'\n[[step]]\ndo = 'close 0:0'\n";
    fs::write(&file, format!("\u{feff}qps = 2\n\n{steps}").replace('\n', "\r\n")).unwrap();
    let node = Node::start(file.to_str().unwrap());
    assert_eq!(node.qps("qps 0").len(), 1);
    wait_for("the stall", || node.qp(0, 1).owed.then_some(()));
}

#[test]
fn a_bad_scenario_is_refused_with_its_cause() {
    let directory = scratch();
    let (file, parent) = (directory.path().join("bad.toml"), directory.path().join("ucx"));
    fs::create_dir(&parent).unwrap();
    for (text, cause) in [
        ("rank = 3", "unknown field `rank`"),
        ("ranks = 0", "ranks must be from 1"),
        ("qps = 1000000", "at most 100000 QPs"),
        ("ucx = '1.9'", "from 1.12"),
        ("devices = ['../x']", "no device name"),
        ("[[step]]\ndo = 'melt'", "not one of idle"),
        ("[[step]]\ndo = 'stall 7'", "names a rank that the node lacks"),
        ("[[step]]\ndo = 'stall 1:9'", "rank 1 has no QP 9"),
        (&"\n".repeat(40_000), "larger than"),
    ] {
        fs::write(&file, text).unwrap();
        let output = Command::new(fake_vfs()).arg(&file).arg("-p").arg(&parent).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        assert_eq!(entries(&parent), 0);
    }
}
