//! `fabric errors --baseline`.

use super::*;

const LATER: &str = "errors --from stdout --stderr stderr --baseline earlier";

/// A capture, and beside it the JSON report of it as an earlier run.
fn with_baseline(capture: &str) -> tempfile::TempDir {
    let dir = copy_of(capture);
    std::fs::write(dir.path().join("earlier"), printed(dir.path(), "errors --from stdout --json")).unwrap();
    dir
}

#[test]
fn links_are_ranked_by_growth_with_saturated_and_reset_counters_marked() {
    let dir = with_baseline("errors/switch-errors.report-port");
    edit(dir.path().join("stdout"), |text| {
        let grown = text.replace("LinkDownedCounter == 2]", "LinkDownedCounter == 9]");
        grown.replace("PortRcvErrors == 3]", "PortRcvErrors == 1]").replace(" [PortRcvSwitchRelayErrors == 12]", "")
    });
    let (code, from_json) = report(dir.path(), LATER);
    let links = rows(&from_json["links"], "from/node from/port damage saturated");
    assert_eq!(
        (code, links),
        (1, ["spine03 7 7 false", "leaf02 3 1 false", "leaf02 6 0 true", "spine03 1 0 false"].map(String::from).into())
    );
    insta::assert_snapshot!(printed(dir.path(), LATER));

    edit(dir.path().join("earlier"), |_| text_of("errors/switch-errors.report-port/stdout"));
    assert_eq!(report(dir.path(), LATER).1, from_json);
}

#[test]
fn old_errors_and_new_congestion_are_no_warning() {
    let dir = with_baseline("errors/ca-errors");
    edit(dir.path().join("stdout"), |text| text.replace("58359075", "58359175"));
    edit(dir.path().join("earlier"), |text| format!("$ cat earlier\n{text}$ "));
    let (code, report) = report(dir.path(), LATER);
    assert_eq!((code, &*rows(&report["links"], "from/node damage congestion")[0]), (0, "node006 mlx5_0 0 100"));
}

#[test]
fn a_saturated_counter_that_stands_still_is_not_an_all_clear() {
    let (code, report) = report(with_baseline("errors/switch-errors").path(), LATER);
    assert_eq!(code, 3);
    assert_finding(&report, "cannot show growth");
}

#[test]
fn a_port_that_was_not_reached_is_not_taken_for_reset() {
    let dir = with_baseline("errors/ca-errors");
    for (later, resets) in [("clean", 3), ("dead-hosts", 0), ("clean.full-switch", 0), ("truncated", 0)] {
        edit(dir.path().join("stdout"), |_| text_of(&format!("errors/{later}/stdout")));
        let marks = rows(&report(dir.path(), LATER).1["counters"], "reset");
        assert_eq!(marks.iter().filter(|mark| *mark == "true").count(), resets, "{later}");
    }
}

#[test]
fn a_baseline_may_be_packed() {
    let dir = with_baseline("errors/ca-errors");
    for file in ["earlier", "stdout"] {
        let mut plain = std::fs::File::open(dir.path().join(file)).unwrap();
        let packed = std::fs::File::create(dir.path().join("earlier.gz")).unwrap();
        let mut packer = flate2::write::GzEncoder::new(packed, flate2::Compression::fast());
        std::io::copy(&mut plain, &mut packer).unwrap();
        packer.finish().unwrap();
        let (code, report) = report(dir.path(), &format!("{LATER}.gz"));
        assert_eq!((code, &report["compared"]), (0, &true.into()), "{file}: {report}");
    }
}
