//! A report as JSON, in lines that a parallel shell passes on whole.

use std::io::{self, Write};

use serde::Serialize;

use super::Report;

/// Of a longer line, pdsh keeps only the last 128 KiB.
const LONGEST_LINE: usize = 120 << 10;

/// One line, or for a large report one for each entry of its lists.
pub fn lines(report: &Report) -> anyhow::Result<String> {
    let mut json = serde_json::to_vec(report)?;
    if json.len() > LONGEST_LINE {
        json.clear();
        report.serialize(&mut serde_json::Serializer::with_formatter(&mut json, LineForEachEntry))?;
    }
    Ok(String::from_utf8(json)? + "\n")
}

struct LineForEachEntry;

impl serde_json::ser::Formatter for LineForEachEntry {
    /// The comma follows the break, so that only a report's first line begins with a brace.
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(b"\n,") }
    }
}
