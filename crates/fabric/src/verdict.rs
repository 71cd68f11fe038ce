//! The head of both fabric reports: a status, and the findings that set it.

use serde::Serialize;

use model::report::{Finding, SCHEMA, Status, text};

/// The most rows that a table for people has.
const ROWS: usize = 20;

#[derive(Debug, Serialize)]
pub struct Verdict {
    schema: u32,
    pub status: Status,
    /// Worst first.
    pub findings: Vec<Finding>,
}

impl Default for Verdict {
    fn default() -> Self {
        Self { schema: SCHEMA, status: Status::Ok, findings: Vec::new() }
    }
}

impl Verdict {
    /// An empty remedy is none.
    pub fn add(&mut self, status: Status, text: impl Into<String>, remedy: &str) {
        Finding::new(status, status == Status::Unknown, text.into(), remedy).join(&mut self.findings);
        self.status = self.status.max(status);
    }

    /// Turns a failure into a finding, so that one bad input does not hide what the others show.
    pub fn attempt<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(Status::Unknown, format!("{error:#}"), "")).ok()
    }

    /// One line with the status and everything that set it, then remedies and notes.
    pub fn print(&self, all_well: &str) -> String {
        let (notes, faults): (Vec<_>, Vec<_>) = self.findings.iter().partition(|finding| finding.status == Status::Ok);
        let faults: Vec<_> = faults.iter().map(|finding| finding.text.as_str()).collect();
        let headline = if faults.is_empty() { all_well.into() } else { faults.join("; ") };
        let mut lines = vec![format!("{}: {headline}", self.status.to_string().to_uppercase())];
        lines.extend(notes.iter().map(|note| format!("  note: {}", note.text)));
        lines.extend(self.findings.iter().filter_map(|finding| Some(format!("  next: {}", finding.remedy.as_ref()?))));
        lines.iter().map(|line| format!("{}\n", text::plain(line))).collect()
    }
}

/// A titled table of the first rows, or nothing where there are none.
pub fn section(title: &str, header: &[&str], mut rows: impl Iterator<Item = Vec<String>>) -> String {
    let shown: Vec<_> = rows.by_ref().take(ROWS).collect();
    if shown.is_empty() {
        return String::new();
    }
    let more = match rows.count() {
        0 => String::new(),
        more => format!("and {more} more, which --json lists\n"),
    };
    format!("\n{title}\n{}{more}", text::table(header, shown))
}
