//! `fabric routing` on saved dumps.

use std::time::{Duration, SystemTime};

use serde_json::json;

use super::*;

const HERE: &str = "routing --dir .";
const ORDER: &str = "opensm-ftree-ca-order.dump";

fn figures(report: &Value) -> Value {
    json!({"total": report["total"], "stage": report["stage"], "unreachable": report["unreachable"]})
}

fn expected(capture: &str) -> Value {
    serde_json::from_str(&text_of(&format!("routing/{capture}/expected.json"))).unwrap()
}

#[test]
fn every_capture_gives_its_recorded_truth_from_either_table_file() {
    for (capture, exit, engine) in [
        ("balanced-16", 0, "ftree"),
        ("balanced-648", 0, "ftree"),
        ("missing-host", 0, "ftree"),
        ("broken", 2, "ftree"),
        ("link-removed", 2, "ftree"),
        ("oversubscribed", 2, "ftree"),
        ("link-removed-cold", 2, "minhop"),
        ("not-a-fat-tree", 2, "minhop"),
        ("stale-order", 2, "minhop"),
    ] {
        let packed = if capture == "balanced-648" { ".gz" } else { "" };
        for words in [HERE.into(), format!("{HERE} --tables opensm-lfts.dump{packed}")] {
            let (code, report) = report(&data("routing").join(capture), &words);
            assert_eq!(
                (code, figures(&report), &report["engine"]),
                (exit, expected(capture), &json!(engine)),
                "{capture}"
            );
            assert_eq!(report["stale_order"], capture == "stale-order");
        }
    }
}

#[test]
fn ibnetdiscover_and_dump_fts_serve_as_well() {
    let (code, report) =
        report(&data("routing/balanced-16"), "routing --dir . --topology ibnetdiscover.txt --tables dump_fts.txt");
    assert_eq!((code, figures(&report)), (0, expected("balanced-16")));
}

#[test]
fn ibdiagnets_files_are_found_and_need_no_log_when_told_so() {
    let (dir, from) = (support::scratch(), |name: &str| text_of(&format!("routing/balanced-16/{name}")));
    let cables = from("opensm-subnet.lst");
    let once = cables.lines().filter(|line| line.split("NodeGUID:").nth(1) < line.split("NodeGUID:").nth(2));
    let cables =
        format!("# This database file was automatically generated\n\n{}\n", once.collect::<Vec<_>>().join("\n"));
    let tables =
        from("opensm.fdbs").replace("dump_ucast", "\nosm_ucast_mgr_dump_ucast").replace("LID ", "PLFT_NUM: 0\nLID ");
    for (name, text) in [("ibdiagnet2.lst", cables), ("ibdiagnet2.fdbs", tables), (ORDER, from(ORDER))] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    for (words, exit) in [(HERE, 3), ("routing --dir . --no-log", 0)] {
        let (code, report) = report(dir.path(), words);
        assert_eq!((code, figures(&report)), (exit, expected("balanced-16")));
    }
}

#[test]
fn people_see_where_routes_break_and_which_links_are_worst() {
    for capture in ["balanced-16", "broken", "stale-order"] {
        insta::assert_snapshot!(capture, printed(&data("routing").join(capture), HERE));
    }
}

#[test]
fn missing_entries_and_wrong_hosts_are_unreachable() {
    let dir = copy_of("routing/balanced-16");
    edit(dir.path().join("opensm.fdbs"), |text| {
        text.replacen("0x0002 : 008  : 03   : yes", "0x0002 : UNREACHABLE", 1).replacen(
            "0x0007 : 002",
            "0x0007 : 003",
            1,
        )
    });
    let broken = rows(&report(dir.path(), HERE).1["broken_routes"], "reason node port pairs destination/node");
    assert_eq!(broken, ["wrong-host leaf01 3 15 node002 mlx5_0", "no-entry leaf01 null 4 node016 mlx5_0"]);
}

#[test]
fn the_limit_on_congestion_can_be_raised() {
    let (code, report) = report(&data("routing/oversubscribed"), "routing --dir . --max-congestion 2");
    assert_eq!((code, &report["worst_links"]), (0, &json!([])));
}

#[test]
fn an_order_file_is_judged_by_its_content_and_not_by_its_time() {
    for (capture, exit) in [("balanced-16", 0), ("oversubscribed", 2)] {
        let dir = copy_of(&format!("routing/{capture}"));
        let order = std::fs::File::open(dir.path().join(ORDER)).unwrap();
        order.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
        let (code, report) = report(dir.path(), HERE);
        assert_eq!((code, &report["stale_order"]), (exit, &json!(false)), "{capture}");
    }

    // As if two hosts had changed leaves since.
    let dir = copy_of("routing/balanced-16");
    edit(dir.path().join(ORDER), |text| {
        let mut slots: Vec<_> = text.split_inclusive('\n').collect();
        slots.swap(1, 9);
        slots.concat()
    });
    let (code, report) = report(dir.path(), HERE);
    assert_eq!((code, &report["stale_order"]), (3, &json!(true)));
}

#[test]
fn aggregation_nodes_routers_and_gateways_are_no_hosts() {
    const NAME: &str = "{Mellanox Technologies Aggregation Node}";
    let changes: [fn(&str) -> String; 5] = [
        |end| end.into(),
        |end| end.replace(NAME, "{MF0;sw7:SX6036G/GW}"),
        |end| end.replace(NAME, "{Mellanox Skyway Gateway}"),
        |end| end.replace(NAME, "{r1}").replace("CA Ports", "Rt Ports"),
        // Renamed, but in the box of its switch: the first four are on leaves.
        |end| {
            let number = u64::from_str_radix(&end.split("SystemGUID:0000dd").nth(1).unwrap()[..10], 16).unwrap();
            let system = if number <= 0x40 { 0xbb00_0000_0000 + number } else { 0xcc00_0000_0000 + number - 0x40 };
            end.replace(NAME, "{an}")
                .replace(&format!("SystemGUID:0000dd{number:010x}"), &format!("SystemGUID:{system:016x}"))
        },
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let dir = copy_of("routing/aggregation-nodes");
        edit(dir.path().join("opensm-subnet.lst"), |text| {
            text.split_inclusive("{ ").map(|end| if end.contains(NAME) { change(end) } else { end.into() }).collect()
        });
        let (code, report) = report(dir.path(), HERE);
        assert_eq!(
            (code, &report["hosts"], figures(&report)),
            (0, &json!(16), expected("balanced-16")),
            "change {number}"
        );
    }
}

#[test]
fn the_hosts_of_a_chassis_stay_hosts_though_they_share_its_system_guid() {
    let dir = copy_of("routing/balanced-16");
    edit(dir.path().join("opensm-subnet.lst"), |text| {
        let words = text.split(' ').map(|word| if word.starts_with("SystemGUID:") { "SystemGUID:77" } else { word });
        words.collect::<Vec<_>>().join(" ")
    });
    let (code, report) = report(dir.path(), HERE);
    assert_eq!((code, &report["hosts"]), (0, &json!(16)));
}

#[test]
fn nvidias_engines_are_known_and_only_a_fall_back_is_critical() {
    let (code, found) = report(&data("routing/ar-ftree"), HERE);
    assert_eq!((code, &found["stale_order"], figures(&found)), (0, &json!(false), expected("balanced-16")));
    assert_finding(&found, "ar_ftree routes adaptively");

    let dir = copy_of("routing/ar-ftree");
    std::fs::remove_file(dir.path().join(ORDER)).unwrap();
    let gave_up = "ucast_mgr_route: ar_updn: cannot build lid matrices\n0x02 -> osm_ucast_mgr_process: minhop";
    for (outcome, exit, finding) in [
        ("osm_ucast_mgr_process: ar_ftree", 0, "the balance is not checked"),
        ("osm_ucast_mgr_process: ar_updn", 0, "ar_updn routes adaptively"),
        ("osm_ucast_mgr_process: dfp2", 0, "dfp2 routes adaptively"),
        ("osm_ucast_mgr_process: updn", 0, "the balance is not checked"),
        ("osm_ucast_mgr_process: minhop", 2, "routed by minhop"),
        (gave_up, 2, "ar_updn gave up (cannot build lid matrices)"),
    ] {
        let log = text_of("routing/ar-ftree/opensm.log").replace("osm_ucast_mgr_process: ar_ftree", outcome);
        std::fs::write(dir.path().join("opensm.log"), log).unwrap();
        let (code, found) = report(dir.path(), HERE);
        assert_eq!((code, &found["unreachable"]), (exit, &json!(0)), "{found}");
        assert_finding(&found, finding);
    }
}

#[test]
fn only_the_latest_sweep_in_the_log_counts() {
    let dir = copy_of("routing/balanced-16");
    let (good, bad) = (text_of("routing/balanced-16/opensm.log"), text_of("routing/not-a-fat-tree/opensm.log"));
    let begun = good.lines().next().unwrap();
    for (log, exit) in [
        (format!("{bad}{good}"), 0),
        (format!("{good}{bad}"), 2),
        (format!("{good}{begun}\n"), 3),
        (good.replace("SUBNET UP", "Errors during initialization"), 2),
    ] {
        edit(dir.path().join("opensm.log"), |_| log.clone());
        assert_eq!(report(dir.path(), HERE).0, exit, "{log}");
    }
}

#[test]
fn a_wait_that_runs_out_says_that_the_subnet_is_not_up() {
    let dir = copy_of("routing/balanced-16");
    edit(dir.path().join("opensm.log"), |text| text.replace("SUBNET UP", ""));
    let (code, report) = report(dir.path(), "routing --dir . --wait 300ms");
    assert_eq!((code, &report["subnet_up"]), (3, &json!(false)));
}
