//! Prometheus metrics, served over HTTP and written for node_exporter's textfile collector.

mod cost;
mod jobs;
mod listener;
pub mod page;
mod series;
mod textfile;

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::task::spawn_local;

use self::cost::Meter;
use self::series::Tally;
use crate::daemon::hub::Hub;
use crate::report::{Event, Scope};
use crate::units::Span;

/// However often it is asked for, a page is made no more often than this.
const FRESH: Duration = Duration::from_secs(1);

/// The `[metrics]` section of the configuration.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
    pub textfile: Option<PathBuf>,
    pub textfile_interval: Span,
    /// How many jobs get series of their own.
    pub max_jobs: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { listen: None, textfile: None, textfile_interval: Span::secs(15), max_jobs: 64 }
    }
}

impl Settings {
    /// Refuses values that cannot work, and touches neither the network nor the disk.
    pub fn validate(&self) -> anyhow::Result<()> {
        self.listen.as_deref().map(listener::address).transpose()?;
        if let Some(file) = &self.textfile {
            ensure!(
                file.extension().is_some_and(|extension| extension == "prom"),
                "[metrics] textfile is {file:?}, but node_exporter reads only files whose names end in .prom"
            );
        }
        ensure!(self.textfile_interval.0 >= FRESH, "[metrics] textfile_interval must be at least 1 s");
        ensure!(self.max_jobs <= 1024, "[metrics] max_jobs must be at most 1024");
        Ok(())
    }
}

/// Where both outputs get their page.
struct Source {
    hub: Rc<Hub>,
    tally: RefCell<Tally>,
    meter: RefCell<Meter>,
    latest: RefCell<Option<(Instant, String)>>,
}

impl Source {
    fn settings(&self) -> Settings {
        self.hub.config.borrow().metrics.clone()
    }

    fn page(&self) -> String {
        if let Some((made, page)) = &*self.latest.borrow()
            && made.elapsed() < FRESH
        {
            return page.clone();
        }
        let report = self.hub.overview(&Scope::default());
        let cost = self.meter.borrow_mut().read(&self.hub.reader_pids.borrow());
        let page = series::render(&report, &self.tally.borrow(), cost, self.settings().max_jobs);
        self.latest.replace(Some((Instant::now(), page.clone())));
        page
    }
}

/// Binds the listener, if one is set, and serves metrics in tasks of their own.
///
/// With both outputs off, the tasks wake only for an event or a reload, which may turn them on.
pub fn start(hub: Rc<Hub>) -> anyhow::Result<()> {
    let events = hub.events.subscribe();
    let source = Rc::new(Source { hub, tally: <_>::default(), meter: <_>::default(), latest: <_>::default() });
    source.settings().validate()?;
    let bound = listener::bind(source.settings().listen.as_deref())?;
    spawn_local(listener::serve(source.clone(), bound));
    spawn_local(textfile::write(source.clone()));
    spawn_local(count(source, events));
    Ok(())
}

async fn count(source: Rc<Source>, mut events: broadcast::Receiver<Rc<[Event]>>) {
    loop {
        match events.recv().await {
            Ok(batch) => batch.iter().for_each(|event| source.tally.borrow_mut().count(event)),
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_cannot_work_are_refused_by_name() {
        for (text, named) in [
            ("listen = 'n017'", "n017"),
            ("textfile = '/var/lib/node_exporter'", ".prom"),
            ("textfile_interval = 0", "textfile_interval"),
            ("max_jobs = 1025", "max_jobs"),
        ] {
            let error = toml::from_str::<Settings>(text).unwrap().validate().unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
        Settings::default().validate().unwrap();
    }
}
