//! `fabric errors` on links that are slow, and on links that have only seen reboots.

use serde_json::json;

use super::*;

/// A live run with the stand-in programs of `links/slow`.
fn live(dir: &Path, flags: &str) -> (i32, Value) {
    let path = format!("{}:/usr/bin:/bin", data("links/slow/bin").display());
    support::json(fabric(dir, &format!("errors --json {flags}")).env("PATH", path))
}

fn slow_links(report: &Value) -> Vec<String> {
    rows(&report["slow_links"], "from/node from/port to/node to/port rate could_be was")
}

/// A saved run in which one switch has these counters, a port for each entry.
fn run_with(ports: &[&str]) -> String {
    let line = |(index, counters)| format!("   GUID 0x2c90300aa0100 port {}: {counters}\n", index + 1);
    let lines: String = ports.iter().enumerate().map(line).collect();
    let summary =
        format!("## Summary: 24 nodes checked, 1 bad nodes found\n## 88 ports checked, {} ports have", ports.len());
    format!("Errors for 0x2c90300aa0100 \"sw1\"\n{lines}{summary} errors beyond threshold\n## Suppressed:\n")
}

#[test]
fn a_link_that_came_up_slow_is_a_warning() {
    let dir = data("links/slow");
    let (code, found) = live(&dir, "--topology healthy.txt");
    assert_eq!((code, slow_links(&found)), (1, vec!["sw1 36 sw2 36 4xDDR 4xQDR 4xQDR".into()]));
    assert_finding(&found, "sw1 port 36 to sw2 port 36 runs at 4xDDR, and was 4xQDR");

    let (code, found) = report(&dir, "errors --from errors.txt --covers all");
    assert_eq!((code, slow_links(&found)), (1, vec!["sw1 36 sw2 36 4xDDR 4xQDR null".into()]));
    insta::assert_snapshot!(printed(&dir, "errors --from errors.txt --covers all"));
}

#[test]
fn rates_that_most_links_share_are_by_design_and_one_below_them_is_not() {
    let link = |port: u8, rate: &str| {
        let near = format!(
            "   GUID 0x10 port {port}: [PortXmitWait == 1]\n Link info: 1 {port}[  ] ==( {rate} Active/ LinkUp)==>"
        );
        format!("{near} 0x20 2 {port}[  ] \"sw2\" (Could be 4X Could be 25.78125 Gbps)\n")
    };
    let summary = "## Summary: 24 nodes checked, 1 bad\n## 88 ports checked, 9 ports have errors\n## Suppressed:\n";
    let dir = support::scratch();
    for (last, expected) in [("4X 14.0625 Gbps", None), ("1X 14.0625 Gbps", Some("sw1 9 sw2 9 1xFDR 4xEDR null"))] {
        let others: String = (1..9).map(|port| link(port, "4X 14.0625 Gbps")).collect();
        std::fs::write(dir.path().join("run"), format!("Errors for 0x10 \"sw1\"\n{others}{}{summary}", link(9, last)))
            .unwrap();
        let (code, found) = report(dir.path(), "errors --from run");
        assert_eq!((code, slow_links(&found)), (expected.is_some().into(), Vec::from_iter(expected.map(String::from))));
        assert_finding(&found, "seems to be cabled so");
    }
}

#[test]
fn what_reboots_cause_is_no_warning_and_more_than_that_is() {
    let often_rebooted = ["[LinkDownedCounter == 40]"; 16];
    let cases: [(&[&str], i32); 9] = [
        (&["[LinkDownedCounter == 1]"], 0),
        (&["[LinkDownedCounter == 3] [PortXmitDiscards == 90]", "[PortRcvSwitchRelayErrors == 7]"], 0),
        (&often_rebooted, 0),
        (&[&often_rebooted[..], &["[LinkDownedCounter == 200]"]].concat(), 1),
        (&["[LinkDownedCounter == 255]"; 16], 1),
        (&["[LinkDownedCounter == 37]"], 1),
        (&["[LinkDownedCounter == 1] [SymbolErrorCounter == 5]"], 1),
        (&["[PortXmitDiscards == 90]"], 1),
        (&["[PortRcvSwitchRelayErrors == 7]"], 1),
    ];
    let dir = support::scratch();
    for (ports, exit) in cases {
        std::fs::write(dir.path().join("run"), run_with(ports)).unwrap();
        let (code, found) = report(dir.path(), "errors --from run");
        assert_eq!((code, &found["links"][0]["routine"]), (exit, &json!(exit == 0)), "{ports:?}");
    }
}

#[test]
fn since_a_baseline_a_host_may_have_rebooted_but_a_link_between_switches_may_not_drop() {
    let dir = support::scratch();
    std::fs::write(dir.path().join("topology"), text_of("links/slow/healthy.txt")).unwrap();
    let with_drops = |port: u8, drops: u8| {
        run_with(&[&format!("[LinkDownedCounter == {drops}]")]).replace("port 1:", &format!("port {port}:"))
    };
    for (port, drops, exit) in [(1, 21, 0), (1, 25, 1), (36, 21, 1)] {
        std::fs::write(dir.path().join("earlier"), with_drops(port, 20)).unwrap();
        std::fs::write(dir.path().join("run"), with_drops(port, drops)).unwrap();
        let code = report(dir.path(), "errors --from run --baseline earlier --topology topology").0;
        assert_eq!(code, exit, "port {port} with {drops} drops");
    }
}
