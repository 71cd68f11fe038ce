//! Reads the configuration again when its files change, and on SIGHUP.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::signal::unix::Signal;
use tokio::sync::Notify;

use super::hub::Hub;
use crate::config::{Config, fragment_dir};

/// A file that is being rewritten is empty for a moment, and an empty file is valid.
const SETTLE: Duration = Duration::from_millis(300);

/// Where the configuration comes from.
pub struct Source {
    pub file: Option<PathBuf>,
    /// Lays the command line over what the files say.
    pub flags: Box<dyn Fn(&mut Config) + Send + Sync>,
}

/// Rings when a file may have changed.
pub(super) struct Changes {
    bell: Arc<Notify>,
    watcher: notify::Result<RecommendedWatcher>,
}

impl Source {
    pub(super) fn load(&self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.file.as_deref())?;
        (self.flags)(&mut config);
        Ok(config)
    }

    fn load_again(&self) -> anyhow::Result<Config> {
        if let Some(file) = &self.file {
            // A pipe would now read as empty, and so undo every setting.
            ensure!(file.is_file(), "{} is missing or is not a regular file", file.display());
        }
        self.load()
    }

    /// To be called before loading, so that no change falls between the two.
    pub(super) fn changes(&self) -> Changes {
        let mut targets = Vec::new();
        for file in Config::files(self.file.as_deref()) {
            for path in [fragment_dir(&file), file] {
                targets.extend(std::path::absolute(&path).into_iter().chain(path.canonicalize()));
            }
        }
        let bell = Arc::new(Notify::new());
        Changes { watcher: watch(targets, bell.clone()), bell }
    }
}

/// Watches directories, since editors replace files, and a file or its directory may not exist yet.
fn watch(targets: Vec<PathBuf>, bell: Arc<Notify>) -> notify::Result<RecommendedWatcher> {
    let dirs: Vec<_> =
        targets.iter().filter_map(|path| path.ancestors().find(|dir| dir.is_dir())).map(Path::to_owned).collect();
    let concerns =
        move |path: &PathBuf| targets.iter().any(|target| target.starts_with(path) || path.starts_with(target));
    let handler = move |event: notify::Result<notify::Event>| {
        if event.is_ok_and(|event| event.need_rescan() || event.paths.iter().any(&concerns)) {
            bell.notify_one();
        }
    };
    let mut watcher =
        RecommendedWatcher::new(handler, notify::Config::default().with_event_kinds(EventKindMask::CORE))?;
    for dir in dirs {
        // What this user may not list holds nothing that it could load.
        if rustix::fs::access(&dir, rustix::fs::Access::READ_OK).is_ok() {
            watcher.watch(&dir, RecursiveMode::NonRecursive)?;
        }
    }
    Ok(watcher)
}

pub(super) async fn serve(hub: Rc<Hub>, source: Source, mut changes: Changes, mut hangup: Signal) {
    let source = Arc::new(source);
    loop {
        let unwatched = changes.watcher.as_ref().err();
        hub.trouble(
            "config-watch",
            unwatched.map(|error| format!("the configuration reloads only on SIGHUP: {error}")),
        );
        tokio::select! {
            _ = hangup.recv() => {}
            () = changes.bell.notified() => {
                for _ in 0..10 {
                    if tokio::time::timeout(SETTLE, changes.bell.notified()).await.is_err() {
                        break;
                    }
                }
            }
        }
        let source = source.clone();
        let loading = tokio::task::spawn_blocking(move || (source.changes(), source.load_again()));
        let Ok((renewed, loaded)) = loading.await else { continue };
        changes = renewed;
        let trouble = match loaded {
            Ok(config) => adopt(&hub, config),
            Err(error) => Some(format!("the new configuration is refused, and the running one kept: {error:#}")),
        };
        hub.trouble("config", trouble);
    }
}

/// Puts the configuration into force, and says which changes have to wait.
fn adopt(hub: &Hub, mut new: Config) -> Option<String> {
    fn keep<T: Clone + PartialEq>(key: &'static str, new: &mut T, running: &T) -> Option<&'static str> {
        (std::mem::replace(new, running.clone()) != *running).then_some(key)
    }
    let running = hub.config.borrow().clone();
    let waiting = [
        keep("[daemon] socket", &mut new.daemon.socket, &running.daemon.socket),
        keep("[daemon] state_dir", &mut new.daemon.state_dir, &running.daemon.state_dir),
        keep("[daemon] sysfs", &mut new.daemon.sysfs, &running.daemon.sysfs),
        keep("[daemon] history_mib", &mut new.daemon.history_mib, &running.daemon.history_mib),
    ];
    let waiting: Vec<_> = waiting.into_iter().flatten().collect();
    if new.daemon.host != running.daemon.host {
        hub.watch.borrow_mut().rules_mut().host = new.host();
    }
    hub.config.send_replace(Rc::new(new));
    hub.journal.say("the configuration is reloaded".into());
    (!waiting.is_empty()).then(|| format!("restart the daemon to change {}", waiting.join(", ")))
}
