use serde_json::{Value, json};

use super::{Saved, scan};
use model::report::{QpState, Visibility};

fn report(host: &str) -> Value {
    json!({"schema": 1, "host": host, "time": "2026-03-01T12:00:00Z", "status": "critical", "complete": true,
        "jobs": [{"job": "9912", "uid": 1001, "state": "waiting"}],
        "processes": [{"pid": 7, "uid": 1001, "job": "9912", "command": "a: {\"b", "visibility": "observed"}],
        "qps": [{"id": "7-0", "pid": 7, "path": "/", "state": "stuck"}, {"id": "7-1", "pid": 7, "path": "/", "state": "stuck"}]})
}

fn hosts(saved: &Saved) -> Vec<&str> {
    let mut hosts: Vec<_> = saved.reports.iter().map(|report| report.host.as_str()).collect();
    hosts.sort_unstable();
    hosts
}

fn failed(saved: &Saved) -> Vec<&str> {
    saved.failures.keys().map(String::as_str).collect()
}

fn prefixed(prefix: &str, text: &str) -> Vec<String> {
    text.lines().map(|line| format!("{prefix}{line}\n")).collect()
}

#[test]
fn reports_are_found_however_they_are_laid_out() {
    let (one, two) = (report("n1"), report("n2"));
    let mixed = prefixed("n1: ", &format!("{one:#}")).into_iter().zip(prefixed("n2: ", &format!("{two:#}")));
    for text in [
        format!("Job {{9912}}\r\nDate: Monday\r\n\r\n{one}\r\n{two:#}"),
        format!("$ echo '{{\"op\": \"dump\"}}' | socat - UNIX-CONNECT:x\n{one}{two}"),
        format!(" 0: {one}\n10: {two}\nsrun: error: n2: task 10: Exited with exit code 2\n"),
        format!("n1-ib: {one}\nn2-ib: {two}\npdsh@login: n2-ib: ssh exited with exit code 2\n"),
        format!("n1: {one}\nn2: {two}\nclush: n[1-2] (2): exited with exit code 2\n"),
        format!("Mar  1 12:00:00 n1 cron[7]: {one}\nout/n2.json:{two}\n"),
        format!("{:#}", json!([one, two])),
        format!("{one:#}\n{two:#}").replace(' ', "\u{a0}"),
        json!({"summaries": [one, two]}).to_string(),
        prefixed("> ", &format!("{one:#}\n{two:#}")).concat(),
        mixed.map(|(one, two)| one + &two).collect(),
    ] {
        let saved = scan(&text);
        assert_eq!((hosts(&saved), &saved.gaps, failed(&saved)), (vec!["n1", "n2"], &vec![], vec![]), "{text}");
    }
}

#[test]
fn a_node_that_gave_something_else_is_named() {
    for failure in [
        "n2: qpwatch: no daemon answers\n  Start one",
        "n2: bash: qpwatch: command not found",
        "n2: CRITICAL on n2: 1 QP stuck",
        "pdsh@login: n2: ssh exited with exit code 255",
        "clush: n2: command timeout",
        "srun: error: n2: task 1: Killed",
        "n2: 00\"},{\"id\":\"7-1\",\"pid\":7}]}",
    ] {
        let saved = scan(&format!("{failure}\nn1: {}\n", report("n1")));
        assert_eq!((hosts(&saved), failed(&saved)), (vec!["n1"], vec!["n2"]), "{failure}");
    }
}

#[test]
fn an_error_that_names_no_node_is_a_gap() {
    let newer = report("n2").to_string().replace(r#""schema":1"#, r#""schema":2"#);
    for (failure, gap) in [
        ("qpwatch: no daemon answers", "line 2 is an error: qpwatch: no daemon answers"),
        ("ssh: connect to host n2: No route", "line 2 is an error: ssh: connect to host n2: No route"),
        ("CRITICAL on n2: 1 QP stuck", "line 2 is a report for people: save it with `dump --json`"),
        (r#"{"error": "too many clients"}"#, "the object on line 2 is not a report or summary"),
        (&newer, "the object on line 2 was written by a newer qpwatch"),
    ] {
        let saved = scan(&format!("{}\n{failure}\n", report("n1")));
        assert_eq!((hosts(&saved), &saved.gaps), (vec!["n1"], &vec![gap.to_owned()]));
    }
}

#[test]
fn nodes_of_one_name_are_told_apart_by_their_labels() {
    assert_eq!(hosts(&scan(&format!("n1.east: {0}\nn1.west: {0}\n", report("n1")))), ["n1.east", "n1.west"]);
}

#[test]
fn an_unknown_value_costs_only_itself() {
    let mut newer = report("n1");
    newer["qps"][0]["cause"] = "pause-storm".into();
    newer["qps"][0]["transport"] = "srd".into();
    let read = |report: &Value| scan(&report.to_string()).reports.remove(0);
    assert_eq!((read(&newer).qps[0].state, read(&newer).is_partial), (QpState::Stuck, false));

    newer["qps"][1]["state"] = "flushed".into();
    newer["processes"][0]["visibility"] = "sealed".into();
    newer["ports"] = json!([{"device": "mlx5_0", "port": 1, "faults": ["down", "melted"]}]);
    let report = read(&newer);
    assert_eq!((report.qps[0].state, report.qps[1].state), (QpState::Stuck, QpState::Unknown));
    assert_eq!((report.processes[0].visibility, report.ports[0].faults.len()), (Visibility::Denied, 1));
    assert!(report.is_partial);
}

#[test]
fn endless_nesting_is_given_up_on() {
    let saved = scan(&r#"{"a":"#.repeat(100_000));
    assert_eq!(saved.gaps[0], "from line 1 on it is nested too deeply to be searched");
}

#[test]
fn a_report_that_is_cut_anywhere_is_named_and_costs_no_other() {
    let (whole, others) = (report("n2").to_string(), [report("n1"), report("n3")]);
    for cut in (2..whole.len()).flat_map(|length| [&whole[..length], &whole[length - 1..]]) {
        for text in [
            format!("n1: {}\nn2: {cut}\nn3: {}\n", others[0], others[1]),
            format!("{}\n{cut}\n{}\n", others[0], others[1]),
        ] {
            let saved = scan(&text);
            assert_eq!(hosts(&saved), ["n1", "n3"], "{text}");
            // Without a label or the start of an object, the last few bytes of a report pass for a title.
            let is_recognizable = text.starts_with("n1: ") || cut.contains("{\"");
            assert_eq!(!saved.gaps.is_empty() || failed(&saved) == ["n2"], is_recognizable, "{text}");
        }
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(6), ..Default::default()
    })]

    #[test]
    fn no_text_before_a_report_hides_it(noise in "([{}\\[\\]\":, é\r\n]|n2: |srun: error: |\"host\":){0,60}") {
        assert_eq!(hosts(&scan(&format!("{noise}\n{}\n", report("n1")))), ["n1"]);
    }
}
