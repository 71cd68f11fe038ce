//! Adapter faults in the kernel log.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::watch::readings::AdapterFault;

/// One fault fills dozens of lines, and the first says the most.
const REST: Duration = Duration::from_secs(30);
const MAX_TEXT: usize = 300;

/// Drivers whose devices are adapters even when sysfs no longer lists them.
const DRIVERS: &[&str] = &["mlx5_core", "mlx4_core", "hfi1", "ib_qib", "efa"];

/// What drivers and the PCI core say of a fault, in lower case.
const SIGNS: &[&str] = &[
    "health compromised",
    "health issue observed",
    "fatal error",
    "catastrophic error",
    "internal error",
    "leak of a command resource",
    "no done completion",
    "timed out (go bit not cleared)",
    "device is going to be reset",
    "pci slot is unavailable",
    "high temperature",
    "insufficient power",
    "cable error",
    "fw stall detected",
    "severity=uncorrect",
];

/// Opens the log at its end. Root may, and others unless `kernel.dmesg_restrict` is set.
pub fn open() -> std::io::Result<File> {
    let mut log = File::open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;
    Ok(log)
}

/// Blocks for good, passing on each fault that is logged from now on.
pub fn follow(sysfs: &Path, each: impl FnMut(AdapterFault)) -> std::io::Result<()> {
    Filter::new(sysfs).drain(open()?, each)
}

struct Filter {
    sysfs: PathBuf,
    /// Devices by their own names and by PCI address. None is forgotten, since a fault can take its device away.
    devices: HashMap<String, String>,
    /// When a fault of each device was last passed on, by the log's clock.
    told: HashMap<Option<String>, Duration>,
}

impl Filter {
    fn new(sysfs: &Path) -> Self {
        let mut filter = Self { sysfs: sysfs.to_owned(), devices: HashMap::new(), told: HashMap::new() };
        filter.learn_devices();
        filter
    }

    fn learn_devices(&mut self) {
        for name in super::ports::devices(&self.sysfs) {
            let link = std::fs::read_link(self.sysfs.join("class/infiniband").join(&name).join("device"));
            if let Some(address) = link.ok().as_deref().and_then(Path::file_name) {
                self.devices.insert(address.to_string_lossy().into_owned(), name.clone());
            }
            self.devices.insert(name.clone(), name);
        }
    }

    /// Each read gives one record.
    fn drain(&mut self, mut log: impl Read, mut each: impl FnMut(AdapterFault)) -> std::io::Result<()> {
        let mut record = vec![0; 8192];
        loop {
            match log.read(&mut record) {
                Ok(0) => return Ok(()),
                Ok(length) => self.fault(&String::from_utf8_lossy(&record[..length])).into_iter().for_each(&mut each),
                // A broken pipe means that records were overwritten before they were read.
                Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// A record is `priority,sequence,microseconds,flags;driver device: text`.
    fn fault(&mut self, record: &str) -> Option<AdapterFault> {
        let (head, text) = record.lines().next()?.split_once(';')?;
        let mut numbers = head.split(',').map(str::parse::<u64>);
        let (priority, at) = (numbers.next()?.ok()?, Duration::from_micros(numbers.nth(1)?.ok()?));
        let (driver, rest) = text.split_once(' ')?;
        let (subject, words) = rest.split_once(": ")?;
        // Priorities from 8 on are written by programs. Theirs, and a crashed program's name, prove nothing.
        let words = words.to_lowercase();
        if priority >= 8 || !SIGNS.iter().any(|sign| words.contains(sign)) {
            return None;
        }
        let subject = subject.split(' ').next()?;
        if !self.devices.contains_key(subject) {
            self.learn_devices();
        }
        let device = self.devices.get(subject).cloned();
        let is_address = subject.contains(':') && subject.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
        let is_adapter = device.is_some() || (is_address && DRIVERS.contains(&driver));
        if !is_adapter || self.told.get(&device).is_some_and(|told| at.saturating_sub(*told) < REST) {
            return None;
        }
        self.told.insert(device.clone(), at);
        Some(AdapterFault { device, text: text.chars().take(MAX_TEXT).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEALTH: &str = "mlx5_core 0000:3b:00.0: poll_health:803:(pid 0): device's health compromised";

    /// The devices blamed by a log of these priorities, seconds and texts, on a node with one adapter.
    fn blamed(records: &[(u8, u64, &str)]) -> Vec<Option<String>> {
        let sysfs = tempfile::tempdir().unwrap();
        let device = sysfs.path().join("class/infiniband/mlx5_0");
        std::fs::create_dir_all(&device).unwrap();
        std::os::unix::fs::symlink("../../../0000:3b:00.0", device.join("device")).unwrap();
        let mut filter = Filter::new(sysfs.path());
        std::fs::remove_dir_all(device).unwrap();

        let (writer, reader) = std::os::unix::net::UnixDatagram::pair().unwrap();
        for (priority, seconds, text) in records {
            writer.send(format!("{priority},7,{seconds}000000,-;{text}\n SUBSYSTEM=pci\n").as_bytes()).unwrap();
        }
        writer.send(b"").unwrap();
        let mut faults = Vec::new();
        filter.drain(File::from(std::os::fd::OwnedFd::from(reader)), |fault| faults.push(fault.device)).unwrap();
        faults
    }

    #[test]
    fn a_fault_names_its_device_even_when_that_has_left_sysfs() {
        for text in [
            HEALTH,
            "mlx5_core 0000:3b:00.0 ib0: Fatal error 1 detected",
            "infiniband mlx5_0: catastrophic error",
            "mlx5_core 0000:3b:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer",
        ] {
            assert_eq!(blamed(&[(3, 1, text)]), [Some("mlx5_0".into())], "{text}");
        }
        assert_eq!(blamed(&[(3, 1, "mlx4_core 0000:05:00.0: Internal error detected:")]), [None]);
    }

    #[test]
    fn routine_lines_other_devices_and_what_programs_write_are_no_faults() {
        let log = [
            (6, 1, "mlx5_core 0000:3b:00.0: firmware version: 20.31.1014"),
            (4, 2, "mlx5_core 0000:3b:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer"),
            (3, 3, "nvme 0000:01:00.0: internal error"),
            (6, 4, "mlx5_core 0:[77]: segfault at 0 ip 0 sp 0 error 4 in fatal error[1000+1000]"),
            (11, 5, HEALTH),
        ];
        assert_eq!(blamed(&log), []);
    }

    #[test]
    fn a_burst_of_lines_is_one_fault() {
        assert_eq!(blamed(&[(3, 1, HEALTH), (3, 2, HEALTH), (3, 30, HEALTH), (3, 31, HEALTH)]).len(), 2);
    }
}
