//! Adapter faults in the kernel log, and the lines that end them.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sysfs;

const MAX_TEXT: usize = 300;
/// Above what a log of 32 MiB holds.
const MAX_BACKLOG: usize = 1 << 20;

/// What drivers and the PCI core say, in lower case, when an adapter has stopped working.
const FAILURES: &[&str] = &[
    "health compromised",
    "health recovery failed",
    "health recovery flow aborted",
    "unrecoverable hardware error",
    "fatal error",
    "catastrophic error",
    "internal error",
    "leak of a command resource",
    "no done completion",
    "timed out (go bit not cleared)",
    "device is going to be reset",
    "pci slot is unavailable",
    "fw stall detected",
    "severity=uncorrectable (fatal)",
    "severity=uncorrected (fatal)",
    // EFA
    "wait for completion (polling) timeout",
    "didn't send any completion",
    "admin queue is closed",
    "reset indication didn't turn",
    "device isn't ready",
];

/// What they say of trouble that can end with no further word.
const INCIDENTS: &[&str] = &[
    "health issue observed",
    "high temperature",
    "insufficient power",
    "cable error",
    "tx timeout detected",
    "rx timeout on channel",
    "netdev watchdog",
    "severity=uncorrect",
];

/// What they say when an adapter works again. mlx5 logs its firmware's version whenever it starts the adapter.
const RECOVERIES: &[&str] = &[
    "health recovery succeeded",
    // So spelled before Linux 5.13.
    "health revovery succeded",
    "firmware version:",
    "mlx4_restart_one was ended, ret=0",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Failure,
    Incident,
    Recovery,
}

/// A line of the log that speaks of an adapter's health.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub kind: Kind,
    /// Its number within this boot.
    pub sequence: u64,
    /// Since boot.
    pub at: Duration,
    /// The adapter's PCI address or, without one, its device's name. Old mlx5 drivers name neither in some lines.
    pub subject: Option<String>,
    pub device: Option<String>,
    pub text: String,
}

/// Opens the log at the oldest line that it still has. Root may, and others unless `kernel.dmesg_restrict` is set.
pub fn open() -> std::io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")
}

pub struct KernelLog {
    file: File,
    sysfs: PathBuf,
    /// Each device's PCI address, by its name. None is forgotten, since a fault can take its device away.
    addresses: HashMap<String, Option<String>>,
}

impl KernelLog {
    /// `file` must not block.
    pub fn new(file: File, sysfs: &Path) -> Self {
        let mut log = Self { file, sysfs: sysfs.to_owned(), addresses: HashMap::new() };
        log.learn_devices();
        log
    }

    /// Passes on what has been logged so far.
    pub fn read_backlog(&mut self, mut each: impl FnMut(Line)) {
        let mut buffer = vec![0; 8192];
        for _ in 0..MAX_BACKLOG {
            if !self.read_record(&mut buffer, &mut each) {
                return;
            }
        }
    }

    /// Passes on what is logged from now on, for as long as the log can be read.
    pub fn follow(mut self, mut each: impl FnMut(Line)) -> std::io::Result<()> {
        rustix::fs::fcntl_setfl(&self.file, rustix::fs::OFlags::empty())?;
        let mut buffer = vec![0; 8192];
        while self.read_record(&mut buffer, &mut each) {}
        Ok(())
    }

    /// Says whether there may be more.
    fn read_record(&mut self, buffer: &mut [u8], each: &mut impl FnMut(Line)) -> bool {
        match self.file.read(buffer) {
            Ok(length) => {
                String::from_utf8_lossy(&buffer[..length]).lines().filter_map(|line| self.parse(line)).for_each(each);
                length > 0
            }
            // A broken pipe means that records were overwritten before they were read.
            Err(error) => matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted),
        }
    }

    fn learn_devices(&mut self) {
        for name in sysfs::devices(&self.sysfs) {
            let address = sysfs::address_of(&self.sysfs, &name);
            if address.is_some() {
                // The adapter has been renamed.
                self.addresses.retain(|_, known| *known != address);
            }
            self.addresses.insert(name, address);
        }
    }

    /// A record is `priority,sequence,microseconds,flags;driver subject: text`.
    fn parse(&mut self, record: &str) -> Option<Line> {
        let (head, text) = record.split_once(';')?;
        let mut numbers = head.split(',').map(|number| number.parse::<u64>().ok());
        let (priority, sequence, microseconds) = (numbers.next()??, numbers.next()??, numbers.next()??);
        // Priorities from 8 on are written by programs. Theirs, and a crashed program's name, prove nothing.
        if priority >= 8 {
            return None;
        }
        let (origin, words) = text.split_once(": ")?;
        let (kind, at) = (classify(words)?, Duration::from_micros(microseconds));
        let line =
            Line { kind, sequence, at, subject: None, device: None, text: text.chars().take(MAX_TEXT).collect() };
        if origin.starts_with("mlx5_port_module_event:") && words.starts_with("Port module event[error]") {
            return Some(line);
        }
        let mut origin = origin.split(' ');
        let (driver, subject) = (origin.next()?, origin.next()?);
        if self.device_of(subject).is_none() {
            self.learn_devices();
        }
        match self.device_of(subject) {
            Some(device) => {
                let subject = self.addresses[&device].clone().unwrap_or(device.clone());
                Some(Line { subject: Some(subject), device: Some(device), ..line })
            }
            None => (sysfs::is_address(subject) && sysfs::DRIVERS.contains(&driver))
                .then(|| Line { subject: Some(subject.to_owned()), ..line }),
        }
    }

    fn device_of(&self, subject: &str) -> Option<String> {
        let mut known = self.addresses.iter();
        known.find(|(name, address)| *name == subject || address.as_deref() == Some(subject)).map(|it| it.0.clone())
    }
}

fn classify(words: &str) -> Option<Kind> {
    let words = words.to_ascii_lowercase();
    let kinds = [(FAILURES, Kind::Failure), (INCIDENTS, Kind::Incident), (RECOVERIES, Kind::Recovery)];
    kinds.into_iter().find(|(signs, _)| signs.iter().any(|sign| words.contains(sign))).map(|(_, kind)| kind)
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    /// What is made of one line, on a node whose one adapter has just left sysfs.
    fn parse(priority: u8, text: &str) -> Option<(Kind, Option<String>)> {
        let sysfs = tempfile::tempdir().unwrap();
        let device = sysfs.path().join("class/infiniband/mlx5_0");
        std::fs::create_dir_all(&device).unwrap();
        std::os::unix::fs::symlink("../../../0000:3b:00.0", device.join("device")).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        write!(file, "{priority},7,1000000,-;{text}\n SUBSYSTEM=pci\n").unwrap();
        file.rewind().unwrap();
        let mut log = KernelLog::new(file, sysfs.path());
        std::fs::remove_dir_all(device).unwrap();

        let mut found = None;
        log.read_backlog(|line| found = Some((line.kind, line.device)));
        found
    }

    const HEALTH: &str = "mlx5_core 0000:3b:00.0: poll_health:803:(pid 0): device's health compromised";

    #[test]
    fn a_line_names_its_device_even_when_that_has_left_sysfs() {
        for (kind, text) in [
            (Kind::Failure, HEALTH),
            (Kind::Failure, "mlx5_core 0000:3b:00.0 ib0: Fatal error 1 detected"),
            (Kind::Failure, "infiniband mlx5_0: catastrophic error"),
            (Kind::Failure, "mlx5_core 0000:3b:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Data Link"),
            (Kind::Failure, "efa 0000:3b:00.0: Admin queue is closed"),
            (
                Kind::Incident,
                "mlx5_core 0000:3b:00.0: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Data Link",
            ),
            (Kind::Incident, "mlx5_core 0000:3b:00.0 eth9: TX timeout detected"),
            (Kind::Recovery, "mlx5_core 0000:3b:00.0: health recovery succeeded"),
            (Kind::Recovery, "mlx5_core 0000:3b:00.0: firmware version: 20.31.1014"),
        ] {
            assert_eq!(parse(3, text), Some((kind, Some("mlx5_0".into()))), "{text}");
        }
    }

    #[test]
    fn a_fault_needs_no_known_device() {
        assert_eq!(parse(3, "mlx4_core 0000:05:00.0: Internal error detected:"), Some((Kind::Failure, None)));
        let heat =
            "mlx5_port_module_event:777:(pid 0): Port module event[error]: module 1, Cable error, High Temperature";
        assert_eq!(parse(3, heat), Some((Kind::Incident, None)));
    }

    #[test]
    fn routine_lines_other_devices_and_what_programs_write_are_no_faults() {
        for (priority, text) in [
            (4, "mlx5_core 0000:3b:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer"),
            (6, "mlx5_core 0000:3b:00.0: Port module event: module 1, Cable unplugged"),
            (3, "nvme 0000:01:00.0: internal error"),
            (6, "mlx5_core 0:[77]: segfault at 0 ip 0 sp 0 error 4 in fatal error[1000+1000]"),
            (11, HEALTH),
        ] {
            assert_eq!(parse(priority, text), None, "{text}");
        }
    }
}
