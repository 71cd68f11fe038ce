//! `qpwatch top`, driven through tmux.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use super::support::daemon::Setup;
use super::support::node::{Node, children};
use super::support::{QPWATCH, qpwatch, scratch, signal, wait_for};

/// An 80 by 24 terminal in a tmux server of its own, which says how `top` ended and in what mode it left it.
struct Terminal(TempDir);

impl Terminal {
    fn start(socket: &Path, flags: &str) -> Self {
        let terminal = Self(scratch());
        let script = r#""$0" top -i 0.2 --socket "$1" $2; echo "exit $? in $(stty -a | grep -o -- '-\?icanon')"; cat"#;
        let session = ["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script];
        terminal.tmux(&[&session[..], &[QPWATCH, socket.to_str().unwrap(), flags]].concat());
        terminal
    }

    fn command(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("tmux")).env_remove("NO_COLOR");
        tmux
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let output = self.command().args(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn press(&self, key: &str) -> &Self {
        self.tmux(&["send-keys", key]);
        self
    }

    /// Waits until the screen holds all of `texts`.
    #[track_caller]
    fn shows(&self, texts: &[&str]) -> String {
        let shown = |screen: &String| texts.iter().all(|text| screen.contains(text));
        wait_for(&format!("{texts:?}"), || Some(self.tmux(&["capture-pane", "-p"])).filter(shown))
    }

    fn is_coloured(&self) -> bool {
        let screen = self.tmux(&["capture-pane", "-p", "-e"]);
        screen.split("\x1b[").skip(1).any(|code| code.starts_with('3') && !code.starts_with("39"))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.command().args(["capture-pane", "-p"]).status();
        }
        let _ = self.command().arg("kill-server").status();
    }
}

#[test]
#[ignore = "needs tmux, root and FUSE"]
fn a_stall_rises_to_the_top_and_one_key_explains_it() {
    let busy = Node::start("--job 100 --traffic streaming");
    let sick = Node::with("--job 9912").parent(busy.parent()).start();
    let daemon = Setup::new().watch(busy.parent()).start();
    let terminal = Terminal::start(&daemon.socket, "");
    terminal.shows(&["Jobs (2)", "> 100 ", "▇"]);

    let stalled = sick.stall(1, 2);
    terminal.shows(&["CRITICAL", "> 9912 ", "1 stuck/8", &format!("> {} ", stalled.qp_num), "··"]);
    assert!(terminal.is_coloured());
    terminal.press("e").shows(&["Lines 1 to", &stalled.qp_num, "stuck", "q back"]);
    terminal.press("q").press("a").shows(&["All QPs of job 9912 (8)", &sick.qp(0, 0).qp_num]);
    terminal.press("Down").shows(&["Ranks of job 100"]);

    terminal.tmux(&["resize-window", "-x", "120", "-y", "40"]);
    terminal.shows(&[&"━".repeat(100)]);
    let screen = terminal.press("q").shows(&["exit 0 in icanon"]);
    assert!(!screen.contains("Jobs"), "{screen}");
}

#[test]
#[ignore = "needs tmux, root and FUSE"]
fn keys_work_while_the_daemon_is_stopped_or_gone_and_old_data_is_marked() {
    let node = Node::start("");
    let mut daemon = Setup::new().watch(node.parent()).start();
    let terminal = Terminal::start(&daemon.socket, "--no-color --job 1000");
    terminal.shows(&["OK ", "8 idle"]);
    assert!(!terminal.is_coloured());

    signal(daemon.pid(), Signal::STOP);
    terminal.shows(&["UNKNOWN", "OLD DATA", "slow to answer"]);
    terminal.press("?").shows(&["follow the worst again", "slow to answer"]);
    terminal.press("q");
    signal(daemon.pid(), Signal::CONT);
    daemon.stop();
    terminal.shows(&["OLD DATA", "no daemon answers", "Ranks of job 1000"]);
    daemon.restart();
    terminal.shows(&["OK ", "8 idle"]);

    let shell = terminal.tmux(&["display", "-p", "#{pane_pid}"]).trim().parse().unwrap();
    signal(children(shell)[0], Signal::TERM);
    terminal.shows(&["exit 0 in icanon"]);
}

/// The daemon is a stand-in that repeats one answer, since a real node of this size is the benchmark's business.
#[test]
#[ignore = "needs tmux"]
fn the_last_of_128_000_stuck_qps_is_one_key_away() {
    let dir = scratch();
    let socket = dir.path().join("socket");
    let counts = |stuck| json!({"idle": 0, "active": 0, "suspect": 0, "stuck": stuck, "unpolled": 0, "unknown": 0});
    let processes: Vec<_> = (0..128)
        .map(|n| json!({"pid": n, "rank": n, "uid": 1, "job": "7", "visibility": "observed", "counts": counts(1000)}))
        .collect();
    let qps: Vec<_> = (0..128_000)
        .map(|n| format!(r#"{{"id":"{n}","pid":{},"qp_num":"{n:#x}","path":"","state":"stuck"}}"#, n / 1000))
        .collect();
    let report = json!({"schema": 1, "host": "big", "time": "2026-03-01T12:00:00Z", "status": "critical",
        "complete": true, "counts": counts(128_000), "processes": processes, "qps": "QPS"});
    let answer = report.to_string().replace(r#""QPS""#, &format!("[{}]", qps.join(","))) + "\n";
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().next();
            let _ = client.write_all(answer.as_bytes());
        }
    });
    let terminal = Terminal::start(&socket, "");
    terminal.shows(&["128000 stuck", "(1 of 128000)"]);
    terminal.press("BTab").press("BTab").press("End").shows(&["(128000 of 128000)", "> 0x1f3ff "]);
    terminal.press("BTab").press("End").shows(&["QPs of rank 127", "(1000 of 1000)"]);
    terminal.press("C-c").shows(&["exit 0 in icanon"]);
}

#[test]
fn without_a_terminal_it_points_to_dump() {
    let output = qpwatch().args(["top", "--socket"]).arg(scratch().path().join("none")).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(3), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("qpwatch dump"));
}
