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
fn an_order_file_written_long_before_the_tables_is_noticed() {
    let dir = copy_of("routing/balanced-16");
    std::fs::File::open(dir.path().join(ORDER))
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(3600))
        .unwrap();
    let (code, report) = report(dir.path(), HERE);
    assert_eq!((code, &report["stale_order"]), (3, &json!(true)));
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
