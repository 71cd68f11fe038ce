//! The agent: one task for each concern, joined by the hub.

mod actions;
mod history;
mod hub;
mod inquiries;
pub mod journal;
mod metrics;
pub mod reload;
mod retention;
mod socket;
pub mod stalls;
pub mod summaries;
mod systemd;
pub mod watcher;

use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;

use self::history::History;
use self::hub::Hub;
use self::inquiries::Inquiries;
use self::journal::{Destination, Journal};
use self::metrics::Metrics;
use self::summaries::Summaries;
use self::systemd::Manager;
use crate::config::Config;
use crate::pipeline::Pipeline;
use model::report::Workload;

/// How long a stop waits for a disk, and then for the journal.
const LAST_WRITES: Duration = Duration::from_secs(3);
/// How long a watcher waits at its end: for its ranks to be missed, for the ports' next reading, and for recordings.
const LAST_SEARCH: Duration = Duration::from_millis(1500);
const LAST_PORT_READING: Duration = Duration::from_secs(2);
const LAST_RECORDINGS: Duration = Duration::from_millis(100);

/// Runs the daemon until SIGTERM or SIGINT.
pub async fn serve(source: reload::Source) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = signal(SignalKind::hangup())?;
    let changes = source.changes();
    let config = source.load()?;
    let (claim, listener) = socket::claim(&config.socket())?;

    let history = Rc::new(History::new(&config));
    let pipeline = Pipeline::start(&config, config.host())?.keeping_the_port_record(&config);
    let hub = Hub::new(&pipeline, config, Journal::start(Destination::Journal)?, Some(history.clone()));
    let summaries = Summaries::start(hub.clone());
    let inquiries = Inquiries::start(hub.clone(), summaries.clone(), source.file.clone(), claim.path().into());
    let metrics = Metrics::start(hub.clone(), inquiries.clone())?;
    spawn_local(actions::serve(hub.clone(), inquiries.clone(), summaries.clone()));
    spawn_local(retention::serve(hub.clone()));
    spawn_local(stalls::serve(hub.clone(), stalls::Place::of_daemon));
    spawn_local(journal::serve(hub.clone()));
    spawn_local(history::serve(hub.clone(), history.clone()));
    spawn_local(reload::serve(hub.clone(), source, changes, hangup));
    let server = spawn_local(socket::serve(listener, hub.clone(), history.clone(), summaries.clone(), inquiries));
    hub.journal.say(format!("qpwatch {} listens on {}", env!("CARGO_PKG_VERSION"), claim.path().display()));

    let mut manager = Manager::connect()?;
    tokio::select! {
        () = sample(pipeline, &hub, |settled| manager.turn(&hub, settled)) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    manager.stopping();
    server.abort();
    hub.journal.say("qpwatch stops".into());
    let last_writes = async { tokio::join!(summaries.flush(), history.caught_up(), metrics.stop()) };
    let _ = tokio::time::timeout(LAST_WRITES, last_writes).await;
    hub.journal.flush(LAST_WRITES).await;
    Ok(())
}

/// Watches with no socket, history or actions until `end` completes. Events go to standard error.
/// `joined` brings the job of each rank that has asked to be watched.
async fn watch_until(
    config: Config,
    mut joined: UnboundedReceiver<Workload>,
    end: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let pipeline = Pipeline::start(&config, config.host())?;
    let hub = Hub::new(&pipeline, config, Journal::start(Destination::StandardError)?, None);
    let summaries = Summaries::start_in(hub.clone(), hub.config.borrow().state_dir());
    spawn_local(journal::serve(hub.clone()));
    spawn_local(stalls::serve(hub.clone(), stalls::Place::of_watcher));
    let sampling = spawn_local({
        let hub = hub.clone();
        async move { sample(pipeline, &hub, |_| {}).await }
    });
    spawn_local({
        let summaries = summaries.clone();
        async move {
            while let Some(owner) = joined.recv().await {
                summaries.open(owner).await;
            }
        }
    });
    end.await;
    // What was lost with the last ranks is known only once they have been missed.
    let deadline = Instant::now() + LAST_SEARCH;
    while hub.watch.borrow().detector().has_ranks_of(&summaries.opened_jobs()) && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    // Only the ports' next reading shows whether a rank that failed had a QP run out of retries.
    let deadline = Instant::now() + LAST_PORT_READING;
    while summaries.note_ends() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    tokio::time::sleep(LAST_RECORDINGS).await;
    sampling.abort();
    let _ = tokio::time::timeout(LAST_WRITES, summaries.flush()).await;
    hub.journal.flush(LAST_WRITES).await;
    Ok(())
}

/// The sampling loop, which never ends. Calls `turned` with whether every process has had its first look.
async fn sample(mut pipeline: Pipeline, hub: &Hub, mut turned: impl FnMut(bool)) {
    let mut configs = hub.config.subscribe();
    let mut size = 0;
    loop {
        // Lets the other tasks subscribe before the first event, and run however busy the readers are.
        tokio::task::yield_now().await;
        tokio::select! {
            events = pipeline.step() => {
                hub.publish(events);
                if !pipeline.ends.is_empty() {
                    hub.ends.borrow_mut().append(&mut pipeline.ends);
                    hub.has_ends.notify_one();
                }
                hub.reader_pids.replace(pipeline.reader_pids());
                let size_before = std::mem::replace(&mut size, hub.watch.borrow().detector().size());
                if size > size_before {
                    hub.grown.notify_one();
                }
                turned(pipeline.settled());
            }
            _ = configs.changed() => pipeline.configure(&configs.borrow_and_update()),
        }
    }
}
