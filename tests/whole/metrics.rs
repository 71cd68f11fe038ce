//! Metrics, with Debian's Prometheus and promtool. Whatever listens does so in a network namespace of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::support::daemon::Setup;
use super::support::node::{Node, isolated};
use super::support::{Running, scratch, signal, wait_for};

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");
const AGENTS: [&str; 2] = ["127.0.0.1:9758", "127.0.0.1:9759"];
const PROMETHEUS: &str = "127.0.0.1:9090";

/// The whole answer, or None if the connection was refused or broken.
fn exchange(address: &str, request: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    stream.write_all(request.as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok().map(|_| answer)
}

fn get(address: &str, path: &str) -> Option<String> {
    let answer = exchange(address, &format!("GET {path} HTTP/1.0\r\n\r\n"))?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    head.starts_with("HTTP/1.0 200").then(|| body.to_owned())
}

fn query(expression: &str) -> Option<Vec<Value>> {
    let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let answer: Value = serde_json::from_str(&get(PROMETHEUS, &format!("/api/v1/query?query={encoded}"))?).unwrap();
    answer["data"]["result"].as_array().cloned()
}

fn value(page: &str, series: &str) -> Option<f64> {
    page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[track_caller]
fn promtool(arguments: &str, input: &str) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    let mut command = Command::new("promtool");
    command.args(arguments.split(' ')).current_dir(format!("{PACKAGING}/prometheus")).stdin(file.reopen().unwrap());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_rules_and_passes_their_tests() {
    promtool("check rules qpwatch.rules.yml", "");
    promtool("test rules qpwatch.rules.test.yml", "");
}

#[test]
#[ignore = "needs root, FUSE and Prometheus"]
fn a_real_prometheus_raises_one_alert_for_a_job_stuck_on_two_nodes_and_answers_the_dashboard() {
    isolated(|| {
        let dir = scratch();
        let port = dir.path().join("sys/class/infiniband/mlx5_0/ports/1");
        fs::create_dir_all(port.join("counters")).unwrap();
        for (file, text) in [("state", "4: ACTIVE"), ("rate", "200 Gb/sec (4X HDR)"), ("counters/symbol_error", "0")] {
            fs::write(port.join(file), text).unwrap();
        }
        let nodes = AGENTS.map(|_| Node::start("--job 9912"));
        let _daemons = [0, 1].map(|n| {
            let setup = Setup::new().config("metrics.max_jobs = 64").watch(nodes[n].parent()).args([
                "--metrics",
                AGENTS[n],
                "--sysfs",
            ]);
            setup.args([dir.path().join("sys")]).start()
        });
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{PACKAGING}/prometheus/qpwatch.rules.yml")],
            "scrape_configs": [{"job_name": "qpwatch", "static_configs": [{"targets": AGENTS}]}],
        });
        fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut prometheus = Command::new("prometheus");
        prometheus.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            PROMETHEUS,
        ]);
        let _prometheus = Running::start(prometheus.current_dir(&dir).stderr(Stdio::null()));
        let until = |expression: &str, series: usize| {
            wait_for(expression, || query(expression).filter(|found| found.len() == series))
        };
        let firing = r#"ALERTS{alertstate="firing"}"#;
        until(r#"qpwatch_processes{visibility="observed"} == 2"#, 2);
        until(firing, 0);

        nodes.iter().for_each(|node| drop(node.stall(0, 1)));
        fs::write(port.join("counters/symbol_error"), "3").unwrap();
        until(r#"qpwatch_qps{state="stuck"} == 1 and on (instance) qpwatch_events_total{event="stuck"} == 1"#, 2);
        let alert = until(firing, 1).remove(0)["metric"].take();
        assert_eq!((&alert["alertname"], &alert["job_id"]), (&json!("QpwatchJobStuck"), &json!("9912")));
        promtool("check metrics", &get(AGENTS[0], "/metrics").unwrap());

        let dashboard = fs::read_to_string(format!("{PACKAGING}/grafana/qpwatch.json")).unwrap();
        let rules = fs::read_to_string(format!("{PACKAGING}/prometheus/qpwatch.rules.yml")).unwrap();
        for text in [&dashboard, &rules] {
            let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_' && c != ':');
            // No rank is out of sight here and no job hangs, and a job's count of zero has no series.
            let absent = ["qpwatch_job_processes_out_of_sight", "qpwatch_job_hung"];
            for name in words.filter(|word| word.starts_with("qpwatch_") && !absent.contains(word)) {
                wait_for(name, || query(name)?.pop());
            }
        }
        let choices =
            [("$cluster", ".*"), ("$node", ".*"), ("$job_id", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")];
        let dashboard = choices.iter().fold(dashboard, |text, (variable, choice)| text.replace(variable, choice));
        let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
        let panels = dashboard["panels"].as_array().unwrap();
        for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
            assert!(query(target["expr"].as_str().unwrap()).is_some(), "{target}");
        }
        assert_eq!(until(panels[0]["targets"][0]["expr"].as_str().unwrap(), 1)[0]["value"][1], "2");

        nodes.iter().for_each(|node| node.recover(0, 1));
        until(firing, 0);
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn the_listener_refuses_bad_requests_outlasts_idle_clients_and_follows_a_reload() {
    isolated(|| {
        let listen = |address: &str| format!("[metrics]\nlisten = '{address}'\n");
        let daemon = Setup::new().config(&listen(AGENTS[0])).start();
        for (request, status) in [("GET / HTTP/1.1", "404"), ("POST /metrics HTTP/1.1", "405"), ("hello", "400")] {
            assert_eq!(&exchange(AGENTS[0], &format!("{request}\r\n\r\n")).unwrap()[9..12], status);
        }
        assert_eq!(get(AGENTS[0], &format!("/metrics?{}", "x".repeat(40_000))), None);

        let idle: Vec<_> = (0..40).map(|_| TcpStream::connect(AGENTS[0]).unwrap()).collect();
        let page = get(AGENTS[0], "/metrics").unwrap();
        assert!(value(&page, "qpwatch_agent_memory_bytes").unwrap() > 1e6);
        idle.iter().for_each(|client| client.set_nonblocking(true).unwrap());
        assert!(idle.iter().filter(|client| client.peek(&mut [0]).is_err()).count() <= 16);

        fs::write(&daemon.config_file, listen(AGENTS[1])).unwrap();
        signal(daemon.pid(), Signal::HUP);
        wait_for("the new address", || get(AGENTS[1], "/metrics"));
        assert_eq!(get(AGENTS[0], "/metrics"), None);
    });
}

#[test]
#[ignore = "needs root, FUSE and promtool"]
fn the_textfile_is_replaced_whole_and_a_missing_directory_is_reported_once_and_outlasted() {
    isolated(|| {
        let (node, dir) = (Node::start(""), scratch());
        let file = dir.path().join("collector/qpwatch.prom");
        let config = format!("[metrics]\ntextfile = {file:?}\ntextfile_interval = 1\n");
        let daemon = Setup::new().watch(node.parent()).config(&config).start();
        assert!(daemon.wait_for_event("trouble")["message"].as_str().unwrap().contains("qpwatch.prom"));
        node.stall(1, 0);
        daemon.wait_for_event("stuck");

        fs::create_dir(file.parent().unwrap()).unwrap();
        let page_with = |stuck: f64| {
            let wanted = |page: &String| value(page, r#"qpwatch_qps{state="stuck"}"#) == Some(stuck);
            wait_for("the textfile", || fs::read_to_string(&file).ok().filter(wanted))
        };
        let page = page_with(1.0);
        promtool("check metrics", &page);
        assert_eq!(value(&page, r#"qpwatch_events_total{event="trouble"}"#), Some(1.0));
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o644);

        let held = File::open(&file).unwrap();
        node.recover(1, 0);
        page_with(0.0);
        assert_eq!(value(&std::io::read_to_string(held).unwrap(), r#"qpwatch_qps{state="stuck"}"#), Some(1.0));
        for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
            assert!(fs::read_to_string(table).unwrap_or_default().lines().count() <= 1, "something listens");
        }
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_port_that_is_taken_is_a_trouble_until_it_is_free_and_the_page_names_no_job() {
    isolated(|| {
        let squatter = std::net::TcpListener::bind(AGENTS[0]).unwrap();
        let node = Node::start("--mode plain --job 424242");
        let daemon = Setup::new().watch(node.parent()).args(["--metrics", AGENTS[0]]).start();
        let trouble = daemon.wait_for_event("trouble");
        assert!(trouble["message"].as_str().unwrap().contains("cannot serve metrics on 127.0.0.1:9758"), "{trouble}");
        node.stall(0, 0);
        daemon.wait_for_event("stuck");

        drop(squatter);
        let page = wait_for("the listener", || get(AGENTS[0], "/metrics"));
        assert!(!crate::daemon::finds(&daemon, "cannot serve metrics"));
        assert_eq!(value(&page, r#"qpwatch_qps{state="stuck"}"#), Some(1.0));
        assert_eq!(value(&page, r#"qpwatch_events_total{event="trouble"}"#), Some(1.0));
        assert!(!page.contains("job_id=") && !page.contains("uid="), "{page}");
    });
}

#[test]
fn the_textfile_goes_when_it_is_moved_and_when_the_daemon_stops() {
    let dir = scratch();
    let [first, second] = ["first.prom", "second.prom"].map(|name| dir.path().join(name));
    let mut daemon = Setup::new().watch(&dir).config(&format!("metrics.textfile = {first:?}")).start();
    wait_for("the first file", || first.exists().then_some(()));

    fs::write(&daemon.config_file, format!("metrics.textfile = {second:?}")).unwrap();
    wait_for("the second file", || second.exists().then_some(()));
    assert!(!first.exists());

    assert!(daemon.stop().success());
    assert!(!second.exists());
}
