use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use model::units::Span;

/// Loads `main` with these fragments. An error loses the name of the temporary directory.
fn load(main: impl AsRef<[u8]>, fragments: &[(&str, &str)]) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("a.toml");
    fs::write(&file, main).unwrap();
    fs::create_dir(fragment_dir(&file)).unwrap();
    fragments.iter().for_each(|(name, text)| fs::write(fragment_dir(&file).join(name), text).unwrap());
    Config::load(Some(&file)).map_err(|error| format!("{error:#}").replace(&format!("{}/", dir.path().display()), ""))
}

#[test]
fn fragments_override_keys_in_the_order_of_their_names_and_add_actions() {
    let action = "[[action]]\non = ['stuck']\ncommand = ['/bin/true']\n";
    let fragments = [
        ("20.toml", "watch.stuck_after = 30\nwatch.never_quiet = ['b']"),
        ("10.toml", &format!("watch.stuck_after = 20\n{action}")),
        ("30.toml.rpmnew", "watch.stuck_after = 40"),
        (".#30.toml", "junk"),
    ];
    let config = load(format!("[watch]\ninterval = 3\nnever_quiet = ['a']\n{action}"), &fragments).unwrap();
    assert_eq!((config.watch.interval, config.watch.stuck_after), (Span::secs(3), Span::secs(30)));
    assert_eq!((config.watch.never_quiet, config.action.len()), (vec!["b".into()], 2));
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let clean = "[watch]\nstuck_after = 120\n";
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [&[u8]; 5] = [
        b"\xef\xbb\xbf[watch]\r\n\r\nstuck_after = 120\r\n",
        b"# caf\xe9\n\t[ watch ]  \n  stuck_after=120.0  # why",
        b"[Watch]\nStuck-After = '2M'\n",
        b"watch = { stuck_after = \"120\" }",
        &utf16,
    ];
    for text in saved {
        assert_eq!(load(text, &[]).unwrap().watch, load(clean, &[]).unwrap().watch);
    }
}

#[test]
fn an_error_names_the_file_the_line_and_the_cause() {
    let errors = [
        "[watch]\n\nstuck_afer = 3",
        "[wach]",
        "[daemon]\ncolour = 1",
        "[watch]\naccept = ['No_VFS']",
        "[watch]\naccept = ['observed']",
        "[watch]\ninterval = 0.01",
        "[watch]\ninterval = 2m",
        "[watch]\ninterval = 'soon'",
        "[watch]\ninterval = 1\nInterval = 2",
        "[watch]\nstuck_after = 0",
        "[watch]\ncpu_budget = 101",
        "[watch]\ncpu_budget = nan",
        "[watch]\nexclude_commands = ['[a']",
        "[watch]\npaths = ['~/ucx']",
        "[daemon]\nhost = '../n1'",
        "[daemon]\nhistory_mib = 0",
        "stuck_after = 3",
    ]
    .map(|text| format!("{text:?}\n    {}\n", load("", &[("b.toml", text)]).unwrap_err()));
    insta::assert_snapshot!(errors.concat());
}

#[test]
fn a_huge_or_deep_file_is_refused() {
    assert_eq!(load("#".repeat(2 << 20), &[]).unwrap_err(), "a.toml is larger than the limit of 1024 KiB");
    assert!(load(format!("a = {}", "[".repeat(100_000)), &[]).unwrap_err().starts_with("a.toml, line 1: "));
}

const PACKAGED: &str = include_str!("../../packaging/qpwatch.toml");

/// The packaged file with the settings behind any of the `marks` switched on.
fn uncommented(marks: &[&str]) -> String {
    let is_setting = |rest: &&str| rest.starts_with(|first: char| first.is_ascii_lowercase() || first == '[');
    let switch_on = |line: &'static str| marks.iter().filter_map(|mark| line.strip_prefix(mark)).find(is_setting);
    PACKAGED.split_inclusive('\n').map(|line| switch_on(line).unwrap_or(line)).collect()
}

#[test]
fn the_packaged_file_changes_nothing_and_shows_the_real_defaults() {
    let mut defaults = Config::default();
    assert_eq!(format!("{:?}", load(PACKAGED, &[]).unwrap()), format!("{defaults:?}"));
    defaults.daemon.socket = Some(places::NODE_SOCKET.into());
    defaults.daemon.state_dir = Some(places::NODE_STATE_DIR.into());
    defaults.daemon.sysfs = Some(defaults.sysfs().into());
    assert_eq!(format!("{:?}", load(uncommented(&["#"]), &[]).unwrap()), format!("{defaults:?}"));
    let examples = load(uncommented(&["#", "##"]), &[]).unwrap();
    assert_eq!((examples.action.len(), examples.probe.len()), (1, 2));
    let draining: Vec<_> = examples.probe.iter().filter(|probe| probe.local).map(|probe| probe.name.as_str()).collect();
    assert_eq!(draining, ["adapter"], "an outage of a shared service must drain no node");
}

#[test]
fn a_uid_may_be_excluded_without_quotes() {
    let config = load("[watch]\nexclude_users = [1001, 'alice']", &[]).unwrap();
    assert_eq!(config.watch.exclude_users, ["1001", "alice"]);
    assert!(load("[watch]\nexclude_users = [-1]", &[]).unwrap_err().contains("name or uid"));
}

#[test]
fn every_key_is_in_the_manual_and_the_packaged_file() {
    // The refusal of an unknown key lists the known ones.
    let known = |header: &str| -> Vec<String> {
        let refusal = load(format!("{header}\nzzz = 1"), &[]).unwrap_err();
        refusal.split_once("expected").unwrap().1.split('`').skip(1).step_by(2).map(Into::into).collect()
    };
    let packaged: toml::Table = uncommented(&["#", "##"]).parse().unwrap();
    for name in known("") {
        let header = if packaged[&name].is_array() { format!("[[{name}]]") } else { format!("[{name}]") };
        let mut sections = include_str!("../../docs/configuration.md").split("\n## ");
        let manual = sections.find(|section| section.starts_with(&format!("`{header}`"))).unwrap();
        for key in known(&header) {
            assert!(manual.contains(&format!("`{key}`")), "{header} {key} is not in the manual");
            let shown = packaged[&name].as_table().is_none_or(|section| section.contains_key(&key));
            assert!(shown, "{header} {key} is not in the packaged file");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_loads_or_is_refused_with_a_line(
        text in r#"(\[watch\]\n|\[\[action\]\]\n|interval|ACCEPT|paths| = |[-0-9.e]{1,4}|["'\[\]{},`é\n]){0,12}"#
    ) {
        prop_assert!(load(text, &[]).err().is_none_or(|error| error.starts_with("a.toml, line ")));
    }
}

#[test]
fn a_file_with_every_key_of_release_42390e3_keeps_its_values() {
    let config = load(include_str!("../../tests/data/release-42390e3/qpwatch.toml"), &[]).unwrap();
    let Config { daemon, watch, ports, metrics, hook, job, action, probe } = config;
    let entries =
        action.iter().map(|action| format!("{action:?}")).chain(probe.iter().map(|probe| format!("{probe:?}")));
    let entries = entries.collect::<Vec<_>>().join("\n");
    insta::assert_snapshot!(format!("{daemon:?}\n{watch:?}\n{ports:?}\n{metrics:?}\n{hook:?}\n{job:?}\n{entries}"));
}
