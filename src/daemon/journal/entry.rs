//! One entry: its fields in the journal, and its line for a terminal.

use std::io::{IsTerminal, Write};

use jiff::Timestamp;
use tracing::Level;
use tracing_subscriber::layer::SubscriberExt;

use model::report::text::{count, plain};
use model::report::{Event, EventKind};

/// Sites match on these ids, so none may ever change.
fn id_and_level(kind: EventKind) -> (&'static str, Level) {
    match kind {
        EventKind::Stuck => ("2733e0ae2b4b474a8d6ed265c17841d8", Level::ERROR),
        EventKind::Recovered => ("d7cb55d8f3524aadb3fad56b0da70b2e", Level::INFO),
        EventKind::Gone => ("a78c636ba1dd4991afd6913ec4ebd21f", Level::WARN),
        EventKind::Lost => ("661d0496a4b3472bb748e80cc36b3606", Level::WARN),
        EventKind::Unconfirmed => ("c4fe3e80c0f24de695482c795f0633ad", Level::WARN),
        EventKind::Unpolled => ("4ba0859742854092806345e4ebf43a53", Level::WARN),
        EventKind::QpError => ("19ea6e73e28347fa9147bd8bbbc34586", Level::ERROR),
        EventKind::Unresponsive => ("507bc1760ed84effa9ccf974e5528320", Level::WARN),
        EventKind::Responsive => ("22dc2dda037f49de91ac75d1c3eebb13", Level::INFO),
        EventKind::Quiet => ("d70e9afbdffe4a6b84f11c4f0f77ddaf", Level::WARN),
        EventKind::Hung => ("bc34c7498e7945a9a29d9e31061facff", Level::ERROR),
        EventKind::Resumed => ("6aec119cd58f46a296c18718b4f401e0", Level::INFO),
        EventKind::PortDown => ("8e45038ca97b4a1db586eb7f760fa7c6", Level::ERROR),
        EventKind::PortUp => ("fa2959758424479599bd71bccdf90c2f", Level::INFO),
        EventKind::PortFlapping => ("65ae348825ab453cae26572f18207cbf", Level::WARN),
        EventKind::PortSlow => ("adf212d9f2ae46cc91b05e8b78a2c97c", Level::WARN),
        EventKind::PortErrors => ("8a212adc30154d2ebb26b70a5187ca91", Level::WARN),
        EventKind::AdapterFault => ("12ae88c90be147bdb5df839a94264cb6", Level::ERROR),
        EventKind::Trouble => ("c741daf7054a429c9aa2cc1571d7f766", Level::WARN),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    /// Standard error takes over where no journal runs, and gets a copy if it is a terminal.
    Journal,
    /// The stream is shared with a job's own output, so each line says whose it is.
    StandardError,
}

/// An event as people read it.
pub fn line(event: &Event) -> String {
    let job = event.job_name().map(|job| format!(" job {job}")).unwrap_or_default();
    plain(&format!("{:.0} {}{job} {}: {}", event.time, event.host, event.event, event.message)).into_owned()
}

pub struct Entry {
    level: Level,
    message: String,
    line: String,
    fields: Vec<(&'static str, String)>,
}

impl Entry {
    pub fn of(event: &Event) -> Self {
        let (id, level) = id_and_level(event.event);
        Self { level, message: plain(&event.message).into_owned(), line: line(event), fields: Vec::new() }
            .with("MESSAGE_ID", Some(id))
            .with("QPWATCH_EVENT", Some(event.event))
            .with("QPWATCH_ID", event.id.as_ref())
            .with("QPWATCH_QP", event.qp_num)
            .with("QPWATCH_PID", event.pid)
            .with("QPWATCH_UID", event.uid())
            .with("QPWATCH_JOB", event.job_name())
            .with("QPWATCH_RANK", event.rank)
            .with("QPWATCH_DEVICE", event.device.as_ref())
            .with("QPWATCH_PORT", event.port)
            .with("QPWATCH_CAUSE", event.cause)
            .with("QPWATCH_CERTAIN", event.certain)
    }

    /// Stands for `held` events, and has the fields of the last of them.
    pub fn counting(last: &Event, held: u64) -> Self {
        if held == 1 {
            return Self::of(last);
        }
        let more = count(held, &format!("more {} event", last.event));
        Self::of(&Event { message: format!("{more}, the last of them: {}", last.message), ..last.clone() })
            .with("QPWATCH_COUNT", Some(held))
    }

    pub fn note(warning: bool, kind: Option<&str>, job: Option<&str>, message: &str) -> Self {
        let message = plain(message).into_owned();
        let level = if warning { Level::WARN } else { Level::INFO };
        Self { level, line: format!("{:.0} {message}", Timestamp::now()), message, fields: Vec::new() }
            .with("QPWATCH_EVENT", kind)
            .with("QPWATCH_JOB", job)
    }

    fn with(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.fields.extend(value.map(|value| (name, plain(&value.to_string()).into_owned())));
        self
    }

    /// Blocks for as long as the destination does.
    pub fn write(&self, destination: Destination) {
        let mut stderr = std::io::stderr();
        let line = match destination {
            Destination::StandardError => format!("qpwatch: {}\n", self.line),
            Destination::Journal if self.send().is_err() || stderr.is_terminal() => format!("{}\n", self.line),
            Destination::Journal => return,
        };
        // There is nowhere left to say that this failed.
        let _ = stderr.write_all(line.as_bytes());
    }

    /// Connects anew each time, since a journal can come and go, and only connecting shows a failure.
    fn send(&self) -> std::io::Result<()> {
        let layer = tracing_journald::layer()?
            .with_syslog_identifier("qpwatch".into())
            .with_custom_fields(self.fields.iter().map(|(name, value)| (name, value)));
        let message = self.message.as_str();
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || match self.level {
            Level::ERROR => tracing::error!("{message}"),
            Level::WARN => tracing::warn!("{message}"),
            _ => tracing::info!("{message}"),
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_kind_has_an_id_of_its_own_in_the_catalogue_and_the_manual() {
        let catalogue = include_str!("../../../packaging/journal/qpwatch.catalog");
        let listed: Vec<_> = catalogue.lines().filter_map(|line| line.strip_prefix("-- ")).collect();
        assert_eq!(listed, EventKind::iter().map(|kind| id_and_level(kind).0).collect::<Vec<_>>());
        assert_eq!(listed.iter().collect::<std::collections::BTreeSet<_>>().len(), listed.len());
        for kind in EventKind::iter() {
            let row = format!("| `{kind}` | `{}` |", id_and_level(kind).0);
            assert!(include_str!("../../../docs/daemon.md").contains(&row), "{row}");
        }
    }

    #[test]
    fn a_users_text_cannot_forge_a_line_or_a_field() {
        let event = Event {
            owner: Some(model::report::Workload { uid: 1001, job: Some("7\nPRIORITY=0".into()), ..Default::default() }),
            ..Event::new(EventKind::Quiet, Timestamp::UNIX_EPOCH, "n1", "\x1b[2Jwaits".into())
        };
        let entry = Entry::of(&event);
        assert_eq!(entry.line, r"1970-01-01T00:00:00Z n1 job 7\nPRIORITY=0 quiet: \u{1b}[2Jwaits");
        assert_eq!(entry.message, r"\u{1b}[2Jwaits");
        assert!(entry.fields.contains(&("QPWATCH_JOB", r"7\nPRIORITY=0".into())));
    }
}
