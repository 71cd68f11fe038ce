//! `fabric errors` on saved runs.

use serde_json::json;

use super::*;

const SAVED: &str = "errors --from stdout --stderr stderr";

/// The errors that were injected for a capture, as its `truth.md` gives them.
fn injected(scenario: &str) -> Vec<String> {
    let leaf = ["leaf02 3 PortRcvErrors 3", "leaf02 3 PortXmitDiscards 8"];
    let more: &[&str] = match scenario {
        "clean" | "dead-hosts" | "query-failed-port-all" => return Vec::new(),
        "ca-errors" => {
            let adapters = [
                "006 mlx5_0 1 SymbolErrorCounter 7",
                "006 mlx5_0 1 PortXmitWait 58359075",
                "013 mlx5_0 1 SymbolErrorCounter 4",
            ];
            return adapters.map(|row| format!("node{row}")).into();
        }
        "truncated" => {
            let ports = (1..=8).map(|port| (4, port)).chain([(3, 1), (3, 2)]);
            return ports
                .map(|(leaf, port)| format!("leaf0{leaf} {port} SymbolErrorCounter {}", 100 * leaf + port))
                .collect();
        }
        "dead-switch" | "query-failed-classportinfo" => &[],
        "no-subnet-manager" | "query-failed-details" => &["node006 mlx5_0 1 PortXmitDiscards 5"],
        "switch-errors" => &[
            "leaf02 6 SymbolErrorCounter 65535",
            "leaf02 6 LinkDownedCounter 37",
            "spine03 1 PortRcvSwitchRelayErrors 12",
            "spine03 1 PortXmitWait 4294967295",
            "spine03 7 LinkDownedCounter 2",
        ],
        _ => panic!("no truth for {scenario}"),
    };
    leaf.iter().chain(more).map(ToString::to_string).collect()
}

#[test]
fn every_capture_gives_its_recorded_truth() {
    let captures: Vec<_> = std::fs::read_dir(data("errors")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(captures.len(), 32);
    for dir in captures {
        let name = dir.file_name().unwrap().to_str().unwrap();
        let (scenario, flags) = (name.split('.').next().unwrap(), text_of(&format!("errors/{name}/cmd")));
        let covers = [("--switch", "switches"), ("--ca", "adapters"), ("", "all")];
        let covers = covers.iter().find(|(flag, _)| flags.contains(flag)).unwrap().1;
        let mut expected = injected(scenario);
        expected.retain(|row| covers == "all" || row.starts_with("node") == (covers == "adapters"));
        expected.retain(|row| name != "no-subnet-manager" && !(flags.contains("--suppress") && row.contains("Relay")));
        expected.sort();
        let (paths, queries) = match scenario {
            _ if flags.contains("--load-cache") => (0, 17),
            "dead-hosts" => (2, 0),
            "dead-switch" => (4, 0),
            "query-failed-port-all" => (1, 1),
            _ => (0, usize::from(scenario.starts_with("query-failed"))),
        };
        let complete = !["truncated", "no-subnet-manager"].contains(&name);
        let faults = expected.len() + paths + queries;
        let exit = if faults > 0 { 1 } else { 3 * i32::from(!complete || covers != "all") };

        let (code, mut report) = report(&dir, SAVED);
        report["counters"].as_array_mut().unwrap().retain(|row| row["kind"] != "traffic" && row["port"] != "all");
        let mut found = rows(&report["counters"], "node port counter value");
        found.sort();
        assert_eq!(found, expected, "{name}");
        let failures = ["failed_paths", "failed_queries"].map(|list| report[list].as_array().unwrap().len());
        assert_eq!((code, failures, &report["complete"]), (exit, [paths, queries], &json!(complete)), "{name}");
        assert_eq!(
            (&report["covers"], &report["unparsed_count"]),
            (&json!(complete.then_some(covers)), &json!(0)),
            "{name}"
        );
    }
}

#[test]
fn values_are_exact_and_a_switchs_sum_and_breakdowns_are_not_counted_again() {
    let (_, report) = report(&data("errors/switch-errors.full"), SAVED);
    let counters = rows(&report["counters"], "guid port counter value saturated details");
    for row in [
        "0xb8599f0300b00020 6 PortXmitData 5000000000001008 null null",
        "0xb8599f0300b00020 all SymbolErrorCounter 65535 true null",
        r#"0xb8599f0300b00020 3 PortRcvErrors 3 null {"PortLocalPhysicalErrors":3}"#,
        r#"0xb8599f0300b00020 3 PortXmitDiscards 8 null {"PortInactiveDiscards":8}"#,
    ] {
        assert!(counters.contains(&row.into()), "{row} in {counters:#?}");
    }
    assert_eq!(
        rows(&report["links"], "from/node from/port to/node damage drops congestion"),
        [
            "leaf02 6 spine02 65572 0 0",
            "leaf02 3 node007 mlx5_0 3 8 0",
            "spine03 7 null 2 0 0",
            "spine03 1 leaf01 0 0 4294967295"
        ]
    );
    assert_eq!(rows(&report["down_ports"], "node port"), ["spine03 7"]);
}

#[test]
fn both_ends_of_a_cable_are_one_link_though_their_guids_are_spelled_differently() {
    let dir = copy_of("errors/ca-errors");
    let switch = "Errors for 0xb8599f0300b00020 \"leaf02\"\n   GUID 0xb8599f0300b00020 port 2: [PortRcvErrors == 65535 (63.999K)]\n";
    edit(dir.path().join("stdout"), |text| format!("{switch}{text}").replace("2 ports have", "3 ports have"));
    let topology = data("errors/dead-hosts/ibnetdiscover-before.txt");
    let (_, report) = support::json(fabric(dir.path(), "errors --json --from stdout --topology").arg(topology));
    let links = rows(&report["links"], "from/node to/guid damage saturated");
    assert_eq!(links, ["leaf02 0x0c42a10300a00061 65542 false", "node013 mlx5_0 0xb8599f0300b00040 4 false"]);
}

#[test]
fn silent_nodes_are_located_and_named_from_an_earlier_topology() {
    let words = format!("{SAVED} --topology ibnetdiscover-before.txt");
    let (_, hosts) = report(&data("errors/dead-hosts"), &words);
    let silent = rows(&hosts["silent_nodes"], "node hangs_from/0/node hangs_from/0/port");
    assert_eq!(silent, ["node003 mlx5_0 leaf01 3", "node011 mlx5_0 leaf03 3"]);
    assert_eq!(rows(&hosts["failed_paths"], "path status error")[1], "0,1,5,3,3 110 Connection timed out");
    insta::assert_snapshot!(printed(&data("errors/dead-switch"), &words));

    // From leaf02 the same ports lead elsewhere.
    let (_, moved) = report(&data("errors/dead-hosts"), &format!("{words} --origin 0xc42a10300a00060"));
    assert_eq!(rows(&moved["silent_nodes"], "node"), ["node007 mlx5_0", "node011 mlx5_0"]);
}

#[test]
fn a_node_that_fails_one_query_is_not_silent_but_one_that_fails_all_is() {
    let words = format!("{SAVED} --topology ../dead-switch/ibnetdiscover-before.txt");
    let (_, one) = report(&data("errors/query-failed-port-all"), &words);
    assert_eq!(rows(&one["failed_queries"], "query node port"), ["IB_GSI_PORT_COUNTERS leaf02 all"]);
    assert_eq!((rows(&one["failed_paths"], "node"), &one["silent_nodes"]), (vec!["leaf02".into()], &json!([])));
    let (_, all) = report(&data("errors/dead-switch.load-cache"), &words);
    let silent = rows(&all["silent_nodes"], "node hangs_from/0/node");
    assert_eq!((silent.len(), &*silent[0], &*silent[4]), (5, "node009 mlx5_0 leaf03", "leaf03 spine01"));
}

#[test]
fn standard_output_alone_does_not_hide_failures() {
    let (code, report) = report(&data("errors/query-failed-port-all"), "errors --from stdout");
    assert_eq!(code, 3);
    assert_finding(&report, "the summary counts 1 query failure");
    let words = "errors --from stdout --topology ibnetdiscover-before.txt";
    assert_finding(&super::report(&data("errors/dead-hosts"), words).1, "reached 22 of the 24 nodes");
}

#[test]
fn both_streams_may_come_on_standard_input() {
    let dir = copy_of("errors/dead-switch.full");
    edit(dir.path().join("cmd"), |_| {
        text_of("errors/dead-switch.full/stderr") + &text_of("errors/dead-switch.full/stdout")
    });
    let both = std::fs::File::open(dir.path().join("cmd")).unwrap();
    assert_eq!(support::json(fabric(dir.path(), "errors --json --from -").stdin(both)), report(dir.path(), SAVED));
}

#[test]
fn a_strange_line_is_shown_and_costs_nothing_else() {
    let dir = copy_of("errors/clean");
    edit(dir.path().join("stderr"), |text| text + "ibwarn: [7] something new \x1b[2J\n");
    let (code, found) = report(dir.path(), SAVED);
    assert_eq!((code, rows(&found["unparsed_lines"], "file line")), (0, vec!["stderr 2".into()]));
    assert!(printed(dir.path(), SAVED).contains("something new \\u{1b}[2J"));

    edit(dir.path().join("stderr"), |text| text + "umad bad status of a new form\n");
    let (code, found) = report(dir.path(), SAVED);
    assert_eq!((code, &found["unparsed_count"], &found["complete"]), (3, &json!(2), &json!(true)));
}

#[test]
fn a_node_name_map_renames_switches_and_adapters() {
    let dir = copy_of("errors/ca-errors.report-port");
    std::fs::write(
        dir.path().join("map"),
        "# rack 2\n0xB8599F0300B00020 \"r2 leaf\"\n0x0c42a10300a00060 \"n6\" # gpu\n",
    )
    .unwrap();
    let (_, report) = report(dir.path(), "errors --from stdout --node-name-map map");
    assert_eq!(rows(&report["links"], "from/node to/node"), ["n6 r2 leaf", "node013 mlx5_0 leaf04"]);
    assert_eq!(report["counters"][1]["node"], "n6");
}

#[test]
fn a_maps_first_guid_needs_no_0x_and_a_title_is_not_taken_for_one() {
    let dir = copy_of("errors/ca-errors.report-port");
    for title in ["", "2026 names of rack 2\n", "Add new switches here\n"] {
        std::fs::write(dir.path().join("map"), format!("{title}b8599f0300b00020 \"r2 leaf\"\nc42a10300a00060 n6\n"))
            .unwrap();
        let (_, report) = report(dir.path(), "errors --from stdout --node-name-map map");
        assert_eq!(rows(&report["links"], "from/node to/node")[0], "n6 r2 leaf", "{title}");
    }
}

#[test]
fn the_port_list_of_ibnetdiscover_is_a_topology() {
    let dir = copy_of("links/port-list");
    let words = "errors --from errors.txt --topology ports.txt";
    assert_eq!(report(dir.path(), words).0, 0);

    let silent =
        "src/query_smp.c:199; umad (DR path slid 0; dlid 0; 0,1,3 Attr 0x11:0) bad status 110; Connection timed out";
    edit(dir.path().join("errors.txt"), |text| format!("{silent}\n{}", text.replace("24 nodes", "23 nodes")));
    let (code, found) = report(dir.path(), &format!("{words} --origin 0xaa0000000101"));
    assert_eq!((code, rows(&found["silent_nodes"], "node hangs_from/0/node")), (1, vec!["host15 mlx5_0 leaf4".into()]));
    assert_finding(&found, "reached 23 of the 24 nodes");

    edit(dir.path().join("ports.txt"), |text| text.lines().take(20).map(|line| format!("{line}\n")).collect());
    assert_finding(&report(dir.path(), words).1, "the file is cut");
}

#[test]
fn lines_that_grep_picked_out_are_read_as_an_incomplete_run() {
    let dir = copy_of("errors/ca-errors");
    edit(dir.path().join("stdout"), |text| {
        text.lines().filter(|line| line.contains("GUID")).map(|line| format!("{line}\n")).collect()
    });
    let topology = data("errors/dead-hosts/ibnetdiscover-before.txt");
    let (code, report) = support::json(fabric(dir.path(), "errors --json --from stdout --topology").arg(topology));
    assert_eq!((code, &report["complete"]), (1, &json!(false)));
    assert_eq!(rows(&report["links"], "from/node damage"), ["node006 mlx5_0 7", "node013 mlx5_0 4"]);
    assert_finding(&report, "has only the lines of ports");
}

#[test]
fn adapters_that_share_a_description_are_told_apart_by_their_guids() {
    let dir = copy_of("errors/ca-errors");
    edit(dir.path().join("stdout"), |text| text.replace("node006", "localhost").replace("node013", "localhost"));
    let table = printed(dir.path(), "errors --from stdout");
    for (guid, errors) in [("0x0c42a10300a00061", "Counter 7"), ("0x0c42a10300a000d1", "Counter 4")] {
        assert!(table.lines().any(|row| row.contains(guid) && row.contains(errors)), "{table}");
    }
}

#[test]
#[ignore = "needs prometheus-node-exporter"]
fn node_exporter_serves_the_textfile_and_a_failed_scan_replaces_it() {
    let dir = copy_of("errors/dead-switch");
    edit(dir.path().join("stdout"), |text| text.replace("leaf02", r#"a "b" \c"#));
    edit(dir.path().join("stderr"), |text| text.repeat(2));
    assert_eq!(report(dir.path(), &format!("{SAVED} --textfile fabric.prom")).0, 1);

    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut exporter = Command::new("prometheus-node-exporter");
    exporter.args(["--collector.disable-defaults", "--collector.textfile", "--collector.textfile.directory=."]);
    let _exporter = support::Running::start(
        exporter.args(["--log.level=error", &format!("--web.listen-address={address}")]).current_dir(&dir),
    );
    let scrape = || {
        let mut stream = support::wait_for("node_exporter", || std::net::TcpStream::connect(address).ok());
        std::io::Write::write_all(&mut stream, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    let page = scrape();
    for line in [
        "node_textfile_scrape_error 0",
        "qpwatch_fabric_complete 1",
        r#"qpwatch_fabric_failed_path{error="Connection timed out",path="0,1,5,3",status="110"} 1"#,
        r#"qpwatch_fabric_port_errors{counter="PortRcvErrors",guid="0xb8599f0300b00020",kind="damage",node="a \"b\" \\c",port="3"} 3"#,
    ] {
        assert!(page.lines().any(|served| served == line), "{line} in {page}");
    }
    assert!(!page.contains(r#"port="all""#));

    assert_eq!(report(dir.path(), "errors --from missing --textfile fabric.prom").0, 3);
    let page = scrape();
    assert!(
        page.contains("qpwatch_fabric_complete 0") && page.contains(r#"qpwatch_fabric_status{status="unknown"} 1"#)
    );
}
