//! Removes the summaries that are older than `[hook] summary_retention`.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use tokio::task::spawn_blocking;

use super::hub::Hub;
use crate::summary_store::Store;

const EVERY: Duration = Duration::from_secs(3600);
/// Its age tells the nodes that share a directory whether one of them has just done the work.
const STAMP: &str = ".qpwatch-retention";

pub async fn serve(hub: Rc<Hub>) {
    let mut configs = hub.config.subscribe();
    loop {
        let config = configs.borrow_and_update().clone();
        let mut trouble = None;
        if let Some(age) = config.hook.summary_retention {
            let stores = [Store::of_node(&config), Store::published(&config)];
            let outcome = spawn_blocking(move || stores.iter().try_for_each(|store| remove_old(store, age.0))).await;
            trouble = outcome.ok().and_then(Result::err).map(|error| format!("{error:#}"));
        }
        hub.trouble("retention", trouble);
        let _ = tokio::time::timeout(EVERY, configs.changed()).await;
    }
}

fn remove_old(store: &Store, age: Duration) -> anyhow::Result<()> {
    let stamp = store.0.join(STAMP);
    match std::fs::symlink_metadata(&stamp) {
        Ok(found) if sys::dir::age(&found).is_some_and(|since| since < EVERY) => return Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound && !store.0.exists() => return Ok(()),
        _ => sys::file::replace(&stamp, b"", 0o644)?,
    }
    store.remove_older_than(age).with_context(|| format!("cannot remove old summaries from {}", store.0.display()))
}
