//! Port readings and the kernel log as evidence for the core.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{PortReader, Setup, uptime};
use crate::kernel_log::{self, KernelLog, Kind, Line};
use model::evidence::Evidence;
use model::readings::AdapterFault;
use sys::pool::lock;

/// One fault fills dozens of lines, and the first says the most.
const EVENT_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct PortService {
    setup: Arc<Mutex<Option<Setup>>>,
    /// Locked for the length of a reading.
    reader: Arc<Mutex<Option<PortReader>>>,
    tell: Arc<dyn Fn(Evidence) + Send + Sync>,
}

impl PortService {
    pub fn new(tell: impl Fn(Evidence) + Send + Sync + 'static) -> Self {
        Self { setup: Arc::default(), reader: Arc::default(), tell: Arc::new(tell) }
    }

    /// Takes effect at the next reading, and waits for none.
    pub fn configure(&self, setup: Setup) {
        *lock(&self.setup) = Some(setup);
    }

    /// Tells the core of all ports. Blocks for up to a few seconds.
    pub fn read(&self) {
        let Some(setup) = lock(&self.setup).clone() else { return };
        let mut reader = lock(&self.reader);
        let reader = reader.get_or_insert_with(|| self.start(&setup));
        reader.configure(setup);
        // Under the lock, so that readings arrive in their order.
        (self.tell)(Evidence::Ports(reader.read()));
    }

    fn start(&self, setup: &Setup) -> PortReader {
        let mut reader = PortReader::new(setup.clone());
        // Only root may read the log, and `doctor` says so.
        if let Ok(file) = kernel_log::open() {
            let mut log = KernelLog::new(file, Path::new(&setup.sysfs));
            log.read_backlog(|line| reader.note_line(line));
            let service = self.clone();
            let _ = std::thread::Builder::new().name("kernel-log".into()).spawn(move || service.follow(log));
        }
        reader
    }

    fn follow(&self, log: KernelLog) -> std::io::Result<()> {
        let mut told = HashMap::new();
        log.follow(|line| {
            let is_fault = line.kind != Kind::Recovery;
            let is_due = told.get(&line.subject).is_none_or(|told| line.at.saturating_sub(*told) >= EVENT_EVERY);
            let fault = AdapterFault { device: line.device.clone(), text: line.text.clone() };
            let is_news = is_fault && is_due;
            if is_news {
                told.insert(line.subject.clone(), line.at);
            }
            let mut reader = lock(&self.reader);
            let Some(reader) = reader.as_mut() else { return };
            // The log's clock drifts from the system's.
            reader.note_line(Line { at: uptime(), ..line });
            if is_news && !fault.device.as_ref().is_some_and(|device| reader.ignores_whole(device)) {
                (self.tell)(Evidence::AdapterFault(fault));
                (self.tell)(Evidence::Ports(reader.read()));
            }
        })
    }
}
