//! The node's ports: what sysfs shows of them, completed from the PCI bus, the kernel log and the record on disk.

mod device;
pub mod firmware;
mod missing;
mod pci;
mod port;
mod record;
mod service;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::device::Device;
use self::missing::Missing;
use self::pci::Bus;
use self::record::Record;
pub use self::service::PortService;
use self::store::Store;
use super::kernel_log::{Kind, Line};
use super::sysfs::{address_of, devices, entries};
use detect::ports::Settings;
use model::port_counters::{self, Role};
use model::readings::PortReading;

const MAX_PENDING_LINES: usize = 1024;
/// After a boot, drivers load, links train and the subnet manager sweeps within this time.
const BOOT_TIME: Duration = Duration::from_secs(180);

/// Where and what to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// Stands for `/sys`.
    sysfs: OsString,
    state_dir: OsString,
    writes_record: bool,
    ignored: Vec<(String, u32)>,
    window: Duration,
}

impl Setup {
    /// Reads the record in `state_dir`, and leaves it as it is.
    pub fn new(sysfs: &Path, state_dir: &Path, settings: &Settings) -> Self {
        // Readers run in `/`.
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or(path.to_owned()).into();
        Self {
            sysfs: absolute(sysfs),
            state_dir: absolute(state_dir),
            writes_record: false,
            ignored: settings.ignored(),
            window: settings.window.0,
        }
    }

    pub fn writing_the_record(self) -> Self {
        Self { writes_record: true, ..self }
    }

    fn ignores(&self, device: &str, port: u32) -> bool {
        self.ignored.iter().any(|ignored| ignored.0.eq_ignore_ascii_case(device) && ignored.1 == port)
    }
}

/// Reads ports, and remembers which files are not worth asking again.
pub struct PortReader {
    setup: Setup,
    devices: BTreeMap<String, Device>,
    missing: Missing,
    record: Record,
    store: Store,
    boot: String,
    /// Lines of the kernel log that the record has yet to take.
    pending: Vec<Line>,
    /// The packets that each port had received at the last reading.
    received: BTreeMap<String, u64>,
    /// The devices that had no uverbs device at the last reading.
    lacked_verbs: BTreeSet<String>,
}

impl PortReader {
    pub fn new(setup: Setup) -> Self {
        let record = Record::new(setup.sysfs.to_string_lossy().into_owned());
        Self {
            store: Store::new(Path::new(&setup.state_dir), record.clone()),
            setup,
            devices: BTreeMap::new(),
            missing: Missing::default(),
            record,
            boot: boot_id(),
            pending: Vec::new(),
            received: BTreeMap::new(),
            lacked_verbs: BTreeSet::new(),
        }
    }

    fn configure(&mut self, setup: Setup) {
        if (&setup.sysfs, &setup.state_dir) != (&self.setup.sysfs, &self.setup.state_dir) {
            *self = Self { pending: std::mem::take(&mut self.pending), ..Self::new(setup) };
            return;
        }
        let is_unchanged = |port: &PortReading| port.ignored == setup.ignores(&port.device, port.port);
        self.devices.retain(|_, device| device.blank.iter().all(is_unchanged));
        self.setup = setup;
    }

    fn sysfs(&self) -> PathBuf {
        PathBuf::from(&self.setup.sysfs)
    }

    fn ignores_whole(&self, device: &str) -> bool {
        self.devices.get(device).is_some_and(|device| device.blank.iter().all(|port| port.ignored))
    }

    /// Takes a line of the kernel log, which shows from the next reading on.
    pub fn note_line(&mut self, mut line: Line) {
        let repeats = |earlier: &Line| earlier.subject == line.subject && earlier.kind == line.kind;
        if line.kind == Kind::Recovery {
            self.pending.retain(|earlier| earlier.subject != line.subject);
        } else if let Some(earlier) = self.pending.iter().position(repeats) {
            line.text = self.pending.remove(earlier).text;
        }
        if self.pending.len() < MAX_PENDING_LINES {
            self.pending.push(line);
        }
    }

    /// All ports of all devices, and those that are missed. Takes about a second at most even if a device hangs,
    /// after a pause if the earlier readings have used up their firmware commands.
    pub fn read(&mut self) -> Vec<PortReading> {
        // The pause comes before any device's deadline begins, so that it makes none of them silent.
        std::thread::sleep(self.devices.values().map(Device::pause).max().unwrap_or_default());
        self.list_devices();
        let start = Instant::now();
        let waits: Vec<_> = self.devices.values_mut().map(Device::ask).collect();
        // A record that cannot be read must not be overwritten. Until it can, the one in memory serves.
        let is_fresh = self.store.refresh(&mut self.record).is_ok();
        let answers = self.devices.values_mut().zip(waits);
        let mut readings: Vec<_> =
            answers.flat_map(|(device, wait)| device.answer(wait.saturating_sub(start.elapsed()))).collect();

        self.add_the_record(&mut readings);
        self.add_logged_faults(&mut readings);
        self.add_missing_verbs(&mut readings);
        let booting = uptime() < BOOT_TIME && is_the_kernels(&self.sysfs());
        readings.iter_mut().for_each(|reading| reading.booting = booting);
        if is_fresh && self.setup.writes_record {
            // The next reading tries again.
            let _ = self.store.save(&self.record);
        }
        readings
    }

    /// Accepts the node as it is now: forgets its ports' past, and the faults that have been logged.
    pub fn clear_the_record(&mut self) -> anyhow::Result<()> {
        self.store.refresh(&mut self.record)?;
        self.take_pending_lines();
        self.record.clear();
        self.store.save(&self.record)
    }

    fn list_devices(&mut self) {
        let sysfs = self.sysfs();
        let names = devices(&sysfs);
        self.devices.retain(|name, device| {
            let is_there = names.contains(name) && address_of(&sysfs, name) == device.adapter.address;
            if !is_there {
                self.missing.note_departure(device);
            }
            is_there
        });
        for name in names {
            if !self.devices.contains_key(&name)
                && let Some(device) = Device::start(&self.setup, &name)
            {
                self.missing.note_arrival(&name);
                self.devices.insert(name, device);
            }
        }
    }

    /// Gives each port its best speed, and adds the ports that are missing.
    fn add_the_record(&mut self, readings: &mut Vec<PortReading>) {
        let known_before = self.record.ports.len();
        for reading in readings.iter_mut() {
            reading.best = self.record.note_port(reading, self.devices[&reading.device].driver.as_deref());
        }
        let sysfs = self.sysfs();
        let listed = self.devices.values().filter_map(|it| Some((it.adapter.address.as_deref()?, it.blank.len())));
        let bus = Bus { sysfs: &sysfs, listed: listed.collect() };
        let joined = self.record.ports.len().saturating_sub(known_before);
        missing::forget_replaced(&mut self.record, &bus, joined);
        readings.extend(self.missing.readings(&bus, &self.record, readings));
    }

    fn take_pending_lines(&mut self) {
        self.record.enter_boot(&self.boot);
        for line in self.pending.drain(..) {
            self.record.note_line(line, &self.boot);
        }
    }

    fn add_logged_faults(&mut self, readings: &mut [PortReading]) {
        self.take_pending_lines();
        let totals = readings.iter().filter_map(|reading| Some((reading.name(), packets_received(reading)?)));
        let before = std::mem::replace(&mut self.received, totals.collect());
        let has_received = |reading: &&PortReading| {
            before.get(&reading.name()).is_some_and(|before| packets_received(reading) > Some(*before))
        };
        let receiving: Vec<_> = readings.iter().filter(has_received).collect();
        self.record.end_faults(uptime(), self.setup.window, &receiving);
        for reading in readings {
            reading.logged_fault = self.record.logged_fault(reading);
        }
    }

    /// A device that has just started has no uverbs device either, so it takes two readings.
    fn add_missing_verbs(&mut self, readings: &mut [PortReading]) {
        let class = self.sysfs().join("class/infiniband_verbs");
        let is_loaded = class.join("abi_version").exists();
        // An Ethernet adapter's driver can make an RDMA device on a node that has no use for one.
        let should_be_loaded = self.sysfs().join("module/ib_core").exists();
        if !is_loaded && !should_be_loaded {
            return;
        }
        let served: Vec<_> = entries(&class).iter().filter_map(|it| text(&class.join(it).join("ibdev")).ok()).collect();
        let lacked = std::mem::take(&mut self.lacked_verbs);
        for reading in readings {
            // An `smi` device carries only the management traffic of a port with several planes.
            let needs_one = (is_loaded || reading.is_infiniband()) && !reading.device.contains("smi");
            if needs_one && reading.state.is_some() && !served.contains(&reading.device) {
                reading.lacks_verbs = lacked.contains(&reading.device);
                self.lacked_verbs.insert(reading.device.clone());
            }
        }
    }
}

fn packets_received(reading: &PortReading) -> Option<u64> {
    let mut counters = reading.counters.iter();
    counters.find(|(name, _)| port_counters::role(name) == Some(Role::Received)).map(|(_, total)| *total)
}

/// Differs from boot to boot.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn uptime() -> Duration {
    let since_boot = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::try_from(since_boot).unwrap_or_default()
}

/// A copy of sysfs has nothing to do with this kernel's boot.
fn is_the_kernels(sysfs: &Path) -> bool {
    nix::sys::statfs::statfs(sysfs).is_ok_and(|it| it.filesystem_type() == nix::sys::statfs::SYSFS_MAGIC)
}

/// sysfs gives a whole value in one read.
fn text(path: &Path) -> std::io::Result<String> {
    let mut bytes = [0; 256];
    let length = std::fs::File::open(path)?.read(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().to_owned())
}
