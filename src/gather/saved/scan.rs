//! Finds the reports in a text, however it is laid out.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Saved;
use super::lines::{self, Complaint, Line, Stream};
use job::node_report::NodeReport;

const MOST_GAPS: usize = 1000;
/// How many times over a text may be parsed in vain. Each object that is nested in a cut one is tried anew.
const MOST_REREADINGS: usize = 16;

/// What an object turned out to be.
enum Object {
    Report(Box<NodeReport>),
    /// A request to the daemon's socket, or the envelope of its answer.
    Harmless,
    /// With the end of a sentence that says why.
    Unreadable(String),
}

/// Every report or summary in a text, and what else in it should have been one.
pub fn scan(text: &str) -> Saved {
    // Mail and chat programs put no-break spaces in what is pasted.
    let text = if text.contains('\u{a0}') { &text.replace('\u{a0}', " ") } else { text };
    let lines: Vec<_> = lines::split(text).collect();
    let mut saved = Saved::default();
    let mut found = Vec::new();
    for stream in Stream::gather(&lines) {
        scan_stream(&stream, &mut found, &mut saved);
    }
    keep_reports(found, &mut saved);
    note_complaints(&lines, &mut saved);
    saved.drop_failures_of_answered_hosts();
    if saved.reports.is_empty() && saved.gaps.is_empty() && saved.failures.is_empty() {
        saved.gaps.push("it holds no report; save one with `qpwatch dump --json` or `qpwatch check --json`".into());
    }
    saved.gaps.truncate(MOST_GAPS);
    saved
}

fn scan_stream<'a>(stream: &Stream<'a>, found: &mut Vec<(Line<'a>, NodeReport)>, saved: &mut Saved) {
    let text = &stream.text;
    let (mut next, mut wasted) = (0, 0);
    // The objects within an unreadable one are no news, unless they are whole reports.
    let mut in_unreadable = false;
    while let Some(start) = text[next..].find('{').map(|offset| next + offset) {
        next = start + 1;
        if !text[next..].trim_start().starts_with('"') {
            continue;
        }
        let (line, begins_line) = stream.line_at(start);
        let (object, length) = read_object(&text[start..]);
        match object {
            Object::Report(report) => {
                found.push((line, *report));
                (next, in_unreadable) = (start + length, false);
                continue;
            }
            Object::Unreadable(why) if (begins_line || !in_unreadable) && saved.gaps.len() < MOST_GAPS => {
                saved.gaps.push(format!("the object on line {} {why}", line.number));
                if let Some(host) = line.host().or_else(|| host_in(&text[start..start + length])) {
                    saved.failures.insert(host.into(), "gave a report that cannot be read".into());
                }
                in_unreadable = true;
            }
            Object::Unreadable(_) | Object::Harmless => {}
        }
        wasted += length;
        if wasted > MOST_REREADINGS * text.len() {
            saved.gaps.insert(0, format!("from line {} on it is nested too deeply to be searched", line.number));
            return;
        }
    }
}

/// The object that `text` begins with, and how far it was read.
fn read_object(text: &str) -> (Object, usize) {
    let checked = |report: anyhow::Result<NodeReport>| match report {
        Ok(report) => Object::Report(Box::new(report)),
        Err(error) => Object::Unreadable(format!("{error:#}")),
    };
    let (report, read_as_report) = parse::<NodeReport>(text);
    if let Some(report) = report {
        return (checked(report.check_version()), read_as_report);
    }
    let (value, length) = parse::<Value>(text);
    let Some(value) = value else {
        return (Object::Unreadable("is not a whole report or summary".into()), length.max(read_as_report));
    };
    let has = |field| value.get(field).is_some();
    let object = if has("schema") && has("processes") && !has("event") {
        checked(NodeReport::read_leniently(value))
    } else if has("op") || has("summaries") {
        Object::Harmless
    } else {
        Object::Unreadable("is not a report or summary".into())
    };
    (object, length)
}

/// The value that a text of one line begins with, and how far it was read.
fn parse<T: DeserializeOwned>(text: &str) -> (Option<T>, usize) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<T>();
    match values.next() {
        Some(Ok(value)) => (Some(value), values.byte_offset()),
        Some(Err(error)) => (None, text.floor_char_boundary(error.column())),
        None => (None, 0),
    }
}

/// The host that a cut report names, if it got that far.
fn host_in(cut: &str) -> Option<&str> {
    let value = cut.split_once("\"host\":")?.1.trim_start().strip_prefix('"')?;
    value.split_once('"').map(|(host, _)| host).filter(|host| sys::words::is_word(host, "._-"))
}

/// Nodes that call themselves by one name, such as `n1.east` and `n1.west`, get the names of their labels.
fn keep_reports(found: Vec<(Line, NodeReport)>, saved: &mut Saved) {
    let mut labels_of = BTreeMap::<String, BTreeSet<String>>::new();
    for (line, report) in &found {
        labels_of.entry(report.host.clone()).or_default().extend(line.host().map(String::from));
    }
    for (line, mut report) in found {
        if let Some(label) = line.host().filter(|_| labels_of[&report.host].len() > 1) {
            report.host = label.into();
        }
        saved.labels.extend(line.source());
        saved.reports.push(report);
    }
}

fn note_complaints(lines: &[Line], saved: &mut Saved) {
    let from_launcher = !saved.labels.is_empty();
    for line in lines {
        match line.complaint(from_launcher) {
            Some(Complaint::OfHosts(hosts)) => {
                for host in hosts {
                    saved.failures.entry(host).or_insert_with(|| format!("gave no report: {:.150}", line.text));
                }
            }
            Some(Complaint::Unattributed) => {
                let label = line.label.unwrap_or_default();
                saved.gaps.push(format!("line {} is an error: {label}: {:.150}", line.number, line.text));
            }
            None if line.is_headline() => {
                saved.gaps.push(format!("line {} is a report for people: save it with `dump --json`", line.number));
            }
            None => {}
        }
    }
}
