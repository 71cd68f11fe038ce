//! The socket: who sees what, and what bad clients can do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::daemon::{Daemon, Setup, json_lines};
use crate::support::node::{Node, USERS, isolated};
use crate::support::{json, qpwatch, scratch, wait_for};

/// Sends a request as another user. The ids change only for the thread that connects.
fn send_as(uid: u32, daemon: &Daemon, request: &str) -> UnixStream {
    let connect = || {
        let uid = rustix::process::Uid::from_raw(uid);
        rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        daemon.connect()
    };
    let mut stream = std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
    // The daemon may have turned us away already.
    let _ = stream.write_all(request.as_bytes());
    stream
}

fn first_line(stream: &UnixStream) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

fn idle_daemon() -> (tempfile::TempDir, Daemon) {
    let empty = scratch();
    let daemon = Setup::new().watch(&empty).start();
    (empty, daemon)
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_user_learns_nothing_of_another_users_processes() {
    isolated(|| {
        let [alice, bob, carol] = USERS;
        let secret = Node::with("--job 424242").user(alice).named("secret-code").start();
        let own = Node::with("--job 424242 --ranks 1 --qps 3").user(bob).start();
        let daemon = Setup::new().start();
        secret.stall(0, 0);
        secret.stop(1);
        let stuck = daemon.wait_for_event("stuck");
        daemon.wait_for_event("unresponsive");
        assert_eq!(json(&mut daemon.client_as(alice, "dump --json")).0, 2);
        assert_eq!(json_lines(&mut daemon.client_as(alice, "events --json")), daemon.events());

        for request in ["dump --json -a", "dump --json -a --job 424242"] {
            let (code, report) = json(&mut daemon.client_as(bob, request));
            assert_eq!((code, &report["complete"], &report["findings"]), (0, &json!(true), &json!([])), "{report}");
            let counts = json!({"idle": 3, "active": 0, "suspect": 0, "stuck": 0, "unpolled": 0, "unknown": 0});
            assert_eq!(report["counts"], counts);
            for (list, field, value) in [("jobs", "uid", bob), ("processes", "uid", bob), ("qps", "pid", own.pid(0))] {
                let rows = report[list].as_array().unwrap();
                assert!(!rows.is_empty() && rows.iter().all(|row| row[field] == value), "{report}");
            }
        }
        assert_eq!(json_lines(&mut daemon.client_as(bob, "events --json")), [Value::Null; 0]);

        // What exists and what does not must get the same answer.
        let explain = |uid, qp: &str| {
            let request = format!("{}\n", json!({"op": "explain", "qp": qp}));
            first_line(&send_as(uid, &daemon, &request)).replace(qp, "QP")
        };
        let id = stuck["id"].as_str().unwrap();
        assert!(explain(alice, id).contains("secret-code"));
        assert_eq!(explain(carol, id), explain(carol, "99999-1"));
        assert_eq!(explain(carol, stuck["qp_num"].as_str().unwrap()), explain(carol, "0xfffff1"));
    });
}

#[test]
fn a_bad_request_gets_an_error_and_the_connection_goes_on() {
    let (_empty, daemon) = idle_daemon();
    let bad: [&[u8]; 8] = [
        b"dump",
        b"{}",
        br#"["dump"]"#,
        br#"{"op": "reboot"}"#,
        br#"{"op": "dump", "uid": 0}"#,
        br#"{"op": "dump", "all": "yes"}"#,
        b"\xc3\x28",
        &[br#"{"op":"#.as_slice(), &[b'['; 5000]].concat(),
    ];
    let mut stream = daemon.connect();
    stream.write_all(&bad.join(&b'\n')).unwrap();
    stream.write_all("\n\r\n{\"op\": \"dump\"}\r\n{\"op\": \"dump\", \"job\": 7}".as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let answers: Vec<Value> = BufReader::new(stream).lines().map(|line| line.unwrap().parse().unwrap()).collect();
    let (errors, reports) = answers.split_at(bad.len());
    assert!(reports.len() == 2 && reports.iter().all(|report| report["schema"] == 1), "{reports:?}");
    insta::assert_snapshot!(errors.iter().map(|error| error["error"].as_str().unwrap()).collect::<Vec<_>>().join("\n"));
}

#[test]
#[ignore = "needs root, to connect as other users"]
fn oversized_silent_and_numerous_clients_do_not_lock_root_out() {
    let (_empty, daemon) = idle_daemon();
    let oversized = send_as(USERS[1], &daemon, &"x".repeat(1 << 20));
    assert_eq!(first_line(&oversized), r#"{"error":"a request is limited to 64 KiB"}"#);
    let silent = send_as(USERS[1], &daemon, r#"{"op": "#);

    const FOLLOW: &str = "{\"op\": \"events\", \"follow\": true}\n";
    let crowd: Vec<_> = (0..160).map(|n| send_as(60_000 + n / 20, &daemon, FOLLOW)).collect();
    assert!(first_line(&crowd[16]).contains("you may have 16 at once"));
    assert!(first_line(&crowd[159]).contains("too many connections"));
    assert_eq!(daemon.dump()["status"], "ok");
    assert_eq!(first_line(&silent), r#"{"error":"no request came within 10 s"}"#);

    drop(crowd);
    wait_for("the seats of followers that left", || {
        daemon.client_as(60_000, "dump").output().unwrap().status.success().then_some(())
    });
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_follower_that_does_not_read_holds_up_nobody_and_misses_nothing() {
    let node = Node::start("--qps 300");
    let daemon = crate::daemon::watch(&node);
    let follower = send_as(0, &daemon, "{\"op\": \"events\", \"follow\": true}\n");
    follower.shutdown(Shutdown::Write).unwrap();
    node.tell("stall all");
    let all = wait_for("every stall", || Some(daemon.events()).filter(|events| events.len() >= 600));
    let lines = BufReader::new(follower).lines().take(all.len());
    assert_eq!(lines.map(|line| line.unwrap().parse().unwrap()).collect::<Vec<Value>>(), all);
}

#[test]
#[ignore = "needs socat"]
fn socat_is_client_enough() {
    let (_empty, daemon) = idle_daemon();
    let script = r#"echo '{"op": "dump"}' | socat -t 90 - "UNIX-CONNECT:$0""#;
    assert_eq!(json(Command::new("sh").args(["-c", script]).arg(&daemon.socket)).1["status"], "ok");
    let mut nothing = String::new();
    send_as(0, &daemon, "{\"op\": \"events\"}\n").read_to_string(&mut nothing).unwrap();
    assert_eq!(nothing, "");
}

#[test]
fn a_second_daemon_refuses_and_a_leftover_socket_is_reused() {
    let (empty, mut daemon) = idle_daemon();
    let refusal = |socket: &std::path::Path| {
        let mut second = qpwatch();
        second.arg("daemon").arg("-p").arg(empty.path()).arg("--state-dir").arg(empty.path());
        let output = second.arg("--socket").arg(socket).output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal(&daemon.socket).contains("another daemon is already running there"));
    assert!(refusal(&daemon.config_file).contains("not a socket") && daemon.config_file.is_file());
    assert_eq!(daemon.dump()["status"], "ok");
    daemon.restart();
    assert_eq!(daemon.dump()["status"], "ok");
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_users_own_daemon_shows_that_users_job_to_root_and_to_no_other_user() {
    isolated(|| {
        let [alice, bob, _] = USERS;
        let _node = Node::with("stall --job 9").user(alice).start();
        let daemon = Setup::new().user(alice).start();
        assert_eq!(daemon.wait_for_event("stuck")["uid"], alice);
        assert_eq!(json(&mut daemon.client_as(alice, "dump --json")).0, 2);
        assert_eq!(json(&mut daemon.client_as(bob, "dump --json")).1["processes"], json!([]));

        let request = json!({"op": "summary", "job": "9", "uid": alice});
        wait_for("the job's summary", || daemon.ask(&request)["summaries"].get(0).cloned());
        assert_eq!(first_line(&send_as(bob, &daemon, &format!("{request}\n"))), r#"{"summaries":[]}"#);
    });
}

#[test]
fn the_manuals_requests_are_answered_and_show_every_field_of_its_table() {
    let manual = include_str!("../../docs/daemon.md");
    let node = Node::start("--mode plain --job 9912");
    let daemon = crate::daemon::watch(&node);
    let stalled = node.stall(0, 0);
    let uid = daemon.wait_for_event("stuck")["uid"].to_string();
    let as_here = |line: &str| line.replace("0x1a2b", &stalled.qp_num).replace("1001", &uid).parse().unwrap();
    let requests: Vec<Value> = manual.lines().filter(|line| line.starts_with(r#"{"op""#)).map(as_here).collect();

    let rows = manual.lines().skip_while(|line| !line.starts_with("| `op` |")).skip(2);
    let rows: Vec<Vec<_>> = rows.take_while(|line| !line.is_empty()).map(|row| row.split('|').collect()).collect();
    assert_eq!(rows.len(), 4);
    for cells in rows {
        let op = cells[1].trim().trim_matches('`');
        for field in cells[2].split('`').skip(1).step_by(2) {
            let shows_it = |request: &Value| request["op"] == op && request.get(field).is_some();
            assert!(requests.iter().any(shows_it), "no example of {op} with {field}");
        }
    }

    let remembered = || daemon.ask(json!({"op": "summary", "job": "9912"}))["summaries"].get(0).cloned();
    wait_for("the stall in the summary", || remembered().filter(|it| it.to_string().contains(&stalled.qp_num)));
    let answers: Vec<_> = requests.iter().map(|request| daemon.ask(request)).collect();
    assert!(answers.iter().all(|answer| answer.get("error").is_none()), "{answers:?}");
    // `summary` passes over a field that it does not know, so only their effects show that its fields are named rightly.
    let [.., before_forgetting, after] = &answers[..] else { panic!("{answers:?}") };
    assert_eq!((&before_forgetting["summaries"][0]["host"].is_string(), &after["summaries"]), (&true, &json!([])));
    assert_eq!(daemon.dump()["host"], "n017");
}
