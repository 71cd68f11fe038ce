//! Serves the metrics over HTTP, and writes them for node_exporter's textfile collector.

mod listener;
mod textfile;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};

use super::hub::Hub;
use super::inquiries::Inquiries;
use crate::metrics::cost::Meter;
use crate::metrics::series::{self, EventCounts};
use crate::metrics::sight::Sight;
use crate::metrics::{FRESH, Settings};
use model::report::{Event, Scope};

/// Where both outputs get their page.
struct PageCache {
    hub: Rc<Hub>,
    inquiries: Rc<Inquiries>,
    event_counts: RefCell<EventCounts>,
    sight: RefCell<Sight>,
    meter: RefCell<Meter>,
    latest: RefCell<Option<(Instant, String)>>,
}

impl PageCache {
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
        let (counts, hangs) = (self.event_counts.borrow(), self.inquiries.hangs());
        let page = series::render(&report, &out_of_sight, &counts, &hangs, cost, self.settings().max_jobs);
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
    pub fn start(hub: Rc<Hub>, inquiries: Rc<Inquiries>) -> anyhow::Result<Self> {
        let events = hub.events.subscribe();
        let (event_counts, sight, meter, latest) = Default::default();
        let pages = Rc::new(PageCache { hub, inquiries, event_counts, sight, meter, latest });
        pages.settings().validate()?;
        let (stop, stopped) = oneshot::channel();
        spawn_local(listener::serve(pages.clone()));
        spawn_local(count(pages.clone(), events));
        Ok(Self { stop, textfile: spawn_local(textfile::write(pages, stopped)) })
    }

    /// Removes the textfile.
    pub async fn stop(self) {
        let _ = self.stop.send(());
        let _ = self.textfile.await;
    }
}

async fn count(pages: Rc<PageCache>, mut events: broadcast::Receiver<Rc<[Event]>>) {
    loop {
        match events.recv().await {
            Ok(batch) => batch.iter().for_each(|event| pages.event_counts.borrow_mut().count(event)),
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}
