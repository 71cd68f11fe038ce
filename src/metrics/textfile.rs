//! Keeps a file of metrics fresh for node_exporter's textfile collector.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Source;
use crate::sys::file;

const CONCERN: &str = "metrics textfile";
const SLOW: Duration = Duration::from_secs(30);

pub async fn write(source: Rc<Source>) {
    let mut reloads = source.hub.config.subscribe();
    loop {
        let settings = source.settings();
        let trouble = match &settings.textfile {
            Some(path) => replace(&source, path).await.err().map(|error| summary(&error)),
            None => None,
        };
        source.hub.trouble(CONCERN, trouble);
        tokio::select! {
            _ = reloads.wait_for(|config| config.metrics != settings) => {}
            () = sleep(settings.textfile_interval.0), if settings.textfile.is_some() => {}
        }
    }
}

/// Leaves out the draft's random name, which would make each failure a new trouble.
fn summary(error: &anyhow::Error) -> String {
    match error.downcast_ref::<std::io::Error>() {
        Some(cause) => format!("{error}: {}", cause.kind()),
        None => error.to_string(),
    }
}

/// Waits a write out however long it takes, so that a hung file system holds one thread and no more.
async fn replace(source: &Source, path: &Path) -> anyhow::Result<()> {
    let (page, target) = (source.page(), path.to_owned());
    let mut write = tokio::task::spawn_blocking(move || file::replace(&target, page.as_bytes(), 0o644));
    if let Ok(outcome) = timeout(SLOW, &mut write).await {
        return outcome?;
    }
    source.hub.trouble(CONCERN, Some(format!("writing {} hangs", path.display())));
    write.await?
}
