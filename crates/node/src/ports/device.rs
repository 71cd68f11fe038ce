//! One RDMA device. It has a thread of its own, since its files wait for its firmware.

use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use super::port::Port;
use super::{Setup, entries, pci};
use model::readings::{Adapter, PortReading};

const DEADLINE: Duration = Duration::from_secs(1);
const MAX_PORTS: usize = 16;

pub struct Device {
    pub adapter: Adapter,
    pub driver: Option<String>,
    /// Each of its ports, with only what is known without reading it.
    pub blank: Vec<PortReading>,
    orders: SyncSender<()>,
    answers: Receiver<Answer>,
    /// An order is outstanding, and no other is sent until it is answered.
    asked: bool,
    /// When its ports may be read again.
    ready_at: Instant,
}

struct Answer {
    readings: Vec<PortReading>,
    ready_at: Instant,
}

impl Device {
    /// `None` while the device has no ports yet.
    pub fn start(setup: &Setup, name: &str) -> Option<Self> {
        let sysfs = Path::new(&setup.sysfs);
        let listed = entries(&sysfs.join("class/infiniband").join(name).join("ports"));
        let mut numbers: Vec<u32> = listed.iter().filter_map(|number| number.parse().ok()).collect();
        numbers.sort_unstable();
        numbers.truncate(MAX_PORTS);
        numbers.first()?;
        let adapter = pci::adapter_of(sysfs, name);
        let blank_port = |port| PortReading {
            device: name.to_owned(),
            port,
            ignored: setup.ignores(name, port),
            adapter: adapter.clone(),
            ..PortReading::default()
        };
        let blank: Vec<_> = numbers.into_iter().map(blank_port).collect();
        let mut ports: Vec<_> = blank.iter().map(|blank| Port::new(sysfs, blank.clone())).collect();
        let ((orders, inbox), (outbox, answers)) = (sync_channel(1), sync_channel(1));
        let serve = move || {
            while inbox.recv().is_ok() {
                let readings = ports.iter_mut().map(|port| port.read(Instant::now())).collect();
                let now = Instant::now();
                let pause = ports.iter().map(|port| port.pause(now)).max().unwrap_or_default();
                let _ = outbox.send(Answer { readings, ready_at: now + pause });
            }
        };
        // Without its thread the device is silent, which is reported; left out, it would seem to be gone.
        let _ = std::thread::Builder::new().name("ports".into()).spawn(serve);
        let driver = pci::driver_of(sysfs, name);
        Some(Self { adapter, driver, blank, orders, answers, asked: false, ready_at: Instant::now() })
    }

    /// How long the bound on firmware commands keeps it from being asked.
    pub fn pause(&self) -> Duration {
        self.ready_at.saturating_duration_since(Instant::now())
    }

    /// Says how long the answer is worth waiting for.
    pub fn ask(&mut self) -> Duration {
        if self.asked {
            return Duration::ZERO;
        }
        self.asked = self.orders.try_send(()).is_ok();
        DEADLINE
    }

    /// A late answer is used at the next reading, so a device that is merely slow is still seen.
    pub fn answer(&mut self, wait: Duration) -> Vec<PortReading> {
        let Ok(answer) = self.answers.recv_timeout(wait) else {
            let silent = |blank: &PortReading| PortReading { silent: !blank.ignored, ..blank.clone() };
            return self.blank.iter().map(silent).collect();
        };
        self.asked = false;
        self.ready_at = answer.ready_at;
        answer.readings
    }
}
