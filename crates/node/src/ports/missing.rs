//! Ports that have no RDMA device in sysfs, and why.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::device::Device;
use super::pci::Bus;
use super::record::{KnownPort, Record};
use model::readings::{Absence, Adapter, PortReading};

/// How often the whole bus is searched while no device comes or goes.
const SEARCH_EVERY: Duration = Duration::from_secs(30);
const MOST_DEPARTED: usize = 4096;

#[derive(Default)]
pub struct Missing {
    /// Ports whose device left while watched, with their driver. They may yet turn out to have moved.
    departed: BTreeMap<(String, u32), (PortReading, Option<String>)>,
    dead: Vec<(String, Absence)>,
    searched: Option<Instant>,
}

impl Missing {
    pub fn note_departure(&mut self, device: &Device) {
        self.searched = None;
        for port in device.blank.iter().take(MOST_DEPARTED.saturating_sub(self.departed.len())) {
            self.departed.insert((port.device.clone(), port.port), (port.clone(), device.driver.clone()));
        }
    }

    pub fn note_arrival(&mut self, name: &str) {
        self.searched = None;
        self.departed.retain(|(device, _), _| device != name);
    }

    /// A reading for each port that has moved since the last call, and for each that is missed.
    pub fn readings(&mut self, bus: &Bus, record: &Record, present: &[PortReading]) -> Vec<PortReading> {
        let mut readings = Vec::new();
        self.departed.retain(|_, (port, driver)| {
            let absence = port.adapter.address.as_ref().and_then(|address| bus.absence(address, driver.as_deref()));
            let has_moved = absence == Some(Absence::Moved);
            readings.extend(has_moved.then(|| PortReading { absence, ..port.clone() }));
            !has_moved
        });

        let is_listed = |address: &str| bus.listed.iter().any(|(listed, _)| *listed == address);
        let absence_of = |known: &KnownPort| {
            let address = known.address.as_deref().filter(|address| !is_listed(address))?;
            bus.absence(address, known.driver.as_deref()).filter(|absence| *absence != Absence::Moved)
        };
        for known in &record.ports {
            let Some(absence) = absence_of(known) else { continue };
            // Its name may have gone to the next adapter.
            let is_taken = present.iter().chain(&readings).any(|it| it.device == known.device && it.port == known.port);
            let device = known.address.clone().filter(|_| is_taken).unwrap_or(known.device.clone());
            readings.push(absent(device, known.port, known.adapter(), absence));
        }

        if self.searched.is_none_or(|searched| searched.elapsed() >= SEARCH_EVERY) {
            (self.dead, self.searched) = (bus.dead_functions(), Some(Instant::now()));
        }
        for (address, absence) in &self.dead {
            if !readings.iter().any(|reading| reading.adapter.address.as_ref() == Some(address)) {
                let adapter = Adapter { address: Some(address.clone()), ..Adapter::default() };
                readings.push(absent(address.clone(), 1, adapter, absence.clone()));
            }
        }
        readings
    }
}

/// Forgets as many ports that have left the bus as have just joined the record: the card was replaced or put into
/// another slot, or the disk now serves another machine.
pub fn forget_replaced(record: &mut Record, bus: &Bus, mut joined: usize) {
    record.ports.retain(|known| {
        let left_the_bus = || known.address.as_ref().and_then(|it| bus.absence(it, None)) == Some(Absence::LeftBus);
        let is_replaced = joined > 0 && left_the_bus();
        joined -= usize::from(is_replaced);
        !is_replaced
    });
}

fn absent(device: String, port: u32, adapter: Adapter, absence: Absence) -> PortReading {
    PortReading { device, port, adapter, absence: Some(absence), ..PortReading::default() }
}
