//! One client's way through the history, a page at a time.

use std::io::{self, ErrorKind};

use super::log::{Found, Position};
use super::{History, PATIENCE, push_line};
use crate::report::{Event, Scope};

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
                disk.read(file, offset, length).map(|lines| (lines.len() as u64, select(&lines, &scope)))
            })
            .await?
        };
        tokio::time::timeout(PATIENCE, read).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }
}

fn lost(why: String) -> Page {
    Page { lines: Vec::new(), loss: Some(why) }
}

fn select(lines: &[u8], scope: &Scope) -> Page {
    let mut page = Page::default();
    // Half a line at the end of a file was never shown, and the next start reported it.
    for line in lines.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
        match serde_json::from_slice::<Event>(line).map(|event| event.within(scope)) {
            Ok(Some(event)) => push_line(&mut page.lines, &event),
            Ok(None) => {}
            Err(_) => page.loss = Some("a record in the history is damaged".into()),
        }
    }
    page
}
