//! Files as people save them, and files that are wrong, empty or cut.

use super::*;

/// A capture, a command, and the files of it that the command reads.
const USES: [(&str, &str, &[&str]); 4] = [
    ("errors/switch-errors.full", "errors --from stdout --stderr stderr", &["stdout"]),
    (
        "errors/dead-switch",
        "errors --from stdout --stderr stderr --topology ibnetdiscover-before.txt",
        &["stderr", "ibnetdiscover-before.txt"],
    ),
    (
        "routing/missing-host",
        "routing --dir .",
        &["opensm-subnet.lst", "opensm.fdbs", "opensm-ftree-ca-order.dump", "opensm.log"],
    ),
    ("routing/missing-host", "routing --dir . --tables opensm-lfts.dump", &["opensm-lfts.dump"]),
];

#[test]
fn line_endings_prompts_titles_blank_lines_and_log_prefixes_change_nothing() {
    let changes: [fn(&str) -> String; 7] = [
        |text| text.replace('\n', "\r").replace(' ', "\u{a0}"),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| format!("[root@n1 ~]# ibqueryerrors --data\n{text}[root@n1 ~]# "),
        |text| format!("Fabric check, rack 7\n====\n\n{text}"),
        |text| text.replace('\n', "\n\n"),
        |text| text.lines().map(|line| format!("Dec 25 12:06:05 n1 cron[4711]: {line}\n")).collect(),
        |text| text.trim_end().into(),
    ];
    for (capture, words, files) in USES {
        let clean = report(copy_of(capture).path(), words);
        for (number, change) in changes.iter().enumerate() {
            let dir = copy_of(capture);
            files.iter().for_each(|file| edit(dir.path().join(file), |text| change(&text)));
            assert_eq!(report(dir.path(), words), clean, "{capture}, change {number}");
        }
    }
}

#[test]
fn a_wrong_empty_or_cut_file_is_named_with_its_line_and_is_never_ok() {
    let changes: [fn(&str) -> &str; 5] = [
        |_| "",
        |_| "root:x:0:0:root:/root:/bin/sh\n",
        |text| &text[..text.len() / 2],
        |text| &text[..=text.trim_end().rfind('\n').unwrap()],
        |text| &text[..text.len() - 5],
    ];
    let errors = ("errors/clean", "errors --from stdout", &["stdout"][..]);
    for (capture, words, files) in [errors, USES[2], USES[3]] {
        for (file, change) in files.iter().flat_map(|file| changes.map(|change| (file, change))) {
            let dir = copy_of(capture);
            edit(dir.path().join(file), |text| change(&text).into());
            let output = fabric(dir.path(), words).arg("--json").output().unwrap();
            let report: Value = serde_json::from_slice(&output.stdout).unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(message.contains(&format!("{file}, line ")), "{file}: {message}");
            assert!(output.status.code() == Some(3) && report["status"] == "unknown", "{file}: {report}");
        }
    }
}

#[test]
fn a_run_that_lost_its_start_or_is_saved_twice_is_noticed() {
    let dir = copy_of("errors/ca-errors");
    let whole = text_of("errors/ca-errors/stdout");
    for (text, message) in
        [(&whole[whole.find("##").unwrap()..], "counts 2 ports with errors"), (&whole.repeat(2), "a second run")]
    {
        edit(dir.path().join("stdout"), |_| text.into());
        let (code, report) = report(dir.path(), "errors --from stdout");
        assert_eq!(code, 3);
        assert_finding(&report, message);
    }
}

#[test]
fn a_bad_side_file_is_reported_and_hides_no_fault() {
    for flag in ["--topology", "--baseline", "--node-name-map"] {
        let (code, report) =
            report(&data("errors/dead-switch"), &format!("errors --from stdout {flag} topology.cache"));
        assert_eq!((code, report["links"].as_array().unwrap().len()), (1, 1));
        assert_finding(&report, "topology.cache, line ");
    }
}

#[test]
fn endless_input_is_refused_at_once() {
    assert_finding(&report(&data(""), "errors --from /dev/zero").1, "a line of over 64 KiB");
}

#[test]
fn a_file_beyond_the_limit_is_refused_by_its_size_before_it_is_read() {
    let dir = copy_of("errors/clean");
    // Its first line would be refused too, for its length.
    std::fs::File::create(dir.path().join("huge")).unwrap().set_len(2 << 30).unwrap();
    for flags in ["--from huge", "--from stdout --baseline huge", "--from stdout --topology huge"] {
        assert_finding(&report(dir.path(), &format!("errors {flags}")).1, "huge is larger than the limit");
    }
}
