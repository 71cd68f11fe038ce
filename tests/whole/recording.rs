//! `record` and `replay`, and the recordings that the daemon keeps of stalls.

use std::io::Read;
use std::path::Path;

use crate::daemon::{finds, sh};
use crate::support::daemon::Setup;
use crate::support::node::{Node, isolated};
use crate::support::{json, qpwatch, scratch, wait_for};

fn replay(file: &Path) -> (i32, serde_json::Value) {
    json(qpwatch().args(["replay", "-a", "--json"]).arg(file))
}

#[test]
#[ignore = "needs FUSE"]
fn a_recording_replays_to_the_live_report_and_holds_no_secret() {
    let node = Node::with("--transports rc_mlx5,rc_verbs,ud --traffic streaming").env("API_TOKEN", "hunter2").start();
    let stalled = node.stall(0, 0);
    let (dir, file) = (scratch(), "hang.qpw");
    let (code, live) = json(
        qpwatch().current_dir(&dir).args(["record", "-a", "--json", "-i", "2", "-o", file, "-p"]).arg(node.parent()),
    );
    drop(node);
    assert_eq!((code, &live["counts"]["stuck"]), (2, &1.into()), "{live}");
    assert!(live["qps"].as_array().unwrap().iter().any(|qp| qp["state"] == "stuck" && qp["path"] == stalled.path));

    let file = dir.path().join(file);
    let (code, mut replayed) = replay(&file);
    replayed["time"] = live["time"].clone();
    assert_eq!((code, replayed), (2, live));

    let (bytes, mut text) = (std::fs::read(&file).unwrap(), String::new());
    flate2::read::GzDecoder::new(&bytes[..]).read_to_string(&mut text).unwrap();
    assert!(text.starts_with("{\"qpwatch_recording\":2,") && !text.contains("hunter2"));

    std::fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    let (code, cut) = replay(&file);
    assert_eq!((code, &cut["complete"]), (3, &false.into()));
    assert!(cut["findings"].to_string().contains("cut or damaged"), "{cut}");
}

#[test]
#[ignore = "needs FUSE"]
fn the_daemon_keeps_what_led_up_to_a_stall() {
    let node = Node::start("--qps 300 --traffic streaming");
    let daemon = Setup::new().watch(node.parent()).start();
    let stalled = node.stall(1, 7);
    daemon.wait_for_event("stuck");
    let saved = || {
        std::fs::read_dir(daemon.state_dir.join("stalls"))
            .ok()?
            .flatten()
            .map(|entry| entry.path())
            .find(|path| path.extension().is_some())
    };
    let (code, report) = replay(&wait_for("the stall's recording", saved));
    let stuck: Vec<_> =
        report["qps"].as_array().unwrap().iter().filter(|qp| qp["state"] == "stuck").map(|qp| &qp["qp_num"]).collect();
    assert_eq!((code, stuck, &report["processes"][0]["rank"]), (2, vec![&stalled.qp_num.into()], &1.into()));
}

#[test]
fn a_recording_of_format_1_still_opens() {
    let (code, report) = replay(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1.qpw"));
    assert_eq!((code, &report["complete"], &report["counts"]["stuck"]), (2, &true.into(), &1.into()));
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(text.as_bytes(), flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

#[test]
fn what_is_no_recording_is_refused_by_name() {
    let dir = scratch();
    let huge_header = format!("{{\"qpwatch_recording\":1,\"rules\":[{}0]}}\n", "0,".repeat(1 << 20));
    for (content, cause) in [
        (Vec::new(), "not a recording"),
        (b"{\"schema\": 1}\n".into(), "not a recording"),
        (gzip("{\"qpwatch_recording\":9,\"rules\":null}\n"), "format 9"),
        (gzip(&huge_header), "first line is beyond the limit of 1 MiB"),
    ] {
        std::fs::write(dir.path().join("file"), content).unwrap();
        let output = qpwatch().arg("replay").arg(dir.path().join("file")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(3) && message.contains(cause) && message.contains("/file"), "{output:?}");
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_full_disk_is_one_trouble_that_ends_with_it_and_costs_no_recording() {
    isolated(|| {
        let (node, disk) = (Node::start("--mode plain --ranks 3"), scratch());
        let path = disk.path().to_str().unwrap();
        sh(&format!("mount -t tmpfs -o size=1m disk {path}; fallocate -l 1MiB {path}/ballast"));
        let daemon = Setup::new().watch(node.parent()).args(["--state-dir", path]).start();
        let count = |words: &str| daemon.events().iter().filter(|event| event.to_string().contains(words)).count();
        for rank in 0..3 {
            node.stall(rank, 0);
            wait_for("the stall", || (count(r#""event":"stuck""#) > rank).then_some(()));
        }
        wait_for("the trouble", || finds(&daemon, "stalls").then_some(()));

        std::fs::remove_file(disk.path().join("ballast")).unwrap();
        wait_for("every trouble to end", || (!finds(&daemon, "space")).then_some(()));
        let recordings = || glob::glob(&format!("{path}/stalls/*.qpw")).unwrap().count();
        wait_for("the recordings", || (recordings() == 3).then_some(()));
        assert_eq!(count("recordings of stalls"), 1);
        sh(&format!("umount -l {path}"));
    });
}
