//! `qpwatch fabric`, on captures of the real tools and on a simulated fabric.

mod bad_input;
mod errors;
mod growth;
mod links;
mod live;
mod routing;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support;

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fabric").join(path)
}

fn text_of(path: &str) -> String {
    std::fs::read_to_string(data(path)).unwrap()
}

/// `qpwatch fabric WORDS`, run in a directory.
fn fabric(dir: &Path, words: &str) -> Command {
    let mut command = support::qpwatch();
    command.arg("fabric").args(words.split_whitespace()).current_dir(dir);
    command
}

fn report(dir: &Path, words: &str) -> (i32, Value) {
    support::json(fabric(dir, words).arg("--json"))
}

fn printed(dir: &Path, words: &str) -> String {
    String::from_utf8(fabric(dir, words).output().unwrap().stdout).unwrap()
}

/// A scratch copy of a capture.
fn copy_of(capture: &str) -> tempfile::TempDir {
    let dir = support::scratch();
    for entry in std::fs::read_dir(data(capture)).unwrap().map(Result::unwrap) {
        std::fs::write(dir.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    dir
}

fn edit(path: PathBuf, change: impl FnOnce(String) -> String) {
    std::fs::write(&path, change(std::fs::read_to_string(&path).unwrap())).unwrap();
}

/// Each entry of a list as one line of the values at some JSON pointers.
fn rows(list: &Value, fields: &str) -> Vec<String> {
    let word = |entry: &Value, field: &str| match entry.pointer(&format!("/{field}")) {
        Some(Value::String(text)) => text.clone(),
        value => value.unwrap_or(&Value::Null).to_string(),
    };
    let row = |entry| fields.split(' ').map(|field| word(entry, field)).collect::<Vec<_>>().join(" ");
    list.as_array().unwrap().iter().map(row).collect()
}

#[track_caller]
fn assert_finding(report: &Value, part: &str) {
    let findings = rows(&report["findings"], "text");
    assert!(findings.iter().any(|text| text.contains(part)), "no {part:?} in {findings:?}");
}
