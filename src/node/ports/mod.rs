//! The node's ports, from sysfs. Each device has its own thread, since its files wait for its firmware.

mod port;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use self::port::Port;
use crate::watch::readings::PortReading;

const DEADLINE: Duration = Duration::from_secs(1);
const MAX_DEVICES: usize = 256;
const MAX_PORTS: usize = 16;

/// Reads ports, and remembers which files are not worth asking again.
pub struct PortReader {
    sysfs: PathBuf,
    devices: BTreeMap<String, Device>,
}

struct Device {
    numbers: Vec<u32>,
    orders: SyncSender<()>,
    answers: Receiver<Vec<PortReading>>,
    /// An order is outstanding, and no other is sent until it is answered.
    asked: bool,
}

impl PortReader {
    /// `sysfs` stands for `/sys`.
    pub fn new(sysfs: &Path) -> Self {
        Self { sysfs: sysfs.to_owned(), devices: BTreeMap::new() }
    }

    /// All ports of all devices. Returns within about a second even if a device hangs.
    pub fn read(&mut self) -> Vec<PortReading> {
        let names = devices(&self.sysfs);
        self.devices.retain(|name, _| names.contains(name));
        for name in names {
            if !self.devices.contains_key(&name) {
                self.devices.extend(Device::start(&self.sysfs, &name).map(|device| (name, device)));
            }
        }
        let start = Instant::now();
        let waits: Vec<_> = self.devices.values_mut().map(Device::ask).collect();
        let answers = self.devices.iter_mut().zip(waits);
        answers.flat_map(|((name, device), wait)| device.answer(name, wait.saturating_sub(start.elapsed()))).collect()
    }
}

/// The names of the node's RDMA devices. Listing them asks no firmware.
pub fn devices(sysfs: &Path) -> Vec<String> {
    let mut names = entries(&sysfs.join("class/infiniband"));
    names.truncate(MAX_DEVICES);
    names
}

fn entries(dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map_while(Result::ok);
    let mut names: Vec<_> = entries.take(4096).filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

impl Device {
    /// `None` while the device has no ports yet.
    fn start(sysfs: &Path, name: &str) -> Option<Self> {
        let listed = entries(&sysfs.join("class/infiniband").join(name).join("ports"));
        let mut numbers: Vec<u32> = listed.iter().filter_map(|number| number.parse().ok()).collect();
        numbers.sort_unstable();
        numbers.truncate(MAX_PORTS);
        numbers.first()?;
        let mut ports: Vec<_> = numbers.iter().map(|&number| Port::new(sysfs, name, number)).collect();
        let ((orders, inbox), (outbox, answers)) = (sync_channel(1), sync_channel(1));
        let serve = move || {
            while inbox.recv().is_ok() {
                let _ = outbox.send(ports.iter_mut().map(|port| port.read(Instant::now())).collect());
            }
        };
        // Without its thread the device is silent, which is reported; left out, it would seem to be gone.
        let _ = std::thread::Builder::new().name("ports".into()).spawn(serve);
        Some(Self { numbers, orders, answers, asked: false })
    }

    /// Says how long the answer is worth waiting for.
    fn ask(&mut self) -> Duration {
        if self.asked {
            return Duration::ZERO;
        }
        self.asked = self.orders.try_send(()).is_ok();
        DEADLINE
    }

    /// A late answer is used at the next reading, so a device that is merely slow is still seen.
    fn answer(&mut self, name: &str, wait: Duration) -> Vec<PortReading> {
        let answer = self.answers.recv_timeout(wait).inspect(|_| self.asked = false);
        let silent = |&port| PortReading { device: name.to_owned(), port, silent: true, ..PortReading::default() };
        answer.unwrap_or_else(|_| self.numbers.iter().map(silent).collect())
    }
}
