//! What is kept of the ports across restarts and reboots: which have been up and how fast, and which adapters have
//! a fault in the kernel log. The daemon and the hooks share it, in `ports.json` of the state directory.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kernel_log::{Kind, Line};
use model::readings::{Adapter, PortReading, Speed};

pub const VERSION: u32 = 1;
const MOST_PORTS: usize = 1024;
const MOST_FAULTS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Where the ports were read. The record says nothing of another tree.
    pub sysfs: String,
    pub ports: Vec<KnownPort>,
    log: Option<Log>,
}

/// A physical port that has been up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownPort {
    pub device: String,
    pub port: u32,
    pub address: Option<String>,
    pub driver: Option<String>,
    card: Option<String>,
    #[serde(with = "StoredSpeed")]
    best: Speed,
}

/// What the kernel log of one boot has said.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Log {
    boot: String,
    /// The number of the last line that was taken. A fault that has ended is thus not found again after a restart.
    sequence: u64,
    faults: Vec<LoggedFault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LoggedFault {
    subject: Option<String>,
    #[serde(with = "StoredKind")]
    kind: Kind,
    /// When it was last logged, in seconds since boot.
    at_s: u64,
    text: String,
}

/// How the file spells a [`Speed`], whatever the readings call its fields.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Speed")]
struct StoredSpeed {
    #[serde(default)]
    rate_gbps: f64,
    #[serde(default)]
    pcie_width: u32,
    #[serde(default)]
    pcie_speed_gts: f64,
}

/// How the file spells a [`Kind`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind", rename_all = "kebab-case")]
enum StoredKind {
    Failure,
    Incident,
    Recovery,
}

impl KnownPort {
    /// Devices are numbered in the order in which they start, so one that fails to start renames the others.
    fn is(&self, reading: &PortReading) -> bool {
        let same_adapter = match &self.address {
            Some(_) => self.address == reading.adapter.address,
            None => self.device == reading.device,
        };
        same_adapter && self.port == reading.port
    }

    pub fn adapter(&self) -> Adapter {
        Adapter { address: self.address.clone(), ..Adapter::default() }
    }
}

impl LoggedFault {
    fn concerns(&self, reading: &PortReading) -> bool {
        match &self.subject {
            Some(subject) => *subject == reading.device || self.subject == reading.adapter.address,
            None => reading.device.starts_with("mlx5") && !reading.adapter.is_virtual,
        }
    }
}

impl Record {
    pub fn new(sysfs: String) -> Self {
        Self { version: VERSION, sysfs, ports: Vec::new(), log: None }
    }

    /// Takes note of a port that is up, and gives the best that is known of it.
    pub fn note_port(&mut self, reading: &PortReading, driver: Option<&str>) -> Option<Speed> {
        let card = &reading.adapter.card;
        if reading.is_up() == Some(true) && !reading.adapter.is_virtual {
            // Another card in the same slot has a past of its own.
            self.ports.retain(|known| !known.is(reading) || card.is_none() || known.card == *card);
            if !self.ports.iter().any(|known| known.is(reading)) && self.ports.len() < MOST_PORTS {
                self.ports.push(KnownPort {
                    device: reading.device.clone(),
                    port: reading.port,
                    address: reading.adapter.address.clone(),
                    driver: driver.map(str::to_owned),
                    card: card.clone(),
                    best: Speed::default(),
                });
            }
        }
        let known = self.ports.iter_mut().find(|known| known.is(reading))?;
        known.device.clone_from(&reading.device);
        known.best.raise_to(reading);
        Some(known.best)
    }

    /// Forgets what earlier boots logged. Their faults ended with them, or will be logged again.
    pub fn enter_boot(&mut self, boot: &str) {
        self.log.take_if(|log| log.boot != boot);
    }

    pub fn note_line(&mut self, line: Line, boot: &str) {
        let log = self.log.get_or_insert_with(|| Log { boot: boot.to_owned(), sequence: 0, faults: Vec::new() });
        if line.sequence <= log.sequence {
            return;
        }
        log.sequence = line.sequence;
        let Line { subject, kind, at, text, .. } = line;
        let same = log.faults.iter().position(|fault| fault.subject == subject && fault.kind == kind);
        match same {
            _ if kind == Kind::Recovery => log.faults.retain(|fault| fault.subject != subject),
            // One fault fills dozens of lines, and the first says the most.
            Some(same) => log.faults[same].at_s = at.as_secs(),
            None if log.faults.len() < MOST_FAULTS => {
                log.faults.push(LoggedFault { subject, kind, at_s: at.as_secs(), text });
            }
            None => {}
        }
    }

    /// Ends the faults that have not been logged for a `window`: an incident by itself, a failure once its adapter
    /// is among the `receiving`.
    pub fn end_faults(&mut self, uptime: Duration, window: Duration, receiving: &[&PortReading]) {
        let Some(log) = &mut self.log else { return };
        log.faults.retain(|fault| {
            let is_recent = uptime.saturating_sub(Duration::from_secs(fault.at_s)) < window;
            let works_again = receiving.iter().any(|reading| fault.concerns(reading));
            is_recent || (fault.kind == Kind::Failure && !works_again)
        });
    }

    /// The worst fault of the port's adapter that has not ended.
    pub fn logged_fault(&self, reading: &PortReading) -> Option<String> {
        let faults = self.log.as_ref()?.faults.iter().filter(|fault| fault.concerns(reading));
        faults.min_by_key(|fault| fault.kind != Kind::Failure).map(|fault| fault.text.clone())
    }

    /// Forgets the ports and the faults, but not how far the log has been read.
    pub fn clear(&mut self) {
        self.ports.clear();
        if let Some(log) = &mut self.log {
            log.faults.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(600);

    fn port() -> PortReading {
        PortReading { device: "mlx5_0".into(), port: 1, ..PortReading::default() }
    }

    fn line(kind: Kind, sequence: u64) -> Line {
        let (subject, at) = (Some("mlx5_0".into()), Duration::from_secs(100));
        Line { kind, sequence, at, subject, device: None, text: format!("line {sequence}") }
    }

    fn having_logged(kind: Kind) -> Record {
        let mut record = Record::new("/sys".into());
        record.note_line(line(kind, 7), "boot");
        record
    }

    #[test]
    fn an_incident_ends_after_a_window_and_a_failure_only_once_packets_arrive_too() {
        let holds = |kind, uptime_s, receiving: &[&PortReading]| {
            let mut record = having_logged(kind);
            record.end_faults(Duration::from_secs(uptime_s), WINDOW, receiving);
            record.logged_fault(&port()).is_some()
        };
        assert!(holds(Kind::Incident, 699, &[&port()]) && !holds(Kind::Incident, 700, &[]));
        assert!(holds(Kind::Failure, 699, &[&port()]) && holds(Kind::Failure, 100_000, &[]));
        assert!(!holds(Kind::Failure, 700, &[&port()]));
    }

    #[test]
    fn a_fault_that_was_cleared_is_not_found_again_in_the_same_log_but_is_in_the_next_boots() {
        let mut record = having_logged(Kind::Failure);
        record.clear();
        record.note_line(line(Kind::Failure, 7), "boot");
        assert_eq!(record.logged_fault(&port()), None);
        record.enter_boot("next boot");
        record.note_line(line(Kind::Failure, 5), "next boot");
        assert_eq!(record.logged_fault(&port()).as_deref(), Some("line 5"));
        record.enter_boot("a third boot");
        assert_eq!(record.logged_fault(&port()), None);
    }
}
