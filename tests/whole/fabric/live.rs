//! The real ibqueryerrors, ibnetdiscover and OpenSM, on a fabric that ibsim simulates in a network namespace of its own.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::json;

use super::*;
use crate::support::{Running, wait_for};

struct Simulation {
    manager: Option<Running>,
    simulator: Running,
    dir: tempfile::TempDir,
}

impl Simulation {
    fn start(capture: &str) -> Self {
        let (dir, mut ibsim) = (support::scratch(), Command::new("unshare"));
        ibsim.args(["-n", "ibsim", "-s"]).arg(data(capture).join("fabric.net")).current_dir(&dir);
        let simulator = Running::start(ibsim.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()));
        let about = |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", simulator.pid())).unwrap();
        wait_for("ibsim's socket", || {
            (about("comm") == "ibsim\n" && about("net/unix").contains("@sim:ctl")).then_some(())
        });
        let mut simulation = Self { manager: None, simulator, dir };
        let mut opensm =
            simulation.attached("opensm", "-R ftree -D 0x43 -d2 -s 0 -t 5000 -f osm.log --dump_files_dir .");
        simulation.manager =
            Some(Running::start(opensm.envs([("OSM_TMP_DIR", "."), ("OSM_CACHE_DIR", ".")]).stdout(Stdio::null())));
        simulation
    }

    fn attached(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-n", "-t", &self.simulator.pid().to_string(), "ibsim-run", program]);
        command.args(words.split_whitespace()).current_dir(&self.dir).stderr(Stdio::null());
        command
    }

    fn routing(&self) -> (i32, Value) {
        report(self.dir.path(), "routing --dir . --wait 90")
    }

    fn errors(&self, flags: &str) -> (i32, Value) {
        support::json(&mut self.attached(support::QPWATCH, &format!("fabric errors --json --topology before {flags}")))
    }

    /// Gives the simulator orders, and waits until they have been carried out.
    fn order(&mut self, orders: &str, marker: u8) {
        // Orders are carried out in turn, so a traffic counter set last shows when all are done.
        let last = format!("PerformanceSet \"node002 mlx5_0\"[1] PortCounters.PortXmitPkts={marker}000000");
        writeln!(self.simulator.0.stdin.as_ref().unwrap(), "{orders}\n{last}").unwrap();
        wait_for("ibsim to obey", || {
            let counters = self.attached("perfquery", "-G 0x0c42a10300a00021 1").output().unwrap().stdout;
            String::from_utf8_lossy(&counters).contains(&format!(".{marker}000")).then_some(())
        });
    }

    fn healthy() -> Self {
        let simulation = Self::start("routing/balanced-16");
        assert_eq!(simulation.routing().0, 0);
        let before = simulation.attached("ibnetdiscover", "").output().unwrap().stdout;
        std::fs::write(simulation.dir.path().join("before"), before).unwrap();
        simulation
    }
}

const INJECT: &str = "PerformanceSet \"node006 mlx5_0\"[1] PortCounters.SymbolErrorCounter=7";

fn symbol_errors(report: &Value) -> Vec<String> {
    let rows = rows(&report["counters"], "counter node port value");
    rows.iter().filter_map(|row| Some(row.strip_prefix("SymbolErrorCounter ")?.into())).collect()
}

#[test]
#[ignore = "needs root, ibsim, OpenSM and infiniband-diags"]
fn a_live_scan_reports_an_adapters_error_and_a_silent_switch_and_keeps_the_rest() {
    let mut simulation = Simulation::healthy();
    let (code, clean) = simulation.errors("");
    assert_eq!((code, &clean["nodes_checked"]), (0, &json!(24)), "{clean}");

    simulation.order(&format!("{INJECT}\nError \"leaf03\" 100"), 1);
    let (code, report) = simulation.errors("");
    assert_eq!((code, &report["complete"], &report["nodes_checked"]), (1, &json!(true), &json!(19)), "{report}");
    assert_eq!(symbol_errors(&report), ["node006 mlx5_0 1 7"]);
    assert_eq!(rows(&report["links"], "to/node to/port")[0], "leaf02 2");
    assert_eq!(rows(&report["silent_nodes"], "node"), ["leaf03"]);
    let neighbours = rows(&report["silent_nodes"][0]["hangs_from"], "node port");
    assert_eq!(neighbours, ["spine01 3", "spine02 3", "spine03 3", "spine04 3"]);
    assert_eq!(report["hidden_nodes"].as_array().unwrap().len(), 4);
    assert_eq!(report["down_ports"], clean["down_ports"], "a port with a silent node on it is not down");
}

#[test]
#[ignore = "needs root, ibsim, OpenSM and infiniband-diags"]
fn a_live_scan_lists_a_pulled_cable_and_resets_counters_only_when_asked() {
    let mut simulation = Simulation::healthy();
    simulation.order(INJECT, 1);
    for flags in ["", "--device ibsim0:1", "--clear-errors"] {
        assert_eq!(symbol_errors(&simulation.errors(flags).1), ["node006 mlx5_0 1 7"], "{flags}");
    }
    assert_eq!(simulation.errors("").0, 0);

    // With no manager, nothing reroutes while the scan runs.
    simulation.order("Unlink \"leaf04\"[2]", 2);
    simulation.manager = None;
    let (code, report) = simulation.errors("-- --skip-sl");
    assert_eq!((code, &*rows(&report["down_ports"], "node port was/node")[0]), (1, "leaf04 2 node014 mlx5_0"));
}

#[test]
#[ignore = "needs root, ibsim, OpenSM and infiniband-diags"]
fn opensm_routes_a_balanced_tree_and_fails_on_one_that_lacks_a_link() {
    let (code, report) = Simulation::start("routing/balanced-16").routing();
    assert_eq!((code, &report["total"]), (0, &json!({"0": 336, "1": 624})), "{report}");

    let (code, report) = Simulation::start("routing/link-removed-cold").routing();
    assert_eq!((code, &report["engine"]), (2, &json!("minhop")), "{report}");
    assert_eq!(rows(&report["uneven_switches"], "node empty_ports"), ["leaf02 [5]", "spine01 [2]"]);
}

#[test]
#[ignore = "needs root, ibsim, OpenSM and infiniband-diags"]
fn a_live_scan_finds_a_narrow_link_that_has_counted_nothing() {
    let dir = copy_of("routing/balanced-16");
    edit(dir.path().join("fabric.net"), |text| {
        let narrow = text.replace("[5] \"spine01\"[2]", "[5] \"spine01\"[2] w=1");
        narrow.replace("[2] \"leaf02\"[5]", "[2] \"leaf02\"[5] w=1")
    });
    let simulation = Simulation::start(dir.path().to_str().unwrap());
    assert_eq!(simulation.routing().0, 0);
    let (code, report) = support::json(&mut simulation.attached(support::QPWATCH, "fabric errors --json"));
    assert_eq!((code, rows(&report["slow_links"], "rate")), (1, vec!["1xSDR".into()]), "{report}");
    let ends = rows(&report["slow_links"], "from/node to/node").remove(0);
    assert!(ends.contains("leaf02") && ends.contains("spine01"), "{ends}");
}

/// `fabric errors` with a script in place of the tools.
fn with_script(script: &str, flags: &str) -> (i32, Value) {
    let dir = copy_of("errors/truncated");
    for tool in ["ibqueryerrors", "ibnetdiscover", "iblinkinfo"] {
        // Written by another process, so that no fork of this one holds the script open while it starts.
        let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\"";
        assert!(Command::new("sh").args(["-c", write, tool, script]).current_dir(&dir).status().unwrap().success());
        std::fs::set_permissions(dir.path().join(tool), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:/usr/bin:/bin", dir.path().display());
    support::json(fabric(dir.path(), &format!("errors --json {flags}")).env("PATH", path))
}

#[test]
fn a_scan_that_hangs_is_stopped_and_keeps_what_it_gave() {
    let (code, report) = with_script("cat stdout; sleep 600", "--timeout 5");
    assert_eq!((code, &report["complete"], report["links"].as_array().unwrap().len()), (1, &json!(false), 10));
    assert_finding(&report, "stopped at its deadline of 5 s");
}

#[test]
fn a_scan_that_cannot_start_passes_on_why() {
    let (code, report) = with_script("echo 'ibwarn: [9] mad_rpc_open_port: cannot open UMAD port' >&2; exit 255", "");
    assert_eq!(code, 3);
    assert_finding(&report, "cannot open UMAD port");
}
