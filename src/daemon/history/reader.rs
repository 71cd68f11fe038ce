//! One client's way through the history, a page at a time.

use std::io::{self, ErrorKind};
use std::ops::Range;

use memchr::memmem::Finder;

use super::disk::Disk;
use super::log::{Found, Position};
use super::{History, PATIENCE, push_line};
use model::report::{Event, Scope};

pub struct Reader<'a> {
    history: &'a History,
    scope: Scope,
    at: Position,
    /// Where the stored events ended when the client asked.
    stored: Position,
    /// After one read has hung, the other stored files are passed over rather than waited for in turn.
    disk_hangs: bool,
}

#[derive(Default)]
pub struct Page {
    /// The events that the client may see, as JSON lines.
    pub lines: Vec<u8>,
    /// Why some events are missing here.
    pub loss: Option<String>,
}

impl Page {
    /// The lines, with the loss, if any, told in an event that `tell` makes.
    pub fn into_lines(mut self, tell: impl FnOnce(String) -> Event) -> Vec<u8> {
        if let Some(loss) = self.loss {
            push_line(&mut self.lines, &tell(format!("events are missing here: {loss}")));
        }
        self.lines
    }
}

impl<'a> Reader<'a> {
    pub async fn from_oldest(history: &'a History, scope: Scope) -> Self {
        history.caught_up().await;
        let log = history.log.borrow();
        Self { history, scope, at: log.start(), stored: log.shown(), disk_hangs: false }
    }

    pub fn has_stored(&self) -> bool {
        self.at < self.stored
    }

    pub async fn wait_for_more(&self) {
        self.history.wait_until(|log| log.shown() > self.at).await;
    }

    pub async fn page(&mut self) -> Page {
        let found = self.history.log.borrow().find(self.at);
        let (length, page) = match found {
            Found::Nothing => (0, Page::default()),
            Found::Gap(length) => (length, lost("the history reached its limit before they were read".into())),
            Found::Unsaved(lines) => (lines.len() as u64, select(&lines, &self.scope)),
            Found::Saved { length, .. } if self.disk_hangs && self.has_stored() => (length, Page::default()),
            Found::Saved { file, offset, length } => self.read(file, offset, length).await.unwrap_or_else(|error| {
                self.disk_hangs = error.kind() == ErrorKind::TimedOut;
                (length, lost(format!("cannot read the history: {error}")))
            }),
        };
        self.at += length as Position;
        page
    }

    async fn read(&self, file: u64, offset: u64, length: u64) -> io::Result<(u64, Page)> {
        let (disk, scope) = (self.history.disk.clone(), self.scope.clone());
        let read = async {
            let permit = self.history.reads.clone().acquire_owned().await;
            tokio::task::spawn_blocking(move || {
                let _permit = permit;
                read_until_found(&disk, file, offset..offset + length, &scope)
            })
            .await?
        };
        tokio::time::timeout(PATIENCE, read).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }
}

fn lost(why: String) -> Page {
    Page { lines: Vec::new(), loss: Some(why) }
}

/// Reads on until a page has something for the client, and says how many bytes that took. Users rest after each
/// turn for at least a timer's tick, which would add up to seconds over the pages of a full history.
fn read_until_found(disk: &Disk, file: u64, bytes: Range<u64>, scope: &Scope) -> io::Result<(u64, Page)> {
    let mut at = bytes.start;
    loop {
        let lines = disk.read(file, at, bytes.end - at)?;
        at += lines.len() as u64;
        let page = select(&lines, scope);
        if at == bytes.end || !page.lines.is_empty() || page.loss.is_some() {
            return Ok((at - bytes.start, page));
        }
    }
}

fn select(lines: &[u8], scope: &Scope) -> Page {
    let mut page = Page::default();
    let uid_field = Finder::new(br#""uid":"#);
    let mut start = 0;
    // Half a line at the end of a file was never shown, and the next start reported it.
    for end in memchr::memchr_iter(b'\n', lines) {
        let line = &lines[start..end];
        start = end + 1;
        // Most of a history is other users', and parsing takes many times longer than this search.
        if scope.uid.is_some_and(|uid| owner_of(line, &uid_field).is_some_and(|owner| owner != uid)) {
            continue;
        }
        match serde_json::from_slice::<Event>(line).map(|event| event.within(scope)) {
            Ok(Some(event)) => push_line(&mut page.lines, &event),
            Ok(None) => {}
            Err(_) => page.loss = Some("a record in the history is damaged".into()),
        }
    }
    page
}

/// The first `uid` of a line is the event's own: it is written before any list of processes, as null where the event
/// is the node's. Text cannot imitate it, since JSON escapes quotes.
fn owner_of(line: &[u8], uid_field: &Finder) -> Option<u32> {
    let value = &line[uid_field.find(line)? + uid_field.needle().len()..];
    let digits = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&value[..digits]).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_user_gets_their_own_events_and_the_nodes_while_others_are_not_even_parsed() {
        let mut lines = Vec::new();
        for (message, uid) in [("own \"uid\":8,", json!(7)), ("other", json!(77)), ("node", json!(null))] {
            let event = json!({"schema": 1, "time": "2026-03-01T12:00:00Z", "host": "n1", "event": "port-down",
                "message": message, "uid": uid, "processes": [{"pid": 1, "uid": 8}]});
            push_line(&mut lines, &serde_json::from_value(event).unwrap());
        }
        lines.extend(b"{\"uid\":8, and no JSON from here on\n");

        let page = select(&lines, &Scope { uid: Some(7), job: None });
        let events = serde_json::Deserializer::from_slice(&page.lines).into_iter::<Event>();
        let messages: Vec<_> = events.map(|event| event.unwrap().message).collect();
        assert_eq!(messages, ["own \"uid\":8,", "node"]);
        assert_eq!(page.loss, None);
        assert!(select(&lines, &Scope::default()).loss.is_some());
    }
}
