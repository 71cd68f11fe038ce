//! Keeps a file of metrics fresh for node_exporter's textfile collector, and removes it when nobody will.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::PageCache;
use sys::file;

const CONCERN: &str = "metrics textfile";
const SLOW: Duration = Duration::from_secs(30);

/// Runs until `stop` fires. node_exporter would serve a file that was left behind for ever, with its stalls and faults.
pub async fn write(pages: Rc<PageCache>, mut stop: oneshot::Receiver<()>) {
    let mut reloads = pages.hub.config.subscribe();
    loop {
        let settings = pages.settings();
        let trouble = match &settings.textfile {
            Some(path) => replace(&pages, path).await.err().map(|error| format!("{error:#}")),
            None => None,
        };
        pages.hub.trouble(CONCERN, trouble);
        let stopping = tokio::select! {
            _ = &mut stop => true,
            _ = reloads.wait_for(|config| config.metrics != settings) => false,
            () = sleep(settings.textfile_interval.0), if settings.textfile.is_some() => false,
        };
        let moved = pages.settings().textfile != settings.textfile;
        if let Some(path) = settings.textfile.filter(|_| stopping || moved) {
            remove(path).await;
        }
        if stopping {
            return;
        }
    }
}

/// Waits a write out however long it takes, so that a hung file system holds one thread and no more.
async fn replace(pages: &PageCache, path: &Path) -> anyhow::Result<()> {
    let (page, target) = (pages.page(), path.to_owned());
    let mut write = spawn_blocking(move || file::replace(&target, page.as_bytes(), 0o644));
    if let Ok(outcome) = timeout(SLOW, &mut write).await {
        return outcome?;
    }
    pages.hub.trouble(CONCERN, Some(format!("writing {} hangs", path.display())));
    write.await?
}

/// A file that cannot be removed does no harm, as the alert rules pass over one whose timestamp stands still.
async fn remove(path: PathBuf) {
    let _ = spawn_blocking(move || std::fs::remove_file(path)).await;
}
