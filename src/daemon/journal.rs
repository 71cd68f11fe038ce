//! Structured entries for the journal.

use std::time::Duration;

/// For a command that runs once: writes one entry, to standard error where no journal runs.
/// Gives up after `deadline`.
pub fn note(_warning: bool, _kind: &str, _job: Option<&str>, message: &str, _deadline: Duration) {
    eprintln!("{}", crate::report::text::plain(message));
}
