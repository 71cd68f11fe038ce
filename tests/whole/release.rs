//! What release 42390e3 stored still opens, and means what that release said of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::daemon::Setup;
use crate::support::{json, qpwatch, scratch};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/release-42390e3");
/// The fields that the manual calls wording for people.
const WORDING: [&str; 4] = ["text", "message", "reason", "remedy"];

fn data(name: &str) -> PathBuf {
    Path::new(DATA).join(name)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn said(name: &str) -> Value {
    read_json(&data(&format!("said/{name}.json")))
}

/// Every place at which `now` lacks or contradicts what the release gave. New fields, notes and wording are allowed.
fn differences(place: &str, release: &Value, now: &Value) -> Vec<String> {
    match (release, now) {
        (Value::Object(release), Value::Object(now)) => {
            let of_field = |(name, value): (&String, &Value)| match now.get(name) {
                None => vec![format!("{place}.{name} is missing")],
                Some(words) if WORDING.contains(&name.as_str()) && words.is_string() && value.is_string() => Vec::new(),
                Some(Value::Array(notes)) if name == "notes" => {
                    let lost = value.as_array().into_iter().flatten().filter(|note| !notes.contains(note));
                    lost.map(|note| format!("{place} has lost the note {note}")).collect()
                }
                Some(now) => differences(&format!("{place}.{name}"), value, now),
            };
            release.iter().flat_map(of_field).collect()
        }
        (Value::Array(release), Value::Array(now)) if release.len() == now.len() => {
            let of_entry = |(index, (release, now))| differences(&format!("{place}[{index}]"), release, now);
            release.iter().zip(now).enumerate().flat_map(of_entry).collect()
        }
        _ if release == now => Vec::new(),
        _ => vec![format!("{place} was {release}, and is {now}")],
    }
}

#[track_caller]
fn assert_none(differences: Vec<String>) {
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn exit_code_of(report: &Value) -> i32 {
    ["ok", "warning", "critical", "unknown"].iter().position(|status| report["status"] == *status).unwrap() as i32
}

/// A copy of the state directory, since the daemon and the hooks write to theirs.
fn state_copy() -> tempfile::TempDir {
    let copy = scratch();
    assert!(Command::new("cp").arg("-R").arg(data("state/.")).arg(copy.path()).status().unwrap().success());
    copy
}

#[test]
fn recordings_give_the_same_reports() {
    let in_directory = |name| fs::read_dir(data(name)).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = in_directory("recordings").chain(in_directory("state/stalls")).collect();
    assert_eq!(files.len(), 21);
    let replay = |file: &PathBuf| {
        let name = file.file_name().unwrap().to_str().unwrap();
        let (code, report) = json(qpwatch().args(["replay", "-a", "--json"]).arg(file));
        assert_eq!(code, exit_code_of(&report), "{name}");
        differences(name, &said(name), &report)
    };
    assert_none(files.iter().flat_map(replay).collect());
}

#[test]
fn reports_and_summaries_give_the_same_verdicts() {
    let cases = [
        ("job-healthy", "9912", "reports/healthy.json"),
        ("job-stuck", "9912", "reports/stuck.json"),
        ("job-quiet", "9913", "reports/quiet.json"),
        ("job-port-down", "9912", "reports/port-down.json"),
        ("job-ended", "9912", "state/summaries/9912"),
    ];
    let merge = |(name, job, file)| {
        let (code, verdict) =
            json(qpwatch().args(["job", job, "--config", "/dev/null", "--json", "--from"]).arg(data(file)));
        assert_eq!(code, exit_code_of(&verdict), "{name}");
        differences(name, &said(name), &verdict)
    };
    assert_none(cases.into_iter().flat_map(merge).collect());
}

#[test]
fn a_daemon_serves_the_stored_events_and_jobs() {
    let (state, no_trees) = (state_copy(), scratch());
    let daemon = Setup::new().watch(no_trees.path()).args([Path::new("--state-dir"), state.path()]).start();

    let events = fs::read_to_string(data("said/events.jsonl")).unwrap();
    let events: Value = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    assert_none(differences("events", &events, &daemon.events().into()));

    let summaries = daemon.ask(json!({"op": "summary", "job": "9913", "uid": 0}));
    assert_none(differences("job 9913", &said("summary-9913"), &summaries));
}

/// The node as its hooks find it after an upgrade with no reboot, and with job 9914 as this user's.
struct UpgradedNode(tempfile::TempDir);

impl UpgradedNode {
    fn new() -> Self {
        let node = Self(state_copy());
        let state = node.0.path();
        let own_note = format!("hook/jobs/{}.9914.json", rustix::process::getuid().as_raw());
        fs::rename(state.join("hook/jobs/1000.9914.json"), state.join(own_note)).unwrap();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        for path in glob::glob(&format!("{}/hook/**/*.json", state.display())).unwrap().map(Result::unwrap) {
            let mut page = read_json(&path);
            page["boot"] = boot.as_str().into();
            fs::write(path, page.to_string()).unwrap();
        }
        let places = format!("socket = '{0}/socket'\nstate_dir = '{0}'\nsysfs = '{0}/sys'", state.display());
        fs::write(state.join("qpwatch.toml"), format!("[daemon]\nhost = 'n017'\n{places}\n")).unwrap();
        node.set_port(&[
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("rate", "50 Gb/sec (1X HDR)"),
            ("link_layer", "InfiniBand"),
            ("counters/symbol_error", "207"),
            ("counters/link_downed", "105"),
        ]);
        node
    }

    fn set_port(&self, files: &[(&str, &str)]) {
        let port = self.0.path().join("sys/class/infiniband/mlx5_0/ports/1");
        fs::create_dir_all(port.join("counters")).unwrap();
        files.iter().for_each(|(file, value)| fs::write(port.join(file), format!("{value}\n")).unwrap());
    }

    fn hook(&self, phase: &str) -> Command {
        let mut hook = qpwatch();
        hook.args(["hook", phase, "--config"]).arg(self.0.path().join("qpwatch.toml"));
        hook
    }
}

#[test]
fn an_epilog_counts_from_the_prolog_of_the_release() {
    let node = UpgradedNode::new();
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let mut epilog = node.hook("epilog");
    epilog.env("SLURM_JOB_ID", "9914").env("SLURM_JOB_USER", "user");
    let output = epilog.env("SLURM_JOB_UID", uid.to_string()).env("SLURM_JOB_GID", gid.to_string()).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let from_ledger = |summary: Value| json!([summary["summary"]["started"], summary["ports"][0]["growth"]]);
    let summary = read_json(&node.0.path().join(format!("summaries/9914/n017.{uid}.json")));
    assert_eq!(from_ledger(summary), from_ledger(said("epilog-9914")));
}

#[test]
fn a_port_that_the_hooks_of_the_release_saw_up_is_missed() {
    let node = UpgradedNode::new();
    // With no drop counted, only the ledger shows that this is not a port without a cable.
    node.set_port(&[("state", "1: DOWN"), ("phys_state", "2: Polling"), ("counters/link_downed", "0")]);
    let output = node.hook("health").arg("--nhc").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("mlx5_0:1 is down"), "{output:?}");
}
