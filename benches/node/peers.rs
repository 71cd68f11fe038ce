//! Scenarios that run UCX's own programs: its script, and `ucx_perftest`.

use std::io::Read;
use std::process::{Command, Stdio};

use crate::meter::median_time;
use crate::support::daemon::Daemon;
use crate::support::node::Node;
use crate::support::ucx::Ucx;
use crate::support::{Running, qpwatch, wait_for};
use crate::{Bench, rig};

const PAIRS: usize = 8;
/// Student's t for a two-sided 95% interval over that many pairs.
const T: f64 = 2.365;

pub fn check(bench: &mut Bench) {
    let node = Node::start("--ranks 1 --qps 1000 --assertions --libucp");
    let stalled = format!("stuck (path={})", node.stall(0, 500).path);
    let beyond_interval = |runs, command: &mut Command| {
        command.args(["-a", "-i", "2", "-p"]).arg(node.parent());
        let time = median_time(runs, || {
            let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
            assert!(printed.lines().count() == 1000 && printed.contains(&stalled), "{command:?}: {printed}");
        });
        time - 2.0
    };
    let ours = beyond_interval(5, qpwatch().args(["check", "--legacy"]));
    let what = "`check` on 1,000 QPs with `hw_ci`, beyond its interval";
    let Some(script) = &bench.args.script else {
        return bench.note(what, format!("{:.0} ms; give --script to compare", 1e3 * ours));
    };
    // Its first line names sh, but it needs bash.
    let theirs = beyond_interval(1, Command::new("bash").arg(script));
    let measured = format!("{:.0} ms against the script's {theirs:.1} s: {:.0} times less", 1e3 * ours, theirs / ours);
    bench.judge(what, measured, "100 times less", 100.0 * ours <= theirs);
}

/// One run with UCX's own FUSE module and `ucx_vfs`, in a /tmp of its own. Gives messages a second.
fn message_rate(daemon: Option<Daemon>) -> f64 {
    let script = r#"mount -t tmpfs tmp /tmp || exit
        "$1" -f >/dev/null &
        until [ -S /tmp/ucx-vfs-root.sock ]; do sleep 0.05; done
        "$2" -l -f -t tag_bw -s 8 -n 12000000
        kill $!"#;
    let mut command = Command::new("unshare");
    command
        .args(["-m", "sh", "-c", script, "sh"])
        .args(["ucx_vfs", "ucx_perftest"].map(|name| Ucx::Fuse.program(name)));
    let mut run = Running::start(command.env("UCX_TLS", "posix,self").stdout(Stdio::piped()));
    if let Some(daemon) = &daemon {
        wait_for("ucx_perftest to be watched", || {
            let mut processes = daemon.dump()["processes"].as_array().unwrap().clone().into_iter();
            processes.find(|process| process["command"] == "ucx_perftest" && process["visibility"] == "observed")
        });
    }
    let mut printed = String::new();
    run.0.stdout.take().unwrap().read_to_string(&mut printed).unwrap();
    printed.split_whitespace().last().and_then(|rate| rate.parse().ok()).unwrap_or_else(|| panic!("{printed}"))
}

pub fn perftest(bench: &mut Bench) {
    let watched = || message_rate(Some(rig::daemon("")));
    // The order alternates, so that a machine that drifts favours neither.
    let pair = |index| match index % 2 {
        0 => watched() / message_rate(None),
        _ => message_rate(None).recip() * watched(),
    };
    let changes: Vec<_> = (0..PAIRS).map(|index| 100.0 * (pair(index) - 1.0)).collect();
    let mean = changes.iter().sum::<f64>() / PAIRS as f64;
    let variance = changes.iter().map(|change| (change - mean).powi(2)).sum::<f64>() / (PAIRS - 1) as f64;
    let noise = T * (variance / PAIRS as f64).sqrt();
    let measured = format!("{mean:+.1}% ± {noise:.1}%, {PAIRS} pairs");
    bench.judge("message rate of `ucx_perftest` when watched", measured, "within noise", mean + noise >= 0.0);
}
