//! Prometheus metrics, served over HTTP and written for node_exporter's textfile collector.

mod cost;
mod jobs;
mod listener;
pub mod page;
mod series;
mod sight;
mod textfile;

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};

use self::cost::Meter;
use self::series::EventCounts;
use self::sight::Sight;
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
    /// How many jobs get series of their own. None by default, since every user of a node can read its metrics.
    pub max_jobs: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { listen: None, textfile: None, textfile_interval: Span::secs(15), max_jobs: 0 }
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
    event_counts: RefCell<EventCounts>,
    sight: RefCell<Sight>,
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
        let out_of_sight = self.sight.borrow_mut().lost(&report);
        let page = series::render(&report, &out_of_sight, &self.event_counts.borrow(), cost, self.settings().max_jobs);
        self.latest.replace(Some((Instant::now(), page.clone())));
        page
    }
}

/// The tasks that serve metrics.
pub struct Metrics {
    stop: oneshot::Sender<()>,
    textfile: JoinHandle<()>,
}

impl Metrics {
    /// With both outputs off, the tasks wake only for an event or a reload, which may turn them on.
    pub fn start(hub: Rc<Hub>) -> anyhow::Result<Self> {
        let events = hub.events.subscribe();
        let (event_counts, sight, meter, latest) = Default::default();
        let source = Rc::new(Source { hub, event_counts, sight, meter, latest });
        source.settings().validate()?;
        let (stop, stopped) = oneshot::channel();
        spawn_local(listener::serve(source.clone()));
        spawn_local(count(source.clone(), events));
        Ok(Self { stop, textfile: spawn_local(textfile::write(source, stopped)) })
    }

    /// Removes the textfile.
    pub async fn stop(self) {
        let _ = self.stop.send(());
        let _ = self.textfile.await;
    }
}

async fn count(source: Rc<Source>, mut events: broadcast::Receiver<Rc<[Event]>>) {
    loop {
        match events.recv().await {
            Ok(batch) => batch.iter().for_each(|event| source.event_counts.borrow_mut().count(event)),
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
