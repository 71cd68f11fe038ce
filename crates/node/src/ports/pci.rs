//! Adapters as the PCI bus shows them, with or without an RDMA device. None of these files asks the firmware.

use std::path::{Path, PathBuf};

use super::text;
use crate::sysfs::{DRIVERS, address_of, entries, link_name, parent_of};
use model::readings::{Absence, Adapter};

const INFINIBAND_CLASS: &str = "0x0207";
const MELLANOX: &str = "0x15b3";

pub fn driver_of(sysfs: &Path, device: &str) -> Option<String> {
    link_name(&parent_of(sysfs, device).join("driver"))
}

pub fn adapter_of(sysfs: &Path, device: &str) -> Adapter {
    let (dir, parent) = (sysfs.join("class/infiniband").join(device), parent_of(sysfs, device));
    let value = |file| text(&dir.join(file)).ok().filter(|value| !value.is_empty());
    Adapter {
        address: address_of(sysfs, device),
        card: value("sys_image_guid").filter(|guid| guid != "0000:0000:0000:0000"),
        model: value("board_id"),
        is_virtual: has(&parent, "physfn") || has(&parent, "sfnum"),
    }
}

fn has(dir: &Path, entry: &str) -> bool {
    dir.join(entry).symlink_metadata().is_ok()
}

/// The PCI bus, beside the RDMA devices that sysfs lists.
pub struct Bus<'a> {
    pub sysfs: &'a Path,
    /// The address of each listed device, and its number of ports.
    pub listed: Vec<(&'a str, usize)>,
}

impl Bus<'_> {
    fn functions(&self) -> PathBuf {
        self.sysfs.join("bus/pci/devices")
    }

    /// Why a function that `driver` once made an RDMA device of no longer has that device. `None` if the bus is
    /// not shown, as in some containers.
    pub fn absence(&self, address: &str, driver: Option<&str>) -> Option<Absence> {
        if self.listed.iter().any(|(listed, _)| *listed == address) {
            return Some(Absence::Moved);
        }
        let dir = self.functions().join(address);
        if !dir.exists() {
            return self.functions().exists().then_some(Absence::LeftBus);
        }
        // These directories stay while the device is in another network namespace, which hides only their content.
        if has(&dir, "infiniband") || has(&dir, "infiniband_verbs") || self.is_served_by_a_sibling(address) {
            return Some(Absence::Moved);
        }
        Some(match link_name(&dir.join("driver")) {
            None => Absence::NoDriver,
            Some(bound) if driver.is_some_and(|driver| driver != bound) => Absence::Moved,
            Some(bound) => Absence::NoDevice(bound),
        })
    }

    /// The first function of a card can have one RDMA device for all: a bond, or a device with several ports.
    fn is_served_by_a_sibling(&self, address: &str) -> bool {
        let slot = |address: &str| address.rsplit_once('.').map(|(slot, _)| slot.to_owned());
        let has_interface = has(&self.functions().join(address), "net");
        self.listed.iter().any(|(listed, ports)| slot(listed) == slot(address) && (has_interface || *ports > 1))
    }

    /// The physical functions that should have an RDMA device and have none, found with no record of the past.
    pub fn dead_functions(&self) -> Vec<(String, Absence)> {
        let expected = entries(&self.functions()).into_iter().filter(|address| self.should_have_a_device(address));
        let absent = expected.filter_map(|address| Some((address.clone(), self.absence(&address, None)?)));
        absent.filter(|(_, absence)| *absence != Absence::Moved).collect()
    }

    fn should_have_a_device(&self, address: &str) -> bool {
        let dir = self.functions().join(address);
        let starts = |file, start| text(&dir.join(file)).is_ok_and(|value| value.starts_with(start));
        let is_loaded = |module: &str| self.sysfs.join("module").join(module).exists();
        let expected = match link_name(&dir.join("driver")) {
            // An Ethernet adapter has no RDMA device on a node that does not load the module for it.
            Some(driver) if DRIVERS.contains(&driver.as_str()) => {
                starts("class", INFINIBAND_CLASS) || !has(&dir, "net") || is_loaded(&driver.replace("_core", "_ib"))
            }
            Some(_) => false,
            // A driver that fails to start an adapter lets go of it.
            None => is_loaded("mlx5_core") && starts("class", INFINIBAND_CLASS) && starts("vendor", MELLANOX),
        };
        expected && !has(&dir, "physfn")
    }
}
