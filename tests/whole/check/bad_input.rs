//! A damaged tree costs the QP that is damaged, and nothing else.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, mkdirat, mknodat, openat};

use super::look::{check_of, has_text, list, look, qp, stuck, text};
use crate::support::node::Node;
use crate::support::wait_for;

/// What takes the place of a counter's file.
type Damage = fn(&Path);

const DAMAGE: [(&str, Damage); 14] = [
    ("junk", |file| fs::write(file, b"\xff\x00\x1b[2J\n").unwrap()),
    ("empty", |file| fs::write(file, "").unwrap()),
    ("cut short", |file| fs::write(file, "10").unwrap()),
    ("two values", |file| fs::write(file, "1016\n1016\n").unwrap()),
    ("above bb_max", |file| fs::write(file, "1017\n").unwrap()),
    ("overdrawn", |file| fs::write(file, "-4\n").unwrap()),
    ("too wide", |file| fs::write(file, "66552\n").unwrap()),
    ("huge", |file| fs::File::create(file).unwrap().set_len(1 << 36).unwrap()),
    ("missing", |_| ()),
    ("a directory", |file| fs::create_dir(file).unwrap()),
    ("a link loop", |file| symlink(file, file).unwrap()),
    ("a link to an endless device", |file| symlink("/dev/zero", file).unwrap()),
    ("a link to nowhere", |file| symlink("nowhere", file).unwrap()),
    ("a pipe", |file| mknodat(CWD, file, FileType::Fifo, Mode::RUSR, 0).unwrap()),
];

#[test]
fn a_damaged_counter_makes_its_qp_unknown_with_a_reason() {
    let node = Node::start(&format!("--mode plain --opaque-names --ranks 1 --qps {}", DAMAGE.len() + 2));
    let stalled = node.stall(0, DAMAGE.len());
    let qps = node.qps("qps");
    for ((_, damage), truth) in DAMAGE.iter().zip(&qps) {
        let file = Path::new(&truth.path).join("available");
        fs::remove_file(&file).unwrap();
        damage(&file);
    }
    let (code, report) = look(&mut check_of(&node));
    for ((name, _), truth) in DAMAGE.iter().zip(&qps) {
        let seen = qp(&report, truth);
        assert!(seen["state"] == "unknown" && has_text(&seen["reason"]), "{name}: {seen}");
    }
    assert_eq!((code, stuck(&report)), (2, vec![(node.pid(0), &*stalled.qp_num)]));
    assert!(report["complete"] == false && report["counts"]["idle"] == 1, "{report}");
}

#[test]
fn an_unreadable_qp_is_no_all_clear_and_its_bytes_stay_off_the_terminal() {
    let node = Node::start("--mode plain --opaque-names");
    fs::write(node.qp(0, 0).path + "/prev_sw_pi", "\x1b[2J\n").unwrap();
    let (code, printed) = text(&mut check_of(&node));
    assert!(code == 3 && !printed.contains('\x1b'), "{code}: {printed:?}");
}

#[test]
fn loops_deep_trees_and_odd_names_hide_no_stall() {
    let node = Node::start("--mode plain");
    let stalled = node.stall(0, 1);
    let mut directories: Vec<_> =
        Path::new(&stalled.path).ancestors().take_while(|it| it.starts_with(node.parent())).collect();
    directories.reverse();
    for directory in directories {
        symlink("loop", directory.join("loop")).unwrap();
        symlink("..", directory.join("0x10")).unwrap();
        fs::write(directory.join("0x20"), "not a directory\n").unwrap();
        fs::create_dir(directory.join(OsStr::from_bytes(b"0x\xff\xfe\x1b[2J\n"))).unwrap();
        let mut deep = fs::File::open(directory).unwrap().into();
        // Longer than any path may be.
        for name in std::iter::repeat_n("0x30".repeat(10), 120) {
            mkdirat(&deep, &name, Mode::RWXU).unwrap();
            deep = openat::<_, &std::os::fd::OwnedFd>(&deep, &name, OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
    }
    let (code, report) = look(&mut check_of(&node));
    assert_eq!((code, stuck(&report)), (2, vec![(node.pid(0), &*stalled.qp_num)]), "{report}");
    assert_eq!(report["counts"]["idle"], 7, "{report}");
    assert!(list(&report, "qps").filter(|qp| qp["state"] == "unknown").all(|qp| has_text(&qp["reason"])), "{report}");
    assert!(!text(check_of(&node).arg("-a")).1.contains('\x1b'));
}

#[test]
fn a_stall_is_found_under_a_name_that_is_not_utf8() {
    let node = Node::start("--mode plain --ranks 1");
    let stalled = node.stall(0, 1);
    fs::rename(&stalled.path, Path::new(&stalled.path).with_file_name(OsStr::from_bytes(b"0x\xff"))).unwrap();
    let (code, report) = look(&mut check_of(&node));
    assert!(code != 0 && report["counts"]["idle"] == 3 && list(&report, "qps").count() == 4, "{report}");
}

#[test]
#[ignore = "needs FUSE"]
fn endpoints_and_ranks_that_vanish_during_the_look_raise_no_alarm() {
    for mode in ["fuse", "plain"] {
        let node = Node::start(&format!("streaming --mode {mode} --ranks 3 --qps 8"));
        let (code, report) = std::thread::scope(|scope| {
            let check = scope.spawn(|| look(&mut check_of(&node)));
            let mut rounds = 0..;
            wait_for("the check", || {
                node.tell("churn");
                if rounds.next() == Some(5) {
                    node.exit(2);
                }
                check.is_finished().then_some(())
            });
            check.join().unwrap()
        });
        assert_eq!(code, 0, "{mode}: {report}");
    }
}
